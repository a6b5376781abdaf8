"""Kernels that show the tests what one of the package's Triton functions computes."""

import triton
import triton.language as tl

from lowprec.kernels.cuda.ticks import two_to_the


@triton.jit
def powers_of_two(x, constants, SIZE: tl.constexpr):
    own = x + tl.arange(0, SIZE)
    tl.store(own, two_to_the(tl.load(own), constants))
