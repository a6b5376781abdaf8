import importlib
import subprocess
import sys

import pytest
import torch
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection

import lowprec
import lowprec.torchrec
from tests.torchrec.samples import bag_configs

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    "error", [ModuleNotFoundError("No module named 'torchrec'"), OSError("libcuda.so.1")]
)
def test_without_a_working_torchrec_the_import_says_how_to_get_one(monkeypatch, error):
    class Broken:
        def find_spec(self, name, *_):
            if name == "torchrec":
                raise error

    monkeypatch.delitem(sys.modules, "torchrec")
    monkeypatch.delitem(sys.modules, "lowprec.torchrec")
    monkeypatch.setattr(sys, "meta_path", [Broken(), *sys.meta_path])
    with pytest.raises(ImportError, match=r"pip install 'fbgemm-gpu-cpu==") as caught:
        importlib.import_module("lowprec.torchrec")
    assert str(error) in str(caught.value)


def test_converting_a_torchrec_model_loads_the_guard_against_its_stock_sharder(monkeypatch):
    monkeypatch.setattr(lowprec, "torchrec", sys.modules["lowprec.torchrec"])
    monkeypatch.delitem(sys.modules, "lowprec.torchrec")
    quantize_(
        EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)), lowprec.stochastic_rounding_config()
    )
    assert "lowprec.torchrec" in sys.modules


STAGES = """
import sys, torch, torchrec.optim.clipping
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo

def methods():
    kinds = DistributedModelParallel, EmbeddingShardingInfo
    others = torch.optim.Optimizer.state_dict, torch.amp.GradScaler._unscale_grads_
    return [kind.__init__ for kind in kinds], others

before = methods()
import lowprec.torchrec
assert methods() == before
torch.load(sys.argv[1], weights_only=True)
assert not set(methods()[0]) & set(before[0]) and methods()[1] == before[1]
"""


@pytest.mark.no_gpu
def test_torchrec_is_left_alone_until_a_table_exists_even_one_that_is_unpickled(tmp_path):
    torch.save(lowprec.SRTensor(torch.ones(2, 2).bfloat16()), tmp_path / "weight.pt")
    command = [sys.executable, "-c", STAGES, tmp_path / "weight.pt"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
