"""Ctrl-C in a training lookup, followed by a save or by more training."""

import itertools
import sys

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, held, ints, train, vectors


def ends_before_line(number, call):
    """Interrupt ``call`` at this line, counting those of the drivers and of the directory's parts."""
    lines = itertools.count()
    names = ("tasks.py", "directory.py", "idmap.py", "victims.py", "rowset.py", "row_state.py")

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(names) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return False
    finally:
        sys.settrace(before)
    return True


@pytest.mark.parametrize("eviction", [zch.LRU(), zch.TTL(1)])
def test_an_interrupt_at_any_line_leaves_no_id_with_anothers_vector_or_state(eviction):
    def build():
        table = ZCHEmbedding(6, WIDTH, eviction=eviction, seed=0)
        optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), lr=0.1, sparse_step=True)
        for ids in (ints(0, 1, 2), ints(3, 4)):
            train(table, optimizer, ids)
        return table, optimizer

    new, (whole, _) = ints(10, 11, 12), build()
    expected = vectors(whole)
    whole(new)
    expected |= vectors(whole)

    for number in itertools.count():
        table, optimizer = build()
        if ends_before_line(number, lambda table=table: table(new)):
            break
        assert vectors(table).items() <= expected.items()
        assert table.num_ids == len(held(table)) >= 2
        state = table.state_dict()
        assert not optimizer.state[table.weight]["sum"][torch.isin(state["ids"], new)].any()
        assert torch.equal(state["eviction_scores"].isfinite(), state["occupied"])
        table(new)
        assert torch.equal(table.eval()(new), whole.eval()(new))
    assert number > 100
