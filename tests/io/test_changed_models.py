"""Checkpoints and deltas between models that differ in ties, names, precisions or how they were built."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing import assert_close
from torchao.quantization import quantize_

import lowprec
from lowprec import DeltaLog, ZCHEmbedding, apply_delta
from tests.io.support import Model, answers, train
from tests.zch.support import ints
from tests.zch.support import train as train_table


def converted(module):
    quantize_(module, lowprec.stochastic_rounding_config())
    return module


def under(names, table, lr=0.1):
    model = nn.ModuleDict(dict.fromkeys(names, table))
    return model, torch.optim.Adagrad(model.parameters(), lr=lr)


@pytest.mark.filterwarnings("ignore:the (checkpoint|model)")
@pytest.mark.parametrize("make", [lambda: ZCHEmbedding(10, 4), lambda: converted(nn.Embedding(10, 4))])
@pytest.mark.parametrize("names", ["b", "ba", "cab", "cb"])
def test_a_shared_table_resumes_under_any_of_its_names(make, names, tmp_path):
    (model, optimizer), (other, resumed) = under("ab", make()), under(names, make(), lr=5)
    train_table(model.b, optimizer, ints(1, 2))
    lowprec.save(tmp_path, model, optimizer)
    lowprec.load(tmp_path, other, resumed, strict=names == "ba")
    for each, own in ((model, optimizer), (other, resumed)):
        train_table(each.b, own, ints(2, 3))
    assert torch.equal(other.b(ints(1, 2, 3)), model.b(ints(1, 2, 3)))


def test_a_log_that_resumes_under_another_name_still_erases_ids(tmp_path):
    model, server = (under("ab", ZCHEmbedding(10, 4))[0] for _ in range(2))
    model.a(ints(1, 2))
    apply_delta(server, (log := DeltaLog(model)).next())
    model.a.remove(ints(1))
    lowprec.save(tmp_path, model, log=log)
    model = under("ba", ZCHEmbedding(10, 4))[0]
    lowprec.load(tmp_path, model, log=(log := DeltaLog(model)))
    apply_delta(server, log.next())
    assert server.a.export_rows()[0].tolist() == [2]


def test_an_id_that_has_become_the_padding_is_erased_from_servers(tmp_path):
    table, server, padded = ZCHEmbedding(10, 4), ZCHEmbedding(10, 4), ZCHEmbedding(10, 4, padding_idx=0)
    table(ints(0, 1))
    apply_delta(server, (log := DeltaLog(table)).next())
    lowprec.save(tmp_path, table, log=log)
    lowprec.load(tmp_path, padded, log=(log := DeltaLog(padded)))
    apply_delta(server, log.next())
    assert server.export_rows()[0].tolist() == [1]


def with_head(is_tied):
    model = nn.ModuleDict({"films": nn.Embedding(5, 4), "head": nn.Linear(4, 5, bias=False)})
    model.head.weight = model.films.weight if is_tied else model.head.weight
    return model


@pytest.mark.parametrize(
    ("build", "build_server", "message"),
    [
        (lambda: with_head(True), lambda: with_head(False), r"nothing for this copy's head\.weight"),
        (lambda: with_head(False), lambda: with_head(True), r"films\.weight is tied"),
        (lambda: Model(["a"]), lambda: Model(seed=1), r"nothing for this copy's tables\.b"),
    ],
)
def test_a_delta_that_would_leave_a_part_of_the_server_wrong_is_refused(build, build_server, message):
    server = build_server()
    before = [weight + 0 for weight in server.parameters()]
    with pytest.raises(ValueError, match=message):
        apply_delta(server, DeltaLog(build()).next())
    assert all(map(torch.equal, before, server.parameters()))


def test_a_server_that_was_built_for_inference_takes_checkpoints_and_deltas(tmp_path):
    model = Model()
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.01), DeltaLog(model)
    with torch.inference_mode():
        server, late = Model(seed=1), Model(seed=2)
    apply_delta(server, log.next())
    lowprec.save(tmp_path, model, log=log)
    lowprec.load(tmp_path, late)
    train(model, optimizer, 0)
    delta = log.next()
    for each in (server, late):
        apply_delta(each, delta)
        assert answers(each) == answers(model)


def test_a_sparse_buffer_is_saved_and_sent(tmp_path):
    model, loaded, server = (nn.Sequential(ZCHEmbedding(2, 2)) for _ in range(3))
    for scale, each in enumerate((model, loaded, server), 1):
        each.register_buffer("graph", (scale * torch.eye(3)).to_sparse())
    lowprec.save(tmp_path, model)
    lowprec.load(tmp_path, loaded)
    frozen = lowprec.freeze(server, checkpoint=tmp_path)
    apply_delta(server, DeltaLog(model).next())
    assert all(torch.equal(each.graph.to_dense(), torch.eye(3)) for each in (loaded, frozen, server))


def small(make, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(converted(nn.Embedding(10, 4)), nn.Linear(4, 1)).to(dtype)
    return model, make(model.parameters())


def step(model, optimizer):
    optimizer.zero_grad()
    model(ints(1, 2)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("make", [torch.optim.Adagrad, torch.optim.Adam, lowprec.optim.Adam])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)], ids=str)
def test_state_takes_the_precision_that_the_new_optimizer_would_give_it(make, dtypes, tmp_path):
    old, new, fresh = small(make, dtypes[0]), small(make, dtypes[1]), small(make, dtypes[1])
    step(*old)
    lowprec.save(tmp_path, *old)
    lowprec.load(tmp_path, *new)
    for each in (new, fresh):
        step(*each)

    def forms(optimizer):
        states = [optimizer.state[weight] for weight in optimizer.param_groups[0]["params"]]
        return [{name: (type(x), getattr(x, "dtype", None)) for name, x in own.items()} for own in states]

    assert forms(new[1]) == forms(fresh[1])


def test_state_dtype_is_the_loading_optimizers_choice(tmp_path):
    table, other = ZCHEmbedding(10, 4), ZCHEmbedding(10, 4)
    optimizer = lowprec.optim.Adam(table.parameters())
    narrow = lowprec.optim.Adam(other.parameters(), state_dtype=torch.bfloat16)
    train_table(table, optimizer, ints(1))
    lowprec.save(tmp_path, table, optimizer)
    lowprec.load(tmp_path, other, narrow)
    assert_close(narrow.state[other.weight]["exp_avg"], optimizer.state[table.weight]["exp_avg"].bfloat16())


@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.Adagrad])
def test_torchs_optimizers_resume_and_grow_a_table_of_huge_capacity(make, tmp_path):
    table, fresh, used, grown = (ZCHEmbedding(n, 64, seed=0) for n in (*[2_000_000_000] * 3, 10))
    optimizers = {each: make(each.parameters()) for each in (table, fresh, used, grown)}
    for each, ids in ((table, ints(1, 2)), (grown, ints(1, 2)), (used, ints(5, 6, 7))):
        train_table(each, optimizers[each], ids)
    lowprec.save(tmp_path, table, optimizers[table])
    for each in (fresh, used):
        lowprec.load(tmp_path, each, optimizers[each])
    grown.grow(2_000_000_000, optimizers[grown])
    for each, optimizer in optimizers.items():
        train_table(each, optimizer, ints(2, 3))
    assert all(torch.equal(each.export_rows()[1], table.export_rows()[1]) for each in (fresh, used, grown))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("library", [torch.optim, lowprec.optim], ids=["torch", "lowprec"])
@pytest.mark.parametrize("kind", ["Adam", "Adagrad"])
@pytest.mark.parametrize(
    "make", [lambda: nn.Embedding(10, 4), lambda: ZCHEmbedding(20, 4, dtype=torch.float32)]
)
def test_a_stock_models_optimizer_state_comes_along_from_dcp(library, kind, make, tmp_path):
    stock = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
    model = nn.Sequential(make(), copy.deepcopy(stock[1]))
    theirs, ours = getattr(torch.optim, kind)(stock.parameters()), getattr(library, kind)(model.parameters())
    step(stock, theirs)
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(stock, theirs), strict=True)), checkpoint_id=tmp_path
    )
    lowprec.load(tmp_path, model, ours)
    step(stock, theirs)
    step(model, ours)
    assert_close(model(ints(1, 2, 3)), stock(ints(1, 2, 3)))
