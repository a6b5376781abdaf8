"""A table's saved form: plain tensors, indexed by row. docs/checkpoints.md lists them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.kernels.tasks import finish
from lowprec.tensor.subclass import Settings, SRTensor, wrap
from lowprec.zch import eviction as policies
from lowprec.zch.admission import Admission, MinCount, Sketch
from lowprec.zch.device_directory import AnyDirectory, DeviceDirectory
from lowprec.zch.directory import COUNTERS, Directory
from lowprec.zch.eviction import Eviction
from lowprec.zch.files import check_version, field
from lowprec.zch.row_state import is_per_row, resized

FORMAT_VERSION = 1

REQUIRED = ("weight", "format_version", "seed", "ids", "occupied", "counters", "last_delta")
OPTIONAL = ("eviction_policy", "eviction_scores", "eviction_times", "admission_counts", "admission_in_use")


class Restored(NamedTuple):
    """A directory rebuilt from a checkpoint, and the rows that had to move to fit in it."""

    directory: Directory
    moves: tuple[Tensor, Tensor]


def describe(directory: AnyDirectory) -> dict[str, Tensor]:
    """Return all of a checkpoint but the weight, on the CPU."""

    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device="cpu")

    state = {
        "format_version": integers(FORMAT_VERSION),
        "seed": integers(directory.seed),
        "ids": directory.map.ids.to("cpu", copy=True),
        "occupied": directory.map.occupied.mask().cpu(),
        "counters": integers(list(directory.counters.values())),
        "last_delta": integers(directory.last_delta),
    }
    if directory.ranking is not None:
        state["eviction_policy"] = integers(policies.describe(directory.eviction))
        state["eviction_scores"] = directory.ranking.scores.to("cpu", copy=True)
        state["eviction_times"] = torch.tensor(directory.times, dtype=torch.float64, device="cpu")
    if directory.sketch is not None:
        state["admission_counts"] = directory.sketch.counts.to("cpu", copy=True)
        state["admission_in_use"] = integers(directory.sketch.in_use)
    return state


def describe_meta(
    capacity: int, seed: int, eviction: Eviction | None, admission: Admission | None
) -> dict[str, Tensor]:
    """Return what ``describe`` would for an empty table, without allocating its index."""
    state = describe(Directory(1, seed, eviction, admission))
    sizes = dict.fromkeys(("ids", "occupied", "eviction_scores"), capacity)
    if isinstance(admission, MinCount):
        sizes["admission_counts"] = Sketch.size(admission, capacity)
    return state | {
        name: state[name].new_empty(size, device="meta") for name, size in sizes.items() if name in state
    }


@torch.inference_mode(False)  # what it makes may be trained on later
def restore(
    state: Mapping[str, Tensor], capacity: int, eviction: Eviction | None, admission: Admission | None
) -> Restored:
    """Check ``state`` and index it. Each id keeps its row, unless that is past ``capacity``."""
    check_version(state, "format_version", FORMAT_VERSION)
    ids = field(state, "ids", torch.int64, None).cpu()
    saved_rows = field(state, "occupied", torch.bool, len(ids)).cpu().nonzero().view(-1)
    if len(saved_rows) > capacity:
        raise ValueError(
            f"the checkpoint holds {len(saved_rows):,} ids but capacity is {capacity:,}; "
            f"build the table with capacity >= {len(saved_rows):,}"
        )
    directory = Directory(capacity, int(field(state, "seed", torch.int64)), eviction, admission)
    directory.counters = dict(
        zip(COUNTERS, field(state, "counters", torch.int64, len(COUNTERS)).tolist(), strict=True)
    )
    directory.last_delta = tuple(field(state, "last_delta", torch.int64, 2).tolist())

    staying, moving = saved_rows[saved_rows < capacity], saved_rows[saved_rows >= capacity]
    try:
        finish(directory.map.exchange(ids[staying], staying[:0], staying))
        targets = finish(directory.map.exchange(ids[moving], moving[:0]))
    except ValueError as error:
        raise ValueError(f"the checkpoint is damaged: {error}") from None
    _restore_scores(directory, state, saved_rows, torch.cat([staying, targets]))
    if directory.sketch is not None and "admission_counts" in state:
        counts, in_use = (
            field(state, "admission_counts", torch.uint8, None),
            field(state, "admission_in_use", torch.int64),
        )
        # A sketch cannot be resized, so one of another size starts empty.
        if len(counts) == len(directory.sketch.counts):
            directory.sketch = Sketch(counts.to("cpu", copy=True), int(in_use))
    return Restored(directory, (moving, targets))


@torch.inference_mode(False)
def moved(directory: AnyDirectory, home: torch.device | None) -> AnyDirectory:
    """Return the directory at ``home``: itself if it is there, and otherwise a copy."""
    if isinstance(directory, DeviceDirectory) and directory.device == home:
        return directory
    if isinstance(directory, DeviceDirectory) or not directory.map.ids.is_cpu:  # as after a map_location
        policy = directory.eviction, directory.admission
        directory = restore(describe(directory), directory.map.capacity, *policy).directory
    return directory if home is None else DeviceDirectory.copy_of(directory, home)


def describe_optimizer(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Return an optimizer's state for ``weight`` as plain tensors, under ``optimizer.CLASS.NAME.FORM``."""
    saved: dict[str, Tensor] = {}
    for name, value in optimizer.state.get(weight, {}).items():
        key = f"optimizer.{type(optimizer).__name__}.{name}"
        if isinstance(value, SRTensor):
            saved |= {f"{key}.rounded": value.stored, f"{key}.rng_state": value._stream}
        elif isinstance(value, Tensor) and value.is_sparse:
            saved |= {f"{key}.sparse": value._values(), f"{key}.rows": value._indices()[0]}
        elif isinstance(value, Tensor):
            saved[f"{key}.tensor"] = value
        elif isinstance(value, (int, float)):
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            saved[f"{key}.number"] = torch.tensor(value, dtype=dtype, device="cpu")
        elif value is not None:
            raise TypeError(
                f"cannot save the {name!r} state of {type(optimizer).__name__}; use its state_dict()"
            )
    return saved | {f"optimizer.{type(optimizer).__name__}": torch.tensor(_is_ours(optimizer), device="cpu")}


