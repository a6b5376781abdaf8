"""Compile recorded launches for GPUs that are not here: ``python -m tests.cuda.compiler LAUNCHES PTX``.

This needs a process of its own, since Triton cannot compile once it is set to interpret.
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

CAPABILITIES = (80, 90)


class Pointer(NamedTuple):
    """All of a tensor that Triton compiles for."""

    dtype: torch.dtype
    misalignment: int

    def tensor(self):
        return torch.empty(32, dtype=self.dtype)[self.misalignment // self.dtype.itemsize :]


def portable(launch):
    """Return a launch in a form that another process can read."""
    function = launch.kernel.fn
    arguments = [
        Pointer(x.dtype, x.data_ptr() % 16) if isinstance(x, torch.Tensor) else x for x in launch.arguments
    ]
    return function.__module__, function.__name__, arguments, launch.constants


def compile_all(launches):
    """Return the PTX of each distinct kernel that the launches need, by name, capability and hash."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    class Absent:
        """A driver that only names its GPU. Triton's own launch code then picks what to compile."""

        def __init__(self, capability):
            self.get_current_device = lambda: capability
            self.get_current_stream = lambda _: 0
            self.get_current_target = lambda: GPUTarget("cuda", capability, 32)

    found = {}
    for capability in CAPABILITIES:
        driver.set_active(Absent(capability))
        for module, name, arguments, constants in launches:
            arguments = [x.tensor() if isinstance(x, Pointer) else x for x in arguments]
            compiled = getattr(import_module(module), name).warmup(*arguments, grid=(1,), **constants)
            assert compiled.asm["cubin"]
            found[f"{module}.{name}", capability, compiled.hash] = compiled.asm["ptx"]
    return found


def main(source, target):
    Path(target).write_bytes(pickle.dumps(compile_all(pickle.loads(Path(source).read_bytes()))))


if __name__ == "__main__":
    import_module("tests.cuda.compiler").main(*sys.argv[1:])  # the module that `Pointer` is pickled from
