"""The stochastic cast, and the in-place ops of stock optimizers fused with it."""

from numba import uint16, uint32
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu.compiler import Constant
from lowprec.kernels.cpu.floats import Floats, fetch, floats, read, write_rounded
from lowprec.kernels.cpu.launch import Kernel, packed
from lowprec.kernels.cpu.noise import PER_CALL, Key, draw_run, hashed_with, noise_lanes
from lowprec.kernels.cpu.simd import LANES, address_of, convert, stack
from lowprec.kernels.descriptors import FORMATS
from lowprec.kernels.memory import chunks
from lowprec.kernels.rules import Pointwise
from lowprec.kernels.streams import key_and_step

TILE = 256  # elements between draws of noise: few enough that memory stays busy meanwhile
AHEAD = 1024  # how far, in elements, prefetching leads


def round_(out: Tensor, x: Tensor, stream: Tensor, start: int, by_value: bool = False) -> None:
    """See ``reference.round_``."""
    if out.dtype not in FORMATS or x.dtype not in FORMATS:
        reference.round_(out, x, stream, start, by_value)
    elif out.is_contiguous() and x.is_contiguous() and not x.is_neg():
        size = x.numel()
        _cast(-(-size // TILE), TILE, *floats(out), *floats(x), size, *key_and_step(stream), start, by_value)
    else:
        for index, position in chunks(x.shape, start):
            rounded = out.new_empty(out[index].shape)
            round_(rounded, packed(x[index]), stream, position, by_value)
            out[index] = rounded


def pointwise_(
    target: Tensor, operands: list[Tensor], op: int, alpha: float, stream: Tensor, start: int
) -> None:
    """See ``reference.pointwise_``."""
    if not all(t.dtype in FORMATS and t.is_contiguous() and not t.is_neg() for t in (target, *operands)):
        reference.pointwise_(target, operands, op, alpha, stream, start)
        return
    x, y = (*operands, target, target)[:2]
    size, arrays = target.numel(), (*floats(target), *floats(x), *floats(y))
    _pointwise(-(-size // TILE), TILE, *arrays, size, op, alpha, *key_and_step(stream), start)


@Kernel
def _cast(
    first: int, last: int, out: Floats, x: Floats, size: int, key: Key, start: int, by_value: Constant
) -> None:
    buffer = address_of(stack(uint16, TILE + 2 * PER_CALL))
    for tile in range(first * TILE, last * TILE, TILE):
        count = min(TILE, size - tile)
        noise = draw_run(buffer, start + tile, count, key)
        for lane in range(0, count, LANES):
            at, left = tile + lane, count - lane
            fetch(x, at + AHEAD, 1)
            fetch(out, at + AHEAD, 1)
            values, own = read(x, at, left), noise + 2 * lane
            draws = convert(hashed_with(own, values), uint32) if by_value else noise_lanes(own, 1)
            write_rounded(out, at, left, values, draws)


@Kernel
def _pointwise(
    first: int,
    last: int,
    target: Floats,
    x: Floats,
    y: Floats,
    size: int,
    op: Constant,
    alpha: float,
    key: Key,
    start: int,
) -> None:
    buffer = address_of(stack(uint16, TILE + 2 * PER_CALL))
    for tile in range(first * TILE, last * TILE, TILE):
        count = min(TILE, size - tile)
        noise = draw_run(buffer, start + tile, count, key)
        for lane in range(0, count, LANES):
            at, left = tile + lane, count - lane
            fetch(target, at + AHEAD, 1)
            fetch(x, at + AHEAD, 1)
            fetch(y, at + AHEAD, 1)
            w, a, b = read(target, at, left), read(x, at, left), read(y, at, left)
            if op == Pointwise.SCALE:
                w = w * alpha
            elif op == Pointwise.ADD:
                w = w + alpha * a
            elif op == Pointwise.LERP:
                # Measuring from the nearer end makes both ends exact, as they are in torch.
                w = w + alpha * (a - w) if abs(alpha) < 0.5 else a - (1 - alpha) * (a - w)
            elif op == Pointwise.ADDCMUL:
                w = w + alpha * a * b
            else:
                w = w + alpha * a / b
            write_rounded(target, at, left, w, convert(hashed_with(noise + 2 * lane, w), uint32))
