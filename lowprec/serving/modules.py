"""The modules that stand for tables in a frozen model. Everything that ``forward`` reaches is scriptable."""

from typing import Any, ClassVar, Final

import torch
from torch import Tensor, nn

from lowprec.io import fields
from lowprec.serving.capture import guarded, is_captured
from lowprec.serving.index import HashIndex, RowNumbers
from lowprec.serving.rows import Rows

FORMAT_VERSION = 2


class FrozenTable(nn.Module):
    """An index and its rows. It has buffers, but no parameters."""

    __jit_unused_properties__: ClassVar[list[str]] = ["weight", "num_ids", "num_embeddings"]

    frozen_version: Tensor
    row_format: Tensor  # the width and the bits of a code, which packed rows' size does not tell
    output_like: Tensor  # of the dtype that is returned, so that it follows a cast of the model
    embedding_dim: Final[int]

    def __init__(self, index: HashIndex | RowNumbers, rows: Rows, output_dtype: torch.dtype) -> None:
        super().__init__()
        self.index, self.rows, self.embedding_dim = index, rows, rows.width
        self.register_buffer("frozen_version", torch.tensor(FORMAT_VERSION, device="cpu"))
        self.register_buffer("row_format", _row_format(rows))
        self.register_buffer(
            "output_like", torch.zeros(1, dtype=output_dtype, device="cpu"), persistent=False
        )
        self.register_load_state_dict_pre_hook(_fit_saved_sizes)

    @property
    def num_ids(self) -> int:
        """How many ids have a row."""
        return self.index.size if isinstance(self.index, RowNumbers) else len(self.index.ids) - 1

    num_embeddings = num_ids

    @property
    def weight(self) -> Tensor:
        """A decoded copy of a table whose ids are its rows, for a model that scores against all of them."""
        if not isinstance(self.index, RowNumbers):
            raise AttributeError("weight")
        rows = torch.arange(self.index.size, device=self.rows.stored.device)
        return self.rows(rows).to(self.output_like.dtype)

    def contains(self, ids: Tensor) -> Tensor:
        """Return whether each id has a row, in the shape of ``ids``."""
        return self.index.contains(flat_ids(ids, "ids")).view(ids.size())

    def export_rows(self) -> tuple[Tensor, Tensor]:
        """Return ``(ids, vectors)`` of all that the table holds, decoded to float32."""
        ids = self.index.held().to(self.rows.stored.device)
        return ids, self.rows(self.index.find(ids))


class FrozenEmbedding(FrozenTable):
    """A frozen ``nn.Embedding`` or ``ZCHEmbedding``."""

    def forward(self, input: Tensor, feature: str | None = None) -> Tensor:
        """Return a vector for each id. ``feature`` matters only in training, and is ignored."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
            if getattr(input, "layout", None) == torch.jagged:
                nested: Any = torch.nested
                jagged: Any = input
                return nested.nested_tensor_from_jagged(
                    self.forward(jagged.values()), jagged.offsets(), jagged.lengths()
                )
        vectors = self.rows(self.index(flat_ids(input, "input")))
        shape = list(input.size())
        shape.append(self.embedding_dim)
        return vectors.reshape(shape).to(self.output_like.dtype)


class FrozenEmbeddingBag(FrozenTable):
    """A frozen ``nn.EmbeddingBag`` or ``ZCHEmbeddingBag``."""

    def __init__(self, *table: Any, mode: str, include_last_offset: bool) -> None:
        super().__init__(*table)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature: str | None = None,
    ) -> Tensor:
        """Return a vector for each bag. ``feature`` matters only in training, and is ignored."""
        is_closed, weights = self.include_last_offset, per_sample_weights
        if not torch.jit.is_scripting():  # noqa: SIM102
            if getattr(input, "is_nested", False) and offsets is None:
                jagged: Any = input
                input, offsets, is_closed = jagged.values(), jagged.offsets(), True
                weights = weights.values() if weights is not None and weights.is_nested else weights
        ids = flat_ids(input, "input")
        if weights is not None:
            weights = flat_weights(weights, input, self.mode)
        if input.dim() == 2:
            if offsets is not None:
                raise ValueError("offsets must be None when input is 2-D, since each row is then a bag")
            bounds = torch.arange(input.size(0) + 1, device=ids.device) * input.size(1)
        elif input.dim() != 1:
            raise ValueError(f"input must be 1-D or 2-D, got {input.dim()}-D")
        elif offsets is None:
            raise ValueError("offsets must be given when input is 1-D, to say where each bag starts")
        else:
            bounds = _closed(offsets, ids.size(0), is_closed)
        return self.pool(ids, bounds, weights).to(self.output_like.dtype)

    def pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """Return float32 vectors for flat bags, whose checked ``offsets`` run from 0 to ``len(ids)``."""
        return self.rows.pool(self.index(ids), offsets, weights, self.mode)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}"


def flat_ids(ids: Tensor, name: str) -> Tensor:
    """Return integers as 1-D int64, and refuse anything else."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} must be an int64 or int32 tensor, got {type(ids).__name__}")
    if ids.dtype not in [torch.int64, torch.int32, torch.uint64]:
        raise TypeError(f"{name} must be an int64 or int32 tensor, or a uint64 one; got {ids.dtype}")
    return ids.flatten().long()


