"""What an optimizer's step, and a load of its state, mean for the tables that it trains.

A step on a ZCH table keeps other threads and processes out, is given only gradient and state that belong to
the rows' present ids, and then frees the rows that its gradient had pinned. ``lowprec.optim`` calls
``stepping`` itself. Any other optimizer is heard through torch's step hooks. If its class has a
``TableStepper``, that updates its tables, and otherwise their gradients are built for it.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lowprec.integrations.optimizer_hooks import (
    around_update,
    groups_of,
    watch_loads,
    watch_steps,
    weights_of,
)
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.devices import backend_of
from lowprec.tables import paged_state, plain_weight
from lowprec.tables.concurrency.lock import RunningStep
from lowprec.tables.gradients import origin, pins
from lowprec.tables.gradients.row_gradient import RowGradient, mend_, set_origin_
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.optimizer_state import plain
from lowprec.tables.stamps import now
from lowprec.tables.store import RowStore, zch_table_of

_STEPS_PER_CHECK = 256  # how often steps ask a device whether its table is full
_PATIENCE = 5.0  # seconds, beyond four times the last step's, after which a step is taken to have raised

_WATCHED = SimpleNamespace(has_zch=False)
_LOADED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # optimizers that have state before they step
_SETTLING: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_TRAINED: "weakref.WeakKeyDictionary[Optimizer, TrainedTables]" = weakref.WeakKeyDictionary()


class TableStepper(Protocol):
    """Updates a stock optimizer's tables in its place. Gradients and subclass functions are off."""

    def step_tables(self) -> None: ...

    def show_gradients(self) -> None: ...

    def after_load(self) -> None: ...


TABLE_STEPPERS: dict[type[Optimizer], Callable[[Optimizer], TableStepper]] = {}  # by exact class


def hear_of_steps() -> None:
    """Install the step hooks."""
    once(watch_steps, _before_step, _after_step, _breaks_graph)


def watch(store: RowStore) -> None:
    """Hear of the optimizers of a ZCH table's weight from now on."""
    hear_of_steps()
    once(watch_loads, _after_load)
    _WATCHED.has_zch = True
    plain_weight.watch_weight(store)
    for optimizer in list(_LOADED):
        for other, group in _stores_of(optimizer):
            if other is store and id(optimizer) not in store.trainers:
                store.add_trainer(optimizer, group)
    look_again()


def look_again() -> None:
    """Have each optimizer's next step find its tables anew, and bring its state up to date with them."""
    for trained in list(_TRAINED.values()):
        trained.members = None


def settle_before_saving(optimizer: Optimizer) -> None:
    """Have the optimizer's state dicts brought up to date with its tables' ids, as its steps are."""
    if optimizer not in _SETTLING:
        _SETTLING.add(optimizer)
        with suppress(AttributeError):  # a wrapper may never have run torch's `__init__`
            optimizer.register_state_dict_pre_hook(_settle)


def _settle(optimizer: Optimizer) -> None:
    for store, group in _stores_of(optimizer):
        if (trainer := store.trainers.get(id(optimizer))) and trainer.former_ids is not None:
            store.table().sync_state(optimizer, group)


def stepping(optimizer: Optimizer, work: Callable[[], None]) -> None:
    """Do ``work`` as a step. It calls ``before_update`` and ``after_update`` where it needs them."""
    if not (trained := _trained_by(optimizer)).stores:
        work()
        return
    running = threading.Lock()
    with running:
        try:
            trained.begin(optimizer, running.locked)
            work()
            trained.finish()
        finally:
            trained.leave()


def is_table(weight: Tensor) -> bool:
    """Return whether a parameter is a ZCH table's weight, or a converted matrix."""
    return len(plain(weight).shape) == 2 if plain(weight) is not weight else zch_table_of(weight) is not None


