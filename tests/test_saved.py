"""Each form that docs/formats.md promises, as a release wrote it. Never write these files again.

They are synthetic. Every weight started at 1, and each lookup had a gradient of 1. Unless a test says
otherwise, there was one step, on the ids -1 and 2**62 or on row 0, with a learning rate of 0.5.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization import quantize_

import lowprec
from lowprec import SRTensor, ZCHEmbedding, zch
from tests.zch.support import held, ints, vectors

SAVED = Path(__file__).with_name("saved")
STEPPED = {-1: [0.5, 0.5], 2**62: [0.5, 0.5]}


def opened(name):
    return torch.load(SAVED / name, weights_only=True)


def first_column(tensor):
    return tensor.to_dense().reshape(len(tensor), -1)[:, 0].tolist()


@pytest.mark.usefixtures("device")
def test_a_tables_file_opens_whole():
    """One step each on ids [-1, -1], [2**62, 2**62] and [7, 7, 8]."""
    table = ZCHEmbedding(4, 2, eviction=zch.LRU(), admission=zch.MinCount(2, counters=64))
    optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), lr=0.5)
    table.load(SAVED / "table_rowwise_adagrad.safetensors", optimizer)
    assert vectors(table) == {-1: [0.5, 0.5], 2**62: [0.5, 0.5], 7: [0.5, 0.5]}
    assert optimizer.state[table.weight]["sum"].tolist() == [4, 4, 4, 0]
    assert table.stats().items() >= {"lookups": 3, "hits": 3, "inserts": 3, "misses": 1}.items()
    table(ints(8, 9, 9))  # the file has one sighting of 8
    assert held(table) == {2**62, 7, 8, 9}


@pytest.mark.usefixtures("device")
def test_a_tables_file_with_a_stock_optimizers_bf16_state_opens():
    table = ZCHEmbedding(3, 2, eviction=zch.LFU(1), state_dtype=torch.bfloat16)
    optimizer = torch.optim.Adagrad(table.parameters())
    table.load(SAVED / "table_bf16_state.safetensors", optimizer)
    assert vectors(table) == STEPPED
    assert optimizer.state[table.weight]["sum"].stored.tolist() == [[1, 1], [1, 1], [0, 0]]
    assert table.state_dict()["eviction_scores"].tolist() == [2, 2, torch.inf]


@pytest.mark.usefixtures("device")
def test_a_tables_file_with_sparse_momentum_opens():
    table = ZCHEmbedding(3, 2, eviction=zch.TTL({"a": 5, "b": 9}), sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), momentum=0.5)
    table.load(SAVED / "table_sparse_momentum.safetensors", optimizer)
    assert vectors(table) == STEPPED
    assert first_column(optimizer.state[table.weight]["momentum_buffer"]) == [1, 1, 0]
    assert table.state_dict()["eviction_times"].tolist() == [0, 1]  # the lookup was of "b"


@pytest.mark.usefixtures("device")
def test_deltas_apply():
    """Between them, id 7 evicted id -1."""
    table = ZCHEmbedding(2, 2).eval()
    table.apply_delta(SAVED / "delta_0.safetensors")
    assert vectors(table) == STEPPED
    table.apply_delta(SAVED / "delta_1.safetensors")
    assert vectors(table) == {7: [1, 1], 2**62: [0.5, 0.5]}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("SGD", {"momentum": 0.5}, {"momentum_buffer": 1}),
        ("Adagrad", {}, {"sum": 1}),
        ("RowwiseAdagrad", {}, {"sum": 1}),
        ("Adam", {"amsgrad": True}, {"exp_avg": 0.5, "exp_avg_sq": 0.25, "max_exp_avg_sq": 0.25}),
        ("AdamW", {}, {"exp_avg": 0.5, "exp_avg_sq": 0.25}),
    ],
)
def test_the_state_dicts_of_a_table_and_a_fused_optimizer_open(name, options, expected):
    """The Adams had betas of 0.5 and 0.75."""
    saved, table = opened("zch_state_dicts.pt"), ZCHEmbedding(3, 2, eviction=zch.LRU())
    optimizer = getattr(lowprec.optim, name)(table.parameters(), **options)
    table.load_state_dict(saved["table"])
    optimizer.load_state_dict(saved[name])
    lowprec.set_rng_state(table, saved["noise"])
    assert vectors(table) == STEPPED
    state, group = optimizer.state[table.weight], optimizer.param_groups[0]
    assert {key: first_column(state[key]) for key in expected} == {k: [v, v, 0] for k, v in expected.items()}
    assert (state["step"], group["lr"], group["sparse_step"]) == (1, 0.5, True)
    assert lowprec.get_rng_state(table)["weight"].tolist() == [5, 0, 1, 0]


@pytest.mark.parametrize(("when", "sums"), [("before", [0, 0]), ("after", [1, 0])])
def test_the_state_dicts_of_a_converted_model_and_a_stock_optimizer_open(when, sums):
    """Before its first step, the optimizer's state dict holds an ``SRTensor``."""
    saved, model = opened("converted_state_dicts.pt"), nn.Embedding(2, 2)
    quantize_(model, lowprec.stochastic_rounding_config(state_dtype=torch.bfloat16))
    optimizer = torch.optim.Adagrad(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved[when])
    lowprec.set_rng_state(model, saved["noise"])
    assert model.weight.stored.tolist() == [[0.5, 0.5], [1, 1]]
    assert first_column(optimizer.state[model.weight]["sum"]) == sums
    assert lowprec.get_rng_state(model)["weight"][0] == 5


