"""One parameter's part of a checkpoint of a whole model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.rows.state import is_per_row, resized
from lowprec.tensor.packing import saved_shape
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.ranks import Ranks
from lowprec.torchrec.shards import Shard
from lowprec.torchrec.zch_shard import BY_ROW, SKETCH, ZCHShard
from lowprec.zch import checkpoint, files, transfer
from lowprec.zch.module import TableModule
from lowprec.zch.table import table_of

_SHARD_STATE = ("counters", "eviction_times", "admission_in_use")


class SavedParameter:
    """All that is saved beside one parameter. For a ZCH table, loading takes in the table too."""

    def __init__(self, name: str, weight: Tensor, module: Any, optimizer: Optimizer | None) -> None:
        self.name, self.weight, self.module, self.optimizer = name, weight, module, optimizer
        self.shard = module if isinstance(module, Shard) else None
        self.is_zch = isinstance(module, TableModule) and weight is module.weight
        self.key = key_of(name)
        prefix = f"model.{name.removesuffix('weight')}"
        self.table_keys = {prefix + own: own for own in checkpoint.KEYS if self.is_zch}
        self._state: dict[str, Tensor] = {}
        self._exact: dict[str, Tensor] = {}
        self._by_row: list[str] = []

    def describe(self) -> dict[str, Any]:
        """Return what this rank writes."""
        state, shard = {}, self.shard
        rows = transfer.saved_length(table_of(self.module)) if self.is_zch else None
        shape = self.weight.shape if rows is None else torch.Size([rows, self.weight.shape[1]])
        if shape != self.weight.shape:
            state["capacity"] = torch.tensor(shard._layout.rows if shard else len(self.weight), device="cpu")
        if isinstance(self.weight, SRTensor):
            state["rng_state"] = self.weight._stream
        if self.optimizer is not None:
            if self.is_zch:
                transfer.meet(table_of(self.module), self.optimizer)
            state |= checkpoint.describe_optimizer(self.optimizer, self.weight, rows)
            for key in [key for key in state if key.endswith(".sparse")]:  # shards must agree on its shape
                stem, values = key.removesuffix(".sparse"), state.pop(key)
                dense = values.new_zeros(shape)
                state[f"{stem}.tensor"] = dense.index_add_(0, state.pop(f"{stem}.rows"), values)
        if shard is not None and not shard._is_holder:
            return {}
        written: dict[str, Any] = {}
        for key, value in state.items():
            if shard is not None and _is_by_row(key, value, shape):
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
            written |= {f"{key}/{self._place}": own[key] for key in _SHARD_STATE if key in own}
        return {f"{self.key}/{key}": value for key, value in written.items()}

    def buffers(self, saved: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
        """Return tensors to read into, by key, given the key and form of each saved name."""
        if self.is_zch and (absent := [name for name in checkpoint.REQUIRED if name not in saved]):
            raise ValueError(f"the checkpoint has no ZCH table for {self.name}: it lacks {absent}")
        shard = self.shard
        buffers: dict[str, Any] = {}
        shape = saved_shape(outline(saved["weight"][1])) if self.is_zch else tuple(self.weight.shape)
        if shard is not None and not self.is_zch:
            shape = shard._layout.rows, shape[1]
        for name, (key, form) in saved.items():
            name, _, place = name.partition("/")
            if place not in ("", self._place) or (name.startswith("optimizer.") and self.optimizer is None):
                continue
            size, dtype = form.size, form.properties.dtype
            is_by_row = name in BY_ROW or _is_by_row(name, outline(form), shape)
            if shard is not None and not place and (is_by_row or name == SKETCH):
                layout = type(shard._layout)(size[0], shard._layout.holders)
                buffer = torch.empty(layout.rows_of(shard._ranks.own), *size[1:], dtype=dtype)
                buffers[key] = layout.whole(buffer, shard._ranks)
                self._by_row += [name] * is_by_row
            else:
                buffers[key] = buffer = torch.empty(size, dtype=dtype)
            (self._exact if place else self._state)[name] = buffer
        return buffers

    def prepare(self, ranks: Ranks) -> Callable[[], None]:
        """Send ids to their owners and check all that was read. Return what installs it."""
        state, exact, shard, optimizer = self._state, self._exact, self.shard, self.optimizer
        self._state = {}
        if shard is not None:
            state |= {
                key: shard._own_stream(value) for key, value in state.items() if key.endswith("rng_state")
            }
        if "counters" not in exact:  # the sketch was split in another way, or its origin is unknown
            state.pop(SKETCH, None)
        if isinstance(shard, ZCHShard):
            state, _ = shard._receive(state, self._by_row, self.name.removesuffix(".weight"), bool(exact))
        if shard is None or shard._is_holder:
            state |= exact
        else:
            optimizer = None

        with ranks.together():
            try:
                if self.is_zch:
                    transfer.check(table_of(self.module), state)
                else:
                    state["weight"] = torch.empty(self.weight.shape or 1, device="meta")
                if "rng_state" in state:
                    files.field(state, "rng_state", torch.int64, 4)
                own = optimizer and checkpoint.restore_optimizer(state, optimizer, self.weight, self._placed)
            except ValueError as error:
                raise ValueError(f"cannot load {self.name}: {error}") from None

        if isinstance(shard, ZCHShard):
            return lambda: shard._take(state, optimizer)
        if self.is_zch:
            return lambda: self.module.load(state, optimizer)
        stream = state.get("rng_state")

        def install() -> None:
            if isinstance(self.weight, SRTensor) and stream is not None:
                self.weight._stream.copy_(stream)
            if optimizer is not None:
                optimizer.state[self.weight] = own

        return install

    def _placed(self, saved: Tensor) -> Tensor:
        """Return a copy of some saved state. A ZCH table's is only checked here, and copied by its load."""
        return saved if self.is_zch else resized(saved.to(self.weight.device), len(self.weight))

    @property
    def _place(self) -> str:
        return (
            "0 of 1" if self.shard is None else f"{self.shard._number} of {len(self.shard._layout.holders)}"
        )


def outline(form: Any) -> Tensor:
    """Return a tensor with no memory that has the shape and dtype of a saved one."""
    return torch.empty(form.size, dtype=form.properties.dtype, device="meta")


def key_of(name: str) -> str:
    """Return what a parameter's keys start with."""
    return f"parameter.{quote(name, safe='')}"


def _is_by_row(name: str, value: Tensor, shape: Sequence[int]) -> bool:
    return name.endswith((".tensor", ".rounded")) and bool(shape) and is_per_row(value, shape)
