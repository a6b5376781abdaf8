import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import optional
from tests.cuda import stand_in, worker
from tests.cuda.interpreter import interpreted

# Triton reads this when it is imported, so a process either interprets its kernels or compiles them.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available() and not INTERPRETING

# Test workers run side by side, so a thread that spins while it waits takes the other's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Kernels compile on first use, so no example can have a deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="give the tests marked cuda the stand-in device")


def pytest_configure(config):
    config.pluginmanager.register(optional)  # as a plugin, it also covers the package's doctests
    if config.getoption("stand_in", False):  # this may be the worker, which must keep its second rank
        stand_in.install()
    else:
        config.pluginmanager.register(worker)


def pytest_collection_finish():
    """The modules and the tests last to the end, and each full collection would walk all of them."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    """Run a test that uses ``device`` on the CPU and on a GPU; if it is marked so, in the interpreter too."""
    if "device" not in metafunc.fixturenames or _sets_its_own_device(metafunc.definition):
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    routes = [] if "triton_only" in marks else ["cpu"]
    has_gpu = HAS_GPU or metafunc.config.getoption("stand_in", False)
    if has_gpu and "no_gpu" not in marks and "pool" not in metafunc.fixturenames:  # those ranks are CPUs
        routes.append(pytest.param("cuda", marks=pytest.mark.cuda))
    if marks & {"interpreted", "triton_only"}:
        routes.append(pytest.param("interpreter", marks=pytest.mark.triton))
    metafunc.parametrize("device", routes, indirect=True)


def _sets_its_own_device(test):
    return any("device" in mark.args[0] for mark in test.iter_markers("parametrize"))


@pytest.fixture
def device(request):
    """The device under test, which is also torch's default device meanwhile."""
    if request.param == "cuda":
        gpu = torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device(stand_in.NAME, 0)
        with gpu:
            yield gpu
    elif request.param == "interpreter":
        if not (INTERPRETING and find_spec("triton")):
            pytest.skip("needs Triton and, where there is a GPU, TRITON_INTERPRET=1")
        with interpreted():
            yield torch.device("cpu")
    else:
        yield torch.device("cpu")


@pytest.fixture
def constants_on_device(device, request, monkeypatch):
    """Move the tensors that the test's module made when it was imported."""
    for name, value in vars(request.module).items():
        if isinstance(value, torch.Tensor):
            monkeypatch.setattr(request.module, name, value.to(device))


@pytest.fixture
def few(device, request):
    """``few(cases, some)`` gives all the cases, but only some to the interpreter, which is slow."""
    return lambda cases, some: some if request.node.get_closest_marker("triton") else cases


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """Test workers run side by side; a test that is about threads asks for them."""
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are not part of the project."""
    if not os.environ.get("LOWPREC_DATA"):
        pytest.skip("set LOWPREC_DATA to a folder with movietweetings/ and ml-latest-small/")
    return Path(os.environ["LOWPREC_DATA"])
