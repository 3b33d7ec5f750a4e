"""What a wheel holds is enough to run, away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT, needs_pip


@pytest.mark.slow
@needs_pip
def test_a_wheel_has_the_lessons_the_clips_and_the_kernel(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    site = tmp_path / "a site"
    zipfile.ZipFile(next(tmp_path.glob("labkit-*.whl"))).extractall(site)
    code = (
        "from labkit.cli.main import main; from labkit.data.speech import synthetic_clips;"
        "main(['lab', '--copy-only']); print(*(p for p in synthetic_clips().prompts if p.exists()))"
    )
    variables = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout.count(str(site)) == 3, done.stderr
    assert {path.name for path in tmp_path.glob("lessons/*.ipynb")} == {p.name for p in ROOT.glob("notebooks/*.ipynb")}
    source = "labkit/foundation/kernels/native.c"
    assert (site / source).read_bytes() == (ROOT / source).read_bytes()
