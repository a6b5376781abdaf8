"""With every feature in use, lowprec has replaced just the functions that docs/hooks.md lists."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import copy, json, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import accelerate, torchao.quantization, torchrec.inference.modules, torchrec.optim.clipping
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel
from transformers import PreTrainedModel, TorchAoConfig

LIBRARIES = {"torch", "torchao", "torchrec", "fbgemm_gpu", "transformers", "accelerate"}

def identity(value):
    value = getattr(value, "__func__", value)
    if type(value).__name__ != "function":
        return [value]
    cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)[-7:]]
    return [value, value.__code__, *filter(callable, cells)]

def snapshot():
    modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] in LIBRARIES]
    owners = {id(each): each for each in modules if issubclass(type(each), type(sys))}
    for module in list(owners.values()):
        owners |= {id(each): each for each in vars(module).values() if issubclass(type(each), type)}
    return {
        (key, owner.__name__.rpartition(".")[2], name): identity(value)
        for key, owner in owners.items()
        for name, value in list(vars(owner).items())
        if type(value).__name__ in ("function", "classmethod", "staticmethod", "property")
    }, owners

def is_ours(value):
    code = getattr(getattr(value, "fget", None) or getattr(value, "func", value), "__code__", value)
    return "/lowprec/" in getattr(code, "co_filename", "")

(before, owners), kernels = snapshot(), set(torch.library._impls)
import lowprec, lowprec.torchrec
from torch.testing._internal.distributed.fake_pg import FakeStore
from lowprec.distributed.ranks import Ranks
from lowprec.torchrec.sharding.zch_shard import ZCHShard

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
model = nn.Sequential(nn.Embedding(8, 16))
torchao.quantization.quantize_(model, lowprec.stochastic_rounding_config(state_dtype=torch.bfloat16))
fully_shard(copy.deepcopy(model))
for dtype in (torch.float32, torch.int8):
    table = lowprec.ZCHEmbeddingBag(8, 16, dtype=dtype, eviction=lowprec.zch.LRU())
    (table(torch.tensor([[1]])) + model(torch.tensor([1]))).sum().backward()
    torch.optim.Adagrad([*table.parameters(), *model.parameters()]).step()
    AveragedModel(table), table.state_dict()
    torch.export.export(lowprec.freeze(table), (torch.tensor([[1]]),))
ZCHShard(table, [0, 1], Ranks(dist.group.WORLD))
lowprec.torchrec.ZCHManagedCollisionModule(8, torch.device("cpu"))

changed = [
    f"{owner}.{name}"
    for (key, owner, name), parts in snapshot()[0].items()
    if key in owners and parts != before.get((key, owner, name)) and any(map(is_ours, parts))
]
new = [key.split("/") for key in torch.library._impls - kernels]
changed += {f"aten::{name}" for space, name, _ in new if space == "aten"}
print(json.dumps([changed, [each for each in sys.meta_path if "lowprec" in type(each).__module__]]))
"""


def test_the_replaced_functions_are_few_and_listed():
    for name in ("torchrec", "transformers", "accelerate"):
        pytest.importorskip(name)
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    changed, finders = json.loads(run.stdout.splitlines()[-1])
    page = (Path(__file__).parents[1] / "docs" / "hooks.md").read_text()
    listed = [name for row in re.findall(r"(?m)^\| (.*?) \|", page) for name in re.findall("`(.*?)`", row)]
    assert {name.removeprefix("quant_api.") for name in changed} == set(listed)
    assert len(changed) <= 16 and not finders
