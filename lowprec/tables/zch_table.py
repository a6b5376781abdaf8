"""A ZCH table: an id index beside a row store. Modules and shards each hold one."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels import groups
from lowprec.kernels.descriptors import RowStart
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import mark_changed
from lowprec.kernels.streams import Purpose, derive
from lowprec.tables import plain_weight, step_hooks
from lowprec.tables.concurrency import processes
from lowprec.tables.concurrency.lock import Guard
from lowprec.tables.concurrency.signals import uninterrupted
from lowprec.tables.concurrency.workers import SharedVersion, read_in_worker
from lowprec.tables.hand_averages import Original
from lowprec.tables.index import moved, new_index
from lowprec.tables.index.interface import COUNTERS, IdIndex, Policies, find
from lowprec.tables.memory import space
from lowprec.tables.memory.disk import Folder
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import digest_of, mapping_of, untouched
from lowprec.tables.optimizer_state import plain
from lowprec.tables.stamps import Stamps, now
from lowprec.tables.start_distribution import Start
from lowprec.tables.store import RowStore, nothing

_T = TypeVar("_T")

OnMiss = Literal["zeros", "fallback", "error"]

_RUN = 2**18
_PICKLED = {"store", "policies", "options", "on_miss", "refuses_training", "folder", "index", "spare"}
_PICKLED |= {"withheld", "_bounds", "start", "_first_extent"}
_USE_FILES = "give the table storage=FOLDER"


class Options(NamedTuple):
    """What a table was built with, besides its weight and its policies."""

    virtual_size: int
    init_range: tuple[float, float]
    noun: str  # what warnings call it
    has_every_id: bool = True  # a shard often has no ids, so that is no sign of a mistake
    shard: tuple[int, int] = (0, 1)  # its number, or -1 on a rank with no rows, and of how many
    padding_idx: int | None = None  # an id that never has a row


class Use(NamedTuple):
    """A table, and all that a group of tables may take for granted of it.

    Attributes:
        training: Whether the lookup gives rows to new ids, and scores the others.
        feature: It selects a TTL.
        only_reads: Whether it is part of a training step though it does neither, as with ``insert=False``.
    """

    table: "MappedTable"
    revision: int
    training: bool
    sparse: bool
    feature: str | None
    on_miss: OnMiss
    withheld: int
    only_reads: bool = False


class MappedTable:
    """Gives each id a row of ``weight``, and gives a row fresh values whenever it goes to a new id.

    The free rows below ``extent`` hold the starting values of their own numbers, which a fallback reads.
    Those from ``extent`` on have never been touched, and what a fallback would find there is worked out.

    Attributes:
        start: How its starting values are drawn: from ``options.init_range``, until an initialiser sets it.
        revision: It rises whenever the groups that the table is in must be worked out again.
        replaced_at: When it last lost ids or moved its rows outside a lookup. No graph goes on past that.
        shared: Its count of changes, once another process can see it.
        original: If it is a deep copy that has not trained, what it knows of the table that it was made from.
        copies: Such copies of it that still have its ids.
    """

    spare = 0  # how many of a shard's rows are beyond an even share of the whole table's
    withheld = 0  # how many of its last rows it may not give out for now
    _as_filled: tuple[tuple[int, int], int] | None = (
        None  # what an initialiser last left: see `is_just_filled`
    )
    was_last_captured = False  # whether its last training lookup was captured in a CUDA graph

    def __init__(
        self,
        weight: Tensor,
        policies: Policies,
        options: Options,
        on_miss: OnMiss,
        folder: Folder | None = None,
    ) -> None:
        self.store, self.policies, self.options = RowStore.of(weight), policies, options
        self.on_miss = on_miss
        self.refuses_training = ""  # or else, why
        self.take_start(Start(*options.init_range))
        self.folder, self._first_extent = folder, 0 if self.is_paged else self.capacity
        self._begin(None)
        self.fill_free_rows(0, self._first_extent)

    def _begin(self, shared: SharedVersion | None) -> None:
        self.reference, self.shared, self._guard = weakref.ref(self), shared, Guard()
        self.revision = self.replaced_at = self.loaded_at = 0
        self.original: Original | None = None
        self.copies: weakref.WeakSet[Original] = weakref.WeakSet()
        self._warned: set[str] = set()
        self.claim_store()
        processes.register(self)

    def __getstate__(self) -> dict[str, Any]:
        rest = {name: value for name, value in vars(self).items() if name in _PICKLED}
        return {
            "link": processes.ProcessLink(self),
            **rest,
        }  # the link goes first, to share the rest under the lock

    def __setstate__(self, state: dict[str, Any]) -> None:
        words = state.pop("link")
        vars(self).update(state, refuses_training=state["refuses_training"] if words is not None else "")
        self._begin(None if words is None else SharedVersion(words))
        self.follow_weight()
        self.move_to_files()

    @property
    def guard(self) -> Guard:
        """The lock that it shares with the tables that it has been looked up with."""
        return self._guard.current

    @property
    def is_in_worker(self) -> bool:
        """Whether it belongs to another process."""
        return self.shared is not None and self.shared.is_in_worker

    @cached_property
    def stamps(self) -> Stamps:
        """They are on the device of the index, and a forked child sees those of a table in files."""
        with torch.inference_mode(False):
            if self.index.device.type == "cpu" and (self.is_paged or self.folder is not None):
                return Stamps(untouched((self.capacity,), torch.int32, is_shared=self.folder is not None))
            return Stamps(torch.zeros(self.capacity, dtype=torch.int32, device=self.index.device))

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
        self.check_if_full()
        return self.index.size

    def stats(self) -> dict[str, int | float]:
        num_ids, capacity, index = self.num_ids, self.capacity, self.index
        sizes = {"num_ids": num_ids, "capacity": capacity, "load": num_ids / capacity}
        counters = dict(zip(COUNTERS, index.counters, strict=True))
        by_row = self.store.values[: index.extent].nbytes + torch.int32.itemsize * index.extent  # with stamps
        return {**counters, **sizes, "bytes": by_row + index.nbytes}

    def contains(self, ids: Tensor) -> Tensor:
        rows = self._as_any_process(lambda: self.guard.reading(lambda: find(self.index, ids)))
        return (rows >= 0).view(ids.shape).to(ids.device)

    def reading_shared(self, work: Callable[[], _T]) -> _T:
        """As ``reading``, but other threads may do the same meanwhile."""
        self.check_not_mixed()
        return self._as_any_process(lambda: self.guard.reading(work))

    def reading(self, work: Callable[[], _T]) -> _T:
        """Return ``work()``, done while the table does not change. In a worker it may run more than once."""
        self.check_not_mixed()
        return self._as_any_process(lambda: self.guard.unchanging(work))

    def _as_any_process(self, work: Callable[[], _T]) -> _T:
        return read_in_worker([self.shared], work) if self.shared and self.shared.is_in_worker else work()

    def changing(self, work: Callable[[], object]) -> None:
        """Do ``work``, which rewrites rows that have ids and must not fail, unseen until it is done."""

        def marked() -> None:
            self.part_from_copies(torch.empty(0, dtype=torch.int64, device="cpu"))
            if (shared := self.shared) is not None:
                shared.begin_change()
            try:
                work()
            finally:
                self.guard.rewritten_at = now()
                if shared is not None:
                    shared.end_change(self.stamps.latest[0])
            if self.original is not None:
                self.original.follow()

        self.guard.check_not_in_lookup()
        self.guard.exclusively(lambda: uninterrupted(marked))

    def rewrite(self, work: Callable[[], object]) -> None:
        """As ``changing``, once it is known that this process and this module may change the table."""
        self.check_owned()
        self.claim_store()
        self.changing(work)

    def take_start(self, start: Start) -> None:
        """Draw starting values from ``start``, once the table is revised."""
        self._bounds, self.start = start.bounds(self.store.dtype), start

    def restart(self, start: Start) -> None:
        """Give every row in use the values of ``start``, and have new ids take them too."""
        start = start.checked(self.store.dtype)

        def refill() -> None:
            self.take_start(start)
            self.revise()
            self.fill_free_rows(0, self.extent)
            if "index" in vars(self) and self.index.size:
                own = self.row_start()[0]._replace(table=self.store.values, states=())
                for rows in self.index.occupied().nonzero().view(-1).split(_RUN):
                    ids = self.index.ids_of(rows)
                    groups.start_rows_([own.of(rows.to(own.table.device), ids.to(own.table.device))])
                mark_changed(self.store.weight)

        if self.store.values.is_meta:
            self.take_start(start)
        else:
            self.rewrite(refill)
        self._as_filled = self._history(), self._digest()

    @property
    def is_just_filled(self) -> bool:
        """Whether the rows are still as an initialiser has left them, with no training lookup since."""
        left = self._as_filled
        if left is not None and (left[0] != self._history() or left[1] != self._digest()):
            self._as_filled = None
        return self._as_filled is not None

    def _history(self) -> tuple[int, int]:
        return self.revision, self.index.counters[0] if "index" in vars(self) else 0

    def _digest(self) -> int:
        """A write through ``weight.data`` leaves no other trace."""
        values = self.store.values
        return digest_of(values[: 0 if values.is_meta else self.extent])

    def alias(self, view: Tensor) -> Tensor:
        """Return a view of the weight as one whose writes the table hears of."""
        return plain_weight.as_rows(view, self.store) if plain(view) is view else view

    def revise(self) -> None:
        """Have the groups that it is in worked out again."""
        self.revision += 1
        plain_weight.watch_weight(self.store)  # it may have been replaced in place

    def take_weight(self, weight: Tensor) -> None:
        """Keep the rows in another weight from now on."""
        if self.store.table() is self:
            self.store.table = nothing
        self.store = RowStore.of(weight)
        if self.store.table() is None:  # if another table has it, this one may still read it
            self.claim_store()
        self.revise()
        self.follow_weight()

    def claim_store(self) -> None:
        """Hear of the weight's optimizers. That cannot wait for a lookup, which may be inside a step."""
        if self.store.table() is None:
            self.store.table = self.reference
            step_hooks.watch(self.store)
        elif self.store.table() is not self:
            raise RuntimeError(
                "two ZCH tables share one weight, and each would give its rows to different ids; "
                "use the same module in both places instead"
            )

    def follow_weight(self) -> None:
        """Bring the index, if it has been made, to the device of the weight."""
        if "index" in vars(self) and (index := moved(self.index, self.store.values.device)) is not self.index:
            first, self.index = self.index.extent, index
            if "stamps" in vars(self):
                self.stamps.values = self.stamps.values.to(index.device)
            if first < index.capacity and not self.is_paged:
                self._fill_from(first)
            self.revise()
            step_hooks.look_again()

    def check_may_train(self) -> None:
        """Raise unless a lookup may give new ids rows."""
        self.check_owned()
        if self.refuses_training:
            raise RuntimeError(self.refuses_training)
        self.claim_store()

    def check_height(self) -> None:
        """Raise if the weight has been given fewer rows than the index may hand out."""
        if self.capacity < self.index.capacity:
            raise RuntimeError(
                f"the weight of a ZCH table of {self.index.capacity:,} rows now has {self.capacity:,}; to "
                "shrink a table, save it and load it into a smaller one"
            )

    def check_owned(self) -> None:
        """Raise unless this process may change the table, and its rows are real."""
        self.check_real()
        if self.is_in_worker:
            raise RuntimeError(
                "this ZCH table is in shared memory or in files, and belongs to the process that shared it: "
                "two that changed it would give one row to different ids. Put it in eval mode to fix its "
                "ids, or change a copy.deepcopy of it."
            )

    def check_not_mixed(self) -> None:
        """Raise if it is an average that was made by hand, in which rows have come to mix two ids."""
        if self.original is not None:
            self.original.check()

    def part_from_copies(self, rows: Tensor) -> None:
        """Tell its copies that ``rows``, and perhaps others, are about to change hands."""
        for copy in list(self.copies):
            copy.part(rows)

    def check_real(self) -> torch.device:
        """Return the device of the rows, or raise if they have no memory."""
        if (values := plain(self.store.weight)).is_meta:
            raise RuntimeError("the table is on the meta device; call to_empty(device=...) before using it")
        return values.device

    def replace_index(self, index: IdIndex, keeps_rows: bool = False) -> None:
        """Take another index. Unless each id ``keeps_rows``, any row may have changed hands."""
        old, stamps = vars(self).get("index"), vars(self).pop("stamps", None)
        if type(old) is type(index) and (old.capacity, old.device) == (index.capacity, index.device):
            old.take_over(index)
            old.last_delta = index.last_delta
        else:
            self.index = index
        if stamps is not None:
            self._keep_stamps(stamps, self.extent)
            if not keeps_rows:
                stamps.mark(slice(self.extent))
        self.policies, self.replaced_at, self._warned = index.policies, now(), set()
        self.revise()
        if not keeps_rows:
            self.loaded_at = self.replaced_at
            for trainer in list(self.store.trainers.values()):
                trainer.former_ids = None

    def _keep_stamps(self, old: Stamps, used: int) -> None:
        """Go on with ``old``, at the present capacity. A forked child keeps their memory if it has room."""
        mapping, device = mapping_of(old.values), self.index.device
        if (
            mapping is not None
            and device.type == "cpu"
            and self.capacity * torch.int32.itemsize <= len(mapping)
        ):
            old.values = mapping.tensor((self.capacity,), torch.int32)
        elif (len(old.values), old.values.device) != (self.capacity, device):
            used, new = min(used, len(old.values)), self.stamps.values
            new[:used] = old.values[:used]
            if self.folder is not None:  # a child could no longer tell, so it must drop all its ids
                old.mark(slice(used))
            old.values = new
        self.stamps = old

    def may_have_changed_hands(self, time: int) -> bool:
        """Return False only if no row has lost an id, or had its vector replaced, after ``time``."""
        if self.stamps.latest[0] <= time:
            return False
        if self.guard.rewritten_at > time:
            return True
        is_known = backend_of(self.index.device) == "cpu"  # a device would have to be waited for
        return self.policies.eviction is not None and not (is_known and self.stats()["evictions"] == 0)

    def sync_state(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Bring the state in ``optimizer`` up to date with the table's ids, and keep it so."""
        trainer = self.store.trainers.get(id(optimizer))
        if trainer is None or trainer.group is not group:
            trainer = self.store.add_trainer(optimizer, group)
        if trainer.former_ids is not None and trainer.has_own_state():  # or else it has been loaded too
            ids, had_id = trainer.former_ids
            count = min(len(ids), self.extent)
            is_kept = had_id[:count] & self.index.occupied()[:count].cpu()
            is_kept &= ids[:count] == self.index.ids_of(slice(count)).cpu()
            trainer.reset((had_id & ~F.pad(is_kept, (0, len(ids) - count))).nonzero().view(-1))
        if trainer.is_behind and trainer.by_row() and self.stamps.latest[0] > (since := self._settled_at()):
            trainer.reset(self.stamps.rows_after(since, self.extent))
        trainer.former_ids, trainer.is_behind = None, False

    def awaits_optimizer(self) -> bool:
        """Return whether rows have changed hands that an optimizer, known or not, has yet to hear of."""
        is_known = self.store.trainers and not any(each.is_behind for each in self.store.trainers.values())
        return not is_known and self.stamps.latest[0] > self._settled_at()

    def _settled_at(self) -> int:
        return max(self.guard.last_step_of(self.reference), self.loaded_at)

    def reserve(self, rows: int) -> None:
        """Have disk space for ``rows`` rows and their state, if they are in files, or raise ``OSError``."""
        if self.folder is not None and not self.is_in_worker:
            self.folder.reserve(min(rows, self.capacity))

    def new_state(self, shape: Sequence[int], dtype: torch.dtype, used: int) -> Tensor:
        """Return a tensor for ``lowprec.optim``'s state, whose first ``used`` rows the caller fills."""
        device, folder = self.store.values.device, None if self.is_in_worker else self.folder
        self.reserve(used)
        if folder is None and device.type == "cpu":
            check_fits(used * math.prod(shape[1:]) * dtype.itemsize, "the optimizer's state", _USE_FILES)
        state = space.allocate(shape, dtype, device, folder, self.is_paged)
        return state if mapping_of(state) is not None else state.zero_()

    def move_to_files(self) -> None:
        """Put the rows in the table's folder, if it has one and they have come to be elsewhere."""
        values, weight = self.store.values, self.store.weight
        if self.folder is not None and not values.is_meta and not self.folder.holds(values):
            with no_subclass_functions():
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
            if values.is_cpu and self.folder is None:
                check_fits(values[self.extent :].nbytes, f"filling the unused rows for {cause}", way_out)
            self.guard.exclusively(lambda: uninterrupted(lambda: self._fill_from(self.index.extent)))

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
        start = self.row_start()[0]._replace(table=target, states=())
        groups.start_rows_([start.of(places, rows)._replace(key=start.free_key)])

    def row_start(self) -> tuple[RowStart, bool]:
        """Return how rows start when they change hands, and whether there is state that that leaves out."""
        weight, states, has_others = self.store.weight, [], False
        for trainer in list(self.store.trainers.values()):
            fills, others = trainer.fills()
            states += fills
            has_others |= others
        keys = derive(self.policies.seed, Purpose.INIT), derive(self.policies.seed, Purpose.INIT, 1)
        return RowStart(plain(weight), weight.shape[1], *keys, self._bounds, states), has_others

    def wipe(self, rows: Tensor) -> None:
        """Leave no trace of their last ids in ``rows``, which are free."""
        start, has_others = self.row_start()
        groups.start_rows_([start._replace(table=self.store.values).of(rows.to(start.table.device), None)])
        if has_others:
            self.store.reset_state(rows)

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

    def check_if_full(self) -> None:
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
