import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Kernels compile on first use, so no example can have a deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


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
