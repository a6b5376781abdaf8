"""An ``EmbeddingDict`` gives what its tables would give one by one, bit for bit."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torchao.quantization import quantize_

import lowprec
from lowprec import EmbeddingDict, ZCHEmbedding, ZCHEmbeddingBag
from lowprec.kernels import groups
from lowprec.tables.zch_table import table_of
from lowprec.zch import LFU, LRU, MinCount
from tests.zch.support import assert_same, ints, vectors

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:this ZCH")]


def build():
    torch.manual_seed(0)
    converted = {
        "shop": nn.Embedding(50, 8),
        "tags": nn.EmbeddingBag(50, 4, mode="mean"),
        "padded": nn.Embedding(50, 4, padding_idx=0),
    }
    quantize_(nn.ModuleDict(converted), lowprec.stochastic_rounding_config())
    tables = {
        "user": ZCHEmbedding(20, 8, eviction=LRU(), seed=1),
        "history": ZCHEmbedding(30, 16, dtype=torch.int8, eviction=LFU(), admission=MinCount(2), seed=2),
        "seen": ZCHEmbeddingBag(30, 5, mode="mean", eviction=LRU(), seed=3),
        "rated": ZCHEmbeddingBag(60, 4, mode="sum", include_last_offset=True, seed=4),
        "best": ZCHEmbeddingBag(60, 4, mode="max", seed=5),
        "plain": nn.Embedding(50, 3),
    }
    return EmbeddingDict(tables | converted)


def inputs_of(step):
    torch.manual_seed(step)
    ids = torch.randint(50, (8, 6))
    return {
        "shop": ids[0].int(),
        "user": ids[1],
        "history": ids[2].view(2, 3),
        "seen": (ids[3], ints(0, 0, 4)),
        "rated": (ids[4], ints(0, 1, 6), torch.rand(6)),
        "best": ids[5].view(3, 2),
        "tags": ids[6].view(2, 3),
        "padded": ids[7],
        "plain": ids[0],
    }


def one_by_one(tables, inputs):
    return {name: tables[name](*own if isinstance(own, tuple) else [own]) for name, own in inputs.items()}


def trained(tables, look_up, steps=range(8)):
    optimizer, history = lowprec.optim.RowwiseAdagrad(tables.parameters(), lr=0.1, sparse_step=True), []
    for step in steps:
        optimizer.zero_grad()
        history.append(look_up(tables, inputs_of(step)))
        sum((own - 1).square().sum() for own in history[-1].values()).backward()
        optimizer.step()
    return history, {name: value + 0 for name, value in tables.named_parameters()}


def test_training_gives_the_bits_of_the_tables_one_by_one():
    tables = build()
    together = trained(tables, nn.Module.__call__)
    assert_same(together, trained(build(), one_by_one))
    assert list(together[0][0]) == list(inputs_of(0))
    assert tables["user"].stats()["evictions"]


def test_like_tables_are_read_in_one_call(monkeypatch):
    tables, reads, read = build(), [], groups.read
    monkeypatch.setattr(groups, "read", lambda own, *rest: reads.append(len(own)) or read(own, *rest))
    inputs = inputs_of(0)
    tables({name: inputs[name] for name in ("user", "history", "seen", "shop", "tags")})
    assert sorted(reads) == [2, 3]


def test_a_table_with_two_names_has_one_lookup_for_each():
    def run(look_up):
        table = ZCHEmbedding(4, 4, eviction=LRU(), seed=0)
        outputs = look_up(EmbeddingDict({"a": table, "b": table}), {"a": ints(1, 2), "b": ints(2, 3)})
        (outputs["a"].sum() + 2 * outputs["b"].sum()).backward()
        return outputs, table.weight.grad + 0, table.stats()

    assert_same(run(nn.Module.__call__), run(one_by_one))


def test_a_hook_on_a_table_runs():
    tables = build()
    expected = tables(inputs_of(0))
    for name in ("user", "shop"):
        tables[name].register_forward_hook(lambda _, __, output: output + 1)
    outputs = tables({name: inputs_of(0)[name] for name in ("user", "shop")})
    assert_same(outputs, {name: expected[name] + 1 for name in outputs})


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("nobody", ints(1), KeyError, "no tables called"),
        ("seen", torch.ones(2, 2), TypeError, "table 'seen'"),
        ("seen", (ints(1, 2), ints(0, 5)), ValueError, "table 'seen'"),
    ],
)
@pytest.mark.no_gpu
def test_bad_input_is_named_before_any_table_takes_an_id(name, value, error, message):
    tables = build()
    with pytest.raises(error, match=message):
        tables({"user": ints(1), name: value})
    assert tables["user"].num_ids == 0


def test_it_is_saved_and_copied_as_a_module_dict_is():
    tables, file, inputs = build(), io.BytesIO(), inputs_of(7)
    trained(tables, nn.Module.__call__)
    torch.save(tables, file)
    loaded = build()
    loaded(inputs_of(0))
    loaded.load_state_dict(nn.ModuleDict(tables).state_dict())
    for twin in (loaded, copy.deepcopy(tables), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same(twin.eval()(inputs), tables.eval()(inputs))


@pytest.mark.no_gpu
def test_it_freezes_and_exports():
    tables, inputs = build(), inputs_of(7)
    trained(tables, nn.Module.__call__)
    frozen, expected = lowprec.freeze(tables), tables.eval()(inputs)
    torch.testing.assert_close(frozen(inputs), expected)
    torch.testing.assert_close(torch.export.export(frozen, (inputs,)).module()(inputs), expected)


@pytest.mark.no_gpu
def test_a_compiled_model_gives_the_same_outputs():
    compiled = torch.compile(build(), backend="aot_eager")
    torch.testing.assert_close(compiled(inputs_of(0)), build()(inputs_of(0)))


def pair(kind=ZCHEmbedding, **options):
    return EmbeddingDict({name: kind(4, 4, init_range=(0, 0), eviction=LRU(), **options) for name in "ab"})


def test_a_dropped_output_pins_nothing_past_the_step_and_a_late_backward_pass_trains_no_other_id():
    tables = pair()
    optimizer = lowprec.optim.SGD(tables.parameters(), lr=1, sparse_step=True)
    first, late = (output.sum() for output in tables(dict.fromkeys("ab", ints(1, 2, 3, 4))).values())
    first.backward()
    optimizer.step()
    with torch.no_grad():
        tables({"b": ints(1, 2, 5, 6)})
    late.backward()
    optimizer.step()
    assert {own: vector[0] for own, vector in vectors(tables["b"]).items()} == {1: -1, 2: -1, 5: 0, 6: 0}


def test_each_weighted_output_can_have_a_backward_pass_of_its_own():
    tables = pair(ZCHEmbeddingBag, mode="sum")
    outputs = tables(dict.fromkeys("ab", (ints(1, 2)[None], None, torch.tensor([[2.0, 3.0]]))))
    for name, output in outputs.items():
        output.sum().backward()
        assert tables[name].weight.grad[:, 0].tolist() == [2, 3, 0, 0]


def test_a_frozen_table_and_the_gradient_hooks_of_an_unused_one_stay_out_of_the_graph():
    tables, seen = pair(), []
    tables["c"] = ZCHEmbedding(4, 4).requires_grad_(False)
    tables["b"].weight.register_hook(seen.append)
    outputs = tables(dict.fromkeys("abc", ints(1)))
    outputs["a"].sum().backward()
    assert not outputs["c"].requires_grad and not seen


def test_a_table_that_is_taken_out_is_freed():
    tables = pair()
    with torch.no_grad():
        tables(dict.fromkeys("ab", ints(1)))
    held = weakref.ref(table_of(tables["b"]))
    del tables["b"]
    assert held() is None


def test_shallow_copies_of_one_table_keep_all_their_ids():
    table = ZCHEmbedding(4, 4)
    EmbeddingDict({"a": table, "b": copy.copy(table)})({"a": ints(1, 2), "b": ints(3, 4)})
    assert set(vectors(table)) == {1, 2, 3, 4}


def test_an_optimizer_that_is_met_late_is_reset_though_another_of_the_group_has_stepped():
    tables, state = pair(dtype=torch.float32), None
    first = torch.optim.SGD(tables["a"].parameters())
    for ids in torch.arange(8).view(2, 4):
        second = torch.optim.SGD(tables["b"].parameters(), momentum=0.9)
        second.state = state = second.state if state is None else state
        gc.collect()
        tables.zero_grad()
        sum(output.sum() for output in tables(dict.fromkeys("ab", ids)).values()).backward()
        first.step()
        second.step()
    assert state[tables["b"].weight]["momentum_buffer"].unique().tolist() == [1]


@pytest.mark.no_gpu
def test_the_caller_may_do_anything_with_a_large_gradient_before_the_step():
    tables = EmbeddingDict({"a": ZCHEmbedding(4096, 64, init_range=(0, 0))})
    optimizer = lowprec.optim.SGD(tables.parameters(), lr=1, sparse_step=True)
    view = torch.from_dlpack(gradient := torch.ones(4096, 64))
    tables({"a": torch.arange(4096)})["a"].backward(gradient)
    view.fill_(7)
    gradient.resize_(8192, 64).fill_(9)
    optimizer.step()
    assert tables["a"].export_rows()[1].unique().tolist() == [-1]


@pytest.mark.parametrize("size", [6, 30_000])
@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.no_gpu
def test_clipping_measures_and_scales_the_sum_of_each_row(size, is_read):
    options = {"dtype": torch.float32, "init_range": (0, 0)}
    tables = EmbeddingDict(
        {"a": ZCHEmbedding(size, 20, **options), "b": ZCHEmbeddingBag(size, 64, **options)}
    )
    optimizer = lowprec.optim.SGD(tables.parameters(), lr=1, sparse_step=True)
    outputs = list(tables(dict.fromkeys("ab", torch.randint(size // 2, (size // 3, 3)))).values())
    loss, weights = sum((each * torch.randn_like(each)).sum() for each in outputs), list(tables.parameters())
    dense = [each.to_dense() for each in torch.autograd.grad(loss, weights, retain_graph=True)]
    expected = torch.cat([each.view(-1) for each in dense]).double().norm().float()
    loss.backward()
    torch.testing.assert_close(nn.utils.clip_grad_norm_(weights, 0.5), expected)
    torch.testing.assert_close(
        nn.utils.get_total_norm([each.grad for each in weights]).item(), 0.5, rtol=1e-5, atol=0
    )
    if is_read:
        torch.testing.assert_close(weights[0].grad.to_dense(), dense[0] * 0.5 / expected)
    optimizer.step()
    torch.testing.assert_close(
        [each.data.clone() for each in weights], [each * -0.5 / expected for each in dense]
    )
