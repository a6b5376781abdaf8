"""Mapping ids to rows, beside torchrec's sorted ZCH: 4M rows and 81,920 ids a batch.

Ours is timed through ``ZCHEmbedding`` with vectors one element wide, since the map alone is not
public. So it also pays for a lookup and for filling new rows, which torchrec's module does not.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from harness import Contender, compare, on_gpu, optional, timed
from torch import Tensor

import lowprec

ROWS, BATCH = 4_000_000, 81_920
NEW = BATCH // 20

_SPREAD = 0x1E3779B97F4A7C15  # odd, so that multiplying by it is one-to-one modulo 2**62


def known_ids() -> None:
    known = _opaque(torch.arange(ROWS * 4 // 5))
    table, peer = _full_table(ROWS, known).eval(), _sorted_zch("", known, training=False)
    compare(
        "Map known ids, eval, 80% full",
        Contender("lowprec", torch.no_grad()(table)),
        [peer],
        lambda: known[torch.randint(len(known), (BATCH,))],
    )


def churn() -> None:
    ids, stream = _opaque(torch.arange(ROWS)), _Stream(ROWS)
    compare(
        "Map ids, training, full table, 5% new ids a batch",
        Contender("lowprec, LRU", _mapper(ROWS, ids, lowprec.zch.LRU())),
        [
            Contender("lowprec, Adaptive", _mapper(ROWS, ids, lowprec.zch.Adaptive())),
            Contender("lowprec, LFU", _mapper(ROWS, ids, lowprec.zch.LFU())),
            _sorted_zch(", LRU", ids, training=True),
        ],
        stream,
        rounds=10,
    )


def turnovers() -> None:
    print("\nA training step as a full LRU table turns over, against lookups in a table that never changes")
    ids, stream = _opaque(torch.arange(ROWS)), _Stream(ROWS)
    step, control = _mapper(ROWS, ids, lowprec.zch.LRU()), torch.no_grad()(_full_table(ROWS, ids).eval())
    batches = cycle(ids[torch.randperm(ROWS)].split(BATCH)[:-1])
    means = [_mean_times([(step, stream), (control, partial(next, batches))], ROWS // NEW) for _ in range(20)]
    print("  ms, turnovers 1 to 20:", *(f"{own * 1e3:.1f}" for own, _ in means))
    print("  over the control's:   ", *(f"{own / other:.2f}" for own, other in means))


def more_rows() -> None:
    print("\nA training step on a full LRU table, over 1,300 steps (two scans of the larger)")
    sizes = (ROWS, 10 * ROWS)
    runs = [(_mapper(rows, _opaque(torch.arange(rows)), lowprec.zch.LRU()), _Stream(rows)) for rows in sizes]
    small, large = _mean_times(runs, 1300)
    print(f"  4M rows {small * 1e3:.2f} ms, 40M rows {large * 1e3:.2f} ms: {large / small:.2f}x")


def patterns() -> None:
    count = torch.arange(ROWS)
    kinds = {
        "random": torch.randint(-(2**63), 2**63 - 1, (ROWS,)),
        "sequential": count,
        "multiples of 2**32": count << 32,
    }
    kinds |= {"multiples of the capacity": count * ROWS, "high bits only": count << 41}

    def contender(name: str, ids: Tensor) -> Contender:
        table = torch.no_grad()(_full_table(ROWS, ids).eval())
        return Contender(name, lambda batches: table(batches[name]))

    def batches() -> dict[str, Tensor]:
        places = torch.randint(ROWS, (BATCH,))
        return {name: ids[places] for name, ids in kinds.items()}

    first, *rest = (contender(*kind) for kind in kinds.items())
    compare("Map known ids with a pattern, eval, full table", first, rest, batches)


def row_bytes() -> None:
    print("\nBytes a row beyond 2 x width: index, metadata and row-wise Adagrad state, 4M x 64")
    for name, admission in (("LRU", None), ("LRU and MinCount", lowprec.zch.MinCount(1))):
        table = lowprec.ZCHEmbeddingBag(ROWS, 64, eviction=lowprec.zch.LRU(), admission=admission)
        optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), sparse_step=True)
        for ids in torch.arange(ROWS + 10**6).view(50, -1, 20):
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()
        total = table.stats()["bytes"] + optimizer.state[table.weight]["sum"].nbytes
        print(f"  {name}: {total / ROWS - 2 * 64:.1f}")


def _mean_times(
    runs: Sequence[tuple[Callable[[Tensor], object], Callable[[], Tensor]]], steps: int
) -> list[float]:
    """Return each run's mean time, on a CPU that of one thread. A median would hide the heap's refills."""
    threads, totals = torch.get_num_threads(), [0.0] * len(runs)
    torch.set_num_threads(1)
    for _ in range(steps):
        for number, (step, make_input) in enumerate(runs):
            batch, start = make_input(), time.thread_time()
            elapsed = timed(step, batch)
            totals[number] += elapsed if on_gpu() else time.thread_time() - start
    torch.set_num_threads(threads)
    return [total / steps for total in totals]


class _Stream:
    """Batches of 5% new ids. The rest are drawn from the newest half of a table's worth."""

    def __init__(self, rows: int) -> None:
        self._rows, self._next = rows, rows

    def __call__(self) -> Tensor:
        old = self._next - 1 - torch.randint(self._rows // 2, (BATCH - NEW,))
        self._next += NEW
        return _opaque(torch.cat([old, torch.arange(self._next - NEW, self._next)]))


def _opaque(numbers: Tensor) -> Tensor:
    return numbers * _SPREAD & (2**62 - 1)


def _full_table(rows: int, ids: Tensor, eviction: Any = None) -> lowprec.ZCHEmbedding:
    table = lowprec.ZCHEmbedding(rows, 1, eviction=eviction)
    with torch.no_grad():
        for batch in ids.split(BATCH):
            table(batch)
    return table


def _mapper(rows: int, ids: Tensor, eviction: Any) -> Callable[[Tensor], object]:
    return torch.no_grad()(_full_table(rows, ids, eviction))


@optional
def _sorted_zch(note: str, ids: Tensor, training: bool) -> Contender:
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

    module = MCHManagedCollisionModule(ROWS, ids.device, LRU_EvictionPolicy(), eviction_interval=1)

    def step(batch: Tensor) -> object:
        return module({"feature": JaggedTensor(values=batch, lengths=batch.new_full((1,), len(batch)))})

    step(ids)
    module.train(training)
    return Contender(f"torchrec MCHManagedCollisionModule{note}", step)
