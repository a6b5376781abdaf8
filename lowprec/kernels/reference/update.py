"""In-place updates: computed in float32, rounded once."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lowprec.kernels.memory import CHUNK_ELEMENTS, chunks
from lowprec.kernels.reference.lookup import sum_rows
from lowprec.kernels.reference.philox import noise_at
from lowprec.kernels.reference.rounding import round_
from lowprec.kernels.reference.rows import positions_of, read_rows, write_rows_
from lowprec.kernels.rules import STATE_MULTIPLIERS, Pointwise, Rule, Scalars, working_dtype
from lowprec.kernels.streams import key_and_step


def _lerp(w: Tensor, alpha: float, x: Tensor) -> Tensor:
    """torch's formula, without its fused multiply-add: the last bit selects the noise."""
    share = torch.tensor(alpha, dtype=torch.float32, device="cpu")
    return w + share * (x - w) if share.abs() < 0.5 else x - (1 - share) * (x - w)


_POINTWISE: dict[int, Callable[..., Tensor]] = {
    Pointwise.SCALE: lambda w, alpha: w * alpha,
    Pointwise.ADD: lambda w, alpha, x: w + alpha * x,
    Pointwise.LERP: _lerp,
    Pointwise.ADDCMUL: lambda w, alpha, x, y: w + alpha * x * y,
    Pointwise.ADDCDIV: lambda w, alpha, x, y: w + alpha * x / y,
}


def pointwise_(
    target: Tensor, operands: list[Tensor], op: int, alpha: float, stream: Tensor, start: int
) -> None:
    """Apply ``op`` to ``target``, rounding stochastically. All tensors have one shape."""
    for index, position in chunks(target.shape, start):
        exact = _POINTWISE[op](target[index].float(), alpha, *(x[index].float() for x in operands))
        round_(target[index], exact, stream, position, by_value=True)


def dense_step_(
    weight: Tensor,
    states: list[Tensor],
    grad: Tensor,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """Update every row of a 2-D ``weight``. ``nearest`` applies to the weight, never its state."""
    step = partial(_step_rows, weight, states, Rule(rule), Scalars(*scalars), stream, nearest)
    size = max(1, CHUNK_ELEMENTS // max(1, grad.shape[1]))
    for first in range(0, len(weight), size):
        rows = torch.arange(first, min(first + size, len(weight)), device=weight.device)
        step(rows, grad[rows])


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
    """Update the rows that a gradient's entries name, each once, as ``dense_step_`` would."""
    distinct, grad = sum_rows(rows, values, sources, scales, len(weight))
    _step_rows(weight, states, Rule(rule), Scalars(*scalars), stream, nearest, distinct, grad)


def _step_rows(
    weight: Tensor,
    states: list[Tensor],
    rule: Rule,
    scalars: Scalars,
    stream: Tensor,
    nearest: bool,
    rows: Tensor,
    grad: Tensor,
) -> None:
    exact, width = working_dtype(weight), grad.shape[1]
    w, moments = read_rows(weight, rows, width), [state[rows].to(exact) for state in states]
    apply = _rowwise_adam if rule in (Rule.ROWWISE_ADAM, Rule.ROWWISE_RMSPROP) else _apply
    w, *moments = apply(rule, scalars, w, grad.to(exact), moments)
    positions = positions_of(rows, width)
    is_rounded = any(table.element_size() <= 2 for table in (weight, *states))
    draws = noise_at(positions, 16, *key_and_step(stream)) if is_rounded else positions
    write_rows_(weight, rows, w, None if nearest else draws)
    for state, moment, multiplier in zip(states, moments, STATE_MULTIPLIERS, strict=False):
        write_rows_(state, rows, moment, draws[:, : state.shape[1]] * multiplier % 2**16)


def _apply(rule: Rule, s: Scalars, w: Tensor, g: Tensor, moments: list[Tensor]) -> list[Tensor]:
    g = _altered(s, w, g)
    if rule == Rule.SGD:
        direction = g
    elif rule in (Rule.MOMENTUM, Rule.NESTEROV):
        moments = [s.keep * moments[0] + s.gain * g]
        direction = moments[0] if rule == Rule.MOMENTUM else g + s.keep * moments[0]
    elif rule in (Rule.ADAGRAD, Rule.ROWWISE_ADAGRAD):
        moments = [moments[0] + (g * g if rule == Rule.ADAGRAD else (g * g).mean(1, keepdim=True))]
        direction = g / (moments[0].sqrt() + s.eps)
    else:
        mean = s.keep * moments[0] + s.gain * g
        square = moments[1] + s.square_gain * (g * g - moments[1])
        moments = [mean, square, *(torch.maximum(peak, square) for peak in moments[2:])]
        direction = mean / (moments[-1].sqrt() * s.root_scale + s.eps)
        w = w * s.shrink
    return [w - s.lr * direction, *moments]


def _rowwise_adam(rule: Rule, s: Scalars, w: Tensor, grad: Tensor, moments: list[Tensor]) -> list[Tensor]:
    """Each row corrects its own bias. One whose gradient is all zeros takes no step, and counts none."""
    g = _altered(s, w, grad)
    square = moments[0] + s.square_gain * ((g * g).mean(1, keepdim=True) - moments[0])
    steps = moments[1] + 1
    mean = s.keep * moments[2] + s.gain * g if rule == Rule.ROWWISE_ADAM else g
    first, second = (-torch.expm1(steps * g.new_tensor(-gain).log1p()) for gain in (s.gain, s.square_gain))
    moved = w * s.shrink - s.lr / first * mean / ((square / second).sqrt() + s.eps)
    is_used = (grad != 0).any(1, keepdim=True)
    pairs = zip([moved, square, steps, mean], [w, *moments], strict=False)
    return [torch.where(is_used, new, old) for new, old in pairs]


def _altered(s: Scalars, w: Tensor, g: Tensor) -> Tensor:
    return g * s.sign + s.l2 * w if s.l2 else g * s.sign
