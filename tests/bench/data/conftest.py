import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lowprec.bench import read
from lowprec.bench.data import columns
from lowprec.bench.data import text as text_reading


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "data"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return load


@pytest.fixture(params=[False, True], ids=["one block", "many blocks"])
def _any_block_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(text_reading, "_BLOCK_CHARACTERS", 200)
        monkeypatch.setattr(columns, "_LEAST_BYTES", 40)
