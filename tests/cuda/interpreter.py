"""Making Triton's interpreter quick enough for tests. What it computes is unchanged."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from lowprec.kernels import devices


@contextmanager
def interpreted():
    """Send CPU tensors through the Triton kernels."""
    from triton.runtime.interpreter import InterpretedFunction

    # It patches Triton's whole language again at each call of a helper. Once a launch and module will do.
    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run_afresh(self, *args, **kwargs):
        patched.clear()
        with np.errstate(all="ignore"):  # lanes that are masked off hold anything
            return run(self, *args, **kwargs)

    def call_quickly(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    faster = mock.patch.multiple(InterpretedFunction, run=run_afresh, __call__=call_quickly)
    with faster, devices._route_cpu_to("triton"):
        yield
