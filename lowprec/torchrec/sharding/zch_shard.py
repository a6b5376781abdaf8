"""One rank's share of a ZCH table, and how ids reach their owners when it is sharded or loaded."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from lowprec.distributed import retrieval as sharded_retrieval
from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import IdShard
from lowprec.integrations.torchrec_shards import ShardedTensor
from lowprec.io import restore_table
from lowprec.io.by_id import as_tensor
from lowprec.io.resharding import as_share, count_by_owner, rows_of
from lowprec.io.saved_table import BY_ROW, OLD_VECTORS, ROW_NUMBERS, SKETCH, SKETCH_KEYS, SavedTable, end_of
from lowprec.io.snapshot import full_snapshot, snapshot
from lowprec.kernels.memory import sent_to
from lowprec.modules.zch_module import TableModule
from lowprec.tables.index.interface import COUNTERS, check_distinct, flat_ids
from lowprec.tables.lookups.bags import check_ids
from lowprec.tables.memory.lazy import fetched
from lowprec.tables.policies.admission import sketch_size
from lowprec.tables.policies.eviction import as_saved
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import check_values, saved_form, saved_packing, saved_rows
from lowprec.tensor.subclass import Settings
from lowprec.torchrec.sharding import boundaries
from lowprec.torchrec.sharding.base_shard import PlacedShard, shape_of
from lowprec.torchrec.sharding.guarded_optimizers import watch_shard
from lowprec.torchrec.sharding.ownership import ShardLayout
from lowprec.torchrec.sharding.quotas import Quotas, census
from lowprec.zch import TTL, MinCount


class ZCHShard(TableModule, PlacedShard, IdShard):
    """The ids of a ZCH table that this rank owns. ``num_ids``, ``stats`` and the like cover only those."""

    def __init__(self, whole: TableModule, holders: Sequence[int], ranks: Ranks) -> None:
        """Build an empty shard. ``_take_over`` then fills it."""
        layout, sketch = ShardLayout(whole.capacity, holders), None
        seed, eviction, admission = table_of(whole).policies
        if isinstance(admission, MinCount):
            counters = sketch_size(admission, whole.capacity)
            sketch = ShardLayout(max(counters, len(layout.holders)), layout.holders)
            admission = dataclasses.replace(admission, counters=max(1, sketch.rows_of(ranks.own)))
        folder = table_of(whole).folder
        settings = getattr(whole.weight, "_settings", Settings())
        quotas = Quotas(layout, evicts=eviction is not None, expires=isinstance(eviction, TTL))
        super().__init__(
            dict(zip(layout.holders, quotas.most.tolist(), strict=True)).get(ranks.own, 1),
            whole.embedding_dim,
            padding_idx=whole.padding_idx,
            dtype=table_of(whole).store.dtype,
            virtual_size=whole.virtual_size,
            on_miss=whole.on_miss,
            eviction=eviction,
            admission=admission,
            init_range=table_of(whole).options.init_range,
            sparse=whole.sparse,
            state_dtype=settings.state_dtype,
            rounding="nearest" if settings.nearest else "stochastic",
            seed=seed,
            device=ranks.device,
            storage=None if folder is None else folder.path,
        )
        if (table := table_of(self)).start != table_of(whole).start:
            table.restart(table_of(whole).start)
        table.options = table.options._replace(noun="rank's shard of a ZCH table", has_every_id=False)
        table.spare = table.capacity - max(1, layout.rows_of(ranks.own))
        self._quotas, self._ranks, self._sketch_layout = quotas, ranks, sketch
        self._follow_quotas()
        place = self._number if self._is_holder else -1, len(layout.holders)
        table.options = table.options._replace(shard=place)
        self._tallies_elsewhere = torch.zeros_like(self._tallies())
        self.weight.requires_grad_(whole.weight.requires_grad)
        self.train(whole.training)
        if ranks.size > 1:
            watch_shard(self)

    @property
    def capacity(self) -> int:
        """This shard's part of the table's capacity, for now."""
        return max(1, self._layout.rows_of(self._ranks.own))

    def stats(self) -> dict[str, int | float]:
        """Return the numbers of this shard alone."""
        return super().stats() | {"capacity": self.capacity, "load": self.num_ids / self.capacity}

    def _follow_quotas(self) -> None:
        self._layout, table = self._quotas.layout, table_of(self)
        table.withheld = table.capacity - self._layout.rows_of(self._ranks.own)

    def _take_over(self, whole: TableModule) -> None:
        """Take this rank's ids, and the seed, from the first rank's table."""
        with self._ranks.together():
            saved, tensors = None, {}
            if self._ranks.own == 0:
                saved = snapshot(table_of(self if whole.weight.is_meta else whole))
                no_rows = _without_sketch(saved.picked(torch.empty(0, dtype=torch.int64, device="cpu")))
                tensors = {name: fetched(tensor).cpu() for name, tensor in no_rows.tensors().items()}
        tensors = self._ranks.gather(tensors)[0]
        self._load(SavedTable.from_tensors(tensors) if saved is None else saved, "the table")

    def _load(self, saved: SavedTable, name: str, is_in_shards: bool = False) -> None:
        """Send ids to their owners, and install this shard's. Every rank calls this with some of the rows.

        ``is_in_shards`` says that the rows may have been saved by these very shards.
        """
        ranks, holders = self._ranks, list(self._layout.holders)
        with ranks.together():
            counts = count_by_owner(saved, self)
            spans = boundaries.spans_in(saved, self._layout) if is_in_shards else None
        forms = [(key, value.dtype, value.shape[1:]) for key, value in sorted(saved.rows.items())]
        reports = ranks.gather((counts, saved.end_of_ids, len(saved), spans, forms))
        all_counts, ends, lengths, all_spans, all_forms = zip(*reports, strict=True)
        if any(other != forms for other in all_forms):
            raise ValueError(f"cannot load {name}: the ranks were given different kinds of state")
        moves = np.stack(all_counts)
        self._check_room(moves.sum(0)[holders], name)
        bounds = boundaries.saved_shards(lengths, all_spans) if is_in_shards else None
        keeps_rows = True
        if bounds is not None and self._fits(bounds[1]):  # every row returns to its place
            parts, moves = np.cumsum([0, *lengths]), np.zeros_like(moves)
            moves[:, holders] = np.diff(bounds[0].clip(parts[:-1, None], parts[1:, None]))
        elif moves.sum() > moves.trace() or not self._fits(np.array(ends)[holders]):
            order = torch.cat([rows_of(saved, self, rank, count) for rank, count in enumerate(counts)])
            saved, keeps_rows = _without_sketch(saved.picked(order)), False  # it cannot be split by id
        if moves.sum() > moves.trace():
            sizes = moves[ranks.own].tolist(), moves[:, ranks.own].tolist()
            rows = {key: ranks.send_rows(fetched(saved.rows[key]), *sizes) for key, _, _ in forms}
            saved = SavedTable(saved.header, rows)
        with ranks.together():  # if ids have changed rows, optimizers' state is reset
            keeps_rows &= saved.end_of_ids <= table_of(self).capacity
            take = restore_table.prepare(table_of(self), as_share(saved, self), keeps_state=keeps_rows)
        self._take(take)

    def _take(self, replace: Callable[[], None]) -> None:
        """Have ``replace`` replace this shard's contents. Every rank calls this."""
        with self._ranks.together():
            replace()
        self._share_contents()

    def _share_contents(self) -> None:
        """Tell every rank what a load or a removal has left in this shard."""
        index = table_of(self).index
        own = self._tallies(), (index.size, end_of(index.occupied()))
        tallies, extents = zip(*self._ranks.gather(own), strict=True)
        self._tallies_elsewhere = sum(tallies) - self._tallies()
        self._quotas.restart(*np.array(extents)[list(self._layout.holders)].T)
        self._follow_quotas()

    def _tallies(self) -> Tensor:
        return tallies_of([self], torch.device("cpu"))[0]

    def import_rows(self, ids: Tensor | np.ndarray, vectors: Tensor | np.ndarray) -> None:
        """Import those of ``ids`` that this rank owns. Every rank calls this, with the same arguments."""
        with self._ranks.together():
            ids, vectors = as_tensor(ids), as_tensor(vectors)
            check_ids(ids, None, "ids")
            if ids.dim() == 1 and isinstance(vectors, Tensor) and vectors.shape[:1] == ids.shape:
                self._check_all_rows(ids, vectors)
                is_own = torch.from_numpy(self._layout.owners(ids) == self._ranks.own)
                ids, vectors = ids.long()[is_own], vectors[is_own]
            else:
                super().import_rows(ids, vectors)  # it says what is wrong
            (own,) = census([self], [ids]).tolist()
        self._share_contents()  # under a TTL, the shards' rows end anywhere
        sizes, arrivals = np.array(self._ranks.gather(own))[list(self._layout.holders)].T
        self._check_room(self._quotas.reach(sizes + arrivals), "the table, with these ids,")
        self._quotas.divide(sizes, arrivals, must_fit=True)
        self._follow_quotas()
        with self._ranks.together():
            super().import_rows(ids, vectors)

    def _check_all_rows(self, ids: Tensor, vectors: Tensor) -> None:
        """Raise for what only its owner would refuse, by which time the other ranks would have changed."""
        check_distinct(flat_ids(ids).clone())
        if table_of(self).store.dtype == torch.float16 and (
            vectors.is_floating_point() or saved_packing(vectors)
        ):
            check_values("vectors", *saved_rows(saved_form(vectors)), torch.float16)

    def remove(self, ids: Tensor) -> int:
        """Erase those of ``ids`` that this rank owns, and count them. Every rank calls this alike."""
        with self._ranks.together():
            check_ids(ids, None, "ids")
            ids = flat_ids(ids)
            found = super().remove(ids[torch.from_numpy(self._layout.owners(ids) == self._ranks.own)])
        self._share_contents()  # a quota must now cover the gaps among a shard's rows
        return found

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw from the ids of all the shards. Every rank calls this, each with its own ``n``."""
        return sharded_retrieval.sample(table_of(self), self._ranks, n, generator)

    def topk(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Search all the shards. Every rank calls this, each with its own queries."""
        return sharded_retrieval.topk(table_of(self), self._ranks, queries, k)

    def reset_parameters(self) -> None:
        """Forget this shard's ids. Call it on every rank."""
        super().reset_parameters()
        self._quotas.forget()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "this is one shard of a table, which cannot be loaded or resized alone; use "
            "lowprec.save and lowprec.load, which can also change the capacity"
        )

    load = grow = apply_delta = _refuse

    def _fits(self, rows: np.ndarray) -> bool:
        return self._quotas.fit(rows)

    def _check_room(self, needed: np.ndarray, name: str) -> None:
        if self._fits(needed):
            return
        place, total = np.argmax(needed - self._quotas.most), int(needed.sum())
        if total > self._layout.rows:
            reason, enough = f"but its capacity is {self._layout.rows:,}", total
        else:
            reason = (
                f"of which rank {self._layout.holders[place]} owns {needed[place]:,}, but that rank's shard "
                f"has {self._quotas.most[place]:,} rows"
            )
            enough = int(needed.max()) * len(needed)
        raise ValueError(f"{name} holds {total:,} ids, {reason}; build the table with capacity >= {enough:,}")

    def _saved_state(self) -> dict[str, Tensor]:
        state = full_snapshot(table_of(self)).tensors()
        totals = self._tallies() + self._tallies_elsewhere.cpu()
        _, counters, in_use, clocks = totals.tensor_split([1, len(COUNTERS) + 1, len(COUNTERS) + 2])
        _, times = as_saved(
            table_of(self).policies.eviction, torch.empty(0), clocks.view(torch.float64).tolist()
        )
        shared = {
            "counters": counters,
            "admission_in_use": in_use[0],
            "eviction_times": torch.tensor(times, dtype=torch.float64, device="cpu"),
        }
        state |= {name: value.clone() for name, value in shared.items() if name in state}
        if self._is_holder and not state["ids"].is_meta:
            boundaries.mark_(state["ids"], state["occupied"], self._number, self._layout)
        layouts = dict.fromkeys(BY_ROW, self._layout)
        layouts |= {} if self._sketch_layout is None else {SKETCH: self._sketch_layout}
        return state | {n: layouts[n].whole(value, self._ranks) for n, value in state.items() if n in layouts}

    def _load_own(self, own: dict[str, Tensor], name: str, assign: bool) -> None:
        ranks, name = self._ranks, name or "the table"
        if not any(ranks.gather(bool(own))):
            return
        with ranks.together():
            state = {key: value for key, value in own.items() if key != ROW_NUMBERS and "." not in key}
            for key in state.keys() & {*BY_ROW, OLD_VECTORS, SKETCH}:
                state[key] = _local(state[key], self._layout.holders, ranks)
            try:
                saved = SavedTable.from_tensors(state)
            except ValueError as error:
                raise ValueError(f"cannot load {name}: {error}") from None
        if (found := sum(ranks.gather(len(saved)))) != (total := shape_of(own["ids"])[0]):
            raise ValueError(
                f"cannot load {name}: the ranks have {found:,} of its {total:,} rows between "
                "them; to change the number of ranks, use lowprec.save and lowprec.load"
            )
        self._load(saved, name, isinstance(own["ids"], ShardedTensor))


