"""One parameter's part of a checkpoint of a whole model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn
from urllib.parse import quote

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lowprec.compat.saved_folder import SavedFolder
from lowprec.distributed.ranks import Ranks
from lowprec.tables.memory import lazy
from lowprec.tables.state import holding, plain
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_shape
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.saved_rows import rows_in_layout, rows_of_shard, saved_run
from lowprec.torchrec.shards import Shard
from lowprec.torchrec.zch_shard import SKETCH, ZCHShard
from lowprec.zch import checkpoint, files, gaps, transfer
from lowprec.zch.module import TableModule

_SHARD_STATE = ("counters", "eviction_times", "admission_in_use", *checkpoint.LISTED_SKETCH)


class SavedParameter:
    """All that is saved beside one parameter. For a ZCH table, loading takes in the table too."""

    def __init__(self, name: str, weight: Tensor, module: Any, optimizer: Optimizer | None) -> None:
        self.name, self.weight, self.module, self.optimizer = name, weight, module, optimizer
        self.shard = module if isinstance(module, Shard) else None
        self.is_zch = isinstance(module, TableModule) and weight is module.weight
        self.key = key_of(name)
        prefix = f"model.{name.removesuffix('weight')}"
        self.table_keys = {prefix + own: own for own in checkpoint.KEYS if self.is_zch}

    def describe(self) -> dict[str, Any]:
        """Return what this rank writes."""
        state, shard, shape = {}, self.shard, self.weight.shape
        cut: Callable[[Tensor], Tensor] = Tensor.detach
        if self.is_zch:
            part = gaps.saved_part(table_of(self.module))
            shape, cut = torch.Size([part.length, shape[1]]), partial(part.of, table_of(self.module))
        if shape != self.weight.shape:
            state["capacity"] = torch.tensor(shard._layout.rows if shard else len(self.weight), device="cpu")
        if isinstance(self.weight, SRTensor):
            state["rng_state"] = self.weight._stream
        if self.optimizer is not None:
            if self.is_zch:
                transfer.meet(table_of(self.module), self.optimizer)
            if any(isinstance(each, DTensor) for each in self.optimizer.state.get(self.weight, {}).values()):
                self._refuse_dtensor()
            state |= checkpoint.describe_optimizer(self.optimizer, self.weight, cut)
            for key in [key for key in state if key.endswith(".sparse")]:  # shards must agree on its shape
                stem, values = key.removesuffix(".sparse"), state.pop(key)
                dense = values.new_zeros(shape)
                state[f"{stem}.tensor"] = dense.index_add_(0, state.pop(f"{stem}.rows"), values)
        if shard is not None and not shard._is_holder:
            return {}
        written: dict[str, Any] = {}
        for key, value in state.items():
            if shard is not None and checkpoint.is_by_row(key, value, shape):
                layout = shard._saved_layout() if isinstance(shard, ZCHShard) else shard._layout
                written[key] = layout.whole(value.detach().contiguous(), shard._ranks)
                continue
            written[f"{key}/{self._place}"] = value
            if shard is None or not shard._number:
                written[key] = value
        if shard is None:
            written = state
        if self.is_zch:
            own = checkpoint.describe(table_of(self.module).index)
            own |= checkpoint.list_sketch(own[SKETCH]) if part.lists_sketch else {}
            written |= {f"{key}/{self._place}": own[key] for key in _SHARD_STATE if key in own}
        return {f"{self.key}/{key}": value for key, value in written.items()}

    def unsaved_keys(self) -> list[str]:
        """Return the keys of the model's state that ``describe`` has in another form."""
        lists_sketch = self.is_zch and gaps.saved_part(table_of(self.module)).lists_sketch
        return [key for key, name in self.table_keys.items() if name == SKETCH and lists_sketch]

    def prepare(self, saved: SavedFolder, keys: Mapping[str, str], ranks: Ranks) -> Callable[[], None]:
        """Check what is saved for this rank, given the key of each name. Return what installs it."""
        shard, optimizer = self.shard, self.optimizer
        with ranks.together():
            state, exact, by_row = self._read(saved, keys)
        if isinstance(shard, ZCHShard):
            state |= rows_of_shard(saved, by_row, shard, self.name.removesuffix(".weight"))
        with ranks.together():
            try:
                if shard is not None:
                    state |= {
                        key: shard._own_stream(state[key]) for key in state if key.endswith("rng_state")
                    }
                if checkpoint.ROW_NUMBERS in by_row.keys() - state.keys():
                    state = gaps.unlisted(state)
                if isinstance(shard, ZCHShard):
                    state = shard._as_own(state)
                if shard is None or shard._is_holder:
                    state |= exact
                else:
                    optimizer = None
                if not self.is_zch:
                    return self._prepare_plain(state, optimizer)
                install = transfer.prepare_load(table_of(self.module), state, optimizer)
            except ValueError as error:
                raise ValueError(f"cannot load {self.name}: {error}") from None
        return partial(shard._take, install) if isinstance(shard, ZCHShard) else install

    def _read(
        self, saved: SavedFolder, keys: Mapping[str, str]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, str]]:
        """Return the whole parameter's state, what this very shard saved, and the keys of what is by row.

        Rows are not read yet. A ZCH shard's are left out, since the ranks find those together.
        """
        if self.is_zch and (absent := [name for name in checkpoint.REQUIRED if name not in keys]):
            raise ValueError(f"the checkpoint has no ZCH table for {self.name}: it lacks {absent}")
        shard, state, exact, by_row = self.shard, {}, {}, {}
        shape = saved_shape(saved.forms[keys["weight"]]) if self.is_zch else tuple(self.weight.shape)
        if shard is not None and not self.is_zch:
            shape = shard._layout.rows, shape[1]
        for name, key in keys.items():
            name, _, place = name.partition("/")
            if place not in ("", self._place) or (name.startswith("optimizer.") and self.optimizer is None):
                continue
            if place:
                exact[name] = saved.read(key)
            elif saved.forms[key].dim() and checkpoint.is_by_row(name, saved.forms[key], shape):
                by_row[name] = key
            elif name != SKETCH:
                state[name] = saved.read(key)
        if by_row and isinstance(self.weight, DTensor):
            self._refuse_dtensor()
        for name, key in by_row.items():
            if shard is None:
                if name != checkpoint.ROW_NUMBERS or len(saved.starts(key)) == 1:  # each shard has its own
                    state[name] = saved_run(saved, key)
            elif not self.is_zch:
                state[name] = rows_in_layout(saved, key, shard._layout, shard._ranks.own)
        if SKETCH in keys and "counters" in exact:  # or else it was split in another way
            key = keys[SKETCH]
            own = (
                saved.read(key)
                if shard is None
                else rows_in_layout(saved, key, shard._layout, shard._ranks.own)
            )
            state[SKETCH] = lazy.fetched(own)
        return state, exact, by_row

    def _prepare_plain(self, state: dict[str, Tensor], optimizer: Optimizer | None) -> Callable[[], None]:
        """For a parameter that is no ZCH table. Its values are read with the model's."""
        weight = self.weight

        def place(saved: Tensor) -> Callable[[], Tensor]:
            assert optimizer is not None
            memory = checkpoint.state_memory(optimizer, weight, saved.shape, plain(saved).dtype)
            return lambda: holding(saved, lazy.copy_rows_(memory(), plain(saved)))

        if "rng_state" in state:
            files.field(state, "rng_state", torch.int64, 4)
        state["weight"] = torch.empty(weight.shape or 1, device="meta")
        give_state = None
        if optimizer is not None:
            give_state = checkpoint.restore_optimizer(state, optimizer, weight, place)

        def install() -> None:
            if isinstance(weight, SRTensor) and "rng_state" in state:
                weight._stream.copy_(state["rng_state"])
            if give_state is not None:
                give_state()

        return install

    def _refuse_dtensor(self) -> NoReturn:
        raise TypeError(
            f"{self.name} is a DTensor, whose optimizer state save and load cannot restore; leave its "
            "optimizer out, and save that with torch.distributed.checkpoint"
        )

    @property
    def _place(self) -> str:
        return (
            "0 of 1" if self.shard is None else f"{self.shard._number} of {len(self.shard._layout.holders)}"
        )


def key_of(name: str) -> str:
    """Return what a parameter's keys start with."""
    return f"parameter.{quote(name, safe='')}"
