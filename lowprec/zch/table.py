"""A ZCH table: an id index beside a row store. Modules and shards each hold one."""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lowprec import init
from lowprec._checks import warn
from lowprec.kernels.devices import backend_of
from lowprec.kernels.streams import Purpose, derive
from lowprec.rows.guard import Guard, reading
from lowprec.rows.pins import Pins
from lowprec.rows.store import Reuse, RowStore, start_rows
from lowprec.zch import sharing
from lowprec.zch.index import moved, new_index
from lowprec.zch.index.interface import COUNTERS, Change, IdIndex, Policies, find

OnMiss = Literal["zeros", "fallback", "error"]

_STEPS_PER_CHECK = 256  # how often optimizer steps ask a device whether its table is full

Start = tuple[RowStore, Tensor, Tensor, int, list[float]]


class Options(NamedTuple):
    """What a table was built with, besides its weight and its policies."""

    virtual_size: int
    init_range: tuple[float, float]
    noun: str  # what warnings call it
    has_every_id: bool = True  # a shard often has no ids, so that is no sign of a mistake
    shard: tuple[int, int] = (0, 1)  # its number, or -1 on a rank with no rows, and of how many


class MappedTable:
    """Gives each id a row of ``weight``, and gives a row fresh values whenever it goes to a new id."""

    spare = 0  # how many of a shard's rows are beyond an even share of the whole table's
    withheld = 0  # how many of its last rows it may not give out for now

    def __init__(self, weight: Tensor, policies: Policies, options: Options, on_miss: OnMiss) -> None:
        self.store, self.policies, self.options, self.on_miss = (
            RowStore.of(weight),
            policies,
            options,
            on_miss,
        )
        self.refuses_training = ""  # or else, why
        self._bounds = init._bounds(options.init_range, self.store.dtype)
        self._begin(Guard())
        self.fill_free_rows(0)

    def _begin(self, guard: Guard) -> None:
        self.guard, self.reuse = guard, Reuse(self.capacity, guard)
        self.unfinished: Change | None = None  # what a training lookup is doing, or was when it was stopped
        self._warned: set[str] = set()
        self._steps = 0
        self.claim_store()
        sharing.register(self)

    def __getstate__(self) -> dict[str, Any]:
        self.finish_change()
        made = ("guard", "reuse", "unfinished", "_warned", "_steps")
        rest = {name: value for name, value in vars(self).items() if name not in made}
        return {"link": sharing.Link(self), **rest}  # the link goes first, to share the rest under the lock

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = state.pop("link")
        vars(self).update(state, refuses_training=state["refuses_training"] if shared is not None else "")
        self._begin(Guard(shared))
        self.follow_weight()

    @property
    def capacity(self) -> int:
        return self.store.values.shape[0]

    @cached_property
    def index(self) -> IdIndex:
        """It is made at its first use, so that a huge table on the meta device costs nothing."""
        return new_index(self.capacity, self.policies, self.store.values.device)

    @property
    def num_ids(self) -> int:
        self._check_if_full()
        return self.index.size

    def stats(self) -> dict[str, int | float]:
        num_ids, capacity, index = self.num_ids, self.capacity, self.index
        sizes = {"num_ids": num_ids, "capacity": capacity, "load": num_ids / capacity}
        counters = dict(zip(COUNTERS, index.counters, strict=True))
        return {**counters, **sizes, "bytes": self.store.values.nbytes + index.nbytes}

    def contains(self, ids: Tensor) -> Tensor:
        rows = reading([self.guard], lambda: find(self.index, ids))
        return (rows >= 0).view(ids.shape).to(ids.device)

    def take_weight(self, weight: Tensor) -> None:
        """Keep the rows in another weight from now on."""
        if self.store.reuse() is self.reuse:
            self.store.reuse = type(None)
        self.store = RowStore.of(weight)
        if self.store.reuse() is None:  # if another table has it, this one may still read it
            self.claim_store()
        self.follow_weight()

    def claim_store(self) -> None:
        """Hear of the weight's optimizers. That cannot wait for a lookup, which may be inside a step."""
        self.store.claim(self.reuse)
        says_at_once = backend_of(self.store.values.device) == "cpu"
        self.reuse.on_step = None if says_at_once else partial(_after_step, weakref.ref(self))

    def follow_weight(self) -> None:
        """Bring the index, if it has been made, to the device of the weight."""
        if "index" in vars(self):
            self.index = moved(self.index, self.store.values.device)
        if self.store.reuse() is self.reuse:
            self.claim_store()

    def check_owned(self) -> None:
        """Raise unless this process may change the table, and its rows are real."""
        self.check_real()
        if self.guard.is_guest:
            raise RuntimeError(
                "this ZCH table is in shared memory, and belongs to the process that shared it: two that "
                "changed it would give one row to different ids. Put it in eval mode to fix its ids, or "
                "change a copy.deepcopy of it."
            )

    def check_real(self) -> torch.device:
        """Return the device of the rows, or raise if they have no memory."""
        if (device := self.store.values.device).type == "meta":
            raise RuntimeError("the table is on the meta device; call to_empty(device=...) before using it")
        return device

    def replace_index(self, index: IdIndex, pins: Pins | None = None) -> None:
        """Take another set of ids. The lookups made before can have no backward pass."""
        old = vars(self).get("index")
        if type(old) is type(index) and (old.capacity, old.device) == (index.capacity, index.device):
            old.become(index)
        else:
            self.index = index
        self.replace_pins(pins or Pins(index.capacity))
        self.policies, self.unfinished, self._warned = index.policies, None, set()
        self.reuse.unstepped.parts, self.reuse.unstepped.capacity = [], index.capacity
        self.claim_store()

    def replace_pins(self, pins: Pins) -> None:
        self.reuse.pins.is_replaced = True
        self.reuse.pins = pins

    def fill_free_rows(self, first: int) -> None:
        """Fill rows from ``first`` on, so that a fallback to one reads an ordinary starting vector."""
        self.store.fill_from(first, derive(self.policies.seed, Purpose.INIT, 1), self._bounds)

    def restart(self, rows: Tensor, ids: Tensor | None) -> Start:
        """Note that free ``rows`` start afresh, for ``ids`` or for none. Return what ``start_rows`` needs."""
        (seed, eviction, _), reuse = self.policies, self.reuse
        reuse.unstepped.add(rows)
        reuse.pins.on_reuse(self.store.weight, rows, eviction is not None or ids is None)
        if ids is None:
            return self.store, rows, rows, derive(seed, Purpose.INIT, 1), self._bounds
        return self.store, rows, ids, derive(seed, Purpose.INIT), self._bounds

    def finish_change(self) -> None:
        """Wipe the rows that a training lookup has freed, in case it was stopped before it could."""
        with self.guard.lock:
            if (change := self.unfinished) is None:
                return
            self.guard.count_change()
            for rows, ids in ((change.freed, None), (change.new_rows, change.new_ids)):
                if rows is not None:
                    is_free = (rows >= 0) & ~self.index.occupied()[rows]
                    start_rows([self.restart(rows[is_free], None if ids is None else ids[is_free])])

    def warn_full(self) -> None:
        remedy = (
            "an eviction policy"
            if self.policies.eviction is None
            else "fewer new ids between optimizer steps"
        )
        self.warn_once(
            f"this {self.options.noun} is full: none of its {self.capacity - self.withheld:,} rows can "
            f"go to a new id, so new ids are misses. It needs a larger capacity or {remedy}. "
            "This is said once; stats() counts them."
        )

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _check_if_full(self) -> None:
        """Give the warning that a lookup on a device could not give without waiting for it."""
        if self.index.has_turned_away:
            self.warn_full()


def table_of(module: Any) -> MappedTable:
    """Return the table of a module, on the weight that the module has now."""
    table, weight = module._held, module.weight
    if table.store.weight is not weight:
        table.take_weight(weight)
    return table


def _after_step(reference: "Callable[[], MappedTable | None]") -> None:
    if (table := reference()) is not None:
        table._steps += 1
        if not table._steps % _STEPS_PER_CHECK:
            table._check_if_full()
