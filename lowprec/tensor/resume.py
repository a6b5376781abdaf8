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

# For each weight that a module is loading, the step to go on from.
_LOADING: "WeakKeyDictionary[nn.Module, dict[str, int]]" = WeakKeyDictionary()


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
        saved: Any = state.get(prefix + name)
        # Other kinds of tensor, such as torchrec's shards, come with their streams.
        is_ordinary = type(local_of(saved)) in (Tensor, nn.Parameter) or isinstance(local_of(saved), SRTensor)
        if not is_ordinary or prefix + "rng_state" in state:
            continue
        own, notes = local._stream.tolist()[STEP], lineage.notes_of(local._stream)
        step = metadata.get(_STEPS, {}).get(name)
        if step is None:
            # torch gives every module a version, so metadata that has one was kept, and is a plain model's.
            is_lost = "version" not in metadata and storage_of(local_of(saved)).dtype == local.stored.dtype
        else:
            # Some loaders fill this very model's state dict from a file. Replicas must all decide alike.
            is_lost = step == own and (weight is not local or notes.saved_at == own) and not notes.is_replica
        steps[name] = step_for(local._stream, saved) if is_lost else max(own, step or 0)


def after_loading(module: nn.Module, _: Any) -> None:
    """Move each weight that was loaded on to its step."""
    steps = _LOADING.pop(module, {})
    for name, (_weight, local) in _weights(module).items():
        if name in steps:
            go_on(local._stream, steps[name])


def step_for(stream: Tensor, saved: Tensor) -> int:
    """Return the step to go on from, for a weight that takes the values ``saved`` with no word of theirs."""
    if saved.is_meta or saved.layout != torch.strided or not _is_new(stream):
        return stream.tolist()[STEP]
    return _FAR + _checksum(saved) * 2**12


def go_on(stream: Tensor, step: int) -> None:
    """Move the stream of a weight that has just been loaded on to ``step``."""
    is_new = _is_new(stream)
    stream.numpy()[STEP] = step
    if is_new:  # it may be about to average the model that was saved
        lineage.make_twin(stream)


def _is_new(stream: Tensor) -> bool:
    """A weight that has trained here is past its first steps, and other replicas may not be loading."""
    return lineage.is_untrained(stream) and not lineage.notes_of(stream).is_restored


def _weights(module: nn.Module) -> dict[str, tuple[Tensor, SRTensor]]:
    pairs = {name: (weight, local_of(weight)) for name, weight in own_parameters(module).items()}
    return {
        name: (weight, local)
        for name, (weight, local) in pairs.items()
        if isinstance(local, SRTensor) and type(local._stream) is Tensor  # and not being traced
    }


def _checksum(saved: Any) -> int:
    """Return 32 bits that depend on all the values, and are the same on every rank."""
    local, checksum = local_of(saved), 0
    stored = storage_of(local).detach()
    for index, _ in chunks(stored.shape) if stored.numel() else ():
        checksum = zlib.crc32(
            stored[index].contiguous().view(-1).view(torch.uint8).cpu().numpy().data, checksum
        )
    if local is saved:
        return checksum
    total = torch.tensor(checksum, device=stored.device)
    for dimension, placement in enumerate(saved.placements):
        if not placement.is_replicate():
            dist.all_reduce(total, group=saved.device_mesh.get_group(dimension))
    return int(total) % 2**32
