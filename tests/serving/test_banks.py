"""Frozen tables that run together, and servers that take new weights."""

import copy
import pickle
import shutil
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.quantization import quantize_
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.fx import symbolic_trace

import lowprec
from lowprec import EmbeddingDict, ZCHEmbedding, ZCHEmbeddingBag, freeze
from lowprec.torchrec import ZCHEmbeddingBagCollection
from tests.serving.support import KNOWN, STRANGERS, bags, converted, filled, nbytes
from tests.serving.test_exporting import QUICKLY

pytestmark = pytest.mark.filterwarnings("ignore")

SAVED = Path(__file__).parents[1] / "saved"
IDS = torch.cat([KNOWN, STRANGERS])


class Counted(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def collection(counts, widths=(8,), **options):
    configs = [EmbeddingBagConfig(50, widths[n % len(widths)], f"t{n}") for n in range(len(counts))]
    live = ZCHEmbeddingBagCollection(configs, **options)
    for table, count in zip(live.embedding_bags.values(), counts, strict=True):
        filled(table, KNOWN[:count])
    return live.eval()


def features(count, lengths=(2, 0, 3)):
    ids, offsets, _ = bags(list(lengths) * count)
    return KeyedJaggedTensor([f"t{n}" for n in reversed(range(count))], ids, lengths=offsets.diff())


@pytest.mark.parametrize("kind", ["collection", "dict"])
def test_the_number_of_ops_does_not_grow_with_the_tables(kind):
    def ops(count):
        live, request = collection([9] * count, widths=(8, 4)), features(count)
        if kind == "dict":
            live, request = (
                EmbeddingDict(live.embedding_bags),
                dict.fromkeys(live.embedding_bags, bags([2, 3])[:2]),
            )
        frozen = freeze(live, dtype=torch.int8)
        with Counted() as counted:
            frozen(request)
        return counted.count

    assert ops(4) == ops(30)


@pytest.mark.parametrize("on_miss", ["zeros", "fallback"])
@pytest.mark.parametrize("capacity", [None, 40])
def test_each_table_of_a_bank_has_only_its_own_ids(on_miss, capacity):
    live = collection([0, 37, 1, 0, 5, 20, 0], widths=(8, 8, 4), on_miss=on_miss, padding_idx={"t1": 0})
    frozen, request = freeze(live, capacity=capacity), features(7, [9, 0, 30])
    assert_close(frozen(request).values(), live(request).values())
    for name, table in live.embedding_bags.items():
        own = frozen.embedding_bags[name]
        assert torch.equal(own.contains(IDS), table.contains(IDS)) and own.num_ids == table.num_ids
        assert_close(
            own.topk(torch.ones(own.embedding_dim), own.num_ids),
            table.topk(torch.ones(own.embedding_dim), own.num_ids),
        )


def assorted_dict():
    tables = {
        name: filled(ZCHEmbeddingBag(50, 4, mode="sum", include_last_offset=name in "de"))
        for name in "abcdefg"
    }
    tables |= {name: filled(ZCHEmbedding(50, 4, padding_idx=0, on_miss="fallback")) for name in "hi"}
    tables |= {name: converted(nn.Embedding(rows, 4)) for name, rows in [("j", 3), ("k", 9)]}
    return EmbeddingDict(tables | {"plain": nn.Embedding(9, 4)}).eval()


def dict_request(lengths):
    (ids, offsets, weights), grid = bags(lengths), bags([6])[0].view(2, 3)
    request = {"a": (ids, offsets[:-1]), "b": (IDS, torch.tensor([0, 7])), "c": (ids, offsets[:-1], weights)}
    request |= {"d": (ids, offsets), "e": (IDS[:3], torch.tensor([0, 3])), "f": grid, "g": grid.T}
    return request | {"h": grid, "i": IDS, "j": ids % 3, "k": grid % 9, "plain": grid % 9}


def test_a_frozen_dict_gives_the_live_ones_outputs_and_errors():
    live = assorted_dict()
    frozen = freeze(live)
    for lengths in ([3, 0, 2], [0], []):
        assert_close(frozen(request := dict_request(lengths)), live(request))
    for change, error in [
        ({"a": (IDS, torch.tensor([1, 2]))}, ValueError),
        ({"a": (IDS[:2], torch.tensor([0, 3]))}, ValueError),
        ({"d": (IDS, torch.tensor([0, 2]))}, ValueError),
        ({"j": torch.tensor([3])}, IndexError),
        ({"z": IDS}, KeyError),
    ]:
        with pytest.raises(error):
            frozen(request | change)


def test_a_frozen_dict_exports_at_any_size():
    class Server(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = freeze(assorted_dict(), dtype=torch.int8)

        def forward(self, ids, offsets):
            return self.tables({"a": (ids, offsets), "b": (ids + 1, offsets), "h": ids, "i": offsets})

    model, (ids, offsets, _), (other, theirs, _) = Server(), bags([3, 0, 2]), bags([7, 1, 1, 9])
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    for strict in (False, True):
        program = torch.export.export(model, (ids, offsets[:-1]), dynamic_shapes=sizes, strict=strict)
        assert_close(program.module()(other, theirs[:-1]), model(other, theirs[:-1]))


class Recommender(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.tables, self.films = collection(counts), filled(ZCHEmbedding(50, 8), KNOWN[: 3 + counts[0]])
        self.top = nn.Linear(8 * len(counts), 8, bias=False)
        nn.init.eye_(self.top.weight)

    def forward(self, ids, lengths):
        pooled = self.tables(KeyedJaggedTensor(["t0", "t1"], ids, lengths=lengths)).values()
        return self.films.topk(self.top(pooled) + 1, 2)


REQUEST = torch.cat([IDS, IDS]), torch.tensor([20, len(IDS) - 20] * 2)


def versions(**options):
    return [freeze(Recommender(counts), dtype=torch.int8, **options) for counts in ([3, 9], [30, 0], [9, 3])]


def test_exported_workers_take_each_later_freeze_of_the_same_capacity(tmp_path):
    import onnxruntime

    first, *later = versions(capacity=40)
    program = torch.export.export(first, REQUEST)
    torch.onnx.export(first, REQUEST, tmp_path / "model.onnx", verbose=False)
    worker = program.module()
    for frozen in later:
        worker.load_state_dict(frozen.state_dict(), assign=True)
        assert_close(worker(*REQUEST), frozen(*REQUEST))
        options = onnxruntime.SessionOptions()
        values = {
            k: onnxruntime.OrtValue.ortvalue_from_numpy(v.numpy()) for k, v in frozen.state_dict().items()
        }
        for name, value in values.items():
            options.add_initializer(name, value)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
        found = session.run(None, {"ids": REQUEST[0].numpy(), "lengths": REQUEST[1].numpy()})
        assert_close(tuple(map(torch.from_numpy, found)), frozen(*REQUEST), atol=1e-4, rtol=1e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_worker_takes_a_freeze_of_its_shapes_and_refuses_any_other(tmp_path):
    first, *later = versions(capacity=40)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(first, REQUEST), package_path=str(tmp_path / "m.pt2"), inductor_configs=QUICKLY
    )
    worker = torch._inductor.aoti_load_package(path)

    def answer(frozen):
        given = dict(frozen.named_buffers()) | dict(frozen.named_parameters())
        own = {name: value for name, value in given.items() if name in worker.get_constant_fqns()}
        worker.load_constants(own, check_full_update=True, user_managed=True)
        return tuple(worker(*REQUEST))

    for frozen in later:
        assert_close(answer(frozen), frozen(*REQUEST), atol=1e-4, rtol=1e-5)
    for frozen in (versions()[0], versions(capacity=50)[0]):
        with pytest.raises(RuntimeError):
            answer(frozen)


def test_a_freeze_that_does_not_fit_names_the_capacity_that_would():
    with pytest.raises(ValueError, match="t1 holds 9 ids but capacity is 8; pass capacity >= 9"):
        freeze(collection([3, 9]), capacity={"t1": 8})


@pytest.mark.parametrize("assign", [True, False])
def test_a_request_during_a_load_gets_one_version_of_the_whole_model(assign):
    models = versions()
    worker, right, found = copy.deepcopy(models[0]), [model(*REQUEST) for model in models], []
    thread = threading.Thread(target=lambda: found.extend(worker(*REQUEST) for _ in range(150)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        while thread.is_alive():
            for model in models:
                worker.load_state_dict(model.state_dict(), assign=assign)
    finally:
        sys.setswitchinterval(interval)
    assert len(found) == 150
    assert all(any(all(map(torch.equal, answer, each)) for each in right) for answer in found)


def test_a_failed_load_or_request_blocks_nothing():
    frozen = pickle.loads(pickle.dumps(versions()[0]))
    with pytest.raises(RuntimeError, match="Missing key"):
        frozen.load_state_dict({})
    with pytest.raises(ValueError, match="add up"):
        frozen(IDS, torch.tensor([1, 1]))
    (
        thread := threading.Thread(target=frozen.load_state_dict, args=[frozen.state_dict()], daemon=True)
    ).start()
    thread.join(60)
    assert not thread.is_alive()


def unlike_versions():
    old, new, _ = versions()
    new.top.weight.mul_(-2)
    return old, new


@pytest.mark.parametrize("assign", [True, False])
@pytest.mark.parametrize("lost", ["films.bank.ids", "top.weight"])
def test_a_refused_load_changes_nothing(lost, assign):
    worker, new = unlike_versions()
    before, state = copy.deepcopy(worker.state_dict()), new.state_dict()
    answer = worker(*REQUEST)
    with pytest.raises((ValueError, RuntimeError), match=lost.partition(".")[0]):
        worker.load_state_dict({key: state[key] for key in state if key != lost}, assign=assign)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        worker.load_state_dict(state | {"other": torch.zeros(1)}, assign=assign)
    assert_close(worker.state_dict(), before, rtol=0, atol=0)
    assert_close(worker(*REQUEST), answer, rtol=0, atol=0)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("has_parent", [False, True])
def test_a_folder_resizes_a_frozen_model(tmp_path, strict, has_parent):
    worker, new = unlike_versions()
    whole = nn.Sequential if has_parent else lambda model: model
    lowprec.save(tmp_path / "new", whole(new))
    assert not any(lowprec.compare(tmp_path / "new", whole(worker)))
    lowprec.load(tmp_path / "new", whole(worker), strict=strict)
    shutil.rmtree(tmp_path / "new")
    assert_close(worker.state_dict(), new.state_dict(), rtol=0, atol=0)
    assert_close(worker(*REQUEST), new(*REQUEST), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [True, False])
def test_a_folder_of_another_precision_changes_nothing_in_a_frozen_model(tmp_path, strict):
    new, worker = unlike_versions()[1], freeze(Recommender([3, 9]), dtype={"films": torch.bfloat16})
    before = copy.deepcopy(worker.state_dict())
    lowprec.save(tmp_path / "new", new)
    with pytest.raises(ValueError, match=r"cannot load .*freeze the model with"):
        lowprec.load(tmp_path / "new", worker, strict=strict)
    assert_close(worker.state_dict(), before, rtol=0, atol=0)


def test_a_folder_loads_into_a_frozen_table_and_its_tied_layer(tmp_path):
    first, second, ids = freeze(tied()), freeze(tied()), torch.tensor([5])
    lowprec.save(tmp_path / "whole", first)
    lowprec.load(tmp_path / "whole", second)
    assert torch.equal(second(ids), first(ids))
    lowprec.save(tmp_path / "lone", freeze(live := filled(ZCHEmbedding(50, 8), KNOWN)))
    lowprec.load(tmp_path / "lone", lone := freeze(ZCHEmbedding(50, 8)))
    assert torch.equal(lone(IDS), live.eval()(IDS))


def test_a_hook_may_warm_the_model_up_after_a_load():
    (worker, new), found = unlike_versions(), []
    worker.register_load_state_dict_post_hook(lambda model, _: found.append(model(*REQUEST)))
    (thread := threading.Thread(target=worker.load_state_dict, args=[new.state_dict()], daemon=True)).start()
    thread.join(60)
    assert_close(found, [new(*REQUEST)])


def test_each_table_may_have_its_own_dtype():
    frozen = freeze(Recommender([3, 9]), dtype={"t1": torch.int8, "tables.embedding_bags.t0": torch.float16})
    tables = *frozen.tables.embedding_bags.values(), frozen.films
    assert [table.bank.stored.dtype for table in tables] == [torch.float16, torch.uint8, torch.bfloat16]
    with pytest.raises(ValueError, match=r"dtype names \['film'\]"):
        freeze(Recommender([3, 9]), dtype={"film": torch.int8})


def test_a_frozen_table_keeps_its_attributes_and_its_padding():
    live = filled(ZCHEmbeddingBag(50, 4, padding_idx=7, on_miss="error"))
    live.scale = 3
    frozen, ids = freeze(live), torch.tensor([[7, 1, 7]])
    for name in ("padding_idx", "capacity", "embedding_dim", "mode", "on_miss", "sparse", "scale"):
        assert getattr(frozen, name) == getattr(live, name)
    assert (frozen.weight.shape, frozen.weight.device) == (live.weight.shape, live.weight.device)
    assert_close(frozen(ids, insert=False), live(ids))
    assert live.contains(frozen.sample(99)).all()
    stock = freeze(converted(nn.Embedding(9, 4, padding_idx=-1, max_norm=2.0)))
    assert (stock.padding_idx, stock.num_embeddings, stock.max_norm) == (8, 9, 2.0)


def tied():
    model = nn.Sequential(nn.Embedding(20_000, 64), nn.Linear(64, 20_000))
    model[1].weight = model[0].weight
    quantize_(model, lowprec.stochastic_rounding_config(torch.int8))
    return model


def test_a_tied_output_layer_reads_the_tables_rows_through_every_route(tmp_path):
    live, ids = tied(), torch.tensor([[1, 19_999]])
    frozen, worker = freeze(live), freeze(tied())
    assert nbytes(frozen) == pytest.approx(20_000 * (72 + 4), rel=0.001)
    safetensors.torch.save_file(frozen.state_dict(), tmp_path / "weights")
    worker.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    routes = torch.jit.script(worker), torch.export.export(worker, (ids,)).module(), symbolic_trace(worker)
    for model in (frozen, worker, *routes):
        assert_close(model(ids), live(ids), atol=1e-4, rtol=1e-5)


def test_torchrecs_tracer_and_then_torchscript_take_a_frozen_model():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.lone = collection([9, 20, 3], widths=(8, 4)), filled(ZCHEmbeddingBag(50, 4))

        def forward(self, features: KeyedJaggedTensor, ids: torch.Tensor):
            return self.tables(features).values(), self.lone(ids)

    live, request = Model(), (features(3), IDS[None])
    assert_close(torch.jit.script(symbolic_trace(freeze(live)))(*request), live(*request))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int4], ids=str)
def test_many_ids_are_pooled_in_pieces_as_they_would_be_at_once(dtype):
    live = filled(ZCHEmbeddingBag(50, 70, mode="sum", dtype=dtype))
    ids, offsets, weights = bags([0, 0, 40_000, *[7] * 5000, 0])
    assert_close(
        freeze(live)(ids, offsets[:-1], weights), live(ids, offsets[:-1], weights), atol=0.02, rtol=1e-4
    )


@pytest.mark.parametrize("version", [2, 3])
def test_the_saved_example_of_a_whole_model_opens(version):
    """Synthetic. The model has a collection of three kinds of table, and a tied output layer."""
    saved = torch.load(SAVED / f"frozen_model_{version}.pt")
    head = nn.Sequential(converted(nn.Embedding(5, 4)), nn.Linear(4, 5))
    head[1].weight = head[0].weight
    frozen = freeze(nn.ModuleList([collection([0] * 4, (4, 4, 4, 2), on_miss={"t1": "fallback"}), head]))
    frozen.load_state_dict(saved["state"])
    request = KeyedJaggedTensor(
        ["t0", "t1", "t2", "t3"], IDS.repeat(4), lengths=torch.ones(4 * len(IDS)).long()
    )
    assert_close([frozen[0](request).values(), frozen[1](torch.arange(5))], saved["outputs"])


def named(names, seed=0):
    return freeze(EmbeddingDict({n: filled(ZCHEmbedding(50, 4, seed=seed)) for n in names}), capacity=40)


def test_tables_load_by_name_whatever_their_order():
    saved, worker = named("abc"), named("cba")
    worker.load_state_dict(saved.state_dict())
    assert_close(worker(dict.fromkeys("abc", IDS)), saved(dict.fromkeys("abc", IDS)))
    with pytest.raises(ValueError, match="other tables than"):
        worker.load_state_dict(named("abz").state_dict())
    with pytest.raises(RuntimeError, match="load its whole collection"):
        worker["b"].load_state_dict(saved["b"].state_dict())


def test_a_part_of_a_model_saves_and_loads_the_rows_that_it_reads():
    first, second, ids = freeze(tied()), freeze(tied()), torch.tensor([5])
    with pytest.raises(RuntimeError, match="Missing key"):
        second[1].load_state_dict({"bias": first[1].bias})
    second[1].load_state_dict(first[1].state_dict())
    assert torch.equal(second(ids), first(ids))


def test_an_exported_graph_refuses_other_tables_of_the_same_shapes():
    def frozen(width, dtype):
        return freeze(filled(ZCHEmbedding(50, width)), dtype=dtype)

    worker = torch.export.export(frozen(8, torch.int8), (IDS,)).module()
    worker.load_state_dict(frozen(16, torch.int4).state_dict())
    with pytest.raises((RuntimeError, IndexError)):
        worker(IDS)


def test_a_replaced_table_is_read():
    frozen, other, request = freeze(collection([9, 9])), collection([30, 30]), features(2)
    frozen.embedding_bags["t1"] = freeze(other).embedding_bags["t1"]
    for model in (frozen, torch.jit.script(frozen)):
        assert_close(model(request)["t1"], other(request)["t1"])


def test_scripted_and_traced_models_take_new_weights_and_leave_the_original_alone():
    (first, second), ids = (freeze(tied()) for _ in range(2)), torch.tensor([5])
    keys, scripted = list(first.state_dict()), torch.jit.script(first)
    scripted.load_state_dict(torch.jit.script(second).state_dict(), assign=True)
    for model in (scripted, torch.jit.freeze(scripted), torch.jit.trace(second, ids)):
        assert_close(model(ids), second(ids))
    assert list(first.state_dict()) == keys
    tables = named("ab")
    assert_close(torch.jit.script(tables)({"b": IDS}), tables({"b": IDS}))


def test_each_table_of_a_dict_keeps_its_output_dtype_and_loads_from_the_meta_device():
    live = EmbeddingDict({"a": converted(nn.Embedding(9, 8)).bfloat16(), "b": converted(nn.Embedding(9, 8))})
    worker, request = freeze(live).to("meta").to_empty(device="cpu"), dict.fromkeys("ab", torch.arange(9))
    worker.load_state_dict(freeze(live).state_dict())
    assert_close(worker(request), live(request))


def test_a_capacity_that_is_too_small_is_refused_with_one_that_does_for_every_table():
    tables = EmbeddingDict({name: ZCHEmbedding(64, 8) for name in "ab"})
    tables({"a": torch.arange(10), "b": torch.arange(50)})
    with pytest.raises(ValueError, match="capacity >= 50"):
        freeze(tables, capacity=5)


def test_a_shared_table_takes_its_dtype_under_any_of_its_names():
    model = nn.ModuleDict(dict.fromkeys(["query", "doc"], filled(ZCHEmbedding(64, 64), KNOWN)))
    assert nbytes(freeze(model, dtype={"query": torch.int8})) == nbytes(freeze(model, dtype=torch.int8))
    with pytest.raises(ValueError, match="are one table"):
        freeze(model, dtype={"query": torch.int8, "doc": torch.int4})


def test_a_freeze_with_another_padding_id_is_refused():
    first, second = (freeze(ZCHEmbedding(64, 8, padding_idx=pad)) for pad in (0, None))
    with pytest.raises(ValueError, match="padding"):
        first.load_state_dict(second.state_dict())
