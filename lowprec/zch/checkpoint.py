"""A table's saved form: plain tensors, indexed by row. docs/checkpoints.md lists them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.compat.tensors import sparse_indices, sparse_values
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import empty_table
from lowprec.tables.index import prepare_index
from lowprec.tables.index.interface import COUNTERS, Contents, IdIndex, Policies
from lowprec.tables.memory.lazy import fetched, streamed
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP, pieces
from lowprec.tables.policies import eviction
from lowprec.tables.policies.admission import MinCount, for_saved_sketch, sketch_size
from lowprec.tables.state import is_per_row, plain, resized
from lowprec.tensor.packing import saved_form, saved_packing, saved_shape
from lowprec.tensor.subclass import Settings, SRTensor, wrap
from lowprec.zch.files import check_version, field

# A table is saved in the lowest format that can hold it: the second adds packed rows, and the third a list.
FORMAT_VERSION, PACKED_VERSION, LISTED_VERSION = 1, 2, 3
ROW_NUMBERS = "row_numbers"
LISTED_SKETCH = ("admission_size", "admission_places", "admission_values")
BY_ROW = ("weight", "ids", "occupied", "eviction_scores", ROW_NUMBERS)
_BY_COLUMN = "col_var"  # Adafactor's. Beside a single row, its shape would pass for state by row.

REQUIRED = ("weight", "format_version", "seed", "ids", "occupied", "counters", "last_delta")
OPTIONAL = (
    "eviction_policy",
    "eviction_scores",
    "eviction_times",
    "admission_counts",
    "admission_in_use",
    "last_shard_deltas",
    ROW_NUMBERS,
    *LISTED_SKETCH,
)
KEYS = (*REQUIRED, *OPTIONAL, "rng_state")


def describe(index: IdIndex, rows: int | None = None) -> dict[str, Tensor]:
    """Return all of a checkpoint but the weight, on the CPU: of ``rows`` rows, or those ever used."""
    return _described(index.contents().padded(index.extent if rows is None else rows), index.policies)


def describe_listed(index: IdIndex, numbers: Tensor) -> dict[str, Tensor]:
    """Return what ``describe`` does, for only the rows that have these ascending ``numbers``."""
    state = describe(index, max([index.extent, *(numbers[-1:] + 1).tolist()]))
    state |= {name: state[name][numbers] for name in BY_ROW if name in state}
    return state | {ROW_NUMBERS: numbers, "format_version": numbers.new_tensor(LISTED_VERSION)}


def list_sketch(sketch: Tensor) -> dict[str, Tensor]:
    """Return what format 3 may have in place of ``admission_counts``: only the counters that are in use."""
    places = sketch.nonzero().view(-1)
    return dict(zip(LISTED_SKETCH, (places.new_tensor(len(sketch)), places, sketch[places]), strict=True))


def is_by_row(name: str, value: Tensor, shape: Sequence[int]) -> bool:
    """Return whether a saved tensor has an entry for each row of a saved table of ``shape``."""
    is_state = name.endswith((".tensor", ".rounded")) and bool(shape)
    return name in BY_ROW or (is_state and is_per_row(value, shape))


def describe_meta(capacity: int, policies: Policies) -> dict[str, Tensor]:
    """Return what ``describe`` would for an empty table, without allocating its index."""
    _, evicts, admits = policies

    def meta(size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    scores, times = (
        (None, []) if evicts is None else (meta(capacity, torch.float64), eviction.start_times(evicts))
    )
    sketch = meta(sketch_size(admits, capacity), torch.uint8) if isinstance(admits, MinCount) else None
    rest = scores, times, sketch, 0, [0] * len(COUNTERS), (0, 0)
    return _described(Contents(meta(capacity, torch.int64), meta(capacity, torch.bool), *rest), policies)


def restore(
    state: Mapping[str, Tensor],
    capacity: int,
    policies: Policies,
    device: torch.device,
    used: int | None = None,
    old: IdIndex | None = None,
) -> tuple[Callable[[], IdIndex], tuple[Tensor, Tensor]]:
    """Check ``state``, and return what indexes it under its own seed, in place of an ``old`` index if given.

    Each id keeps its row if it can. Also return the rows past ``capacity``, and the lowest free ones, which
    take their ids. With ``used``, rows past both that many and those saved count as never used.
    """
    weight = state.get("weight")
    is_packed = isinstance(weight, Tensor) and plain(weight).dtype == torch.uint8
    check_version(state, "format_version", PACKED_VERSION if is_packed else FORMAT_VERSION)
    ids = field(state, "ids", torch.int64, None).cpu()
    occupied = fetched(field(state, "occupied", torch.bool, len(ids)).cpu())
    if (count := int(occupied.count_nonzero())) > capacity:
        raise ValueError(
            f"the checkpoint holds {count:,} ids but capacity is {capacity:,}; "
            f"build the table with capacity >= {count:,}"
        )
    policies = policies._replace(seed=int(field(state, "seed", torch.int64)))
    counters = field(state, "counters", torch.int64, len(COUNTERS)).tolist()
    last_delta = tuple(field(state, "last_delta", torch.int64, 2).tolist())
    if "last_shard_deltas" in state:
        last_delta = tuple(field(state, "last_shard_deltas", torch.int64, None, 2).flatten().tolist())

    scores, times = (
        (None, []) if policies.eviction is None else _saved_scores(state, policies.eviction, occupied)
    )
    moving = occupied[capacity:].nonzero().view(-1) + capacity
    moves = (
        moving,
        (~occupied[:capacity]).nonzero().view(-1)[: len(moving)].clone() if len(moving) else moving,
    )
    if len(ids) > capacity:
        ids, occupied = resized(ids, capacity, moves), resized(occupied, capacity, moves)
        scores = None if scores is None else resized(scores, capacity, moves)
    sketch, in_use = None, 0
    if isinstance(policies.admission, MinCount) and (size := _saved_sketch_size(state)) is not None:
        saved_in_use = int(field(state, "admission_in_use", torch.int64))
        admits = for_saved_sketch(policies.admission, size, capacity)
        policies = policies._replace(admission=admits)
        if size == sketch_size(admits, capacity):  # one of another size starts empty
            sketch, in_use = _saved_sketch(state, size), saved_in_use
    # Only the CPU's index takes them in pieces.
    as_taken = streamed if device.type == "cpu" and backend_of(device) == "cpu" else fetched
    ids, scores = as_taken(ids), None if scores is None else as_taken(scores)
    contents = Contents(ids, occupied, scores, times, sketch, in_use, counters, last_delta)
    extent = capacity if used is None else max(used, len(ids))
    try:
        return prepare_index(capacity, policies, device, contents, extent, old), moves
    except ValueError as error:
        raise ValueError(f"the checkpoint is damaged: {error}") from None


def saved_vectors(state: Mapping[str, Tensor], name: str, count: int | None) -> Tensor:
    """Return ``count`` saved vectors, checked: floating point, or packed rows in their saved form."""
    saved = {**state, name: saved_form(state[name])} if isinstance(state.get(name), SRTensor) else state
    if saved_packing(saved.get(name)):
        return field(saved, name, torch.uint8, count, *saved[name].shape[1:])
    return field(saved, name, None, count, None)


def describe_optimizer(
    optimizer: Optimizer, weight: Tensor, cut: Callable[[Tensor], Tensor] = Tensor.detach
) -> dict[str, Tensor]:
    """Return the state for ``weight`` under ``optimizer.CLASS.NAME.FORM``. ``cut`` picks the rows."""
    saved: dict[str, Tensor] = {}
    for name, value in optimizer.state.get(weight, {}).items():
        key = f"optimizer.{type(optimizer).__name__}.{name}"
        part = cut if weight.dim() and is_per_row(value, weight.shape) else Tensor.detach
        if isinstance(value, SRTensor):
            saved |= {f"{key}.rounded": part(plain(value)), f"{key}.rng_state": value._stream}
        elif isinstance(value, Tensor) and value.is_sparse:
            saved |= {f"{key}.sparse": sparse_values(value), f"{key}.rows": sparse_indices(value)[0]}
        elif isinstance(value, Tensor):
            saved[f"{key}.tensor"] = part(value)
        elif isinstance(value, (int, float)):
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            saved[f"{key}.number"] = torch.tensor(value, dtype=dtype, device="cpu")
        elif value is not None:
            raise TypeError(
                f"cannot save the {name!r} state of {type(optimizer).__name__}; use its state_dict()"
            )
    return saved | {f"optimizer.{type(optimizer).__name__}": torch.tensor(is_ours(optimizer), device="cpu")}


def restore_optimizer(
    saved: Mapping[str, Tensor],
    optimizer: Optimizer,
    weight: Tensor,
    place: Callable[[Tensor], Callable[[], Tensor]],
) -> Callable[[], None]:
    """Check the saved state for ``weight``, and return what gives it to ``optimizer``.

    ``place`` is shown each tensor that is by row, and returns what copies it. That is called once the old
    state has been let go of, so the two are never in memory together.
    """
    prefix, shape = f"optimizer.{type(optimizer).__name__}", saved_shape(saved["weight"])
    if prefix not in saved:
        others = {key.split(".")[1] for key in saved if key.startswith("optimizer.")}
        held = f"the state of {others.pop()}" if others else "no optimizer state"
        raise ValueError(
            f"the checkpoint holds {held}, not that of {type(optimizer).__name__}; leave optimizer out"
        )
    if bool(saved[prefix]) != is_ours(optimizer):
        owner = "lowprec.optim" if saved[prefix] else "torch.optim"
        raise ValueError(
            f"the checkpoint holds the state of {owner}.{type(optimizer).__name__}; load it with that "
            "optimizer, whose state_dict() its namesake can then load"
        )
    state: dict[str, Any] = {}
    by_row = {}
    for key, value in saved.items():
        stem, _, form = key.rpartition(".")
        if not stem.startswith(f"{prefix}.") or form in ("rng_state", "rows"):
            continue
        if form == "rounded":
            stream = field(saved, f"{stem}.rng_state", torch.int64, 4).to("cpu", copy=True)
            value = wrap(
                field(saved, key, torch.bfloat16, *shape).to(weight.device),
                stream,
                Settings(weight.dtype, torch.bfloat16),
            )
        elif form == "sparse":
            rows = field(saved, f"{stem}.rows", torch.int64, len(value))
            value = torch.sparse_coo_tensor(
                rows[None], value, shape, device=value.device, check_invariants=True
            )
        name = stem.removeprefix(f"{prefix}.")
        if is_per_row(value, shape) and name != _BY_COLUMN:
            state[name], by_row[name] = None, place(value)
        else:
            # As in torch, only a count of steps that the host reads stays on the CPU.
            device = "cpu" if name == "step" and not _counts_on_device(optimizer, weight) else weight.device
            state[name] = value.item() if form == "number" else value.to(device, copy=True)

    def install() -> None:
        optimizer.state[weight] = state
        state.update({name: copy() for name, copy in by_row.items()})

    return install


def state_memory(
    optimizer: Optimizer, weight: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """Return what gives memory for a piece of state. It is taken now, unless old state will free some."""
    if optimizer.state.get(weight):
        return lambda: empty_table(shape, dtype, weight.device)
    if weight.is_cpu:
        check_fits(
            math.prod(shape) * dtype.itemsize, f"the state of {type(optimizer).__name__}", USE_SPARSE_STEP
        )
    memory = empty_table(shape, dtype, weight.device)
    return lambda: memory


def _counts_on_device(optimizer: Optimizer, weight: Tensor) -> bool:
    groups = [group for group in optimizer.param_groups if any(weight is each for each in group["params"])]
    return any(group.get("fused") or group.get("capturable") for group in groups)


def is_ours(optimizer: Optimizer) -> bool:
    return "sparse_step" in optimizer.defaults


def _described(contents: Contents, policies: Policies) -> dict[str, Tensor]:
    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device="cpu")

    state = {
        "format_version": integers(FORMAT_VERSION),
        "seed": integers(policies.seed),
        "ids": contents.ids,
        "occupied": contents.occupied,
        "counters": integers(contents.counters),
        "last_delta": integers(contents.last_delta),
    }
    if len(contents.last_delta) > 2:
        state |= {"last_delta": integers([0, 0]), "last_shard_deltas": state["last_delta"].view(-1, 2)}
    if contents.scores is not None:
        state["eviction_policy"] = integers(eviction.describe(policies.eviction))
        state["eviction_scores"], times = eviction.as_saved(
            policies.eviction, contents.scores, contents.times
        )
        state["eviction_times"] = torch.tensor(times, dtype=torch.float64, device="cpu")
    if contents.sketch is not None:
        state["admission_counts"] = contents.sketch
        state["admission_in_use"] = integers(contents.sketch_in_use)
    return state


def _saved_sketch_size(state: Mapping[str, Tensor]) -> int | None:
    if "admission_size" in state:
        return int(field(state, "admission_size", torch.int64))
    return len(field(state, "admission_counts", torch.uint8, None)) if "admission_counts" in state else None


def _saved_sketch(state: Mapping[str, Tensor], size: int) -> Tensor:
    if "admission_size" not in state:
        return field(state, "admission_counts", torch.uint8, size)
    places = field(state, "admission_places", torch.int64, None).cpu()
    values = field(state, "admission_values", torch.uint8, len(places)).cpu()
    if ((places < 0) | (places >= size)).any():
        raise ValueError("the checkpoint is damaged: its admission_places are not all in the sketch")
    return values.new_zeros(size).index_copy_(0, places, values)


def _saved_scores(
    state: Mapping[str, Tensor], policy: eviction.Eviction, occupied: Tensor
) -> tuple[Tensor, list[float]]:
    """Return the scores of the saved rows, of which only the ``occupied`` count, and the policy's clocks."""
    times = eviction.start_times(policy)
    saved_policy = (
        field(state, "eviction_policy", torch.int64, 2).tolist() if "eviction_policy" in state else None
    )
    if saved_policy == eviction.describe(policy):
        scores = field(state, "eviction_scores", torch.float64, len(occupied)).cpu()
        times = field(state, "eviction_times", torch.float64, len(times)).tolist()
        are_finite = all(own[occupied[place]].isfinite().all() for place, own in pieces(scores))
        if not (are_finite and all(time < math.inf for time in times)):
            raise ValueError("the checkpoint is damaged: an eviction score or time is not finite")
        return scores, times
    if saved_policy is not None:
        warn(
            f"the checkpoint was saved under another eviction policy than {policy}, "
            "so every id counts as just seen, once"
        )
    now = eviction.tick(policy, times, None, 0, reading=eviction.read_clock(policy)).value
    return occupied.new_full((), now, dtype=torch.float64).expand(len(occupied)), times