def test_pickled_srtensors_open():
    tensor, parameter = opened("srtensors.pt")
    assert repr(tensor) == repr(SRTensor(torch.ones(2).half(), dtype=torch.float64, rounding="nearest"))
    assert isinstance(parameter, SRTensor) and isinstance(parameter, nn.Parameter) and parameter.requires_grad
    assert (parameter.dtype, parameter.stored.dtype) == (torch.float32, torch.bfloat16)
    assert parameter.tolist() == [1, 1]
    assert lowprec.get_rng_state(nn.ParameterList([parameter]))["0"].tolist() == [5, 0, 0, 0]
    assert isinstance(torch.zeros_like(parameter), SRTensor)  # its state_dtype is bf16


def test_the_state_dict_of_a_managed_collision_module_opens():
    torchrec = pytest.importorskip("torchrec")
    module = lowprec.torchrec.ZCHManagedCollisionModule(4, eviction=zch.LRU()).eval()
    module.load_state_dict(opened("managed_collision.pt"))
    ids = torchrec.JaggedTensor(ints(2**62, 7, -1), lengths=ints(3))
    assert module({"a": ids})["a"].values().tolist() == [1, 3, 0]


def test_the_state_dict_of_a_managed_collision_module_keeps_its_sightings():
    """Release 0.3 had seen 7 once."""
    torchrec = pytest.importorskip("torchrec")
    module = lowprec.torchrec.ZCHManagedCollisionModule(4, admission=zch.MinCount(2, counters=64))
    module.load_state_dict(opened("managed_collision_counts.pt"))
    ids = torchrec.JaggedTensor(ints(7, 8), lengths=ints(2))
    assert module({"a": ids})["a"].values().tolist() == [0, 3]


def test_an_adaptive_tables_file_keeps_what_each_row_is_worth():
    """Release 0.2 looked up 2**62 four times and then -1 once, and took no step."""
    table = ZCHEmbedding(2, 2, eviction=zch.Adaptive())
    table.load(SAVED / "table_adaptive.safetensors")
    assert table.metadata(ints(2**62, -1))["uses"].tolist() == [4, 1]
    table(ints(7, 7, 7))
    assert held(table) == {2**62, 7}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(("name", "rows"), [("shortened", [0, 1]), ("listed", [1, 4])])
def test_a_large_tables_file_opens_with_each_id_in_its_row(name, rows):
    """Release 0.2 wrote these from a billion rows. Three more ids had been removed from the second."""
    table = ZCHEmbedding(6, 2, eviction=zch.LRU())
    optimizer = lowprec.optim.RowwiseAdagrad(table.parameters())
    table.load(SAVED / f"table_{name}.safetensors", optimizer)
    assert vectors(table) == STEPPED
    assert table.state_dict()["ids"][rows].tolist() == [-1, 2**62]
    assert optimizer.state[table.weight]["sum"].tolist() == [row in rows for row in range(6)]


def test_a_large_tables_file_with_a_listed_sketch_opens():
    """Release 0.2 wrote it from a billion rows, after two sightings of 7 and one of 8."""
    table = ZCHEmbedding(2, 2, admission=zch.MinCount(2, counters=1000))
    table.load(SAVED / "table_listed_sketch.safetensors")
    assert held(table) == {7}
    table(ints(8, 9))
    assert held(table) == {7, 8}


def test_the_deltas_of_packed_shards_apply():
    """Release 0.2 wrote these bases from two int8 shards, which held the ids 16 to 19."""
    table = ZCHEmbedding(4, 2)
    for shard in range(2):
        table.apply_delta(SAVED / f"shard_{shard}_delta_int8.safetensors")
    assert vectors(table) == {id: [0.5, 0.5] for id in range(16, 20)}


