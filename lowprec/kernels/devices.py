"""Which back end serves a device, and what a device cannot do."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

import torch

Backend = Literal["cpu", "triton", "reference"]

_HAS_TRITON = find_spec("triton") is not None
_OLDEST_GPU = (8, 0)  # the compute capability from which Triton supports NVIDIA's cards

_CPU = torch.device("cpu")
_cpu_route: Backend = "cpu"


def backend_of(device: torch.device) -> Backend:
    """Return "cpu" for Numba's kernels, "triton" for Triton's, or "reference" for plain torch."""
    if device == _CPU or device.type == "cpu":  # `type` builds a string, which is slow
        return _cpu_route
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if is_nvidia and _HAS_TRITON and torch.cuda.get_device_capability(device) >= _OLDEST_GPU:
        return "triton"
    return "reference"


def check_not_captured(device: torch.device, what: str, replay: str) -> None:
    """Raise inside a CUDA graph capture, which would freeze the numbers that the host passes."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, since each replay would {replay}; "
            "run it outside the graph"
        )


@contextmanager
def _route_cpu_to(backend: Backend) -> Iterator[None]:
    """Treat CPU tensors as another device's, for tests. Triton needs ``TRITON_INTERPRET=1`` for that."""
    global _cpu_route
    before, _cpu_route = _cpu_route, backend
    try:
        yield
    finally:
        _cpu_route = before
