"""Collections, shards and their checkpoints in 8 and 4 bits."""

import copy

import pytest
import torch
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, adapt, load, save, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import Model, bag_configs, by_id, examples, jagged, vectors
from tests.torchrec.test_checkpoint import (
    build,
    contents,
    load_and_train,
    load_plainly,
    run,
    train,
    train_and_save,
)

pytestmark = pytest.mark.usefixtures("device")

INT8, INT4 = DataType.INT8, DataType.INT4


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_a_converted_collection_and_its_adaptation_read_the_packed_values(dtype):
    tables, batch = EmbeddingBagCollection(bag_configs(20, DataType.FP32)), jagged(examples(6, 0, range(20)))
    quantize_(tables, lowprec.stochastic_rounding_config(dtype))
    lowprec.dequantize_(plain := copy.deepcopy(tables))
    adapted = adapt(copy.deepcopy(tables), keep_values=True)
    assert torch.equal(
        adapted.embedding_bags["films"].weight.stored, tables.embedding_bags["films"].weight.stored
    )
    for each in (tables, adapted):
        torch.testing.assert_close(vectors(each(batch)), vectors(plain(batch)))
    mixed = adapt(plain, dtype={"films": dtype, "users": torch.bfloat16}, keep_values=False)
    assert [table.weight.storage_dtype for table in mixed.embedding_bags.values()] == [dtype, torch.bfloat16]


@on_ranks(2)
def test_sharding_keeps_every_vector_and_the_packed_size():
    converted = EmbeddingBagCollection(bag_configs(20, DataType.FP32))
    quantize_(converted, lowprec.stochastic_rounding_config(torch.int4))
    batch = jagged(examples(6, 0, range(20)))
    for tables in (ZCHEmbeddingBagCollection(bag_configs(60, INT8)), converted):
        expected, whole = vectors(tables(batch)), tables.embedding_bags["films"]
        sharded = shard(Model(tables)).module.tables
        own = sharded.embedding_bags["films"]
        assert by_id(own, own.weight) == by_id(whole, whole.weight)
        assert own.weight.nbytes == whole.weight.nbytes // len(whole.weight) * len(own.weight)
        torch.testing.assert_close(vectors(sharded(batch)), expected)

    empty = EmbeddingBagCollection(bag_configs(400, DataType.FP32), device=torch.device("meta"))
    quantize_(empty.embedding_bags["films"], lowprec.stochastic_rounding_config(torch.int8))
    quantize_(empty.embedding_bags["users"], lowprec.stochastic_rounding_config(torch.int8))
    weight = shard(Model(empty), "row_wise").module.tables.embedding_bags["films"].weight
    assert weight.storage_dtype == torch.int8 and 0.049 < weight.abs().max() <= 0.05


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("kind", "data_type"), [("zch", INT4), ("converted", INT8)])
def test_a_checkpoint_is_resharded_exactly_and_loads_in_other_precisions(pool, tmp_path, kind, data_type):
    options = {"path": tmp_path, "kind": kind, "optimizer": "rowwise" if kind == "zch" else "momentum"}
    expected, weights = run(pool, 2, train_and_save, data_type=data_type, **options)
    assert run(pool, 3, load_and_train, data_type=data_type, **options) == expected
    assert run(pool, 3, load_plainly, data_type=data_type, **options) == weights
    for size in (0, 2):
        assert run(pool, size, load_and_train, data_type=DataType.FP32, **options) == expected

    options["path"] = tmp_path / "wide"
    expected, _ = run(pool, 2, train_and_save, data_type=DataType.BF16, **options)
    for size in (0, 3):
        found = run(pool, size, load_and_train, data_type=INT8, **options)
        assert found["films"].keys() == expected["films"].keys()
        for id, row in expected["films"].items():
            assert found["films"][id] == pytest.approx(row, abs=(max(row) - min(row)) / 500)


def resumes_exactly(path, kind):
    results = []
    for seed in (0, 5):
        model, optimizer = build(kind, seed=seed, data_type=INT4)
        if seed:
            load(path, model, optimizer)
        else:
            train(model, optimizer, range(2), kind)
            save(path, model, optimizer)
        train(model, optimizer, range(2, 4), kind)
        results.append(contents(model, optimizer))
    return results[0] == results[1]


@pytest.mark.parametrize("kind", ["zch", "converted"])
def test_a_sharded_run_resumes_to_the_bit(pool, tmp_path, kind):
    assert run(pool, 2, resumes_exactly, path=tmp_path / "run", kind=kind)
