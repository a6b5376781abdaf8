import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import lowprec
from lowprec import ZCHEmbedding, ZCHEmbeddingBag, freeze
from tests.serving.support import KNOWN, STRANGERS, bags, converted, filled, narrowed

MODES = ["sum", "mean", "max"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int4]
LENGTHS = [[3, 0, 1, 1, 1, 1, 40, 0], [0, 0], []]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("on_miss", ["zeros", "fallback"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [0, len(KNOWN)])
def test_bags_are_the_live_tables(mode, on_miss, dtype, count):
    live = ZCHEmbeddingBag(50, 6, mode=mode, on_miss=on_miss, dtype=dtype, init_range=(-1, 1))
    frozen = freeze(filled(live, KNOWN[:count]))
    for lengths in LENGTHS:
        ids, offsets, weights = bags(lengths)
        assert_close(frozen(ids, offsets[:-1]), live(ids, offsets[:-1]))
        if mode == "sum":
            assert_close(frozen(ids, offsets[:-1], weights), live(ids, offsets[:-1], weights))
    for ids in (bags([12])[0].view(4, 3), torch.tensor([[0, 1, 2]]).int(), KNOWN[:0].view(2, 0)):
        assert_close(frozen(ids), live(ids))


@pytest.mark.parametrize("on_miss", ["zeros", "fallback"])
def test_a_table_that_has_trained_and_evicted_reads_alike(on_miss):
    live = ZCHEmbedding(30, 4, on_miss=on_miss, eviction=lowprec.zch.TTL({"a": 1, "b": 2}))
    optimizer = lowprec.optim.SGD(live.parameters(), lr=0.5)
    for ids in KNOWN.split(8):
        optimizer.zero_grad()
        live(ids, feature="a").sum().backward()
        optimizer.step()
    frozen, ids = freeze(live), torch.cat([KNOWN, STRANGERS])[None]
    assert live.training and 0 < frozen.num_ids == live.num_ids < 30
    assert torch.equal(frozen(ids, feature="a"), live.eval()(ids))
    assert torch.equal(frozen.contains(ids), live.contains(ids))
    assert torch.equal(frozen(KNOWN[-1]), live(KNOWN[-1]))
    held, vectors = frozen.export_rows()
    assert set(held.tolist()) == set(live.export_rows()[0].tolist()) and torch.equal(vectors, live(held))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 7, 64])
def test_a_narrowed_table_pools_its_nearest_values(mode, dtype, width):
    live = filled(ZCHEmbeddingBag(50, width, mode=mode, dtype=torch.float32, include_last_offset=True))
    frozen = freeze(live, dtype=dtype)
    held, vectors = live.export_rows()
    live.import_rows(held, narrowed(vectors, dtype))
    for lengths in LENGTHS:
        ids, offsets, weights = bags(lengths)
        weights = weights.masked_fill(~live.contains(ids), torch.inf) if mode == "sum" else None
        assert_close(frozen(ids, offsets, weights), live(ids, offsets, weights), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES[3:])
@pytest.mark.parametrize("width", [5, 70])
def test_a_packed_table_keeps_its_bytes_or_is_converted_from_its_values(dtype, width):
    live = filled(ZCHEmbedding(50, width, dtype=dtype))
    frozen = freeze(live)
    assert sorted(frozen.bank.stored[:-1].tolist()) == sorted(live.weight.stored[: len(KNOWN)].tolist())
    for other in DTYPES:
        expected = live(KNOWN).detach()
        assert_close(
            freeze(live, dtype=other)(KNOWN), expected if other == dtype else narrowed(expected, other)
        )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_row_of_nan_spoils_only_the_bags_that_have_it(dtype):
    live = ZCHEmbeddingBag(4, 4, mode="sum").eval()
    live.import_rows(torch.tensor([1, 2]), torch.tensor([[torch.nan] * 4, [1.0] * 4]))
    output = freeze(live, dtype=dtype)(torch.tensor([[1, 2], [2, 3], [4, 5]]))
    assert output[0].isnan().all() and output[1:].tolist() == [[1.0] * 4, [0.0] * 4]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_a_converted_bag_leaves_out_its_padding(mode, padding_idx):
    live = nn.EmbeddingBag(5, 4, mode=mode, padding_idx=padding_idx)
    nn.init.normal_(live.weight)
    ids, offsets, _ = bags([1] * 20 + [0, 9], torch.arange(5))
    assert_close(freeze(converted(live))(ids, offsets[:-1]), live(ids, offsets[:-1]))


def test_a_converted_embedding_keeps_its_padding_row_its_norm_and_its_dtype():
    live = nn.Embedding(9, 16, padding_idx=0, max_norm=4.0)
    nn.init.normal_(live.weight)
    frozen, ids = freeze(converted(live).double()), torch.arange(9).view(3, 3)
    assert_close(frozen(ids), live(ids), rtol=2**-6, atol=0)  # the live table rounds at random
    assert_close(frozen.weight, frozen(ids).view(9, 16))
    assert frozen.bfloat16()(ids).dtype == torch.bfloat16


