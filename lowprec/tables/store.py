"""The row store: the one owner of a table's rows, and of the state that optimizers keep for each."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.compat.hooks import once
from lowprec.compat.optimizers import watch_adagrad, watch_optimizers
from lowprec.compat.tensors import no_subclass_functions
from lowprec.kernels import groups
from lowprec.kernels.descriptors import NewRows, Spill
from lowprec.kernels.memory import mark_changed
from lowprec.tables import state
from lowprec.tables.gradient import RowGradient
from lowprec.tables.lock import Guard
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.pins import Pins
from lowprec.tables.rowset import RowSet
from lowprec.tables.state import PART_OF_ROWS, Trainer, is_part_of_rows

# By the id of the weight, which its store holds. A weak reference to the weight would stop `.to()`.
_STORES: dict[int, "weakref.ref[RowStore]"] = {}
_LOADED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # optimizers that have state before they step

_is_behind = attrgetter("is_behind")


class Reuse:
    """What a store must keep track of when its rows pass from one id to another."""

    is_packed = False

    def __init__(self, capacity: int, guard: Guard) -> None:
        self.guard, self.pins = guard, Pins(capacity)
        self.unstepped = RowSet(capacity)  # given out since the last step, for optimizers yet to be heard of
        self.on_step: Callable[[], None] | None = None
        self.table: Callable[[], Any] = type(None)  # returns the `MappedTable`


class RowStore:
    """The rows of one weight. The table or the ``lowprec.optim`` optimizer that needs it keeps it alive.

    Attributes:
        stepper: Returns the optimizer that steps the rows lazily, if there is one.
        reuse: Returns the ``Reuse`` of the ZCH table that hands out the rows, if there is one.
        trainers: The optimizers that keep state for the rows, by their ids.
    """

    def __init__(self, weight: Tensor) -> None:
        if is_part_of_rows(weight):
            raise TypeError(PART_OF_ROWS)
        self.weight = weight
        self.stepper: Callable[[], Optimizer | None] = type(None)
        self.reuse: Callable[[], Reuse | None] = type(None)
        self.trainers: dict[int, Trainer] = {}
        self.was_looked_up = False

    @staticmethod
    def of(weight: Tensor) -> "RowStore":
        """Return the store of ``weight``."""
        key = id(weight)
        if key in _STORES and (store := _STORES[key]()) is not None:
            return store
        store = RowStore(weight)
        _STORES[key] = weakref.ref(store, partial(_forget, key))
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return RowStore.of, (self.weight,)

    @property
    def values(self) -> Tensor:
        """The plain tensor that holds the rows. Autograd does not count writes to it."""
        return getattr(self.weight, "stored", self.weight).data

    @property
    def dtype(self) -> torch.dtype:
        """How the rows are stored. For packed rows this is not the dtype of ``values``, which is uint8."""
        return getattr(self.weight, "storage_dtype", self.weight.dtype)

    def read(self, rows: Tensor) -> Tensor:
        """Return a copy of ``rows``, as they are stored."""
        values = self.values
        return values[rows.to(values.device)]

    def write(self, rows: Tensor | slice, vectors: Tensor) -> None:
        """Put ``vectors`` in ``rows``, rounded to nearest. For packed rows they must be packed already."""
        values = self.values
        if isinstance(rows, slice):
            values[rows] = vectors
        else:
            values[rows.to(values.device)] = vectors.to(values)
        mark_changed(self.weight)

    @property
    def table(self) -> Any:
        """The ZCH table that hands out the rows, or None."""
        return None if (reuse := self.reuse()) is None else reuse.table()

    def claim(self, reuse: Reuse) -> None:
        """Have optimizers' steps and loads reported to ``reuse``."""
        if self.reuse() not in (None, reuse):
            raise RuntimeError(
                "two ZCH tables share one weight, and each would give its rows to different ids; "
                "use the same module in both places instead"
            )
        once(watch_optimizers, _before_step, _after_step, _after_load, _pause)
        if type(self.weight) is nn.Parameter:  # an `SRTensor` sees for itself what is made in its shape
            once(watch_adagrad, _check_new_state)
        self.reuse, reuse.is_packed = weakref.ref(reuse), self.values.dtype == torch.uint8
        for optimizer in list(_LOADED):
            for store, _, group in _stores_of(optimizer):
                if store is self:
                    self.add_trainer(optimizer, group)

    def add_trainer(
        self, optimizer: Optimizer, group: dict[str, Any], names: Sequence[str] | None = None
    ) -> None:
        """Note that ``optimizer`` keeps state for each row: under ``names``, if it can say."""
        key, trainers = id(optimizer), self.trainers
        names = trainers[key].names if names is None and key in trainers else names
        trainers[key] = Trainer(weakref.ref(optimizer, partial(trainers.pop, key)), group, names)

    def catch_up(self) -> None:
        """Reset the rows given out since the last step, in the optimizers that did not hear of them."""
        reuse = self.reuse()
        for trainer in list(self.trainers.values()):
            if trainer.is_behind and reuse is not None and reuse.unstepped.parts:
                state.reset(trainer, self.weight, reuse.unstepped.rows(self.values.device))
            trainer.is_behind = False

    def reset_state(self, rows: Tensor, but: Optimizer | None = None) -> None:
        """Return ``rows`` to the state that they would have in new optimizers."""
        for key, trainer in list(self.trainers.items()):
            if key != id(but):
                state.reset(trainer, self.weight, rows)


