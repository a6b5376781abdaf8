"""The public names, and what importing them costs."""

import inspect
import subprocess
import sys
from importlib import import_module, resources

import pytest
import torch

import lowprec

NAMES = {
    "lowprec": "stochastic_round stochastic_round_integer SRTensor stochastic_rounding_config "
    "StochasticRoundingConfig is_embedding get_rng_state set_rng_state ZCHEmbedding ZCHEmbeddingBag "
    "init optim zch",
    "lowprec.init": "uniform_ uniform_range",
    "lowprec.zch": "Adaptive LRU LFU TTL MinCount Probability",
    "lowprec.optim": "SGD Adagrad RowwiseAdagrad Adam AdamW",
    "lowprec.torchrec": "ZCHEmbeddingBagCollection ZCHEmbeddingCollection ZCHManagedCollisionModule shard",
}
REQUIRED = inspect.Parameter.empty
TABLE = {
    "capacity": REQUIRED,
    "embedding_dim": REQUIRED,
    "dtype": torch.bfloat16,
    "virtual_size": 2**50,
    "on_miss": "zeros",
    "eviction": None,
    "admission": None,
    "init_range": None,
    "sparse": False,
    "state_dtype": torch.float32,
    "rounding": "stochastic",
    "seed": None,
    "device": None,
}
SIGNATURES = {
    "stochastic_round": {"x": REQUIRED, "dtype": REQUIRED, "seed": None, "out": None},
    "stochastic_round_integer": {"x": REQUIRED, "seed": None},
    "stochastic_rounding_config": {"dtype": torch.bfloat16, "state_dtype": torch.float32, "seed": 0},
    "ZCHEmbedding": TABLE,
    "ZCHEmbeddingBag": TABLE,
}


def test_import_leaves_torchs_state_alone_and_heavy_parts_for_their_first_use():
    script = """
import sys, torch
before = torch.get_rng_state(), torch.get_num_threads()
import lowprec
assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]
print(*{name.partition(".")[0] for name in sys.modules})
lowprec.plan.estimate, lowprec.bench.Settings  # these load on demand
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "lowprec" in loaded
    assert not loaded & {"torchrec", "fbgemm_gpu", "triton", "torchao", "numba", "pyarrow", "matplotlib"}


@pytest.mark.parametrize("name", NAMES)
def test_promised_names_are_exported_and_every_export_is_documented(name):
    if name == "lowprec.torchrec":
        pytest.importorskip("torchrec")
    module = import_module(name)
    assert set(NAMES[name].split()) <= set(module.__all__) <= set(dir(module))
    assert all(getattr(module, export).__doc__ for export in module.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_promised_arguments_keep_their_defaults(name):
    parameters = inspect.signature(getattr(lowprec, name)).parameters
    assert SIGNATURES[name].items() <= {key: value.default for key, value in parameters.items()}.items()


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="stochastic_rounding"):
        _ = lowprec.stochastic_rounding


def test_package_is_marked_as_typed():
    assert (resources.files(lowprec) / "py.typed").is_file()