def test_nested_and_strided_input_is_read_as_the_live_table_reads_it():
    ids, offsets, weights = bags([3, 0, 5])
    nested, nested_weights = (torch.nested.nested_tensor_from_jagged(x, offsets) for x in (ids, weights))
    table, bag = filled(ZCHEmbedding(50, 4)), filled(ZCHEmbeddingBag(50, 4, mode="sum"))
    assert_close(freeze(table)(nested).values(), table(nested).values())
    assert_close(freeze(bag)(nested, None, nested_weights), bag(nested, None, nested_weights))
    frozen = freeze(converted(nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True)), dtype=torch.int8)
    arguments = ids % 9, offsets, weights
    assert_close(frozen(*(each.repeat_interleave(2)[::2] for each in arguments)), frozen(*arguments))


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script], ids=["eager", "scripted"])
@pytest.mark.parametrize("count", [0, 3])
def test_a_miss_can_be_an_error(prepare, count):
    live = filled(ZCHEmbedding(50, 4, on_miss="error"), KNOWN[:count])
    frozen = prepare(freeze(live))
    for ids in (KNOWN[:count], KNOWN[:count].view(torch.uint64)):
        assert torch.equal(frozen(ids), live(ids))
    with pytest.raises((KeyError, torch.jit.Error), match=f"id {KNOWN[count + 2]} is not in the table"):
        frozen(KNOWN[count + 2 :])


IDS = torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((IDS.float(), IDS), TypeError, "int64 or int32"),
        (([0, 1], IDS), TypeError, "got list"),
        ((IDS, IDS.float()), TypeError, "offsets must be an int64"),
        ((IDS,), ValueError, "offsets must be given"),
        ((IDS[None], IDS), ValueError, "offsets must be None"),
        ((IDS[None, None],), ValueError, "1-D or 2-D"),
        ((IDS, torch.tensor([1, 3])), ValueError, "start with 0"),
        ((IDS, torch.tensor([0, 2, 1, 3])), ValueError, "never decrease"),
        ((IDS, torch.tensor([0, 2])), ValueError, "end with the number of ids, 3"),
        ((IDS, torch.tensor([0, 4])), ValueError, "end with the number of ids, 3"),
        ((IDS[:0], IDS[:0]), ValueError, "end with the number of ids, 0"),
        ((IDS[None], None, torch.ones(1, 1)), ValueError, "shape"),
        ((IDS[None], None, IDS[None]), TypeError, "floating-point"),
        ((IDS[None] + 1,), IndexError, "index 3 is out of range"),
        ((IDS[None] - 1,), IndexError, "index -1 is out of range"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    frozen = freeze(converted(nn.EmbeddingBag(3, 4, mode="sum", include_last_offset=True)), dtype=torch.int8)
    with pytest.raises(error, match=message):
        frozen(*arguments)


def test_a_frozen_table_can_be_copied_and_pickled():
    frozen = freeze(filled(ZCHEmbedding(50, 4)), dtype=torch.int8)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert torch.equal(twin(KNOWN), frozen(KNOWN))


@pytest.mark.parametrize("on_miss", ["zeros", "fallback"])
@pytest.mark.parametrize(("place", "assign"), [("meta", True), ("cpu", True), ("cpu", False)])
def test_an_empty_frozen_table_loads_a_state_dict_of_any_size(on_miss, place, assign):
    frozen = freeze(filled(ZCHEmbedding(50, 4, on_miss=on_miss)), dtype=torch.int8)
    empty = freeze(ZCHEmbedding(7, 4, on_miss=on_miss, device=place), dtype=torch.int8)
    empty.load_state_dict(frozen.state_dict(), assign=assign)
    ids = torch.cat([KNOWN, STRANGERS])
    assert torch.equal(empty(ids), frozen(ids))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    live = filled(ZCHEmbedding(50, 4))
    frozen = freeze(live, dtype=torch.int8)
    state, before = freeze(ZCHEmbedding(5, 4), dtype=torch.int8).state_dict(), frozen(KNOWN)
    for saved, message in [
        (live.state_dict(), "not a frozen model's"),
        (freeze(live).state_dict(), "with the tables, widths, dtype and on_miss"),
        (freeze(live, dtype=torch.int4).state_dict(), "with the tables, widths, dtype and on_miss"),
        ({key: value for key, value in state.items() if key != "bank.ids"}, "but this table has"),
        (state | {"bank.stored": frozen.bank.stored}, "different tables"),
        (state | {"bank.frozen_version": torch.tensor(4)}, "upgrade lowprec"),
    ]:
        with pytest.raises(ValueError, match=message):
            frozen.load_state_dict(saved, strict=False)
    assert torch.equal(frozen(KNOWN), before)


@pytest.mark.parametrize(("width", "dtype"), [(4, torch.int8), (7, torch.int4)])
def test_packed_rows_of_the_same_size_in_another_format_are_refused(width, dtype):
    saved = freeze(filled(ZCHEmbedding(50, width)), dtype=dtype).state_dict()
    table = freeze(ZCHEmbedding(50, 8), dtype=torch.int4)
    assert saved["bank.stored"].shape[1] == table.bank.stored.shape[1]
    with pytest.raises(ValueError, match=rf"width and bits \[{width}, .\], but this table's have \[8, 4\]"):
        table.load_state_dict(saved)
    assert table.num_ids == 0


@pytest.mark.parametrize("version", [1, 2])
def test_the_saved_example_opens(version):
    saved = load_file(Path(__file__).parents[1] / "saved" / f"frozen_{version}.safetensors")
    ids, expected = saved.pop("ids"), saved.pop("outputs")
    tables = nn.ModuleList(
        [
            freeze(ZCHEmbedding(1, 4), dtype=torch.int8),
            freeze(ZCHEmbedding(1, 4, on_miss="fallback"), dtype=torch.int4),
        ]
    )
    tables.load_state_dict(saved)
    assert_close(torch.stack([table(ids) for table in tables]), expected)
