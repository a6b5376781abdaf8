"""A gradient, or an optimizer's state, that outlasts a row's id never reaches the next one."""

import copy
from dataclasses import dataclass

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, zch
from lowprec.tables.stamps import Stamps, as_stamp
from tests.zch.support import WIDTH, ints, train, vectors

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:this ZCH")]

OPTIMIZERS = {
    "by rows": lambda p: lowprec.optim.SGD(p, lr=1, sparse_step=True),
    "stock": lambda p: torch.optim.SGD(p, lr=1),
}


def counting_table(capacity, **options):
    return ZCHEmbedding(capacity, WIDTH, init_range=(0, 0), eviction=zch.LRU(), **options)


def firsts(table):
    return {own: vector[0] for own, vector in vectors(table).items()}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("keep", [lambda grad: grad, torch.clone, lambda grad: grad * 1, copy.deepcopy])
def test_a_gradient_that_is_set_aside_keeps_its_rows_and_trains_its_own_ids(keep, kind, sparse):
    table = counting_table(2, sparse=sparse)
    optimizer = OPTIMIZERS[kind](table.parameters())
    table(ints(1)).sum().backward()
    saved = keep(table.weight.grad)
    optimizer.zero_grad()
    (4 * table(ints(2, 3))).sum().backward()
    table.weight.grad = table.weight.grad + saved
    optimizer.step()
    assert firsts(table) == {1: -1, 2: -4}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_gradient_that_is_used_again_skips_the_rows_that_have_changed_hands(kind, sparse):
    table = counting_table(2, sparse=sparse)
    optimizer = OPTIMIZERS[kind](table.parameters())
    table(ints(1, 2)).sum().backward()
    saved = table.weight.grad.clone()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        table(ints(2, 3))
    table.weight.grad = saved
    optimizer.step()
    assert firsts(table) == {2: -2, 3: 0}


@dataclass
class Moments:
    first: torch.Tensor


NESTS = {
    "list": (lambda moment: [moment], lambda nest: nest[0]),
    "dict": (lambda moment: {"moments": (None, moment)}, lambda nest: nest["moments"][1]),
    "object": (Moments, lambda nest: nest.first),
    "flat": (torch.flatten, lambda nest: nest.view(-1, WIDTH)),
}


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, wrap, unwrap):
        super().__init__(params, {})
        self.wrap, self.unwrap = wrap, unwrap

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            nest = self.state[weight].setdefault("nest", self.wrap(torch.zeros(weight.shape)))
            weight.sub_(self.unwrap(nest).add_(weight.grad))


@pytest.mark.parametrize("nest", NESTS)
def test_nested_state_starts_afresh_for_a_new_id(nest):
    table = counting_table(2)
    optimizer = Momentum(table.parameters(), *NESTS[nest])
    for ids in (ints(1, 2), ints(2, 3)):
        optimizer.zero_grad()
        table(ids).sum().backward()
        optimizer.step()
    assert firsts(table) == {2: -3, 3: -1}


def test_state_in_which_a_row_cannot_be_found_stops_the_step():
    table = counting_table(2)
    optimizer = Momentum(table.parameters(), lambda moment: moment.T.clone(), lambda nest: nest.T)
    train(table, optimizer, ints(1, 2))
    before = firsts(table)
    with pytest.raises(RuntimeError, match=r"'nest' as .* of shape"):
        train(table, optimizer, ints(1, 2))
    assert firsts(table) == before


@pytest.mark.parametrize("use", [lambda table: table(ints(1)), ZCHEmbedding.state_dict, lowprec.freeze])
def test_an_average_made_by_hand_is_right_until_rows_change_hands_and_is_then_refused(use):
    table = counting_table(2, dtype=torch.float32)
    optimizer = OPTIMIZERS["stock"](table.parameters())
    train(table, optimizer, ints(1, 2))
    average, snapshot = (copy.deepcopy(table).eval() for _ in range(2))
    train(table, optimizer, ints(1, 2))
    average.weight.data.lerp_(table.weight.data, 0.25)
    assert firsts(average) == {1: 3, 2: 4.5}
    train(table, optimizer, ints(3))
    average.weight.data.lerp_(table.weight.data, 0.25)
    with pytest.raises(RuntimeError, match="AveragedModel"):
        use(average)
    assert firsts(snapshot) == {1: 4, 2: 6}


