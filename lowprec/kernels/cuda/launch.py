"""Declaring and launching Triton kernels."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.sources import source_digest


class Launch(NamedTuple):
    """All that decides what Triton compiles."""

    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


_recordings: list[list[Launch]] = []


def kernel(function: Callable[..., None]) -> Any:
    """Declare an entry point. One compiled kernel serves every value of a ``tl.int64`` parameter.

    The interpreter ignores that annotation and passes a small value in 32 bits, so a kernel
    casts such a parameter before it multiplies or shifts it.
    """
    parameters = inspect.signature(function).parameters.values()
    declare = triton.jit if triton.knobs.runtime.interpret else _CompiledKernel
    return declare(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


class _CompiledKernel(triton.JITFunction):
    @property
    def cache_key(self) -> str:
        return super().cache_key + source_digest()


def launch(kernel: Any, programs: int | tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run ``kernel`` on the current stream of its tensors' device. An empty grid does nothing."""
    grid = programs if isinstance(programs, tuple) else (programs,)
    if 0 in grid:
        return
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    device = tensors[0].device
    check_tensors(tensors, device)
    # A fused multiply-add rounds once where the reference rounds twice, and integers are meant to wrap.
    # `debug` only keeps the kernels' assertions.
    constants.update(enable_fp_fusion=False, sanitize_overflow=False, debug=True)
    for recording in _recordings:
        recording.append(Launch(kernel, arguments, constants))
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](*arguments, **constants)


def check_tensors(tensors: list[Tensor], device: torch.device) -> None:
    """Raise unless a kernel on ``device`` can be given the addresses of ``tensors``."""
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"a kernel needs its tensors on one device, got {device} and {tensor.device}")
        if not tensor.is_contiguous() or tensor.is_neg():
            raise ValueError(f"a kernel needs contiguous tensors, got one with strides {tensor.stride()}")


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Collect the launches made within, so that they can be compiled for a GPU that is not here."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
