import importlib
import sys

import pytest
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection

import lowprec
import lowprec.torchrec
from tests.torchrec.samples import bag_configs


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
