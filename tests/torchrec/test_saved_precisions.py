import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torchao.quantization import quantize_
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan
from torchrec.distributed.types import ShardingPlan

import lowprec
from lowprec.torchrec import load, save, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import ones
from tests.zch.support import peak_of


def build(dtype, rows=50, width=8, device=None):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(rows, width, "a")], device=device)
    model = nn.ModuleDict({"head": nn.Linear(1, 1), "tables": tables})
    if dtype != torch.float32:
        quantize_(model, lowprec.stochastic_rounding_config(dtype))
    return model


def rows_of(model, ids=range(50)):
    return getattr(model, "module", model).tables(ones(a=ids))["a"].detach()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory in other ways")
@pytest.mark.parametrize("packed_one", ["saved", "own"])
def test_a_table_is_converted_without_a_second_copy(tmp_path, packed_one):
    rows, width = 40_000, 1024
    models = {"saved": build(torch.float32, rows, width)}
    models["own"] = copy.deepcopy(models["saved"])
    quantize_(models[packed_one], lowprec.stochastic_rounding_config(torch.int8))
    expected = rows_of(models[packed_one], range(0, rows, 97))
    save(tmp_path, models["saved"])
    nn.init.zeros_(models["own"].tables.embedding_bags["a"].weight)
    assert peak_of(partial(load, tmp_path, models["own"])) < 0.3 * rows * width * 4
    assert torch.equal(rows_of(models["own"], range(0, rows, 97)), expected)


@on_ranks(2)
@pytest.mark.parametrize(("saved", "own"), [(torch.int8, torch.int4), (torch.int4, torch.float16)], ids=str)
def test_shards_convert_their_rows_as_load_state_dict_would(tmp_path, saved, own):
    source, expected = build(saved, width=7), build(own, width=7)
    expected.load_state_dict(source.state_dict())
    save(tmp_path, shard(source))
    load(tmp_path, model := shard(build(own, width=7)))
    assert torch.equal(rows_of(model), rows_of(expected))


@on_ranks(2)
@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_a_value_that_would_overflow_is_refused_on_every_rank_and_nothing_changes(tmp_path, saved):
    source = build(saved)
    source.tables.embedding_bags["a"].weight.data[49] = 1e6
    save(tmp_path, shard(source))
    for model in (build(torch.float16), shard(build(torch.float16))):
        head = getattr(model, "module", model).head.weight
        before = rows_of(model), head.clone()
        with pytest.raises(ValueError, match=r"a\.weight holds .* would overflow in float16"):
            load(tmp_path, model)
        assert torch.equal(rows_of(model), before[0]) and torch.equal(head, before[1])


@on_ranks(2)
def test_a_table_that_fbgemm_cut_by_column_is_packed_or_frozen(tmp_path):
    model, sharder = (
        build(torch.float32, width=64, device=torch.device("meta")),
        EmbeddingBagCollectionSharder(),
    )
    plan = construct_module_sharding_plan(
        model.tables, {"a": column_wise([0, 1])}, sharder, device_type="cpu"
    )
    model = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}), sharders=[sharder])
    save(tmp_path, model)
    load(tmp_path, packed := build(torch.int8, width=64))
    torch.testing.assert_close(rows_of(packed), rows_of(model), rtol=0, atol=1e-3)
    assert torch.equal(rows_of(lowprec.freeze(packed, checkpoint=tmp_path)), rows_of(model))
