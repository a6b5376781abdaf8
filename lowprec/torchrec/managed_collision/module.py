"""Our id map behind torchrec's ``ManagedCollisionModule``, for those who keep FBGEMM's tables."""

import copy
import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchrec import JaggedTensor
from torchrec.distributed.mc_embedding_modules import BaseShardedManagedCollisionEmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection, ManagedCollisionModule

from lowprec._checks import positive_int, warn
from lowprec.integrations.autograd import active_ddp
from lowprec.integrations.patching import once
from lowprec.integrations.torchrec_collections import (
    collision_configs,
    collision_modules,
    collision_parts,
    collision_state,
    fused_lookups,
)
from lowprec.io import saved_index
from lowprec.io.fields import integers
from lowprec.io.saved_table import SKETCH, SKETCH_IN_USE, SavedTable
from lowprec.kernels.streams import resolve_seed, signed
from lowprec.modules.averaging import AveragedMap, check_keeps_rows
from lowprec.tables.checks import check_policies
from lowprec.tables.gradients.pins import RowLists
from lowprec.tables.index import new_index
from lowprec.tables.index.host_group import HostGroup
from lowprec.tables.index.interface import (
    MAX_CAPACITY,
    IdIndex,
    IndexGroup,
    IndexMember,
    Policies,
    Targets,
    find,
    flat_ids,
)
from lowprec.tables.lookups.bags import check_ids
from lowprec.tables.policies.admission import Admission, MinCount, sketch_size
from lowprec.tables.policies.eviction import Adaptive, Eviction, as_saved, has_clock, read_clock
from lowprec.tables.stamps import now
from lowprec.torchrec.collections.zch_collections import tables_of
from lowprec.torchrec.managed_collision.sharder import ShardedWeightedBags
from lowprec.torchrec.managed_collision.tables import (
    USE_ZCH_COLLECTION,
    CollisionTable,
    FusedTable,
    UnshardedTable,
    follow_lookups,
)
from lowprec.zch import TTL

_CPU = torch.device("cpu")
_COUNTS = "admission_counts"
_UNCACHED_KERNELS = ("fused", "fused_uvm")

_Features = dict[str, JaggedTensor]


