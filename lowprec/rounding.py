"""Stochastic rounding of plain tensors."""

from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.autograd import are_transforms_active
from lowprec.integrations.tensors import shares_memory
from lowprec.kernels import ops
from lowprec.kernels.memory import empty_table, mark_changed
from lowprec.kernels.reference.rounding import TARGETS
from lowprec.kernels.streams import new_stream, resolve_seed

__all__ = ["stochastic_round", "stochastic_round_integer"]


def stochastic_round(
    x: Tensor, dtype: torch.dtype, *, seed: int | None = None, out: Tensor | None = None
) -> Tensor:
    """Round each element to one of its two neighbours in ``dtype``, so that the mean is ``x``.

    Values that ``dtype`` holds never move. NaN stays NaN, infinities and signed zeros are kept,
    and a finite value past the range saturates. float8_e4m3fn has no infinity, so there an
    infinity becomes what torch's own cast makes of it. The result carries no gradient.

    The noise has 16 bits, or 32 for float8. Where ``x`` has more bits than that below the
    spacing of ``dtype``, its mean is off by at most 2**-17 (or 2**-33) of that spacing.

    Args:
        x: A floating-point tensor of any shape, stride or device.
        dtype: ``torch.bfloat16``, ``float16``, ``float8_e4m3fn`` or ``float8_e5m2``.
        seed: The same seed gives the same bits, whatever the strides, threads or device.
            ``None`` draws one from torch's generator. Use a new seed for each call of a loop.
        out: Where to put the result.

    >>> x = torch.full((100_000,), 1.001)
    >>> x.bfloat16().double().mean().item()
    1.0
    >>> round(stochastic_round(x, torch.bfloat16, seed=0).double().mean().item(), 4)
    1.001
    """
    x = _checked(x).detach().resolve_neg()
    if dtype not in TARGETS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, TARGETS))}, got {dtype!r}")
    if out is None and not torch.compiler.is_compiling() and are_transforms_active():
        return _RoundUnderTransforms.apply(x, _stream(seed), dtype)
    if out is None:
        result = empty_table(x.shape, dtype, x.device)
    else:
        _check_out(out, x, dtype)
        result = out.detach()
        if not torch.compiler.is_compiling() and shares_memory(x, result):
            x = x.clone()
    ops.round_(result, x, _stream(seed), 0)
    if out is None:
        return result
    mark_changed(out)
    return out


def stochastic_round_integer(x: Tensor, *, seed: int | None = None) -> Tensor:
    """Round each element up or down to a whole number, so that the mean is ``x``.

    The result has the dtype of ``x``, and gradients pass straight through. Whole numbers, NaN
    and infinities are kept, and a result of zero has the sign of its input.

    Args:
        x: A floating-point tensor of any shape, stride or device.
        seed: As for :func:`stochastic_round`.

    >>> rounded = stochastic_round_integer(torch.full((100_000,), 2.25), seed=0)
    >>> rounded.unique().tolist(), round(rounded.mean().item(), 2)
    ([2.0, 3.0], 2.25)
    """
    function = _RoundToInteger if torch.compiler.is_compiling() else _RoundToIntegerEagerly
    return function.apply(_checked(x), _stream(seed))


class _RoundToInteger(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, stream: Tensor) -> Tensor:
        return ops.round_integer(x.detach(), stream)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Save nothing. ``torch.func`` only takes functions that define this."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _RoundToIntegerEagerly(_RoundToInteger):
    """Adds the rules that ``torch.compile`` would break its graph at."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent

    @staticmethod
    def vmap(_: object, dims: tuple[int, ...], x: Tensor, stream: Tensor) -> tuple[Tensor, int]:
        return _RoundToIntegerEagerly.apply(x.movedim(dims[0], 0), stream), 0


class _RoundUnderTransforms(torch.autograd.Function):
    """Unwraps the tensors of ``torch.func`` for the kernel. A batch is rounded as one tensor."""

    @staticmethod
    def forward(x: Tensor, stream: Tensor, dtype: torch.dtype) -> Tensor:
        ops.round_(result := empty_table(x.shape, dtype, x.device), x, stream, 0)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Save nothing: the input is detached."""

    @staticmethod
    def vmap(_: object, dims: tuple[int, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return _RoundUnderTransforms.apply(x.movedim(dims[0], 0), *rest), 0


def _stream(seed: int | None) -> Tensor:
    # A drawn seed stays in its tensor: compiled code would bake in a Python number.
    if seed is None:
        return torch.nn.functional.pad(torch.randint(2**63 - 1, (1,), device="cpu"), (0, 3))
    return new_stream(resolve_seed(seed))


def _checked(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"x must be a dense tensor, got layout {x.layout}; round its values() instead")
    return x


def _check_out(out: Tensor, x: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(out, Tensor) or out.dtype != dtype or out.layout != torch.strided:
        raise TypeError(
            f"out must be a dense {dtype} tensor, got {getattr(out, 'dtype', type(out).__name__)}"
        )
    if out.shape != x.shape or out.device != x.device:
        raise ValueError(
            f"out must have the shape and device of x, {tuple(x.shape)} on {x.device}; "
            f"got {tuple(out.shape)} on {out.device}"
        )
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is an expanded tensor, whose elements share memory; clone it first")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires grad, and rounding has none; call this under torch.no_grad()")
