"""Keeping a run that resumes from an ordinary state dict from replaying the noise of its first steps.

The keys of a state dict are fixed, so each weight's step goes in its metadata. Most file formats drop
that. The step is then made from a checksum of the weights, which differ at each resume.
"""

import zlib
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowprec.compat.distributed import local_of
from lowprec.compat.modules import own_parameters
from lowprec.kernels.memory import chunks
from lowprec.kernels.streams import STEP
from lowprec.tensor import lineage
from lowprec.tensor.subclass import SRTensor, storage_of

_STEPS = "noise_steps"
_FAR = 2**44  # no run counts this far, and twice as far still leaves room for the steps of optimizer state

# For each weight that a module is loading, the step to go on from, or None if that has been lost.
_LOADING: "WeakKeyDictionary[nn.Module, dict[str, int | None]]" = WeakKeyDictionary()


def after_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Note each weight's step. Pickled modules name the three hooks here, so they must not move."""
    for name, (_, local) in _weights(module).items():
        step = lineage.notes_of(local._stream).saved_at = local._stream.tolist()[STEP]
        metadata.setdefault(_STEPS, {})[name] = step


def before_loading(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Decide where each weight goes on from. Nothing changes yet, since the load may still be refused."""
    steps = _LOADING[module] = {}
    for name, (weight, local) in _weights(module).items():
        saved = state.get(prefix + name)
        if not isinstance(saved, Tensor) or prefix + "rng_state" in state:
            continue
        own, notes = local._stream.tolist()[STEP], lineage.notes_of(local._stream)
        step = metadata.get(_STEPS, {}).get(name)
        if step is None:
            # torch gives every module a version, so metadata that has one was kept, and is a plain model's.
            is_lost = "version" not in metadata and storage_of(local_of(saved)).dtype == local.stored.dtype
        else:
            # Some loaders fill this very model's state dict from a file. Replicas must all decide alike.
            is_lost = step == own and (weight is not local or notes.saved_at == own) and not notes.is_replica
        steps[name] = None if is_lost else max(own, step or 0)


def after_loading(module: nn.Module, _: Any) -> None:
    """Move each weight that was loaded on to its step."""
    steps = _LOADING.pop(module, {})
    for name, (weight, _local) in _weights(module).items():
        if name in steps:
            go_on(weight, steps[name])


def go_on(weight: Tensor, step: int | None = None) -> None:
    """Move the noise of a weight that has just been loaded on to ``step``, or to one that its values give."""
    local = local_of(weight)
    stream = local._stream
    # A weight that has trained here is past its first steps, and other replicas may not be loading.
    is_new = lineage.is_untrained(stream) and not lineage.notes_of(stream).is_restored
    if step is None and is_new and not local.is_meta:
        step = _FAR + _checksum(weight) * 2**12
    if step is not None:
        stream.numpy()[STEP] = step
    if is_new:  # it may be about to average the model that was saved
        lineage.make_twin(stream)


def _weights(module: nn.Module) -> dict[str, tuple[Tensor, SRTensor]]:
    pairs = {name: (weight, local_of(weight)) for name, weight in own_parameters(module).items()}
    return {
        name: (weight, local)
        for name, (weight, local) in pairs.items()
        if isinstance(local, SRTensor) and type(local._stream) is Tensor  # and not being traced
    }


def _checksum(weight: Any) -> int:
    """Return 32 bits that depend on all the values, and are the same on every rank."""
    local, checksum = local_of(weight), 0
    stored = local.stored.detach()
    for index, _ in chunks(stored.shape) if stored.numel() else ():
        checksum = zlib.crc32(stored[index].contiguous().view(-1).view(torch.uint8).cpu().numpy(), checksum)
    if local is weight:
        return checksum
    total = torch.tensor(checksum, device=stored.device)
    for dimension, placement in enumerate(weight.placements):
        if not placement.is_replicate():
            dist.all_reduce(total, group=weight.device_mesh.get_group(dimension))
    return int(total) % 2**32
