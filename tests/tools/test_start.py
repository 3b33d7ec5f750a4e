"""start.py, on machines other than this one."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import start
from tests.conftest import ROOT


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """pip offers `torch`, and fails its first `failures` installs. `asked` gathers the constraints of each."""
    state = SimpleNamespace(torch="2.16.0, 2.13.0+cpu, 2.11.0", online=True, failures=0, asked=[])
    environment, tested = tmp_path / ".venv", tmp_path / "tested.txt"
    tested.write_text("soxr==1.2.0\ntorch==2.13.0\n", encoding="utf-8")

    def pip(verb, *arguments, **_):
        if verb == "index":
            versions = state.online and (state.torch if "torch" in arguments else "26.0")
            return SimpleNamespace(stdout=f"Available versions: {versions}\n" if versions else "")
        assert "--quiet" not in arguments
        state.asked.append((environment / "constraints.txt").read_text(encoding="utf-8").split())
        return SimpleNamespace(returncode=len(state.asked) <= state.failures)

    changes = dict(ENVIRONMENT=environment, PYTHON=environment, TESTED=tested, pip=pip)
    for name, value in (changes | dict(make_environment=lambda: environment.mkdir(exist_ok=True))).items():
        monkeypatch.setattr(start, name, value)
    return state


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [("2.16.0, 2.13.0+cpu, 2.11.0", "2.13.0"), ("2.11.0, 2.9.1, 2.7.0", "2.11.0"), ("3.0.0, 2.16.0, 2.15.0", "2.15.0")],
)
def test_the_nearest_torch_is_installed_once(machine, offered, chosen):
    machine.torch = offered
    start.install("lab,test")
    start.install("lab")
    assert machine.asked == [["soxr==1.2.0", f"torch=={chosen}"]]


def test_the_site_needs_only_its_own_tools_and_those_once(machine, monkeypatch):
    asked = []
    monkeypatch.setattr(start, "pip", lambda *words: asked.append(words) or SimpleNamespace(returncode=0))
    start.install_site_tools()
    start.install_site_tools()
    assert [words[-4:] for words in asked] == [("furo", "latex2mathml", "myst-parser", "sphinx")]
    assert not list(start.ENVIRONMENT.glob("installed-lab*"))


def test_other_pins_give_way_and_a_failure_is_tried_again_next_time(machine):
    machine.failures = 2
    with pytest.raises(SystemExit, match="pip failed"):
        start.install("lab")
    start.install("lab")
    assert machine.asked[1:] == [["torch==2.13.0"], ["soxr==1.2.0", "torch==2.13.0"]]


def test_a_cuda_torch_of_the_users_own_is_kept(machine):
    packages = start.ENVIRONMENT / ("Lib" if os.name == "nt" else "lib/python3.11") / "site-packages"
    (packages / "torch-2.14.1+cu130.dist-info").mkdir(parents=True)
    start.install("lab")
    assert machine.asked == [["soxr==1.2.0", "torch==2.14.1"]]


@pytest.mark.parametrize(
    ("system", "processor", "version", "torch", "online", "message"),
    [
        ("macosx-10.13-universal2", "x86_64", "3.11.9", "2.2.2", True, "Intel Macs. Use Colab"),
        ("win-arm64", "ARM64", "3.13.1", "", True, r"win-arm64 Python. Install the 64-bit \(x64\)"),
        ("macosx-13.0-arm64", "arm64", "3.15.0", "", True, "Python 3.15.0 on macosx.*with Python 3.13"),
        ("linux-x86_64", "x86_64", "3.12.1", "", False, "cannot reach.*network"),
    ],
)
def test_a_machine_without_a_torch_gets_one_line(
    machine, monkeypatch, system, processor, version, torch, online, message
):
    machine.torch, machine.online = torch, online
    monkeypatch.setattr(start, "sysconfig", SimpleNamespace(get_platform=lambda: system))
    monkeypatch.setattr(start, "platform", SimpleNamespace(machine=lambda: processor, python_version=lambda: version))
    with pytest.raises(SystemExit, match=message) as refusal:
        start.install("lab")
    assert "\n" not in str(refusal.value) and not machine.asked and not start.ENVIRONMENT.exists()


@pytest.mark.skipif(os.name != "posix", reason="sends a signal to a process group")
def test_after_one_ctrl_c_the_child_can_ask_and_be_answered():
    child = (
        "import signal, time\n"
        "signal.signal(signal.SIGINT, lambda *_: (time.sleep(0.6), print(input(), 'heard'), exit(3)))\n"
        "print('up', flush=True); time.sleep(60)"
    )
    parent = f"import sys, start; start.PYTHON = sys.executable; start.python('-c', {child!r})"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", parent], cwd=ROOT, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "up\n"
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert (process.communicate("y\n")[0], process.returncode) == ("y heard\n", 3)
