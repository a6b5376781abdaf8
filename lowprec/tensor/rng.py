"""Saving and restoring the noise streams of a model, for a resume that is exact to the bit."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lowprec.integrations.dtensor import local_of
from lowprec.kernels.streams import COPIED, new_stream
from lowprec.tensor.subclass import SRTensor


def get_rng_state(model: nn.Module) -> dict[str, Tensor]:
    """Return where each ``SRTensor`` of ``model`` is in its noise, as small plain tensors by name.

    Under DDP, FSDP2 and DTensor, every rank that steps every table returns the same state.
    """
    return {name: new_stream(*stream.tolist()[:COPIED]) for name, stream in _streams(model).items()}


def set_rng_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Restore what :func:`get_rng_state` returned. Call it after loading the weights and optimizer.

    Without it, a resumed run still gets fresh noise, but may not match an unbroken one to the bit.
    """
    streams = _streams(model)
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that get_rng_state returned, got {type(state).__name__}")
    if streams.keys() != state.keys():
        raise ValueError(
            f"state is for the tables {sorted(state)}, but the model's are {sorted(streams)}; "
            "convert the model as it was when the state was saved"
        )
    for name, stream in streams.items():
        saved = state[name]
        if not isinstance(saved, Tensor) or saved.dtype != torch.int64 or saved.shape != stream.shape:
            raise ValueError(
                f"state[{name!r}] must be an int64 tensor of shape {tuple(stream.shape)}, got {saved!r}"
            )
    for name, stream in streams.items():
        stream.numpy()[:COPIED] = state[name].tolist()[:COPIED]


def _streams(model: nn.Module) -> dict[str, Tensor]:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: local._stream for name, each in tensors if isinstance(local := local_of(each), SRTensor)}
