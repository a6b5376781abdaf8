"""One rank's share of a ZCH table, and how ids reach their owners when it is sharded or loaded."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from lowprec.compat.torchrec_shards import ShardedTensor
from lowprec.distributed.ranks import Ranks
from lowprec.kernels.memory import sent_to
from lowprec.tables.bags import check_ids
from lowprec.tables.index.interface import COUNTERS, check_distinct, flat_ids
from lowprec.tables.policies.admission import sketch_size
from lowprec.tables.policies.eviction import as_saved
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import check_values, saved_form, saved_packing, saved_rows
from lowprec.tensor.subclass import Settings, SRTensor
from lowprec.torchrec import boundaries
from lowprec.torchrec.ownership import Layout
from lowprec.torchrec.quotas import Quotas, census
from lowprec.torchrec.shards import Shard, shape_of
from lowprec.torchrec.whole_model import watch_shard
from lowprec.zch import TTL, MinCount, checkpoint, files, gaps, transfer
from lowprec.zch.checkpoint import BY_ROW, ROW_NUMBERS
from lowprec.zch.module import TableModule

SKETCH = "admission_counts"


class ZCHShard(TableModule, Shard):
    """The ids of a ZCH table that this rank owns. ``num_ids``, ``stats`` and the like cover only those."""

    def __init__(self, whole: TableModule, holders: Sequence[int], ranks: Ranks) -> None:
        """Build an empty shard. ``_take_over`` then fills it."""
        layout, sketch = Layout(whole.capacity, holders), None
        seed, eviction, admission = table_of(whole).policies
        if isinstance(admission, MinCount):
            counters = sketch_size(admission, whole.capacity)
            sketch = Layout(max(counters, len(layout.holders)), layout.holders)
            admission = dataclasses.replace(admission, counters=max(1, sketch.rows_of(ranks.own)))
        folder = table_of(whole).folder
        settings = getattr(whole.weight, "_settings", Settings())
        quotas = Quotas(layout, evicts=eviction is not None, expires=isinstance(eviction, TTL))
        super().__init__(
            dict(zip(layout.holders, quotas.most.tolist(), strict=True)).get(ranks.own, 1),
            whole.embedding_dim,
            dtype=table_of(whole).store.dtype,
            virtual_size=whole.virtual_size,
            on_miss=whole.on_miss,
            eviction=eviction,
            admission=admission,
            init_range=whole.init_range,
            sparse=whole.sparse,
            state_dtype=settings.state_dtype,
            rounding="nearest" if settings.nearest else "stochastic",
            seed=seed,
            device=ranks.device,
            storage=None if folder is None else folder.path,
        )
        table = table_of(self)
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
        is_source, state = self._ranks.own == 0, {}
        with self._ranks.together():
            source = self if whole.weight.is_meta else whole
            if is_source:
                with gaps.shortened({table_of(source): gaps.Part(gaps.needed_length(table_of(source)))}):
                    state = transfer.state_of(table_of(source), copy=False)
                if isinstance(whole.weight, SRTensor):
                    state["rng_state"] = whole.weight._stream
        outline = {n: v[:0].to("cpu", copy=True) if n in (*BY_ROW, SKETCH) else v for n, v in state.items()}
        outline = self._ranks.gather(outline)[0]
        state = state if is_source else outline
        if "rng_state" in state:
            state["rng_state"] = self._own_stream(state["rng_state"])
        state, _ = self._receive(state, "the table")
        self._take(lambda: transfer.load(table_of(self), state, None))

    def _receive(
        self, state: Mapping[str, Tensor], name: str, is_in_shards: bool = False
    ) -> tuple[dict[str, Tensor], bool]:
        """Send ids to their owners. Return this shard's checkpoint, and whether ids have new rows.

        Every rank calls this with some of the table's rows, and nothing changes yet. ``is_in_shards`` says
        that the rows may have been saved by these very shards.
        """
        ranks, was_listed = self._ranks, ROW_NUMBERS in state
        with ranks.together():
            state = gaps.unlisted(state) if was_listed else dict(state)
            by_row = [key for key in BY_ROW if key in state]
            ids = files.field(state, "ids", torch.int64, None).cpu()
            occupied = files.field(state, "occupied", torch.bool, len(ids)).cpu()
            rows, holders = occupied.nonzero().view(-1), list(self._layout.holders)
            files.field(state, "counters", torch.int64, len(COUNTERS))
            if uneven := [key for key in by_row if state[key].shape[:1] != ids.shape]:
                raise ValueError(f"cannot load {name}: its {uneven[0]!r} does not have a row for each id")
            owners = self._layout.owners(ids[rows])
        forms = [(key, state[key].dtype, state[key].shape[1:]) for key in by_row]
        spans = boundaries.spans_in(ids, occupied, rows, owners, holders)
        own = np.bincount(owners, minlength=ranks.size), gaps.end_of(occupied), len(ids), spans, forms
        sent, ends, lengths, all_spans, all_forms = zip(*ranks.gather(own), strict=True)
        if any(other != forms for other in all_forms):
            raise ValueError(f"cannot load {name}: the ranks were given different kinds of state")
        counts = np.stack(sent)
        self._check_room(counts.sum(0)[holders], name)

        saved = boundaries.saved_shards(lengths, all_spans) if is_in_shards else None
        if saved is not None and self._quotas.fit(saved[1]):  # every row returns to its place
            has_moved, parts, shares = False, np.cumsum([0, *lengths]), np.zeros_like(counts)
            shares[:, holders] = np.diff(saved[0].clip(parts[:-1, None], parts[1:, None]))
            if shares.sum() > shares.trace():
                sizes = shares[ranks.own].tolist(), shares[:, ranks.own].tolist()
                state |= {key: ranks.send_rows(state[key], *sizes) for key in by_row}
        elif has_moved := counts.sum() > counts.trace() or not self._quotas.fit(np.array(ends)[holders]):
            rows = rows[torch.from_numpy(np.argsort(owners, kind="stable"))]
            sizes = counts[ranks.own].tolist(), counts[:, ranks.own].tolist()
            state |= {key: ranks.send_rows(state[key][rows], *sizes) for key in by_row}
        if has_moved:  # a sketch cannot be taken apart by id, so it is of use only to the shard that made it
            state.pop(SKETCH, None)
        return self._as_own(state), has_moved or was_listed

    def _as_own(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return this shard's checkpoint, given its own rows and sketch beside the whole table's totals."""
        state, counters = dict(state), files.field(state, "counters", torch.int64, len(COUNTERS)).clone()
        sketch = state.pop(SKETCH, None)
        size = 0 if self._sketch_layout is None else self._sketch_layout.rows_of(self._ranks.own)
        if sketch is not None and 0 < len(sketch) == size:
            state |= {SKETCH: sketch, "admission_in_use": sketch.count_nonzero()}
        # Every shard sees each lookup, and the first has the other totals.
        if self._number or not self._is_holder:
            counters[1:] = 0
        state.pop("last_shard_deltas", None)
        return state | {"counters": counters, "last_delta": torch.zeros(2, dtype=torch.int64)}

    def _take(self, install: Callable[[], None]) -> None:
        """Have ``install`` replace this shard's contents. Every rank calls this."""
        with self._ranks.together():
            install()
        self._share_contents()

    def _share_contents(self) -> None:
        """Tell every rank what a load or a removal has left in this shard."""
        index = table_of(self).index
        own = self._tallies(), (index.size, gaps.end_of(index.occupied()))
        tallies, extents = zip(*self._ranks.gather(own), strict=True)
        self._tallies_elsewhere = sum(tallies) - self._tallies()
        self._quotas.restart(*np.array(extents)[list(self._layout.holders)].T)
        self._follow_quotas()

    def _tallies(self) -> Tensor:
        return tallies_of([self], torch.device("cpu"))[0]

    def import_rows(self, ids: Tensor, vectors: Tensor) -> None:
        """Import those of ``ids`` that this rank owns. Every rank calls this, with the same arguments."""
        with self._ranks.together():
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

    def reset_parameters(self) -> None:
        """Forget this shard's ids. Call it on every rank."""
        super().reset_parameters()
        self._quotas.forget()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this is one shard of a table, which cannot be loaded or resized alone; use "
            "lowprec.torchrec.save and load, which can also change the capacity"
        )

    load = grow = apply_delta = _refuse

    def _check_room(self, needed: np.ndarray, name: str) -> None:
        if self._quotas.fit(needed):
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

    def _saved_layout(self) -> Layout:
        """Return where this shard's saved rows lie among those of the whole table."""
        table, holders = table_of(self), self._layout.holders
        rows = gaps.saved_part(table).length
        return self._layout if rows == table.capacity else Layout(rows * len(holders), holders)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # A loader writes into these before ids move or are known to fit, so the weight is a copy.
        state = transfer.state_of(table_of(self), copy=not keep_vars)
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
            boundaries.mark_(state["ids"], state["occupied"], self._number, self._saved_layout())
        for name, value in state.items():
            layout = (
                self._saved_layout() if name in BY_ROW else self._sketch_layout if name == SKETCH else None
            )
            destination[prefix + name] = value if layout is None else layout.whole(value, self._ranks)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        _: Any,
        __: Any,
        missing: list[str],
        unexpected: list[str],
        ___: Any,
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        name, state = prefix.rstrip(".") or "the table", {}
        if not any(self._ranks.gather(bool(own))):
            missing += [prefix + key for key in checkpoint.REQUIRED]
            return
        with self._ranks.together():
            if absent := [key for key in checkpoint.REQUIRED if key not in own]:
                raise ValueError(f"cannot load {name}: the state dict lacks its {absent}")
            for key, value in own.items():
                is_split = key in (*BY_ROW, SKETCH)
                state[key] = _local(value, self._layout.holders, self._ranks) if is_split else value
            if "rng_state" in state:
                state["rng_state"] = self._own_stream(state["rng_state"])
        unexpected += [prefix + key for key in own if key not in checkpoint.KEYS]
        total = shape_of(own["ids"])[0]
        if (found := sum(self._ranks.gather(len(state["ids"])))) != total:
            raise ValueError(
                f"cannot load {name}: the ranks have {found:,} of its {total:,} rows between "
                "them; to change the number of ranks, go through torch.distributed.checkpoint"
            )
        received, has_moved = self._receive(state, name, isinstance(own["ids"], ShardedTensor))
        with self._ranks.together():
            checked = transfer.check(table_of(self), received)
        if has_moved or len(checked.moves[0]):  # ids have changed rows, so optimizers' state is reset
            self._take(lambda: transfer.load(table_of(self), received, None))
        else:
            self._take(lambda: transfer.install_alone(table_of(self), checked))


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


def _local(value: Tensor, holders: Sequence[int], ranks: Ranks) -> Tensor:
    """Return the rows that this rank brings to a load: its shards, or its share of a plain tensor."""
    if not isinstance(value, ShardedTensor):
        return Layout(len(value), holders).part(saved_form(value), ranks.own)
    parts = [shard.tensor for shard in value.local_shards()]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if parts else torch.empty(0, *shape_of(value)[1:], dtype=value.dtype)
