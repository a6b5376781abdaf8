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

from lowprec.integrations.dtensor import local_of
from lowprec.integrations.module_hooks import own_parameters
from lowprec.kernels.memory import chunks
from lowprec.kernels.streams import STEP
from lowprec.tensor.noise import STRIDE, updates_in
from lowprec.tensor.subclass import SRTensor, storage_of

_STEPS = "noise_steps"
_FAR = 2**60  # no run counts this far

# For each module, the steps in its latest state dict; and while it loads, those to go on from.
_SAVED: "WeakKeyDictionary[nn.Module, dict[str, int]]" = WeakKeyDictionary()
_LOADING: "WeakKeyDictionary[nn.Module, dict[str, int]]" = WeakKeyDictionary()


def after_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Put each weight's step in the metadata."""
    if steps := {name: local._stream.tolist()[STEP] for name, (_, local) in _weights(module).items()}:
        metadata[_STEPS] = _SAVED[module] = steps


def before_loading(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """Decide where each weight goes on from. Nothing changes yet, since the load may still be refused."""
    steps = _LOADING[module] = {}
    saved_steps = metadata.get(_STEPS, {})
    for name, (weight, local) in _weights(module).items():
        saved: Any = state.get(prefix + name)
        # Other kinds of tensor, such as torchrec's shards, come with their streams.
        is_ordinary = type(local_of(saved)) in (Tensor, nn.Parameter) or isinstance(local_of(saved), SRTensor)
        if not is_ordinary or prefix + "rng_state" in state:
            continue
        own, step = local._stream.tolist()[STEP], saved_steps.get(name)
        if step is None:
            # torch gives every module a version, so metadata that has one was kept, and is a plain model's.
            if "version" not in metadata and storage_of(local_of(saved)).dtype == local.stored.dtype:
                steps[name] = step_for(local._stream, saved)
        elif step == own and (weight is not local or saved_steps is _SAVED.get(module)):
            steps[name] = step_for(local._stream, saved)  # some loaders fill its own state dict from a file
        elif not updates_in(own):
            steps[name] = step
        elif updates_in(step) > updates_in(own):
            steps[name] = max(own, step)


def after_loading(module: nn.Module, _: object) -> None:
    """Move each weight that was loaded on to its step."""
    steps = _LOADING.pop(module, {})
    for name, (_weight, local) in _weights(module).items():
        if name in steps:
            local._stream.numpy()[STEP] = steps[name]


def step_for(stream: Tensor, saved: Tensor) -> int:
    """Return the step to go on from, for a weight that takes the values ``saved`` with no word of theirs.

    One that has trained keeps its step: it is past its first ones, and its replicas may not be loading.
    Shards always load together.
    """
    own = stream.tolist()[STEP]
    if saved.is_meta or saved.layout != torch.strided or (updates_in(own) and local_of(saved) is saved):
        return own
    return _FAR + _checksum(saved) * STRIDE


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