def before_stock_update(optimizer: Optimizer, weight: Tensor) -> None:
    """Give a table the plain gradient that an optimizer's own code expects. A wrapper has no such code."""
    store, grad = RowStore.existing(weight), weight.grad
    if isinstance(grad, RowGradient) and not (store and store.stepper()) and not _is_wrapper(optimizer):
        weight.grad = grad.to_dense()
    if store is not None and store.table() is not None:
        before_update(optimizer, store, is_ours=False)


def _is_wrapper(optimizer: Optimizer) -> bool:
    return any(isinstance(value, Optimizer) for value in vars(optimizer).values())


def before_update(optimizer: Optimizer, store: RowStore, is_ours: bool) -> None:
    """Make a ZCH table's gradient fit for ``optimizer``, or refuse a step that would go wrong."""
    weight, table = store.weight, store.table()
    if (grad := weight.grad) is None:
        return
    mend_(grad, table)
    if not is_ours and table.policies.eviction is not None:
        store.trainers[id(optimizer)].check_can_reset()
    if weight.is_cpu and not (is_ours or isinstance(optimizer, torch.optim.SGD)):
        _check_state_fits(optimizer, weight)
    if weight.is_cpu and (grad.is_built if isinstance(grad, RowGradient) else not grad.is_sparse):
        table.fill_all("a dense step", USE_SPARSE_STEP)
    origin.unstamp_(grad)


def after_update(optimizer: Optimizer, store: RowStore) -> None:
    """Note what a step has left: state that is its own work, and a gradient that may be used again."""
    store.trainers[id(optimizer)].note_state()
    if (grad := store.weight.grad) is not None and not isinstance(grad, RowGradient):
        set_origin_(grad, origin.Origin.now())


class TrainedTables:
    """The tables of one optimizer, and its present step on them. ``stores`` has the ZCH ones."""

    def __init__(self) -> None:
        self.members: list[int] | None = None  # the ids of its groups and parameters
        self.stores: list[tuple[RowStore, dict[str, Any]]] = []
        self.duration, self._count, self._step = 0.0, 0, RunningStep(0, _never)
        self._stepper: TableStepper | None = None
        self._hooks: list[RemovableHandle] = []

    def stepper_of(self, optimizer: Optimizer) -> TableStepper | None:
        """Return what updates the tables in the optimizer's place, if its class has that."""
        if self._stepper is None and (make := TABLE_STEPPERS.get(type(optimizer))) is not None:
            self._stepper = make(optimizer)
            paged_state.save_used_rows(optimizer)
        return self._stepper

    def hook(self, optimizer: Optimizer, stepper: TableStepper) -> None:
        """Have ``stepper`` take part in the step that is beginning, inside all of the user's hooks."""
        self.unhook()
        calls = partial(_plainly, stepper.step_tables), partial(_plainly, stepper.show_gradients)
        self._hooks = around_update(optimizer, *calls)

    def unhook(self) -> None:
        """Undo ``hook``."""
        while self._hooks:
            self._hooks.pop().remove()

    def find(self, optimizer: Optimizer, members: list[int]) -> None:
        """List the tables again."""
        self.members, self.stores, self._is_settled = members, _stores_of(optimizer), False
        tables = [store.table() for store, _ in self.stores]
        self._tables = frozenset(table.reference for table in tables)
        self._guards = {table.guard for table in tables}
        self._on_devices = [
            table.reference for table in tables if backend_of(table.store.values.device) != "cpu"
        ]

    def begin(self, optimizer: Optimizer, is_running: Callable[[], bool]) -> None:
        """Wait for the lookups that are under way, and keep others out for as long as ``is_running()``."""
        self._step, self._began = RunningStep(threading.get_ident(), is_running), time.monotonic()
        for guard in self._guards:
            guard.begin(self._step)
        for table in self._shared():
            table.shared.begin_change(is_sure_to_end=False)
        if not self._is_settled:
            for store, group in self.stores:
                if (table := store.table()) is not None:
                    table.sync_state(optimizer, group)
                    store.trainers[id(optimizer)].note_state()
                    table.original = None  # one that trains for itself is no average
            self._is_settled = True

    def finish(self) -> None:
        """Free the rows that the gradients had pinned."""
        for guard in self._guards:
            guard.current.note_step(self._tables, now())
            pins.release(guard.current, self._tables)
        origin.let_go()
        self.duration, self._count = time.monotonic() - self._began, self._count + 1
        for reference in () if self._count % _STEPS_PER_CHECK else self._on_devices:
            if (table := reference()) is not None:
                table.check_if_full()

    def leave(self) -> None:
        """Let lookups in again."""
        self._step.is_running = _never
        for table in self._shared():
            table.shared.end_change(table.stamps.latest[0])

    def _shared(self) -> list[Any]:
        if not any(guard.current.has_workers for guard in self._guards):
            return []
        tables = [reference() for reference in self._tables]
        return [table for table in tables if table and table.shared and not table.shared.is_in_worker]


