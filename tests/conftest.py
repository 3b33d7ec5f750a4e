import gc
import os
import signal
import threading
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from labkit.foundation.models.loading import fault_of, gpus_found

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
os.environ.setdefault("LABKIT_DEVICE", "cpu")  # the expected values are float32's; GPU tests name their device
os.environ["LABKIT_QUIET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if threading.current_thread() is threading.main_thread():  # a job in the background starts with Ctrl-C ignored
    signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parents[1]
# Other processes test this checkout too, whether or not it is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
REAL_GPU = next((kind for kind in gpus_found() if not fault_of(torch.device(kind))), None)
# Not find_spec: looking for pip makes setuptools give up its distutils, which torch.compile needs.
needs_pip = pytest.mark.skipif(not list(distributions(name="pip")), reason="this Python has no pip")


def pytest_collection_modifyitems(items):
    """The notebooks and the real models go first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.suffix == ".py" and not {"checkpoint", "browser"} & set(item.keywords))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have made


def pytest_report_header():
    return f"GPU tests run on: the real {REAL_GPU} device" if REAL_GPU else "GPU tests run on: stand-ins, on the CPU"


def pytest_generate_tests(metafunc):
    """A test that takes `gpu` runs on this machine's, or else on each stand-in. `gpu("T4")` as a mark names fewer."""
    if "gpu" in metafunc.fixturenames:
        named = getattr(metafunc.definition.get_closest_marker("gpu"), "args", ())
        cards = [REAL_GPU] if REAL_GPU else named or ["T4", "A100", "Mac"]
        metafunc.parametrize("gpu", [pytest.param(card, marks=pytest.mark.gpu) for card in cards], indirect=True)


@pytest.fixture
def gpu(request, monkeypatch):
    """The device, which is also the one that labkit.load picks."""
    if REAL_GPU:
        monkeypatch.setenv("LABKIT_DEVICE", REAL_GPU)
        return torch.device(REAL_GPU)
    return request.getfixturevalue("stand_in")(request.param).device


@pytest.fixture
def stand_in(monkeypatch):
    """`stand_in(card)` puts one in place for the rest of the test."""
    if REAL_GPU:
        pytest.skip("a stand-in cannot share a process with a real GPU")
    from tests.support.stand_in import stand_in

    with ExitStack() as stack:
        yield lambda card: stack.enter_context(stand_in(card, monkeypatch))


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def smol():
    import labkit

    return labkit.load()
