import pytest


@pytest.fixture(scope="session")
def cpu():
    """The Numba back end."""
    from lowprec.kernels import cpu

    if not cpu.is_usable():
        pytest.skip("this processor uses the reference kernels")
    return cpu
