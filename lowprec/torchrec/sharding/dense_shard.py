"""One rank's share of a table whose ids are its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from lowprec import init
from lowprec.distributed.ranks import Ranks
from lowprec.integrations.torchrec_shards import ShardedTensor
from lowprec.kernels.memory import empty_table, mark_changed
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.streams import derive, resolve_seed
from lowprec.tables.optimizer_state import plain
from lowprec.tables.store import RowStore
from lowprec.tensor.convert import new_parameter
from lowprec.tensor.packing import check_values, converted, saved_form, saved_packing, saved_rows, saved_shape
from lowprec.tensor.subclass import SRTensor, storage_dtype_of
from lowprec.torchrec.collections.configs import has_default_init
from lowprec.torchrec.sharding.base_shard import PlacedShard, outline_of
from lowprec.torchrec.sharding.guarded_optimizers import watch_shard
from lowprec.torchrec.sharding.ownership import Stripes


class DenseShard(PlacedShard):
    """This rank's rows of an ``nn.Embedding`` or ``nn.EmbeddingBag``, converted or not."""

    _layout: Stripes

    def __init__(self, whole: Any, holders: Sequence[int], ranks: Ranks) -> None:
        """Build a shard with no values. ``_take_over`` then fills it."""
        super().__init__()
        weight = whole.weight
        self._layout, self._ranks, self.sparse = Stripes(len(weight), holders), ranks, whole.sparse
        shape = self._layout.rows_of(ranks.own), plain(weight).shape[1]
        stored = empty_table(shape, plain(weight).dtype, ranks.device)
        if isinstance(weight, SRTensor):
            self.weight = new_parameter(
                stored, weight._stream.clone(), weight._settings, weight.requires_grad
            )
        else:
            self.weight = nn.Parameter(stored, weight.requires_grad)
        if ranks.size > 1:
            watch_shard(self)

    def _take_over(self, whole: Any, config: BaseEmbeddingConfig) -> None:
        """Take this rank's rows from the first rank's table or, if that is meta, from the config's init."""
        ranks, values, stored = self._ranks, plain(whole.weight).detach(), RowStore.of(self.weight).values
        is_meta, stream = ranks.gather((values.is_meta, getattr(whole.weight, "_stream", None)))[0]
        if isinstance(self.weight, SRTensor) and stream is not None:
            self.weight._stream.copy_(self._own_stream(stream))
        if is_meta:
            # Ranks that seed torch alike would otherwise all draw the same rows.
            seed = derive(resolve_seed(None), ranks.own)
            with (
                ranks.together(),
                torch.no_grad(),
                torch.random.fork_rng([] if stored.is_cpu else [stored.device]),
            ):
                torch.manual_seed(seed)
                if has_default_init(config):
                    init.uniform_(self.weight, self._layout.rows)
                elif len(stored):
                    config.init_fn(self.weight)
            return
        for rank in self._layout.holders:  # one at a time, so that the first rank needs no second table
            sent, received, part = [0] * ranks.size, [0] * ranks.size, stored[:0]
            if ranks.own == 0:
                part = self._layout.part(values, rank)
                sent[rank] = len(part)
            if ranks.own == rank:
                received[0] = len(stored)
            arrived = ranks.send_rows(part, sent, received)
            if ranks.own == rank:
                stored.copy_(arrived)

    def extra_repr(self) -> str:
        rows, width = self.weight.shape
        return f"{rows} of {self._layout.rows}, {width}, dtype={storage_dtype_of(self.weight)}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._layout.whole(saved_form(self.weight.data), self._ranks)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        _: object,
        __: object,
        missing: list[str],
        unexpected: list[str],
        ___: object,
    ) -> None:
        key, stored, spans = (
            prefix + "weight",
            RowStore.of(self.weight).values,
            self._layout.spans_of(self._ranks.own),
        )
        unexpected += [other for other in state_dict if other.startswith(prefix) and other != key]
        if key not in state_dict:
            missing.append(key)
            return
        saved, shape = state_dict[key], (self._layout.rows, self.weight.shape[1])
        dtype = storage_dtype_of(self.weight)
        with self._ranks.together():
            if (given := saved_shape(outline_of(saved))) != shape:
                raise ValueError(f"the saved {key} has shape {given}, but the table's is {shape}")
            if isinstance(saved, ShardedTensor):
                shards = {
                    (s.metadata.shard_offsets[0], len(s.tensor)): s.tensor for s in saved.local_shards()
                }
                if any((span.start, span.size) not in shards for span in spans):
                    raise ValueError(
                        f"the saved {key} is sharded in another way; go through torch.distributed.checkpoint"
                    )
                parts = [shards[span.start, span.size] for span in spans]
            else:
                parts = [saved_form(saved)[span.start : span.start + span.size] for span in spans]
            for part in parts:
                check_values(f"the saved {key}", *saved_rows(part), dtype)
        for target, part in zip(stored.split([span.size for span in spans]), parts, strict=True):
            is_packed = saved_packing(part) or is_scaled(target)
            target.copy_(converted(*saved_rows(part), dtype) if is_packed else part)
        mark_changed(self.weight)
