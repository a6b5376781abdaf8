"""What every ZCH module has: its parameter, its public methods and its state dict."""

import copy
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, SupportsIndex

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec import init
from lowprec._checks import positive_int
from lowprec.distributed.ddp_tables import watch_ddp
from lowprec.integrations.module_internals import (
    REPLICA_MARKS,
    MovableModule,
    registered_parameters,
    without_load_hooks,
)
from lowprec.io import by_id, restore_table
from lowprec.io.applying import apply_delta
from lowprec.io.formats import file
from lowprec.io.model_parts import TablesApart
from lowprec.io.saved_table import KEYS, OLD_VECTORS, REQUIRED, SavedTable
from lowprec.io.snapshot import full_snapshot, index_snapshot, snapshot
from lowprec.kernels.streams import new_stream, resolve_seed
from lowprec.modules import growth
from lowprec.modules.averaging import Averaged
from lowprec.modules.pretrained import LoadsPretrained
from lowprec.tables import retrieval, weight_initialisers
from lowprec.tables.checks import (
    NOT_EXPORTABLE,
    REPLICATED,
    SHARED,
    check_on_miss,
    check_policies,
    checked_padding_idx,
)
from lowprec.tables.concurrency import processes
from lowprec.tables.index.interface import MAX_CAPACITY, Policies
from lowprec.tables.lookups.bags import check_ids
from lowprec.tables.lookups.zch_group import ZCHGroups
from lowprec.tables.memory import space
from lowprec.tables.memory.disk import Folder
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.optimizer_state import plain, wrapped_like
from lowprec.tables.policies.admission import Admission
from lowprec.tables.policies.eviction import Eviction
from lowprec.tables.start_distribution import checked_range
from lowprec.tables.zch_table import MappedTable, OnMiss, Options, Use, table_of
from lowprec.tensor.convert import new_parameter
from lowprec.tensor.dtypes import TABLE_DTYPES, Rounding, check_state_dtype, is_nearest
from lowprec.tensor.packing import packing_for, row_form
from lowprec.tensor.saved_guard import for_loading, guarded
from lowprec.tensor.subclass import Settings


