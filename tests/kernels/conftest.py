import pytest

from lowprec.kernels import ops, reference
from lowprec.kernels.devices import backend_of


@pytest.fixture
def backend(device):
    """The kernels of the device under test."""
    kernels = ops._load(backend_of(device))
    if kernels is reference:
        pytest.skip("this device uses the reference kernels")
    return kernels


@pytest.fixture(scope="session")
def cpu():
    """The Numba back end."""
    from lowprec.kernels import cpu

    if not cpu.is_usable():
        pytest.skip("this processor uses the reference kernels")
    return cpu