class ZCHManagedCollisionModule(ManagedCollisionModule, AveragedMap):
    """Maps any int64 id to a row of its own, in a torchrec ``ManagedCollisionCollection``.

    The table stays torchrec's. In a ``ManagedCollisionEmbeddingBagCollection`` or
    ``ManagedCollisionEmbeddingCollection``, a reused row gets new weights and optimizer state, and a row
    that awaits a gradient is never evicted. An id without a row reads the last row (of its shard), which
    is kept at zero. docs/torchrec.md lists what this route cannot give.

    Args:
        zch_size: The table's ``num_embeddings``.
        device: Where the ids that it is given are. The map stays on the CPU.
        eviction: ``lowprec.zch.Adaptive()``, ``LRU()``, ``LFU()``, or a ``TTL`` with one span for all
            features.
        admission: ``lowprec.zch.MinCount(n)`` or ``Probability(p)``.
        seed: Seeds the admission policy.

    >>> module = ZCHManagedCollisionModule(100)
    >>> ids = JaggedTensor(torch.tensor([2**60, -1, 2**60]), lengths=torch.tensor([3]))
    >>> module({"items": ids})["items"].values()
    tensor([0, 1, 0])
    """

    device: torch.device
    ids: Tensor
    occupied: Tensor
    scores: Tensor
    _optional_state = (_COUNTS,)  # `lowprec.load` does not mind if only one side has it

    def __init__(
        self,
        zch_size: int,
        device: torch.device | str | None = None,
        *,
        eviction: Eviction | None = None,
        admission: Admission | None = None,
        seed: int = 0,
    ) -> None:
        if positive_int("zch_size", zch_size, MAX_CAPACITY) < 2:
            raise ValueError("zch_size must be at least 2 on each rank, since one row is kept for misses")
        check_policies(eviction, admission)
        if isinstance(eviction, TTL) and isinstance(eviction.ttl, Mapping):
            raise ValueError(
                "torchrec joins a table's features before they get here, so give one TTL for all"
            )
        super().__init__(torch.device(device or "cpu"), [0, zch_size])
        self._size, self._first, self._segments, self._is_shard = zch_size, 0, [0, zch_size], False
        self._eviction, self._admission, self._seed = eviction, admission, resolve_seed(seed)
        self._index: IdIndex | None = None  # made at first use, so that a meta module costs nothing
        self._group: IndexGroup = HostGroup([IndexMember(0)])
        self._tables: list[CollisionTable] = []  # those that it is in front of, as far as it knows
        self._reused: list[Tensor] = []  # for `evict`, if it knows of none
        self._is_in_collection = False
        self._rows_used, self._has_warned, self._was_left_out = 0, False, False
        # torchrec shards and saves buffers that have an entry for each row. These mirror the map.
        for name, dtype in (("ids", torch.int64), ("occupied", torch.bool), ("scores", torch.float64)):
            self.register_buffer(name, torch.zeros(zch_size, dtype=dtype, device=self.device))
        self._make_room_for_counts()
        once(register_module_module_registration_hook, _find_tables)

    def forward(self, features: _Features, mutate_miss_lengths: bool = True) -> _Features:
        """Return the features with rows in place of ids. In training, new ids get theirs first."""
        return self.remap(self.profile(self.preprocess(features)))

    def preprocess(self, features: _Features) -> _Features:
        """Scramble ids, one to one, so that torchrec's choice of rank spreads patterned ids evenly."""
        for feature in features.values():
            check_ids(feature.values(), None, "the feature's values")
        return {
            name: _with_values(feature, _scrambled(feature.values())) for name, feature in features.items()
        }

    @torch.compiler.disable
    def profile(self, features: _Features) -> _Features:
        """In training, give rows to new ids."""
        if not self.training or not features:
            return features
        self._check_not_replicated()
        self._check_rows_were_reset()
        for table in self._tables:
            table.prepare_to_train(evicts=self._eviction is not None)
        index, ids = self._map(), torch.cat([flat_ids(feature.values()) for feature in features.values()])
        found = self._group.find([index], ids, (0, len(ids)))
        found.choose(self._pending_rows, [read_clock(self._eviction)])
        # The lowest free row goes first, so all the rows below a mark have been used.
        if len(rows := found.new_rows(0)):
            self._restart(rows[rows < self._rows_used])
            self._rows_used = max(self._rows_used, int(rows.max()) + 1)
        if found.apply(Targets(lambda: [None], ()), now()) and not self._has_warned:
            self._has_warned = True
            warn(
                f"this ZCHManagedCollisionModule is full, so new ids miss. It needs more than {self._size:,} "
                "rows, or an eviction policy and rows that await no gradient. This is said once."
            )
        return features

    def remap(
        self, features: _Features, mutate_miss_lengths: bool = True, write_weights: Tensor | None = None
    ) -> _Features:
        """Replace ids by rows. Lengths never change, so weights and positions stay aligned."""
        remapped = {}
        for name, feature in features.items():
            rows = find(self._map(), feature.values())
            if (is_miss := rows < 0).any():
                for table in self._tables:
                    table.clear_miss_row()
            rows = rows.masked_fill_(is_miss, self._size - 1).add_(self._first)
            remapped[name] = _with_values(feature, rows.to(feature.values().device))
        return remapped

    def evict(self) -> Tensor | None:
        """Return the rows that have gone to a new id since the last call, unless it has reset them itself."""
        reused, self._reused = self._reused, []
        return (torch.cat(reused).unique() + self._first).to(self.ids.device) if reused else None

    def output_size(self) -> int:
        """Return the number of rows."""
        return self._size

    def input_size(self) -> int:
        """Return 0, which tells torchrec that any int64 is an id."""
        return 0

    def buckets(self) -> int:
        """Return the number of shards."""
        return len(self._segments) - 1

    def open_slots(self) -> Tensor:
        """Return the number of free rows."""
        return torch.tensor([self._size - 1 - self._map().size])

    def validate_state(self) -> None:
        """Rebuild the map from the buffers. torchrec calls this after a load."""
        if self._was_left_out:  # the buffers are as old as the last save
            self._was_left_out = False
            return
        own = collision_state(self)
        self._check_segments(own.segments)
        header = dict(saved_index.describe(empty := self._new_index()).header)
        header["counters"][0] = lookups = int(own.lookups)
        if SKETCH in header:
            counts = self.get_buffer(_COUNTS).view(-1).cpu()
            header[SKETCH_IN_USE] = counts[:8].view(torch.int64)[0].clone()
            header[SKETCH] = counts[8 : 8 + len(header[SKETCH])]
        if self._eviction is not None and not isinstance(self._eviction, Adaptive):
            header["eviction_times"][0] = -math.inf if has_clock(self._eviction) else lookups
        rows = {"ids": self.ids, "occupied": self.occupied, "eviction_scores": self.scores}
        saved = SavedTable(header, {name: value[:-1].cpu() for name, value in rows.items()})
        self._index = saved_index.prepare(saved, empty.capacity, empty.policies, _CPU)()
        self._reused, self._rows_used = [], int(self.ids[-1])
        for table in self._tables:
            if isinstance(table, UnshardedTable):
                table.after_load()

    def rebuild_with_output_id_range(
        self, output_id_range: tuple[int, int], output_segments: list[int], device: torch.device | None = None
    ) -> "ZCHManagedCollisionModule":
        """Return an empty module for one shard's rows."""
        if self._index is not None and self._index.size:
            raise ValueError(
                "this ZCHManagedCollisionModule has ids, which sharding would lose; shard it first"
            )
        first, end = output_id_range
        shard = ZCHManagedCollisionModule(
            end - first,
            device or self.device,
            eviction=self._eviction,
            admission=self._admission,
            seed=self._seed,
        )
        shard._first, shard._segments, shard._is_shard = first, list(output_segments), True
        collision_state(shard).segments[: len(output_segments)] = torch.tensor(output_segments)
        shard._make_room_for_counts()
        return shard

    def _make_room_for_counts(self) -> None:
        """Add the buffer that saves how many of ``MinCount``'s counters are in use, and then the counters.

        torchrec shards a buffer by rows, so its width must do for every shard.
        """
        if isinstance(self._admission, MinCount):
            heights = [end - first for first, end in pairwise(self._segments) if end > first]
            width = max(-(-(8 + sketch_size(self._admission, rows - 1)) // rows) for rows in heights)
            self.register_buffer(_COUNTS, self.ids.new_zeros((self._size, width), dtype=torch.uint8))

    def _prepare_to_follow(self, name: str, own: Self) -> Callable[[], None]:
        ours, theirs = self._map().contents(), own._map().contents()
        if not (torch.equal(ours.occupied, theirs.occupied) and torch.equal(ours.ids, theirs.ids)):
            check_keeps_rows(name, own._eviction)

        def follow() -> None:
            self._index, self._rows_used = copy.deepcopy(own._index), own._rows_used

        return follow

    def _map(self) -> IdIndex:
        if self._index is None:
            self._index = self._new_index()
        return self._index

    def _new_index(self) -> IdIndex:
        return new_index(self._size - 1, Policies(self._seed, self._eviction, self._admission), _CPU)

    def _pending_rows(self) -> list[RowLists]:
        """Return the rows that must keep their ids."""
        parts = [torch.empty(0, dtype=torch.int64, device=_CPU)]
        if self._eviction is not None:
            parts += [rows.cpu() for table in self._tables for rows in table.pending_rows()]
        rows = torch.cat(parts)
        rows = rows[rows < self._size - 1]
        return [RowLists(rows, [(0, len(rows))])]

    def _restart(self, rows: Tensor) -> None:
        if not len(rows):
            return
        for table in self._tables:
            table.restart(rows)
        if not self._tables:
            self._reused.append(rows)

    def _check_rows_were_reset(self) -> None:
        if self._reused and self._is_in_collection:
            raise RuntimeError(
                "rows have gone to new ids, which would keep the evicted ids' vectors. Put the "
                "ManagedCollisionCollection and its tables in a ManagedCollisionEmbeddingBagCollection or "
                "ManagedCollisionEmbeddingCollection, or reset the rows from its evict() after each call."
            )

    def _check_checkpoint(self, saved: Mapping[str, Tensor]) -> None:
        """``lowprec.load`` calls this before it changes anything."""
        if (segments := saved.get("_output_segments_tensor")) is not None:
            self._check_segments(segments[:])

    def _check_segments(self, saved: Tensor) -> None:
        segments = [edge for edge in saved.tolist() if edge >= 0]
        if segments != self._segments:
            raise ValueError(
                f"the checkpoint's shards start at rows {segments[:-1]}, but these at {self._segments[:-1]}; "
                "a ZCHManagedCollisionModule cannot be resharded, though a ZCH collection can"
            )

    def _check_not_replicated(self) -> None:
        ddp = active_ddp()
        if not self._is_shard and ddp is not None and ddp.process_group.size() > 1:
            raise RuntimeError(
                "a ZCHManagedCollisionModule cannot train while it is replicated: each rank would give the "
                "same row to a different id. Shard its collection row-wise."
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own = collision_state(self)
        if self._index is not None:
            contents = self._index.contents()
            self.ids[:-1], self.occupied[:-1] = contents.ids, contents.occupied
            self.ids[-1] = self._rows_used  # the last row has no id
            own.lookups.fill_(contents.counters[0])
            if contents.sketch is not None:
                counts = torch.cat([integers([contents.sketch_in_use]).view(torch.uint8), contents.sketch])
                self.get_buffer(_COUNTS).view(-1)[: len(counts)] = counts
            if contents.scores is not None:
                self.scores[:-1] = as_saved(self._eviction, contents.scores, contents.times)[0].nan_to_num(
                    posinf=0
                )
        if not own.segments.is_meta:  # leaving the meta device blanks it
            own.segments.fill_(-1)[: len(self._segments)] = torch.tensor(self._segments)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = [name for name in collision_state(self).saved_buffers if name != _COUNTS]
        absent = [name for name in names if prefix + name not in state_dict]
        if absent and absent != names:  # a part of a map means nothing, even with strict=False
            raise ValueError(f"cannot load {prefix[:-1] or 'the id map'}: the state dict lacks its {absent}")
        self._was_left_out = bool(absent)
        counts = state_dict.pop(prefix + _COUNTS, None)
        if not absent and (own := getattr(self, _COUNTS, None)) is not None:  # others' counts start again
            fits = counts is not None and counts.shape == own.shape
            state_dict[prefix + _COUNTS] = counts if fits else torch.zeros_like(own)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _find_tables(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Show each module its table, which torchrec never does, as a collection is given both."""
    if isinstance(parent, ManagedCollisionCollection) and isinstance(child, nn.ModuleDict):
        for module in child.values():
            if isinstance(module, ZCHManagedCollisionModule):
                module._is_in_collection = True
    is_sharded = isinstance(parent, BaseShardedManagedCollisionEmbeddingCollection)
    if child is None or not (is_sharded or isinstance(parent, BaseManagedCollisionEmbeddingCollection)):
        return
    maps, tables = parts = collision_parts(parent, **{name: child})
    if child not in parts or None in parts:
        return
    if not any(isinstance(module, ZCHManagedCollisionModule) for module in collision_modules(maps).values()):
        return
    if is_sharded:
        _attach_sharded(maps, tables, keeps_weights=isinstance(parent, ShardedWeightedBags))
    else:
        _attach_unsharded(maps, tables)


def _attach_unsharded(maps: ManagedCollisionCollection, collection: nn.Module) -> None:
    tables = []
    # Unsharded, torchrec pairs modules with tables by their order, whatever their names.
    for config, module in zip(maps.embedding_configs(), collision_modules(maps).values(), strict=False):
        if isinstance(module, ZCHManagedCollisionModule):
            table = dict(tables_of(collection).items()).get(config.name)
            if not isinstance(table, (nn.Embedding, nn.EmbeddingBag)):
                raise TypeError(
                    f"a ZCHManagedCollisionModule needs a stock table, but this {type(collection).__name__} "
                    f"has none called {config.name!r}; a ZCH collection maps ids itself, so use it alone"
                )
            tables.append(UnshardedTable(config, table))
            module._tables.append(tables[-1])
    follow_lookups(collection, tables)


def _attach_sharded(maps: Any, collection: Any, keeps_weights: bool) -> None:
    modules, configs = collision_modules(maps), collision_configs(maps)
    for lookup in fused_lookups(collection):
        tables = []
        if lookup.config.is_weighted and maps.need_preprocess and not keeps_weights:
            raise ValueError(
                "torchrec's sharder would drop the per-sample weights of this managed-collision collection. "
                "Use lowprec.torchrec.shard(model), or pass sharders=lowprec.torchrec.get_sharders()."
            )
        for number, config in enumerate(lookup.config.embedding_tables):
            if isinstance(module := modules[config.name], ZCHManagedCollisionModule):
                if (kernel := config.compute_kernel.value) not in _UNCACHED_KERNELS:
                    raise ValueError(
                        f"a ZCHManagedCollisionModule cannot reset the rows of table {config.name!r} in the "
                        f"{kernel!r} kernel; plan it as one of {_UNCACHED_KERNELS}, or {USE_ZCH_COLLECTION}"
                    )
                tables.append(FusedTable(configs[config.name], lookup.emb_module, number))
                module._tables.append(tables[-1])
        follow_lookups(lookup, tables)


def _with_values(feature: JaggedTensor, values: Tensor) -> JaggedTensor:
    return JaggedTensor(
        values, feature.weights_or_none(), feature.lengths_or_none(), feature.offsets_or_none()
    )


def _scrambled(ids: Tensor) -> Tensor:
    """Multiply by an odd number, then fold the high half into the low. Both steps can be undone."""
    ids = ids.long() * signed(0x9E3779B97F4A7C15)
    return ids ^ ((ids >> 32) & 0xFFFFFFFF)
