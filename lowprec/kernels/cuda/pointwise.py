"""The stochastic cast, and the in-place ops of stock optimizers fused with it."""

import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.floats import FORMATS, read, write_rounded
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.noise import draws_at, hashed_with
from lowprec.kernels.cuda.tiles import flat_programs, flat_tile, is_packed, packed
from lowprec.kernels.memory import chunks
from lowprec.kernels.rules import Pointwise
from lowprec.kernels.streams import key_for


def round_(out: Tensor, x: Tensor, stream: Tensor, start: int, by_value: bool = False) -> None:
    """See ``reference.round_``."""
    key = key_for(stream, out.device)
    if out.dtype not in FORMATS or x.dtype not in FORMATS:
        reference.round_(out, x, stream, start, by_value)
    elif is_packed(out) and is_packed(x):
        first, skip = divmod(start, 8)
        launch(_cast, flat_programs(x.numel(), skip), out, x, x.numel(), skip, first, *key, BY_VALUE=by_value)
    else:
        for index, position in chunks(x.shape, start):
            rounded = out.new_empty(out[index].shape)
            round_(rounded, packed(x[index]), stream, position, by_value)
            out[index] = rounded


def pointwise_(
    target: Tensor, operands: list[Tensor], op: int, alpha: float, stream: Tensor, start: int
) -> None:
    """See ``reference.pointwise_``."""
    key = key_for(stream, target.device)
    if any(tensor.dtype not in FORMATS for tensor in (target, *operands)):
        reference.pointwise_(target, operands, op, alpha, stream, start)
    elif all(map(is_packed, (target, *operands))):
        x, y = (*operands, target, target)[:2]
        size, (first, skip) = target.numel(), divmod(start, 8)
        arguments = (target, x, y, float(alpha), size, skip, first, *key)
        launch(_pointwise, flat_programs(size, skip), *arguments, OP=Pointwise(op).name)
    else:
        for index, position in chunks(target.shape, start):
            piece = packed(target[index])
            pointwise_(piece, [packed(x[index]) for x in operands], op, alpha, stream, position)
            target[index] = piece


@kernel
def _cast(
    out: tl.tensor,
    x: tl.tensor,
    size: tl.tensor,
    skip: tl.tensor,
    first: tl.int64,
    key: tl.int64,
    step: tl.int64,
    BY_VALUE: tl.constexpr,
) -> None:
    blocks, lanes, at, mask = flat_tile(size, skip)
    values, draws = read(x + at, mask), draws_at(blocks + first, lanes, key, step)
    if BY_VALUE:
        draws = hashed_with(draws, values)
    write_rounded(out + at, values, draws, mask)


@kernel
def _pointwise(
    target: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    alpha: tl.tensor,
    size: tl.tensor,
    skip: tl.tensor,
    first: tl.int64,
    key: tl.int64,
    step: tl.int64,
    OP: tl.constexpr,
) -> None:
    blocks, lanes, at, mask = flat_tile(size, skip)
    alpha = tl.cast(alpha, tl.float32)
    w = read(target + at, mask)
    if OP == "SCALE":
        w = w * alpha
    elif OP == "ADD":
        w = w + alpha * read(x + at, mask)
    elif OP == "LERP":
        # Measuring from the nearer end makes both ends exact, as they are in torch.
        end = read(x + at, mask)
        w = tl.where(tl.abs(alpha) < 0.5, w + alpha * (end - w), end - (1 - alpha) * (end - w))
    elif OP == "ADDCMUL":
        w = w + alpha * read(x + at, mask) * read(y + at, mask)
    else:
        w = w + tl.div_rn(alpha * read(x + at, mask), read(y + at, mask))
    write_rounded(target + at, w, hashed_with(draws_at(blocks + first, lanes, key, step), w), mask)