class TableModule(Averaged, LoadsPretrained, MovableModule):
    """A module that holds a ``MappedTable``, whose rows are its parameter ``weight``."""

    weight: nn.Parameter
    sparse: bool
    _held: MappedTable
    _converts_saved_weight = True  # so the load hook of a converted module leaves that as it was saved

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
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
        storage: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        shape = positive_int("capacity", capacity, MAX_CAPACITY), positive_int("embedding_dim", embedding_dim)
        if dtype not in TABLE_DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(map(str, TABLE_DTYPES))}; got {dtype!r}")
        check_state_dtype(state_dtype)
        if dtype == torch.float32 and state_dtype != dtype:
            raise ValueError(
                "state_dtype=torch.bfloat16 needs a narrow dtype; for an fp32 table, pass it to lowprec.optim"
            )
        check_policies(eviction, admission)
        check_on_miss(on_miss, admission)
        settings = Settings(
            torch.float32, state_dtype, is_nearest(rounding), packing=packing_for(dtype, shape[1])
        )
        default_range = init.uniform_range(virtual_size := positive_int("virtual_size", virtual_size), dtype)
        init_range = default_range if init_range is None else checked_range(init_range, dtype)
        options = Options(
            virtual_size, init_range, type(self).__name__, padding_idx=checked_padding_idx(padding_idx)
        )
        policies = Policies(resolve_seed(seed), eviction, admission)
        columns, plain_dtype = row_form(dtype, shape[1])
        folder = None if storage is None else Folder(storage)
        stored = space.allocate(
            (shape[0], columns), plain_dtype, torch.empty(0, device=device).device, folder
        )
        is_plain = dtype == torch.float32
        self.weight = (
            nn.Parameter(stored) if is_plain else new_parameter(stored, new_stream(policies.seed), settings)
        )
        self.sparse, self._groups = sparse, ZCHGroups()
        watch_ddp()
        self._held = MappedTable(self.weight, policies, options, on_miss, folder)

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
        return self._held.options.virtual_size

    @property
    def init_range(self) -> tuple[float, float]:
        """``(low, high)`` of the starting values, however they were set. It is read-only."""
        return self._held.start.range

    @property
    def padding_idx(self) -> int | None:
        """The id that stands for padding, if any. Setting it removes that id, so do so between steps."""
        return self._held.options.padding_idx

    @padding_idx.setter
    def padding_idx(self, value: int | None) -> None:
        table, pad = table_of(self), checked_padding_idx(value)
        if pad is not None and not self.weight.is_meta:
            self.remove(torch.tensor([pad], device="cpu"))
        table.options = table.options._replace(padding_idx=pad)
        table.revise()

    @property
    def on_miss(self) -> OnMiss:
        """What an id without a row gets. It may be set between steps, as when a table goes to serving."""
        return self._held.on_miss

    @on_miss.setter
    def on_miss(self, value: OnMiss) -> None:
        check_on_miss(value, self._held.policies.admission)
        self._held.on_miss = value

    @property
    def num_ids(self) -> int:
        """How many ids have a row."""
        return table_of(self).num_ids

    def contains(self, ids: Tensor) -> Tensor:
        """Return whether each id has a row, in the shape of ``ids``. Nothing changes."""
        check_ids(ids, None, "ids")
        return table_of(self).contains(ids)

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return ``n`` of the table's ids, drawn uniformly and with replacement. Nothing changes."""
        return retrieval.sample(table_of(self), n, generator)

    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return ``(scores, ids)`` of each query's ``k`` greatest inner products with the table's vectors.

        ``queries`` has the shape ``(..., embedding_dim)``, and each result ``(..., k)``, with the best first.
        The search is exact, and makes no copy of the table. Scores are float32, and have no gradient.
        """
        return retrieval.topk(table_of(self), queries, k)

    def metadata(self, ids: Tensor) -> dict[str, Tensor]:
        """Return what the policies know of each id, as tensors in the shape of ``ids``. Nothing changes.

        - ``held``: whether it has a row. If not, the eviction policy's numbers, in float64, are NaN.
        - ``last_seen``, under ``LRU`` or one ``TTL``: the number of its last training lookup, or the
          clock's time then.
        - ``expires``, under ``TTL``: the step or time after which it goes.
        - ``uses``, under ``LFU``: its uses, with old ones counting less. Under ``Adaptive``: the training
          lookups that used it, up to 255, beside its ``worth`` now.
        - ``sightings``, under ``MinCount``: the sketch's count of it, which stops once it has a row.
        """
        check_ids(ids, None, "ids")
        return by_id.metadata(table_of(self), ids)

    def remove(self, ids: Tensor) -> int:
        """Erase ids with their vectors, metadata and optimizer state, and return how many had a row.

        An id counts once, however often it is given. Call it between steps: the backward pass of a
        lookup made before it raises.
        """
        check_ids(ids, None, "ids")
        return by_id.remove(table_of(self), ids)

    def stats(self) -> dict[str, int | float]:
        """Return numbers that are ready to log.

        - ``lookups``: the training lookups so far. Eval counts nothing.
        - ``hits``, ``inserts``, ``misses``: these add up to the ids of those lookups.
        - ``evictions``: the ids that have lost their rows in them.
        - ``num_ids``, ``capacity``, and ``load``, which is their ratio.
        - ``bytes``: the vectors and all bookkeeping, but no optimizer, and no row that is untouched.
        """
        return table_of(self).stats()

    def reset_parameters(self) -> None:
        """Forget every id, zero the counters of :meth:`stats`, and refill every row with starting values."""
        by_id.clear(table_of(self))

    def save(self, path: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Write the table, its noise stream and its state in ``optimizer`` to a safetensors file.

        A file already at ``path`` is replaced atomically. The optimizer's options are not saved.
        A signal handler may call this. Other threads may look up ids or apply deltas meanwhile.
        """
        table = table_of(self)
        table.guard.unchanging(lambda: file.write(path, snapshot(table, optimizer).tensors()))

    def load(self, source: file.Source, optimizer: Optimizer | None = None) -> None:
        """Replace the contents with those of a file from :meth:`save`, or of a ``state_dict``.

        The capacity may differ, as long as the ids fit. Each id's state in ``optimizer`` follows it.
        """
        table = table_of(self)
        table.check_owned()
        state = {name: for_loading(value, has_ids=True) for name, value in file.read(source).items()}
        restore_table.prepare(table, SavedTable.from_tensors(state), optimizer)()

    def grow(self, capacity: int, optimizer: Optimizer | None = None) -> None:
        """Add rows, in place. Each id keeps its row, its metadata and its state in ``optimizer``.

        Call it between steps: the backward pass of a lookup made before it raises.
        """
        growth.grow(table_of(self), capacity, optimizer)

    def export_rows(self) -> tuple[Tensor, Tensor]:
        """Return ``(ids, vectors)``: plain copies of all that the table holds.

        The vectors have the stored dtype, or from a table of 8 or 4 bits, float32.
        """
        return by_id.export_rows(table_of(self))

    def import_rows(self, ids: Tensor | np.ndarray, vectors: Tensor | np.ndarray) -> None:
        """Give each id its vector, rounded to nearest, and fresh optimizer state.

        Ids already there are overwritten, and others stay. Admission is skipped and nothing is
        evicted: if the ids do not all fit, this raises. ``padding_idx`` is left out.
        """
        by_id.import_rows(table_of(self), by_id.as_tensor(ids), by_id.as_tensor(vectors))

    def apply_delta(self, delta: file.Source) -> None:
        """Take the next delta of this table's log: see :func:`lowprec.apply_delta`."""
        apply_delta(self, delta)

    def extra_repr(self) -> str:
        table = table_of(self)
        policies = {
            "eviction": table.policies.eviction,
            "admission": table.policies.admission,
            "sparse": self.sparse,
        }
        options = "".join(f", {name}={value}" for name, value in policies.items() if value)
        options += "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        dtype = table.store.dtype
        return f"{self.capacity}, {self.embedding_dim}, dtype={dtype}, on_miss={self.on_miss!r}{options}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and "_held" in vars(self):
            weight_initialisers.check_copy(self._held.store.weight, value)
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(NOT_EXPORTABLE)

    def __getstate__(self) -> dict[str, Any]:
        return {"_held": table_of(self)} | super().__getstate__()  # the table must see its weight shared

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_ddp()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if (table := table_of(self)).extent < table.capacity and table.store.values.is_cpu:
            way_out = "use table.save(path), which writes only the rows in use"
            check_fits(table.store.values.nbytes, "a pickle of all the table's rows", way_out)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        table, weight, copy_module = table_of(self), self.weight, super().__deepcopy__
        earlier = {key for key in memo if isinstance(key, int)} if table.is_in_worker else None

        def copied() -> Any:
            for key in () if earlier is None else memo.keys() - earlier:
                del memo[key]  # a worker tries again if the table changes, and must reuse no part
            is_special = table.extent < table.capacity or table.folder is not None
            if is_special and weight.is_cpu and id(weight) not in memo:
                # torch would copy the rows that were never used too, and into memory.
                folder = copy.deepcopy(table.folder, memo)
                used = space.copied(table.store.values, table.capacity, table.extent, folder)
                own = plain(weight)
                memo[id(own)] = nn.Parameter(used, weight.requires_grad) if own is weight else used
            return copy_module(memo)

        return table.reading(copied)

    def _move(self, move: Callable[[], object], convert: Callable[[Tensor], Tensor]) -> None:
        table, work = table_of(self), partial(self._move_between_steps, move, convert)
        table.guard.exclusively(work if table.original is None else partial(table.original.moving, work))

    def _move_between_steps(self, move: Callable[[], object], convert: Callable[[Tensor], Tensor]) -> None:
        table = table_of(self)
        weight, was_meta, was_shared = self.weight, self.weight.is_meta, _is_shared(table)
        is_special = table.is_paged or table.folder is not None
        sample = convert(torch.empty(1, dtype=weight.dtype, device=weight.device)) if is_special else None
        if sample is not None and table.folder is not None:
            space.check_on_cpu(sample.device)
        if sample is not None and sample.is_cpu and sample.is_shared():
            processes.prepare(table)
        is_plain = plain(weight) is weight and not was_meta
        if sample is not None and sample.is_cpu and is_plain and sample.dtype != weight.dtype:
            way_out = "build the table with that dtype, and cast only the other modules"
            check_fits(weight.numel() * sample.itemsize, "casting all of the table's rows", way_out)
        if sample is not None and was_meta and sample.is_cpu:  # torch would allocate all of it
            self.register_parameter("weight", None)
            try:
                move()
            finally:
                self.weight = weight
            self._make_real(sample.device)
        else:
            move()
        table = table_of(self)
        if was_meta and not self.weight.is_meta:
            self.reset_parameters()
        table.follow_weight()
        table.move_to_files()
        table.revise()
        if _is_shared(table) and not was_shared:
            processes.share(table)
            table.refuses_training = SHARED

    def _make_real(self, device: torch.device) -> None:
        """Give a weight on the meta device memory, for the caller to fill."""
        table = table_of(self)
        stored = space.allocate(table.store.values.shape, table.store.values.dtype, device, table.folder)
        self.weight = nn.Parameter(wrapped_like(self.weight, stored), self.weight.requires_grad)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # for what a subclass adds
        del destination[prefix + "weight"]  # a stock table would take it, and give each id another's row
        state = {"vectors": self} if isinstance(destination, TablesApart) else self._saved_state()
        destination.update({prefix + name: value for name, value in state.items()})

    def _saved_state(self) -> dict[str, Tensor]:
        state = full_snapshot(table_of(self)).tensors()
        return state | {"vectors": guarded(state["vectors"])}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        local_metadata, _, missing_keys, *_ = rest
        if prefix + "vectors" in state_dict:  # hooks look for a parameter's values under its name
            state_dict[prefix + OLD_VECTORS] = for_loading(state_dict.pop(prefix + "vectors"), has_ids=True)
        with without_load_hooks(self) as hooks:
            for hook in hooks:
                hook(state_dict, prefix, *rest)
            given = {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
            is_own = {
                name: name in KEYS or name == OLD_VECTORS or name.startswith("optimizer.") for name in given
            }
            own = {name: for_loading(value, has_ids=True) for name, value in given.items() if is_own[name]}
            self._load_own(own, prefix.rstrip("."), local_metadata.get("assign_to_params_buffers", False))
            # torch loads what a subclass adds, and lists unexpected keys.
            others = {prefix + name: value for name, value in given.items() if not is_own[name]}
            super()._load_from_state_dict(others, prefix, *rest)
        missing_keys[:] = [key for key in missing_keys if key != prefix + "weight"]
        missing_keys += [] if own else [prefix + name for name in REQUIRED]

    def _index_state(self) -> dict[str, Tensor]:
        """Return all that a replica needs but the vectors, of which it takes as many as there are ``ids``."""
        return index_snapshot(table_of(self)).tensors()

    def _load_index_state(self, state: Mapping[str, Tensor]) -> None:
        """Take what a replica's ``_index_state`` returned, once the table has that replica's vectors."""
        restore_table.take_ids(table_of(self), state)

    def _load_own(self, own: dict[str, Tensor], name: str, assign: bool) -> None:
        if not own:
            return
        try:  # vectors without their ids mean nothing, so a part is an error even with strict=False
            saved = SavedTable.from_tensors({key: value for key, value in own.items() if key != "rng_state"})
            take = restore_table.prepare(table_of(self), saved, keeps_state=True)
        except ValueError as error:
            raise ValueError(f"cannot load {name or type(self).__name__}: {error}") from None
        if self.weight.is_meta and assign:
            self._make_real(saved.rows["vectors"].device)
            table_of(self)  # which takes the new weight
        take()


def use_of(module: Any, feature: str | None = None, insert: bool = True) -> Use:
    """Return what a lookup needs to know of a module."""
    table = module._held
    if table.store.weight is not registered_parameters(module).get("weight"):
        table = table_of(module)
    if module.training and not vars(module).keys().isdisjoint(REPLICA_MARKS):
        raise RuntimeError(REPLICATED)
    admits, only_reads = module.training and bool(insert), module.training and not insert
    return Use(
        table, table.revision, admits, module.sparse, feature, table.on_miss, table.withheld, only_reads
    )


def _is_shared(table: MappedTable) -> bool:
    return table.store.values.is_cpu and table.store.values.is_shared()
