"""A ZCH table: an id index beside a row store. Modules and shards each hold one."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.kernels import groups
from lowprec.kernels.descriptors import NewRows, Spill
from lowprec.kernels.devices import backend_of
from lowprec.kernels.streams import Purpose, derive
from lowprec.tables import sharing
from lowprec.tables.forks import Handovers
from lowprec.tables.index import moved, new_index
from lowprec.tables.index.interface import COUNTERS, Change, IdIndex, Policies, find
from lowprec.tables.lock import Guard, reading
from lowprec.tables.memory import space
from lowprec.tables.memory.disk import Folder
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import mapping_of
from lowprec.tables.pins import Pins
from lowprec.tables.signals import uninterrupted
from lowprec.tables.starts import range_bounds
from lowprec.tables.state import plain
from lowprec.tables.store import Reuse, RowStore, Start, start_rows

OnMiss = Literal["zeros", "fallback", "error"]

_STEPS_PER_CHECK = 256  # how often optimizer steps ask a device whether its table is full
_RUN = 2**18
_USE_FILES = "give the table storage=FOLDER"


class Options(NamedTuple):
    """What a table was built with, besides its weight and its policies."""

    virtual_size: int
    init_range: tuple[float, float]
    noun: str  # what warnings call it
    has_every_id: bool = True  # a shard often has no ids, so that is no sign of a mistake
    shard: tuple[int, int] = (0, 1)  # its number, or -1 on a rank with no rows, and of how many


class MappedTable:
    """Gives each id a row of ``weight``, and gives a row fresh values whenever it goes to a new id.

    The free rows below ``extent`` hold the starting values of their own numbers, which a fallback reads.
    Those from ``extent`` on have never been touched, and what a fallback would find there is worked out.
    """

    spare = 0  # how many of a shard's rows are beyond an even share of the whole table's
    withheld = 0  # how many of its last rows it may not give out for now
    handovers: Handovers | None = None  # once a table in files has forked

    def __init__(
        self,
        weight: Tensor,
        policies: Policies,
        options: Options,
        on_miss: OnMiss,
        folder: Folder | None = None,
    ) -> None:
        self.store, self.policies, self.options, self.on_miss = (
            RowStore.of(weight),
            policies,
            options,
            on_miss,
        )
        self.refuses_training = ""  # or else, why
        self._bounds = range_bounds(options.init_range, self.store.dtype)
        self.folder, self._first_extent = folder, 0 if self.is_paged else self.capacity
        self._begin(Guard())
        self.fill_free_rows(0, self._first_extent)

    def _begin(self, guard: Guard) -> None:
        self.guard, self.reuse = guard, Reuse(self.capacity, guard)
        self.reuse.table = weakref.ref(self)
        self.unfinished: Change | None = None  # what a training lookup is doing, or was when it was stopped
        self._warned: set[str] = set()
        self._steps = 0
        self.claim_store()
        sharing.register(self)

    def __getstate__(self) -> dict[str, Any]:
        self.finish_change()
        made = ("guard", "reuse", "unfinished", "_warned", "_steps", "handovers")
        rest = {name: value for name, value in vars(self).items() if name not in made}
        return {"link": sharing.Link(self), **rest}  # the link goes first, to share the rest under the lock

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = state.pop("link")
        vars(self).update(state, refuses_training=state["refuses_training"] if shared is not None else "")
        self._begin(Guard(shared))
        self.follow_weight()
        self.move_to_files()

    @property
    def capacity(self) -> int:
        return self.store.values.shape[0]

    @cached_property
    def index(self) -> IdIndex:
        """It is made at its first use, so that a huge table on the meta device costs nothing."""
        if not self.is_paged:  # it may have been when it was built
            self.fill_free_rows(self._first_extent, self.capacity)
        extent = self._first_extent if self.is_paged else None
        return new_index(self.capacity, self.policies, self.store.values.device, extent=extent)

    @property
    def is_paged(self) -> bool:
        """Whether rows may be left untouched until they are given out."""
        values = self.store.values
        return space.is_paged(values.shape, values.dtype, values.device)

    @property
    def extent(self) -> int:
        return self.index.extent if "index" in vars(self) else self._first_extent

    @property
    def num_ids(self) -> int:
        self._check_if_full()
        return self.index.size

    def stats(self) -> dict[str, int | float]:
        num_ids, capacity, index = self.num_ids, self.capacity, self.index
        sizes = {"num_ids": num_ids, "capacity": capacity, "load": num_ids / capacity}
        counters = dict(zip(COUNTERS, index.counters, strict=True))
        return {**counters, **sizes, "bytes": self.store.values[: index.extent].nbytes + index.nbytes}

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
            first, self.index = self.index.extent, moved(self.index, self.store.values.device)
            if first < self.index.capacity and not self.is_paged:
                self._fill_from(first)
        if self.store.reuse() is self.reuse:
            self.claim_store()

    def check_owned(self) -> None:
        """Raise unless this process may change the table, and its rows are real."""
        self.check_real()
        if self.guard.is_guest:
            raise RuntimeError(
                "this ZCH table is in shared memory or in files, and belongs to the process that shared it: "
                "two that changed it would give one row to different ids. Put it in eval mode to fix its "
                "ids, or change a copy.deepcopy of it."
            )

    def check_real(self) -> torch.device:
        """Return the device of the rows, or raise if they have no memory."""
        if (values := self.store.values).is_meta:
            raise RuntimeError("the table is on the meta device; call to_empty(device=...) before using it")
        return values.device

    def replace_index(self, index: IdIndex, pins: Pins | None = None) -> None:
        """Take another set of ids. The lookups made before can have no backward pass."""
        old = vars(self).get("index")
        if pins is None:  # any row may have changed hands
            if self.handovers is not None:
                self.handovers.note(None)
            for trainer in list(self.store.trainers.values()):
                trainer.former_ids = None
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

    def reserve(self, rows: int) -> None:
        """Have disk space for ``rows`` rows and their state, if they are in files, or raise ``OSError``."""
        if self.folder is not None and not self.guard.is_guest:
            self.folder.reserve(min(rows, self.capacity))

    def new_state(self, shape: Sequence[int], dtype: torch.dtype, used: int) -> Tensor:
        """Return a tensor for ``lowprec.optim``'s state, whose first ``used`` rows the caller fills."""
        device, folder = self.store.values.device, None if self.guard.is_guest else self.folder
        self.reserve(used)
        if folder is None and device.type == "cpu":
            check_fits(used * math.prod(shape[1:]) * dtype.itemsize, "the optimizer's state", _USE_FILES)
        state = space.allocate(shape, dtype, device, folder)
        return state if mapping_of(state) is not None else state.zero_()

    def move_to_files(self) -> None:
        """Put the rows in the table's folder, if it has one and they have come to be elsewhere."""
        values, weight = self.store.values, self.store.weight
        if self.folder is not None and not values.is_meta and not self.folder.holds(values):
            plain(weight).data = space.copied(values, len(values), self.extent, self.folder)

    def fill_free_rows(self, first: int, end: int, copy: Tensor | None = None) -> None:
        """Fill free rows, or those of a ``copy``, so that a fallback to one reads a starting vector."""
        if not (values := self.store.values if copy is None else copy).is_meta and first < end:
            self.reserve(end if copy is None else 0)
            for rows in row_runs(first, end, values.device):
                self._start_free(values, rows, rows)

    def fill_all(self, cause: str, way_out: str) -> None:
        """Fill the rows that have never been used, and their state, for something that touches them all."""
        if self.extent < self.capacity and not (values := self.store.values).is_meta:
            with self.guard.lock:
                if values.is_cpu and self.folder is None:
                    check_fits(values[self.extent :].nbytes, f"filling the unused rows for {cause}", way_out)
                uninterrupted(lambda: self._fill_from(self.index.extent))

    def _fill_from(self, first: int) -> None:
        index = self.index
        index.reserve(index.capacity)
        self.fill_free_rows(first, index.capacity)
        self.reset_state(first, index.capacity)
        index.extent = index.capacity

    def reset_state(self, first: int, end: int, but: Optimizer | None = None) -> None:
        """Return a range of rows to the state that they would have in new optimizers."""
        for rows in row_runs(first, end, torch.device("cpu")):
            self.store.reset_state(rows, but)

    def read(self, rows: Tensor) -> Tensor:
        """Return stored rows as a fallback finds them, touching none that has never been used."""
        values, is_used = self.store.values, rows < self.extent
        if is_used.all():
            return self.store.read(rows)
        found, places = values.new_empty((len(rows), values.shape[1])), (~is_used).nonzero().view(-1)
        found[is_used] = values[rows[is_used]]
        self._start_free(found, places, rows[places])
        return found

    def starting_rows(self, rows: Tensor) -> Tensor:
        """Return what ``rows`` hold while they are free, unless a dense step has changed them."""
        found = self.store.values.new_empty((len(rows), self.store.values.shape[1]))
        self._start_free(found, torch.arange(len(rows), device=rows.device), rows)
        return found

    def _start_free(self, target: Tensor, places: Tensor, rows: Tensor) -> None:
        key, width = derive(self.policies.seed, Purpose.INIT, 1), self.store.weight.shape[1]
        groups.start_rows_([NewRows(target, places, rows, key, self._bounds, (), width)])

    def restart(self, rows: Tensor, ids: Tensor | None, spill: Spill | None = None) -> Start:
        """Note that free ``rows`` start afresh, for ``ids`` or for none. Return what ``start_rows`` needs."""
        (seed, eviction, _), reuse = self.policies, self.reuse
        if self.folder is not None:
            self.folder.fetch(rows, is_lookup=False)
            if self.handovers is not None:
                self.handovers.note(rows)
                self.guard.count_again()
        reuse.unstepped.add(rows)
        reuse.pins.on_reuse(self.store.weight, rows, eviction is not None or ids is None)
        if spill is not None:
            reuse.pins.on_spill(spill.size)
        if ids is None:
            return self.store, rows, rows, derive(seed, Purpose.INIT, 1), self._bounds, spill
        return self.store, rows, ids, derive(seed, Purpose.INIT), self._bounds, None

    def finish_change(self) -> None:
        """Wipe the rows that a training lookup has freed, in case it was stopped before it could."""
        with self.guard.lock:
            if (change := self.unfinished) is None:
                return
            self.guard.count_change()
            spilled = None if change.spill is None else change.spill.listed()
            for rows, ids in ((change.freed, None), (spilled, None), (change.new_rows, change.new_ids)):
                if rows is not None:
                    occupied = F.pad(self.index.occupied(), (0, 1))  # a new row may be past its end
                    is_free = (rows >= 0) & ~occupied[rows.clamp(max=len(occupied) - 1)]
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


def row_runs(first: int, end: int, device: torch.device) -> Iterator[Tensor]:
    """Yield the rows from ``first`` to ``end``, some at a time."""
    for start in range(first, end, _RUN):
        yield torch.arange(start, min(start + _RUN, end), device=device)


def _after_step(reference: "Callable[[], MappedTable | None]") -> None:
    if (table := reference()) is not None:
        table._steps += 1
        if not table._steps % _STEPS_PER_CHECK:
            table._check_if_full()
