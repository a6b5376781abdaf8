import pytest

from tests.torchrec.processes import Pool


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("stores"))
    yield pool
    pool.close()