Start = tuple[RowStore, Tensor, Tensor, int, list[float], Spill | None]


def start_rows(starts: Sequence[Start]) -> None:
    """Give rows fresh values and state, in one kernel call for all the stores. Doing it again is harmless.

    Each start is a store, its rows, their ids, the key and bounds of the values, and ``NewRows.spill``.
    """
    changes, leftovers = [], []
    for store, rows, ids, key, bounds, spill in starts:
        values, fills = store.values, []
        for trainer in list(store.trainers.values()):
            simple, others = state.split(trainer, store.weight, values)
            fills += simple
            if others:
                every = rows if spill is None else torch.cat([rows, spill.listed()])
                leftovers += [(trainer, store.weight, every, others)]
        changes += [NewRows(values, rows, ids, key, bounds, fills, store.weight.shape[1], spill)]
    groups.start_rows_(changes)
    for leftover in leftovers:  # some state starts as a copy of the new values
        state.reset(*leftover)


def _forget(key: int, reference: Any) -> None:
    if _STORES.get(key) is reference:
        del _STORES[key]


def _stores_of(optimizer: Optimizer) -> list[tuple[RowStore, Reuse, dict[str, Any]]]:
    """Return the store and the group of each ZCH table that ``optimizer`` trains."""
    return [
        (store, reuse, group)
        for group in vars(optimizer).get("param_groups") or getattr(optimizer, "param_groups", ())
        for reference in filter(None, map(_STORES.get, map(id, group["params"])))
        if (store := reference()) is not None and (reuse := store.reuse()) is not None
    ]


def _before_step(optimizer: Optimizer) -> None:
    key, is_ours = id(optimizer), "sparse_step" in vars(optimizer).get("defaults", ())
    with no_subclass_functions():
        for store, reuse, group in _stores_of(optimizer):
            with reuse.guard.lock:
                reuse.guard.begin_step(reuse.is_packed)
                if key not in store.trainers or store.trainers[key].group is not group:
                    store.add_trainer(optimizer, group)
                if store.trainers[key].former_ids is not None:
                    _warn_of_former_state(store, optimizer)
                if reuse.unstepped.parts and any(map(_is_behind, store.trainers.values())):
                    store.catch_up()
                reuse.pins.before_step(store.weight)
                grad = store.weight.grad
                if not (is_ours and type(grad) is RowGradient and grad._contents.dense is None):
                    _before_full_step(store, optimizer, is_ours)


def _warn_of_former_state(store: RowStore, optimizer: Optimizer) -> None:
    """It is not reset, since it may have been restored in place, as torchrec's optimizers do it."""
    trainer = store.trainers[id(optimizer)]
    trainer.former_ids, count = None, trainer.num_moved
    if count and any(
        state.is_per_row(value, store.weight.shape)
        for value in optimizer.state.get(store.weight, {}).values()
    ):
        warn(
            f"load_state_dict gave {count:,} rows of a ZCH table to other ids. Unless you have restored it "
            f"too, {type(optimizer).__name__} still has the state of their former ids. Load its state, build "
            "a new one, or use table.load(), which resets it."
        )


def _before_full_step(store: RowStore, optimizer: Optimizer, is_ours: bool) -> None:
    """Prepare for a step that may touch every row, or refuse one that the machine cannot hold."""
    weight, grad = store.weight, store.weight.grad
    if grad is None or not weight.is_cpu or (table := store.table) is None:
        return
    if not (is_ours or isinstance(optimizer, torch.optim.SGD)):
        _check_state_fits(optimizer, weight)
    if grad.is_built if isinstance(grad, RowGradient) else not grad.is_sparse:
        table.fill_all("a dense step", USE_SPARSE_STEP)


def _check_new_state(optimizer: Optimizer) -> None:
    for store, _, _ in _stores_of(optimizer):
        if type(store.weight) is nn.Parameter and store.weight.is_cpu:
            _check_state_fits(optimizer, store.weight)


def _check_state_fits(optimizer: Optimizer, weight: Tensor) -> None:
    if not optimizer.state.get(weight):
        check_fits(4 * weight.numel(), f"the state of {type(optimizer).__name__}", USE_SPARSE_STEP)


def _after_step(optimizer: Optimizer) -> None:
    for _, reuse, _ in _stores_of(optimizer):
        with reuse.guard.lock:
            reuse.unstepped.parts = []
            reuse.pins.after_step()
            reuse.guard.end_step()
        if reuse.on_step is not None:
            reuse.on_step()


def _pause(optimizer: Optimizer) -> bool:
    for _, reuse, _ in (stores := _stores_of(optimizer)):
        with reuse.guard.lock:
            reuse.guard.end_step()
    return bool(stores)


def _after_load(optimizer: Optimizer) -> None:
    _LOADED.add(optimizer)
    for store, _, group in _stores_of(optimizer):
        store.add_trainer(optimizer, group)