def test_the_noises_step_and_a_capturable_optimizers_state_dict_open():
    """Release 0.2 wrote these. A capturable optimizer sets 2**32 steps of noise aside."""
    saved, model = opened("converted_capturable.pt"), nn.Embedding(2, 2)
    quantize_(model, lowprec.stochastic_rounding_config(seed=5))
    optimizer = lowprec.optim.SGD(model.parameters(), momentum=0.5, capturable=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert lowprec.get_rng_state(model)["weight"][2] == 2**32 - 1
    model(ints(0)).sum().backward()
    optimizer.step()
    assert first_column(model.weight.stored) == [0.5 - 0.5 * 1.5, 1]
    assert optimizer.state[model.weight]["step"] == 2


@pytest.mark.parametrize(("bits", "width"), [(8, 4), (4, 4), (4, 3)])
def test_each_form_of_packed_rows_opens(bits, width):
    """Release 0.2 imported these vectors, and wrote a table, a delta, a state dict and a pickle."""
    expected = torch.tensor([[-1, 0.25, 2, 0.5], [4, 5.25, 7, 6]])[:, :width]
    name, dtype = f"int{bits}_width_{width}", getattr(torch, f"int{bits}")
    tables, model = (
        [ZCHEmbedding(2, width, dtype=each) for each in (dtype, torch.float32)],
        nn.Embedding(2, width),
    )
    tables[0].load(SAVED / f"table_{name}.safetensors")
    tables[1].apply_delta(SAVED / f"delta_{name}.safetensors")
    state, pickled = opened("converted_packed.pt")[name]
    quantize_(model, lowprec.stochastic_rounding_config(dtype))
    model.load_state_dict(state)
    found = [*(table.eval()(ints(-1, 2**62)) for table in tables), model.weight + 0, pickled + 0]
    assert pickled.storage_dtype == dtype and all(torch.equal(found[0], other) for other in found)
    torch.testing.assert_close(found[0], expected, rtol=0, atol=1.501 / (2**bits - 1))


def whole_model():
    """Return what the examples of table 4, delta 4, file 3 and folder 3 were saved from."""
    model = nn.ModuleDict({"zch": ZCHEmbedding(4, 2, eviction=zch.LRU()), "converted": nn.Embedding(2, 2)})
    quantize_(model, lowprec.stochastic_rounding_config())
    return model, lowprec.optim.RowwiseAdagrad(model.parameters(), lr=9.0, sparse_step=True)


def test_a_tables_file_in_format_4_opens():
    model, optimizer = whole_model()
    model.zch.load(SAVED / "table_4.safetensors", optimizer)
    assert vectors(model.zch) == STEPPED
    assert optimizer.state[model.zch.weight]["sum"].tolist() == [1, 1, 0, 0]


def test_a_folder_in_format_3_opens_with_its_log():
    """It was saved between deltas 0 and 1, after the step."""
    model, optimizer = whole_model()
    log = lowprec.DeltaLog(model)
    assert lowprec.load(SAVED / "folder_3", model, optimizer, log=log) == {"day": 1}
    assert vectors(model.zch) == STEPPED
    assert first_column(model.converted.weight.stored) == [0.5, 1]
    assert optimizer.state[model.converted.weight]["sum"].tolist() == [1, 0]
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert log.next()["converted.weight/rows"].tolist() == [0]


@pytest.mark.parametrize("start", ["delta", "folder"])
def test_a_models_deltas_in_format_4_apply(start):
    server, _ = whole_model()
    if start == "delta":
        lowprec.apply_delta(server, SAVED / "model_delta_0.safetensors")
    else:
        lowprec.load(SAVED / "folder_3", server)
    lowprec.apply_delta(server, SAVED / "model_delta_1.safetensors")
    assert vectors(server.zch) == STEPPED
    assert first_column(server.converted.weight.stored) == [0.5, 1]


def test_the_state_of_a_large_table_opens_without_its_unused_rows():
    table = ZCHEmbedding(10**7, 2)
    optimizer = torch.optim.Adagrad(table.parameters())
    optimizer.load_state_dict(opened("paged_state.pt"))
    total = optimizer.state[table.weight]["sum"]
    assert total.shape == (10**7, 2) and first_column(total[:3]) == [1, 1, 0]


def test_a_frozen_model_in_format_2_keeps_its_tied_layer_and_opens_its_narrow_table():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.films, self.head = torch.nn.Embedding(6, 16), torch.nn.Linear(16, 6, bias=False)
            self.head.weight = self.films.weight

        def forward(self, ids):
            return self.head(self.films(ids))

    saved, ids = torch.load(SAVED / "frozen_tied_and_narrow_2.pt"), torch.arange(6)
    tied, narrow = Model(), torch.nn.Sequential(torch.nn.Embedding(6, 8))
    quantize_(tied, lowprec.stochastic_rounding_config())
    quantize_(narrow, lowprec.stochastic_rounding_config(torch.int8))
    first, second = (lowprec.freeze(tied, dtype=torch.int4) for _ in range(2))
    first.load_state_dict(saved["tied"])
    second.load_state_dict(first.state_dict())
    for each in (first, second, torch.jit.script(second)):
        torch.testing.assert_close(each(ids), saved["logits"])
    second.load_state_dict((newer := lowprec.freeze(tied, dtype=torch.int4)).state_dict())
    assert torch.equal(second(ids), newer(ids))
    (narrow := lowprec.freeze(narrow)).load_state_dict(saved["narrow"])
    torch.testing.assert_close(narrow(ids), saved["vectors"], rtol=2**-8, atol=0)