def ids_in(groups: list[dict[str, Any]]) -> list[int]:
    """Return what changes when an optimizer's groups, or their parameters, do."""
    return [id(each) for group in groups for each in (group, *group["params"])]


def _trained_by(optimizer: Optimizer) -> TrainedTables:
    if (trained := _TRAINED.get(optimizer)) is None:
        trained = _TRAINED[optimizer] = TrainedTables()
    if trained.members != (members := ids_in(groups_of(optimizer))):
        trained.find(optimizer, members)
    return trained


def _stores_of(optimizer: Optimizer) -> list[tuple[RowStore, dict[str, Any]]]:
    """Return the store and the group of each ZCH table that ``optimizer`` trains."""
    return [
        (store, group)
        for group in groups_of(optimizer)
        for weight in group["params"]
        if (store := RowStore.existing(weight)) is not None and store.table() is not None
    ]


def _breaks_graph(optimizer: Optimizer) -> bool:
    """Return whether a compiled step must be heard. The compiler traces this."""
    return _WATCHED.has_zch or any(type(weight.grad) is RowGradient for weight in weights_of(optimizer))


def _before_step(optimizer: Optimizer, is_under_way: Callable[[], bool]) -> Callable[[], None] | None:
    """Begin a step, and return what pauses it, or None if it has no table."""
    if not (tables := list(filter(is_table, weights_of(optimizer)))):
        return None
    trained = _trained_by(optimizer)
    # torch runs no hook after a step that raised, and a traceback may keep it looking as if under way.
    deadline = time.monotonic() + _PATIENCE + 4 * trained.duration
    try:
        with no_subclass_functions():
            trained.begin(optimizer, lambda: is_under_way() and time.monotonic() < deadline)
            if (stepper := trained.stepper_of(optimizer)) is not None:
                trained.hook(optimizer, stepper)
            else:
                for weight in tables:
                    before_stock_update(optimizer, weight)
    except BaseException:
        trained.leave()
        raise
    return trained.leave


def _after_step(optimizer: Optimizer) -> None:
    if (trained := _TRAINED.get(optimizer)) is None:
        return
    trained.unhook()
    if trained.stores:
        with no_subclass_functions():
            try:
                for store, _ in trained.stores:
                    if id(optimizer) in store.trainers:
                        after_update(optimizer, store)
                trained.finish()
            finally:
                trained.leave()


def _after_load(optimizer: Optimizer) -> None:
    _LOADED.add(optimizer)
    if (stores := _stores_of(optimizer)) and (stepper := _trained_by(optimizer).stepper_of(optimizer)):
        _plainly(stepper.after_load)
    for store, group in stores:
        store.add_trainer(optimizer, group)
    look_again()


def _plainly(work: Callable[[], None]) -> None:
    with torch.no_grad(), no_subclass_functions():
        work()


def _check_state_fits(optimizer: Optimizer, weight: Tensor) -> None:
    if not optimizer.state.get(weight):
        check_fits(4 * weight.numel(), f"the state of {type(optimizer).__name__}", USE_SPARSE_STEP)


def _never() -> bool:
    return False
