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
_routes: dict[str, Backend] = {"cpu": "cpu"}


def backend_of(device: torch.device) -> Backend:
    """Return "cpu" for Numba's kernels, "triton" for Triton's, or "reference" for plain torch."""
    kind = "cpu" if device == _CPU else device.type  # `type` builds a string, which is slow
    if kind in _routes:
        return _routes[kind]
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if is_nvidia and _HAS_TRITON and torch.cuda.get_device_capability(device) >= _OLDEST_GPU:
        return "triton"
    return "reference"


def is_captured(device: torch.device) -> bool:
    """Return whether the device's work is being captured in a CUDA graph."""
    has_graphs = device.type == "cuda" or (device.type != "cpu" and device.type in _routes)
    return has_graphs and getattr(torch, device.type).is_current_stream_capturing()


def check_not_captured(device: torch.device, what: str, replay: str) -> None:
    """Raise inside a CUDA graph capture, which would freeze the numbers that the host passes."""
    if is_captured(device):
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, since each replay would {replay}; "
            "run it outside the graph"
        )


@contextmanager
def _route_cpu_to(backend: Backend, kind: str = "cpu") -> Iterator[None]:
    """Treat CPU tensors as another device's, for tests. Triton needs ``TRITON_INTERPRET=1`` for that."""
    global _routes
    before, _routes = _routes, {**_routes, kind: backend}
    try:
        yield
    finally:
        _routes = before
