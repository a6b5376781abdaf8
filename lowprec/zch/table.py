"""What both ZCH modules are: a directory of ids, and a weight with a row for each."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lowprec import init
from lowprec._checks import positive_int, warn
from lowprec.kernels import ops
from lowprec.kernels.memory import CHUNK_ELEMENTS, empty_table
from lowprec.kernels.streams import Purpose, derive, new_stream, resolve_seed
from lowprec.kernels.tasks import Task, finish
from lowprec.tensor import lookup
from lowprec.tensor.bags import check_ids
from lowprec.tensor.convert import new_parameter
from lowprec.tensor.subclass import (
    STORAGE_DTYPES,
    Rounding,
    Settings,
    check_state_dtype,
    is_nearest,
    storage_of,
)
from lowprec.zch import checkpoint
from lowprec.zch.admission import Admission
from lowprec.zch.checks import check_on_miss, check_policies, check_unshared
from lowprec.zch.device_directory import AnyDirectory, DeviceDirectory, home_of
from lowprec.zch.directory import Directory
from lowprec.zch.eviction import Eviction
from lowprec.zch.idmap import MAX_CAPACITY, hashed
from lowprec.zch.lock import SharedLock
from lowprec.zch.pending import Lookup, Pending
from lowprec.zch.row_state import StateTracker, without_rows

OnMiss = Literal["zeros", "fallback", "error"]

_STEPS_PER_CHECK = 256  # how often optimizer steps ask a device whether its table is full


class Table(nn.Module):
    """Turns ids into rows, and gives a row fresh values whenever it goes to a new id."""

    weight: nn.Parameter
    _steps = 0

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        virtual_size: int = 2**50,
        on_miss: OnMiss = "zeros",
        eviction: Eviction | None = None,
        admission: Admission | None = None,
        init_range: tuple[float, float] | None = None,
        sparse: bool = False,
        state_dtype: torch.dtype = torch.float32,
        rounding: Rounding = "stochastic",
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        shape = positive_int("capacity", capacity, MAX_CAPACITY), positive_int("embedding_dim", embedding_dim)
        if dtype not in (*STORAGE_DTYPES, torch.float32):
            raise ValueError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
        check_state_dtype(state_dtype)
        if dtype == torch.float32 and state_dtype != dtype:
            raise ValueError(
                "state_dtype=torch.bfloat16 needs a 16-bit dtype; for an fp32 table, pass it to lowprec.optim"
            )
        check_policies(eviction, admission)
        check_on_miss(on_miss, admission)
        settings = Settings(torch.float32, state_dtype, is_nearest(rounding))
        self._virtual_size = positive_int("virtual_size", virtual_size)
        default_range = init.uniform_range(self._virtual_size, dtype)
        self._init_range = default_range if init_range is None else init._checked_range(init_range, dtype)
        self._on_miss, self.sparse = on_miss, sparse
        self._eviction, self._admission, self._seed = eviction, admission, resolve_seed(seed)
        self._bounds = init._bounds(self.init_range, dtype)
        self._lock = SharedLock()
        self._warned: set[str] = set()

        stored = empty_table(shape, dtype, device)
        is_plain = dtype == torch.float32
        self.weight = (
            nn.Parameter(stored) if is_plain else new_parameter(stored, new_stream(self._seed), settings)
        )
        self._fill_free_rows(0)

    @property
    def capacity(self) -> int:
        """How many ids the table can hold."""
        return self.weight.shape[0]

    @property
    def embedding_dim(self) -> int:
        """The width of a vector."""
        return self.weight.shape[1]

    @property
    def virtual_size(self) -> int:
        """The size of the id space that the table was built for. It is read-only."""
        return self._virtual_size

    @property
    def init_range(self) -> tuple[float, float]:
        """``(low, high)`` of the starting values, as given or from the init policy. It is read-only."""
        return self._init_range

    @property
    def on_miss(self) -> OnMiss:
        """What an id without a row gets. It may be set between steps, as when a table goes to serving."""
        return self._on_miss

    @on_miss.setter
    def on_miss(self, value: OnMiss) -> None:
        check_on_miss(value, self._admission)
        self._on_miss = value

    @property
    def num_ids(self) -> int:
        """How many ids have a row."""
        self._check_if_full()
        return self._directory.map.size

    def contains(self, ids: Tensor) -> Tensor:
        """Return whether each id has a row, in the shape of ``ids``. Nothing changes."""
        check_ids(ids, None, "ids")
        with self._lock:
            rows = self._directory.map.find(flat_ids(ids, self._directory.device))
        return (rows >= 0).view(ids.shape).to(ids.device)

    def stats(self) -> dict[str, int | float]:
        """Return numbers that are ready to log.

        - ``lookups``: the training lookups so far. Eval counts nothing.
        - ``hits``, ``inserts``, ``misses``: these add up to the ids of those lookups.
        - ``evictions``: the ids that have lost their rows in them.
        - ``num_ids``, ``capacity``, and ``load``, which is their ratio.
        - ``bytes``: the vectors and all bookkeeping, but no optimizer.
        """
        parts = (self.weight, self._directory, self._pending, self._tracker)
        num_ids = self.num_ids
        sizes = {"num_ids": num_ids, "capacity": self.capacity, "load": num_ids / self.capacity}
        return {**self._directory.counters, **sizes, "bytes": sum(part.nbytes for part in parts)}

    def reset_parameters(self) -> None:
        """Forget every id, zero the counters of :meth:`stats`, and refill every row with starting values."""
        with self._lock.exclusive():
            self._adopt(self._new_directory())
            self._fill_free_rows(0)

    def extra_repr(self) -> str:
        policies = {"eviction": self._eviction, "admission": self._admission, "sparse": self.sparse}
        options = "".join(f", {name}={value}" for name, value in policies.items() if value)
        dtype = storage_of(self.weight).dtype
        return f"{self.capacity}, {self.embedding_dim}, dtype={dtype}, on_miss={self.on_miss!r}{options}"

    # These are made at first use, so that a huge table on the meta device costs nothing. That use
    # may be under inference_mode, whose tensors could not be trained on afterwards.
    @cached_property
    def _directory(self) -> AnyDirectory:
        return self._new_directory()

    @cached_property
    @torch.inference_mode(False)
    def _pending(self) -> Pending:
        return Pending(self.capacity, self._home)

    @cached_property
    @torch.inference_mode(False)
    def _tracker(self) -> StateTracker:
        return StateTracker(self.capacity, self._home)

    @property
    def _home(self) -> torch.device | None:
        return home_of(storage_of(self.weight).device)

    @torch.inference_mode(False)
    def _new_directory(self) -> AnyDirectory:
        arguments, home = (self.capacity, self._seed, self._eviction, self._admission), self._home
        return Directory(*arguments) if home is None else DeviceDirectory(*arguments, home)

    @torch.inference_mode(False)
    def _follow_weight(self) -> None:
        """Bring all that has been made so far to the device of the weight."""
        made, home = vars(self), self._home
        if "_directory" in made:
            self._directory = checkpoint.moved(self._directory, home)
        for name in ("_pending", "_tracker"):
            if name in made:
                made[name].move(home)

    def _adopt(self, directory: AnyDirectory, pending: Pending | None = None) -> None:
        """Take another set of ids."""
        capacity, home = directory.map.capacity, self._home
        self._pending.is_replaced = True
        self._directory, self._seed = directory, directory.seed
        self._pending = pending or Pending(capacity, home)
        self._tracker.restart(capacity, home)
        self._watch()
        self._warned = set()

    def _watch(self) -> None:
        """Listen for optimizers. That cannot wait for a lookup, which may be inside a step's closure."""
        is_on_cpu = isinstance(self._directory, Directory)
        on_step = self._pending.stepped if is_on_cpu else partial(_after_step, weakref.ref(self))
        self._tracker.watch(self.weight, on_step)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_directory" in state:
            self._follow_weight()
            self._watch()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta and not self.weight.is_meta:
            self.reset_parameters()
        else:
            self._follow_weight()
        return self

    def _real_storage(self) -> Tensor:
        stored = storage_of(self.weight)
        if stored.is_meta:
            raise RuntimeError("the table is on the meta device; call to_empty(device=...) before using it")
        return stored.data

    def _locked(self) -> AbstractContextManager[None]:
        """Hold this during a lookup. Training changes the index, so it has the table to itself."""
        return self._lock.exclusive() if self.training else self._lock

    def _rows(self, ids: Tensor, feature: str | None) -> Task[lookup.Rows]:
        """Map checked ids to rows. In training, new ids get theirs first."""
        weight, device = self.weight, ids.device
        if device != self._directory.device and home_of(device) != home_of(self._directory.device):
            self._follow_weight()  # the weight was moved by hand
        ids, pending, redone = flat_ids(ids, self._directory.device), self._pending, None
        is_tracked = self._eviction is not None or self._admission is not None or self.on_miss == "fallback"
        is_redoing = torch._C._current_graph_task_id() != -1  # for an activation checkpoint
        if is_redoing:
            redone = self._replay(ids) if is_tracked else None
            rows = self._directory.map.find(ids) if redone is None else redone.rows
        elif self.training:
            rows = yield from self._assign(ids, feature)
        else:
            rows = yield from self._find(ids)

        read, borrowed = rows, None
        if self.on_miss == "fallback":
            read, borrowed = self._fall_back(ids, rows)
        elif self.on_miss == "error" and (is_redoing or not self.training) and (rows < 0).any():
            raise KeyError(f"id {ids[rows < 0][0]} is not in the table (on_miss='error')")
        record = redone or (
            pending.record(weight, ids, rows, borrowed, self.training) if is_tracked else None
        )
        on_backward = pending.check_current if record is None else record.on_backward
        trained = rows.to(device)
        return lookup.Rows(trained if read is rows else read.to(device), trained, self.sparse, on_backward)

    def _fall_back(self, ids: Tensor, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the rows to read, and those of them that misses borrow."""
        is_missed = rows < 0
        if isinstance(self._directory, DeviceDirectory):
            borrowed = (hashed(ids, 0) % self.capacity).masked_fill_(~is_missed, -1)
            return rows.maximum(borrowed), borrowed
        if not is_missed.any():
            return rows, None
        borrowed = hashed(ids[is_missed], 0) % self.capacity
        return rows.masked_scatter(is_missed, borrowed), borrowed

    def _replay(self, ids: Tensor) -> Lookup | None:
        if self.training and not self.weight.requires_grad:
            raise RuntimeError(
                "an activation checkpoint cannot redo the lookup of a frozen ZCH table that is still taking "
                "in ids; put the table in eval mode"
            )
        return self._pending.replay(ids)

    def _find(self, ids: Tensor) -> Task[Tensor]:
        self._warn_if_ids_were_lost()
        directory = self._directory
        if isinstance(directory, Directory):
            return (yield from directory.map.finding(ids))
        return directory.map.find(ids)

    def _warn_if_ids_were_lost(self) -> None:
        if self._directory.is_untouched and not self.weight.is_inference() and self.weight._version:
            self._warn_once(
                f"this {self._noun} has had its weight written but holds no ids, so every lookup "
                "misses. Ids are not parameters or buffers: copy them with load_state_dict or import_rows."
            )

    def _assign(self, ids: Tensor, feature: str | None) -> Task[Tensor]:
        check_unshared(self)
        self._watch()
        directory, request = self._directory, (ids, feature, self._pending, self.on_miss == "error")
        if isinstance(directory, Directory):
            outcome = yield from directory.assign(*request, self._start_rows)
        else:
            outcome = directory.assign(*request)
            if outcome.new_rows.numel():
                yield from self._start_rows(outcome.new_rows, outcome.new_ids)
        if outcome.turned_away:
            self._warn_full()
        return outcome.rows

    def _start_rows(self, rows: Tensor, ids: Tensor) -> Task[None]:
        yield from self._fill(rows, ids, derive(self._seed, Purpose.INIT))
        self._reset_rows(rows, may_have_grad=self._eviction is not None)

    def _check_if_full(self) -> None:
        """Give the warning that a lookup on a device could not give without waiting for it."""
        if isinstance(self._directory, DeviceDirectory) and self._directory.has_turned_away:
            self._warn_full()

    def _warn_full(self) -> None:
        remedy = "an eviction policy" if self._eviction is None else "fewer new ids between optimizer steps"
        self._warn_once(
            f"this {self._noun} is full: none of its {self.capacity:,} rows can go to a new "
            f"id, so new ids are misses. It needs a larger capacity or {remedy}. "
            "This is said once; stats() counts them."
        )

    @property
    def _noun(self) -> str:
        """What warnings call it."""
        return type(self).__name__

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _reset_rows(self, rows: Tensor, may_have_grad: bool = True) -> None:
        """Remove every trace of the ids that had ``rows`` before."""
        self._tracker.reset(self.weight, rows)
        self._pending.refilled(rows)
        if may_have_grad and self.weight.grad is not None:  # applied already, but not yet cleared
            self.weight.grad = without_rows(self.weight.grad, rows)

    def _fill(self, rows: Tensor, ids: Tensor, key: int) -> Task[None]:
        # This goes around autograd's version count: no pending backward pass reads these rows again.
        stored = self._real_storage()
        device = stored.device
        return ops.as_task(ops.init_rows_, stored, rows.to(device), ids.to(device), key, self._bounds)

    def _fill_free_rows(self, first: int) -> None:
        """Fill rows from ``first`` on, so that a fallback to one reads an ordinary starting vector."""
        device = storage_of(self.weight).device
        for start in range(first, 0 if self.weight.is_meta else self.capacity, CHUNK_ELEMENTS):
            rows = torch.arange(start, min(start + CHUNK_ELEMENTS, self.capacity), device=device)
            finish(self._fill(rows, rows, derive(self._seed, Purpose.INIT, 1)))


def flat_ids(ids: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Return ids in the form that a directory on ``device`` takes."""
    return ids.to(device, torch.int64).contiguous().view(-1)


def _after_step(reference: "weakref.ref[Table]") -> None:
    if (table := reference()) is not None:
        table._pending.stepped()
        table._steps += 1
        if not table._steps % _STEPS_PER_CHECK:
            table._check_if_full()