def tallies_of(shards: Sequence[ZCHShard], device: torch.device) -> tuple[Tensor, list[int]]:
    """Return numbers that add up, over ranks, to each table's ``IdIndex.tallies``, and how many each has.

    A checkpoint keeps any one rank's copy of those, so all ranks must know them.
    """
    parts, is_kept, sizes = [], [], []
    for shard in shards:
        parts += (own := table_of(shard).index.tallies())
        sizes.append(sum(map(len, own)))
        # Every shard counts each lookup and keeps the clocks, so only the first reports those.
        is_first, num_clocks = shard._is_holder and not shard._number, sizes[-1] - len(COUNTERS) - 2
        is_kept += [True, is_first, *[True] * len(COUNTERS), *[is_first] * num_clocks]
    mask = sent_to(is_kept, device)
    return torch.cat(parts).to(device) * mask if parts else mask, sizes


def _without_sketch(saved: SavedTable) -> SavedTable:
    return dataclasses.replace(saved, header={k: v for k, v in saved.header.items() if k not in SKETCH_KEYS})


def _local(value: Tensor, holders: Sequence[int], ranks: Ranks) -> Tensor:
    """Return the rows that this rank brings to a load: its shards, or its share of a plain tensor."""
    if not isinstance(value, ShardedTensor):
        return ShardLayout(len(value), holders).part(saved_form(value), ranks.own)
    parts = [shard.tensor for shard in value.local_shards()]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if parts else torch.empty(0, *shape_of(value)[1:], dtype=value.dtype)
