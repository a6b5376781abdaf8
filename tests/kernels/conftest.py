import pytest

from lowprec.kernels import ops, reference
from lowprec.kernels.devices import backend_of


@pytest.fixture
def backend(device):
    """The kernels of the device under test."""
    kernels = ops.load(backend_of(device))
    if kernels is reference:
        pytest.skip("this device uses the reference kernels")
    return kernels


@pytest.fixture(scope="session")
def cpu():
    """The Numba back end."""
    from lowprec.kernels import cpu

    return cpu
