"""An optimizer's state for one parameter, as plain tensors under ``optimizer.CLASS.NAME.FORM``."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.integrations.dtensor import local_of
from lowprec.integrations.tensors import sparse_indices, sparse_values
from lowprec.io.fields import field
from lowprec.kernels.memory import empty_table, in_place_of_freed
from lowprec.tables.memory import lazy
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.optimizer_state import is_per_row, plain
from lowprec.tables.step_hooks import TABLE_STEPPERS
from lowprec.tensor.bf16_state import is_stock, keeps_16_bit_state
from lowprec.tensor.subclass import Settings, SRTensor, wrap

_T = TypeVar("_T")

PREFIX = "optimizer."

# Given a saved tensor's key and a dtype, it sets memory aside, and returns what copies the tensor there.
Place = Callable[[str, torch.dtype], Callable[[], Tensor]]

_MOMENTS = "step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
# The state that one of torch's optimizers has in common with its namesake in `lowprec.optim`.
SHARED_STATE = {"SGD": ("momentum_buffer",), "Adagrad": ("step", "sum"), "Adam": _MOMENTS, "AdamW": _MOMENTS}

_BY_COLUMN = "col_var"  # Adafactor's. Beside a single row, its shape would pass for state by row.


def describe(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Return this rank's state for ``weight``, sharing its memory."""
    saved, kind = dict[str, Tensor](), type(optimizer).__name__
    for name, whole in optimizer.state.get(weight, {}).items():
        key, value = f"{PREFIX}{kind}.{name}", local_of(whole)
        if isinstance(value, SRTensor):
            saved |= {f"{key}.rounded": plain(value).detach(), f"{key}.rng_state": value._stream}
        elif isinstance(value, Tensor) and value.is_sparse:
            saved |= {f"{key}.sparse": sparse_values(value), f"{key}.rows": sparse_indices(value)[0]}
        elif isinstance(value, Tensor):
            is_whole = value.dim() and not is_by_row(f"{key}.tensor", value, local_of(weight).shape)
            saved[f"{key}.whole" if is_whole else f"{key}.tensor"] = value.detach()
        elif isinstance(value, (int, float)):
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            saved[f"{key}.number"] = torch.tensor(value, dtype=dtype, device="cpu")
        elif value is not None:
            raise TypeError(f"cannot save the {name!r} state of {kind}; use its state_dict()")
    return saved | {PREFIX + kind: torch.tensor(is_ours(optimizer), device="cpu")}


def is_by_row(key: str, value: Tensor, shape: Sequence[int]) -> bool:
    """Return whether a saved tensor is state with an entry for each row of a parameter of ``shape``."""
    stem, _, form = key.rpartition(".")
    is_state = key.startswith(PREFIX) and form in ("tensor", "rounded") and not stem.endswith(_BY_COLUMN)
    return is_state and bool(shape) and is_per_row(value, shape)


