"""Making Triton's interpreter quick enough for tests. What it computes is unchanged."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from lowprec.kernels import devices


@contextmanager
def interpreted(kind="cpu"):
    """Send the tensors of one kind of device through the Triton kernels."""
    from triton.runtime.errors import InterpreterError
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It patches Triton's whole language again at each call of a helper. Once a launch and package will do.
    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run_afresh(self, *args, **kwargs):
        patched.clear()
        patched.add("lowprec")  # by the launch itself
        with np.errstate(all="ignore"):  # lanes that are masked off hold anything
            try:
                return run(self, *args, **kwargs)
            except InterpreterError as error:
                if "AssertionError" in str(error):  # as torch reports it on a GPU
                    raise RuntimeError(f"device-side assert triggered: {error}") from None
                raise

    def call_quickly(self, *args, **kwargs):
        package = "lowprec" if self.fn.__module__.startswith("lowprec.") else self.fn.__module__
        if package in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(package)
        return call(self, *args, **kwargs)

    faster = mock.patch.multiple(InterpretedFunction, run=run_afresh, __call__=call_quickly)
    asserting = mock.patch.object(
        interpreter_builder,
        "options",
        replace(interpreter_builder.options, debug=True, sanitize_overflow=False),
    )
    with faster, asserting, devices._route_cpu_to("triton", kind):
        yield