def flat_weights(weights: Tensor, ids: Tensor, mode: str) -> Tensor:
    """Return a checked weight for each id."""
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', got mode='{mode}'")
    if not weights.is_floating_point():
        raise TypeError(f"per_sample_weights must be a floating-point tensor, got {weights.dtype}")
    if not torch.jit.is_tracing() and weights.size() != ids.size():
        raise ValueError(
            f"per_sample_weights must have the ids' shape, {list(ids.size())}; got {list(weights.size())}"
        )
    return weights.flatten()


def _closed(offsets: Tensor, count: int, is_closed: bool) -> Tensor:
    """Return checked offsets that end with ``count``. torch's fused bags trust theirs."""
    given = flat_ids(offsets, "offsets")
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, got {offsets.dim()}-D")
    padded = torch.cat([given.new_zeros([1]), given, given.new_ones([1]) * count])
    faults = (padded[1:] < padded[:-1]).sum() + (padded[1] != 0).long()
    if is_closed:
        faults = faults + (padded[-2] != padded[-1]).long()
    bounds = given if is_closed else padded[1:]
    if is_captured():
        return guarded(bounds, faults)
    if bool(faults) or bounds.size(0) == 0:
        end = "end with" if is_closed else "not pass"
        raise ValueError(f"offsets must start with 0, never decrease, and {end} the number of ids, {count}")
    return bounds


def _row_format(rows: Rows) -> Tensor:
    return torch.tensor([rows.width, rows.code_bits], device="cpu")


def _fit_saved_sizes(table: FrozenTable, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """Check a state dict, and give the buffers its sizes: it may hold any number of ids."""
    if (version := state.get(prefix + "frozen_version")) is not None and version.tolist() == 1:
        state[prefix + "frozen_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
        state[prefix + "row_format"] = _row_format(table.rows)  # format 1 did not record it
    own = {name: buffer for name, buffer in table.named_buffers() if name != "output_like"}
    saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    if not saved:
        return
    try:  # rows without their index mean nothing, so a part is an error even with strict=False
        _check_saved(table, own, saved)
    except ValueError as error:
        raise ValueError(f"cannot load {prefix.rstrip('.') or type(table).__name__}: {error}") from None
    is_assigned = metadata.get("assign_to_params_buffers", False)
    for name, buffer in own.items():
        if buffer.shape != saved[name].shape:
            owner, attribute = name.split(".")
            fitted = saved[name] if is_assigned else buffer.new_empty(saved[name].shape)
            setattr(table.get_submodule(owner), attribute, fitted)


def _check_saved(table: FrozenTable, own: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    if "frozen_version" not in saved:
        raise ValueError(
            "the state dict is not a frozen model's; load it into the live model, and freeze that"
        )
    fields.check_version(saved, "frozen_version", FORMAT_VERSION)
    remedy = "freeze the model with the width, dtype and on_miss that the saved one had"
    if set(saved) != set(own):
        raise ValueError(f"the state dict has {sorted(saved)}, but this table has {sorted(own)}; {remedy}")
    for name, buffer in own.items():
        sizes = (None, *buffer.shape[1:]) if buffer.dim() and "index.ids" in own else buffer.shape
        try:
            fields.field(saved, name, buffer.dtype, *sizes)
        except ValueError as error:
            raise ValueError(f"{error}; {remedy}") from None
    if (found := saved["row_format"].tolist()) != (wanted := _row_format(table.rows).tolist()):
        raise ValueError(
            f"its rows have the width and bits {found}, but this table's have {wanted}; {remedy}"
        )
    if "index.ids" in own:
        slots, rows = len(saved["index.ids"]), len(saved["rows.stored"])
        fits = int(saved["index.shard_starts"][-1]) < rows if "index.rows" in own else slots == rows
        if not fits or len(saved["index.pilots"]) != (slots + 1) // 2:
            raise ValueError("its index and its rows are those of different tables")
