"""Slow start-up work, done once in the process from which the ranks are forked."""

import fcntl
import sys

import pytest  # noqa: F401
import torch
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp

from lowprec.kernels.cpu import compiler
from tests.tensor.drift import constant

_compile = compiler.compile_function


def _compile_in_turn(*arguments):
    """The first rank to need a kernel compiles it, and the others find it in Numba's cache."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _compile(*arguments)


def _warm_up():
    compiler.compile_function = _compile_in_turn
    torch.set_num_threads(1)
    torch.compile(lambda weight: weight.add_(1e-3), backend="aot_eager")(constant(2))
    torch.compiler.reset()


if "multiprocessing.forkserver" in " ".join(sys.orig_argv):  # pytest imports this too, to look for doctests
    _warm_up()
