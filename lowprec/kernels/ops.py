"""The kernels as torch custom ops, each served by the back end of its tensors' device.

Being custom ops keeps them whole under ``torch.compile``, which would otherwise delete a cast
to 16 bits and back, and every update with it. ``reference`` documents what each one computes.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from lowprec.integrations.autograd import num_dispatch_modes
from lowprec.kernels import reference, streams
from lowprec.kernels.devices import backend_of
from lowprec.kernels.reference.rows import width_of
from lowprec.kernels.rules import Rule, working_dtype

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _backend(tensor: Tensor) -> ModuleType:
    return load(backend_of(tensor.device))


@functools.cache
def load(backend: str) -> ModuleType:
    """Import a back end at its first use, since Numba and Triton take a second each."""
    if backend == "cpu":
        from lowprec.kernels import cpu

        return cpu
    if backend == "triton":
        from lowprec.kernels import cuda

        return cuda
    return reference


def _op(
    mutates: Sequence[str] = (), fake: Callable[..., Any] = lambda *_: None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Register a custom op. Plain eager calls skip the dispatcher, which outweighs a small kernel."""

    def register(function: Callable[_P, _R]) -> Callable[_P, _R]:
        op = torch.library.custom_op(f"lowprec::{function.__name__}", function, mutates_args=mutates)
        op.register_fake(fake)

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            return (op if _needs_dispatch(args) else function)(*args, **kwargs)

        return call

    return register


def _needs_dispatch(args: Sequence[Any]) -> bool:
    if torch.compiler.is_compiling() or num_dispatch_modes():
        return True
    for arg in args:
        if type(arg) is Tensor:
            if arg.is_meta:
                return True
        elif isinstance(arg, Tensor) and type(arg) is not torch.nn.Parameter:
            return True
    return False


def _new_rows(table: Tensor, count: Any, width: int = 0) -> Tensor:
    return table.new_empty((count, width_of(table, width)), dtype=working_dtype(table))


def _fake_bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), rows.new_empty(rows.shape if mean else 0, dtype=torch.float32)


def _fake_sum_rows(rows: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    size = torch.library.get_ctx().new_dynamic_size()
    return rows.new_empty(size), _new_rows(values, size)


@_op(["stream"])
def advance_(stream: Tensor, steps: int = 1) -> None:
    """Move ``stream`` on. Every write to a table is followed by this."""
    stream.numpy()[streams.STEP] += steps


@_op(["out"])
def round_(out: Tensor, x: Tensor, stream: Tensor, start: int, by_value: bool = False) -> None:
    """Round ``x`` stochastically into ``out``."""
    _require_shape(out.shape, x)
    _backend(out).round_(out, x, stream, start, by_value)


@_op(fake=lambda x, stream: x.new_empty(x.shape))
def round_integer(x: Tensor, stream: Tensor) -> Tensor:
    """Round ``x`` stochastically to whole numbers."""
    return reference.round_integer(x, stream)


@_op(["target"])
def pointwise_(
    target: Tensor, operands: list[Tensor], op: int, alpha: float, stream: Tensor, start: int
) -> None:
    """Apply a ``Pointwise`` op in place."""
    _require_shape(target.shape, *operands)
    _backend(target).pointwise_(target, operands, op, alpha, stream, start)


@_op(["table"])
def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """Give rows the starting values of their ids."""
    _backend(table).init_rows_(table, rows, ids, key, bounds, width)


@_op(["table"])
def scatter_(table: Tensor, rows: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """Encode values into packed rows."""
    _require_shape((rows.shape[0], values.shape[1]), values)
    _backend(table).scatter_(table, rows, values, stream, start, nearest)


@_op(fake=lambda table, rows, width=0: _new_rows(table, rows.shape[0], width))
def gather(table: Tensor, rows: Tensor, width: int = 0) -> Tensor:
    """Read rows as float32."""
    return _backend(table).gather(table, rows, width)


@_op(fake=lambda table, rows, offsets, _, __, width=0: _new_rows(table, offsets.shape[0] - 1, width))
def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool, width: int = 0
) -> Tensor:
    """Sum or average bags of rows."""
    return _backend(table).pool(table, rows, offsets, weights, mean, width)


@_op(fake=_fake_bag_entries)
def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """Say where each entry of ``pool`` went."""
    return _backend(rows).bag_entries(rows, offsets, mean)


@_op(fake=_fake_sum_rows)
def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """Sum a gradient's entries by row."""
    return _backend(rows).sum_rows(rows, values, sources, scales, num_rows)


@_op(["weight", "states"])
def dense_step_(
    weight: Tensor,
    states: list[Tensor],
    grad: Tensor,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """Apply a ``Rule`` to every row."""
    shape = weight.shape[0], width_of(weight, grad.shape[-1])
    _require_states(shape, states, Rule(rule))
    _require_shape(shape, grad)
    _backend(weight).dense_step_(weight, states, grad, rule, scalars, stream, nearest)


@_op(["weight", "states"])
def sparse_step_(
    weight: Tensor,
    states: list[Tensor],
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """Apply a ``Rule`` to the rows that a gradient's entries name."""
    width = width_of(weight, values.shape[-1])
    _require_states((weight.shape[0], width), states, Rule(rule))
    _require_shape((values.shape[0], width), values)
    _backend(weight).sparse_step_(
        weight, states, rows, values, sources, scales, rule, scalars, stream, nearest
    )


def _require_states(shape: tuple[int, int], states: list[Tensor], rule: Rule) -> None:
    if len(states) != rule.num_states:
        raise ValueError(f"{rule.name} keeps {rule.num_states} state tensors, got {len(states)}")
    for state, width in zip(states, rule.state_widths(shape[1]), strict=True):
        _require_shape((shape[0], width), state)


def _require_shape(shape: tuple[int, ...], *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.shape != shape:
            raise ValueError(f"expected a tensor of shape {tuple(shape)}, got {tuple(tensor.shape)}")