def restore_optimizer(
    saved: Mapping[str, Tensor], optimizer: Optimizer, weight: Tensor, moves: tuple[Tensor, Tensor]
) -> dict[str, Any]:
    """Return the state that ``optimizer`` should have for ``weight``, with each id's in its new row."""
    prefix, shape = f"optimizer.{type(optimizer).__name__}", saved["weight"].shape
    if prefix not in saved:
        others = {key.split(".")[1] for key in saved if key.startswith("optimizer.")}
        held = f"the state of {others.pop()}" if others else "no optimizer state"
        raise ValueError(
            f"the checkpoint holds {held}, not that of {type(optimizer).__name__}; leave optimizer out"
        )
    if bool(saved[prefix]) != _is_ours(optimizer):
        owner = "lowprec.optim" if saved[prefix] else "torch.optim"
        raise ValueError(
            f"the checkpoint holds the state of {owner}.{type(optimizer).__name__}; load it with that "
            "optimizer, whose state_dict() its namesake can then load"
        )
    state: dict[str, Any] = {}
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
        if is_per_row(value, shape):
            state[name] = resized(value.to(weight.device), len(weight), moves)
        else:
            state[name] = (
                value.item()
                if form == "number"
                else value.to(weight.device if value.dim() else "cpu", copy=True)
            )
    return state


def _is_ours(optimizer: Optimizer) -> bool:
    return "sparse_step" in optimizer.defaults


def _restore_scores(
    directory: Directory, state: Mapping[str, Tensor], saved_rows: Tensor, rows: Tensor
) -> None:
    if directory.eviction is None or directory.ranking is None:
        return
    saved_policy = (
        field(state, "eviction_policy", torch.int64, 2).tolist() if "eviction_policy" in state else None
    )
    if saved_policy == policies.describe(directory.eviction):
        scores = field(state, "eviction_scores", torch.float64, len(state["ids"])).cpu()[saved_rows]
        directory.times = field(state, "eviction_times", torch.float64, len(directory.times)).tolist()
        if not (scores.isfinite().all() and all(time < math.inf for time in directory.times)):
            raise ValueError("the checkpoint is damaged: an eviction score or time is not finite")
        directory.ranking.scores[rows] = scores
        return
    if saved_policy is not None:
        warn(
            f"the checkpoint was saved under another eviction policy than {directory.eviction}, "
            "so every id counts as just seen, once"
        )
    tick = policies.tick(directory.eviction, directory.times, None, steps=0)
    finish(directory.ranking.update(tick, rows, rows, rows[:0]))