@pytest.mark.parametrize("start", [5, 2**31 - 2, 2**32 + 5, 2**40 + 2**31 - 2])
def test_stamps_keep_their_order_where_they_wrap_round(start):
    stamps = Stamps(torch.tensor([0, *map(as_stamp, range(start, start + 4))], dtype=torch.int32))
    stamps.latest[0] = start + 3
    assert stamps.are_after(slice(5), start + 1).tolist() == [False, False, False, True, True]
    assert stamps.are_after(ints(-1, 2, 4), start, start + 2).tolist() == [False, True, False]


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, lowprec.optim.Adagrad])
@pytest.mark.parametrize("is_edited", [False, True])
def test_state_that_is_saved_after_older_weights_are_loaded_has_nothing_of_other_ids(kind, is_edited):
    tables = torch.nn.ModuleList([counting_table(2), counting_table(2)])
    options = {} if kind is torch.optim.Adagrad else {"sparse_step": True}
    optimizer = kind(tables.parameters(), **options)

    def step(*ids):
        optimizer.zero_grad()
        sum(table(ints(*ids)).sum() for table in tables).backward()
        optimizer.step()

    step(1, 2)
    older = tables.state_dict()
    step(1, 3)
    for state in optimizer.state.values() if is_edited else ():
        state["sum"] = state["sum"].clone()
    step(1, 3)
    for _ in range(2):
        tables.load_state_dict(older)
    assert [state["sum"][:, 0].tolist() for state in optimizer.state_dict()["state"].values()] == [[3, 0]] * 2


def test_growing_keeps_the_pins_of_a_gradient_that_is_waiting():
    table = counting_table(2)
    optimizer = OPTIMIZERS["stock"](table.parameters())
    table(ints(1, 2)).sum().backward()
    table.grow(3, optimizer)
    table(ints(3, 4, 5))
    optimizer.step()
    assert firsts(table) == {1: -1, 2: -1, 3: 0}


def test_a_table_that_is_frozen_before_the_backward_pass_gets_no_gradient():
    table = counting_table(2)
    _optimizer, loss = OPTIMIZERS["by rows"](table.parameters()), table(ints(1)).sum()
    table.requires_grad_(False)
    loss.backward()
    assert table.weight.grad is None


@pytest.mark.no_gpu
def test_momentum_that_is_written_by_hand_frees_its_rows():
    table, momentum = counting_table(8, dtype=torch.float32), torch.zeros(8, WIDTH)
    for ids in torch.arange(40).view(10, 4):
        table.zero_grad()
        table(ids).sum().backward()
        table.weight.data -= momentum.mul_(0.9).add_(table.weight.grad)
    assert table.stats()["misses"] == 0


@pytest.mark.no_gpu
def test_compiled_code_takes_a_dense_gradient():
    table = counting_table(2, dtype=torch.float32)
    table(ints(1)).sum().backward()
    torch.compile(lambda: torch.nn.utils.clip_grad_value_(table.parameters(), 0.5), backend="aot_eager")()
    assert torch.compile(lambda grad: 2 * grad, backend="aot_eager")(table.weight.grad).sum() == WIDTH


def test_a_weight_with_fewer_rows_than_the_index_is_refused_before_any_is_written():
    table, memory = ZCHEmbedding(64, WIDTH, dtype=torch.float32), torch.zeros(64, WIDTH)
    table(ints(1))
    table.weight.data = memory[:2].copy_(table.weight.data[:2])
    before = memory.clone()
    with pytest.raises(RuntimeError, match="of 64 rows now has 2"):
        table(torch.arange(60))
    assert torch.equal(memory, before)
