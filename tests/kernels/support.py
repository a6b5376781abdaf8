"""Bit patterns, gfloat's neighbours, and memory that shows writes out of bounds."""

import contextlib
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
GFLOAT = {BF16: "bfloat16", FP16: "binary16", E4M3: "ocp_e4m3", E5M2: "ocp_e5m2"}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x):
    return x.view(_INTEGERS[x.element_size()])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def every_value(dtype):
    """Return each bit pattern of an 8-bit or 16-bit format."""
    half = 2 ** (8 * dtype.itemsize - 1)
    return torch.arange(-half, half).to(_INTEGERS[dtype.itemsize]).view(dtype)


def any_floats(count):
    """Return float32 values with uniform bit patterns: every binade, subnormals and NaNs."""
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32).view(FP32)


def spread(count, least, most, dtype=FP32):
    """Return values of both signs whose magnitudes are log-uniform from ``least`` to ``most``."""
    powers = torch.empty(count, dtype=FP64).uniform_(math.log2(least), math.log2(most))
    return (powers.exp2() * (2 * torch.randint(2, (count,)) - 1)).to(dtype)


def neighbours(x, dtype):
    """Return gfloat's values of ``dtype`` below and above ``x``, as float64."""
    gfloat, values = pytest.importorskip("gfloat"), x.double().cpu().numpy()
    modes = gfloat.RoundMode.TowardNegative, gfloat.RoundMode.TowardPositive
    rounded = [gfloat.round_ndarray(gfloat_format(dtype), values, mode, sat=True) for mode in modes]
    return [torch.from_numpy(array).to(x.device) for array in rounded]


def gfloat_format(dtype):
    return getattr(pytest.importorskip("gfloat.formats"), f"format_info_{GFLOAT[dtype]}")


def plausible(count, trials, p):
    """Return whether a binomial count is within Bernstein's bound, which chance passes once in 10**9."""
    log_odds = math.log(2e9)
    return abs(count - trials * p) <= (2 * trials * p * (1 - p) * log_odds) ** 0.5 + 2 * log_odds / 3


class Guards(TorchFunctionMode):
    """Puts tensors between marked regions. While it is active, new empty tensors get them too."""

    _MARK = 0x7B  # a huge finite number in every format, so a stray read shows as well
    _BYTES = 256

    def __init__(self):
        super().__init__()
        self._regions = []

    def around(self, tensor, offset=0):
        """Return a guarded copy, ``offset`` elements past a cache line."""
        return None if tensor is None else self._empty(tensor.shape, tensor.dtype, offset).copy_(tensor)

    def _empty(self, shape, dtype, offset=0):
        first, size = self._BYTES + offset * dtype.itemsize, math.prod(shape) * dtype.itemsize
        memory = torch.full((first + size + self._BYTES,), self._MARK, dtype=torch.uint8)
        self._regions += memory[:first], memory[first + size :]
        return memory[first : first + size].view(dtype).view(shape)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, torch.Tensor.new_empty) and result.is_contiguous():
            return self._empty(result.shape, result.dtype)
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        assert all((region == self._MARK).all() for region in self._regions), "a write went out of bounds"


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