def densified(
    saved: Mapping[str, Tensor], numbers: Tensor | None, count: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return ``saved`` less its sparse state, and that state in the ``count`` rows that have ``numbers``."""
    rest, dense = dict(saved), {}
    for stem in [key.removesuffix(".sparse") for key in saved if key.endswith(".sparse")]:
        rows, values = _sparse_parts(saved, stem)
        del rest[f"{stem}.sparse"], rest[f"{stem}.rows"]
        places = rows if numbers is None else torch.searchsorted(numbers.long(), rows)
        is_saved = places < count if numbers is None else torch.isin(rows, numbers)
        zeros = values.new_zeros(count, *values.shape[1:])
        dense[f"{stem}.tensor"] = zeros.index_add_(0, places[is_saved], values[is_saved])
    return rest, dense


def mismatch(saved: Mapping[str, Tensor], optimizer: Optimizer) -> str:
    """Return why ``optimizer`` cannot take the saved state, or "" if it can."""
    kind = type(optimizer).__name__
    if PREFIX + kind not in saved:
        others = {key.split(".")[1] for key in saved if key.startswith(PREFIX)}
        return f"it holds the state of {others.pop()}, not that of {kind}" if others else "it holds none"
    was_ours = bool(field(saved, PREFIX + kind, torch.bool))
    names = {key.split(".")[2] for key in saved if key.startswith(f"{PREFIX}{kind}.")}
    is_namesake = (is_ours(optimizer) or is_stock(optimizer)) and names <= {
        "step",
        *SHARED_STATE.get(kind, ()),
    }
    if was_ours != is_ours(optimizer) and not (
        is_namesake and not any(key.endswith(".sparse") for key in saved)
    ):
        return (
            f"it holds the state of {'lowprec' if was_ours else 'torch'}.optim.{kind}, whose state_dict() "
            "its namesake can load"
        )
    return ""


def prepare(
    saved: Mapping[str, Tensor],
    by_row: Mapping[str, Tensor],
    optimizer: Optimizer,
    weight: Tensor,
    place: Place,
) -> Callable[[], dict[str, object]]:
    """Check the saved state for ``weight``, and return what gives it to ``optimizer``, and returns it.

    What is ``by_row`` is copied after the old state is freed, so the two are never in memory together.
    """
    if reason := mismatch(saved, optimizer):
        raise ValueError(f"the checkpoint lacks this optimizer's state: {reason}; leave optimizer out")
    prefix, makers = f"{PREFIX}{type(optimizer).__name__}.", {}
    for key in [*by_row, *saved]:
        stem, _, form = key.rpartition(".")
        if not stem.startswith(prefix) or form in ("rng_state", "rows"):
            continue
        name, value = stem.removeprefix(prefix), by_row[key] if key in by_row else saved[key]
        stream = None
        if form == "rounded":
            field({key: value}, key, torch.bfloat16, *value.shape)
            stream = field(saved, f"{stem}.rng_state", torch.int64, 4)
        dtype = value.dtype
        if form != "number" and value.is_floating_point() and (value.dim() or not weight.dim()):
            dtype, stream = _form_for(optimizer, weight, name, form, value, stream)
        make = (
            place(key, dtype)
            if key in by_row
            else _constant(_small_state(saved, key, optimizer, weight, dtype))
        )
        makers[name] = (
            make if stream is None else _rounded(cast(Callable[[], Tensor], make), stream, weight.dtype)
        )

    def install() -> dict[str, object]:
        state = optimizer.state[weight] = {}
        state.update({name: make() for name, make in makers.items()})
        return state

    return install


def memory_for(
    optimizer: Optimizer, weight: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """Return what gives memory for a piece of state. It is taken now, unless old state will free some."""
    if optimizer.state.get(weight):
        return lambda: in_place_of_freed(shape, dtype, weight.device)
    if weight.is_cpu:
        name = f"the state of {type(optimizer).__name__}"
        check_fits(math.prod(shape) * dtype.itemsize, name, USE_SPARSE_STEP)
    return _constant(empty_table(shape, dtype, weight.device))


def is_ours(optimizer: Optimizer) -> bool:
    """Return whether ``optimizer`` is one of ``lowprec.optim``'s."""
    return "sparse_step" in optimizer.defaults


def skips_unused_rows(optimizer: Optimizer) -> bool:
    """Return whether its steps leave alone the state of a ZCH table's rows that were never used."""
    return is_ours(optimizer) or type(optimizer) in TABLE_STEPPERS


def _form_for(
    optimizer: Optimizer, weight: Tensor, name: str, form: str, value: Tensor, stream: Tensor | None
) -> tuple[torch.dtype, Tensor | None]:
    """Return the dtype in which ``optimizer`` keeps some state, and its noise if it is to be rounded.

    The model may have had another precision when it was saved. Other libraries' state stays as it was.
    """
    if name == "step" or not (is_ours(optimizer) or is_stock(optimizer)):
        return value.dtype, stream
    if is_ours(optimizer):
        return optimizer._dtype_of_state(weight, name), None  # type: ignore[attr-defined]
    own = local_of(weight)
    is_like_weight = form in ("tensor", "rounded") and value.dim() > 0 and value.shape[1:] == weight.shape[1:]
    if is_like_weight and isinstance(own, SRTensor) and keeps_16_bit_state(own._settings):
        return torch.bfloat16, own._stream if stream is None else stream
    return weight.dtype, None


def _small_state(
    saved: Mapping[str, Tensor], key: str, optimizer: Optimizer, weight: Tensor, dtype: torch.dtype
) -> object:
    stem, _, form = key.rpartition(".")
    groups = [group for group in optimizer.param_groups if any(weight is each for each in group["params"])]
    counts_on_device = any(group.get("fused") or group.get("capturable") for group in groups)
    if stem.endswith(".step") and bool(saved[stem.removesuffix(".step")]) != is_ours(optimizer):
        steps = int(field(saved, key, saved[key].dtype))  # from its namesake, which counts in another type
        device = weight.device if counts_on_device else "cpu"
        if is_ours(optimizer):
            return torch.tensor(steps, device=device) if groups[0].get("capturable") else steps
        return torch.tensor(steps, dtype=torch.float32, device=device)
    if form == "number":
        return field(saved, key, saved[key].dtype).item()
    if form == "sparse":
        rows, values = _sparse_parts(saved, stem)
        field(saved, key, None, None, *weight.shape[1:])
        kept = rows < len(weight)
        sparse = torch.sparse_coo_tensor(rows[kept][None], values[kept], weight.shape, check_invariants=False)
        return sparse.to(weight.device, dtype)
    # As in torch, only a count of steps that the host reads stays on the CPU.
    device = "cpu" if stem.endswith(".step") and not counts_on_device else weight.device
    return lazy.fetched(saved[key]).to(device, dtype, copy=True)


def _sparse_parts(saved: Mapping[str, Tensor], stem: str) -> tuple[Tensor, Tensor]:
    rows = lazy.fetched(field(saved, f"{stem}.rows", torch.int64, None)).cpu()
    values = saved[f"{stem}.sparse"]
    if values.shape[:1] != rows.shape or (rows < 0).any():
        raise ValueError(f"the checkpoint is damaged: {stem} does not have a row for each of its values")
    return rows, lazy.fetched(values).cpu()


def _rounded(make: Callable[[], Tensor], stream: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    return lambda: wrap(make(), stream.to("cpu", copy=True), Settings(dtype, torch.bfloat16))


def _constant(value: _T) -> Callable[[], _T]:
    return lambda: value
