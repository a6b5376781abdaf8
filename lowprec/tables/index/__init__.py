"""Which id has which row. ``interface`` says what an index does, on the CPU and on a device alike."""

from collections.abc import Callable
from typing import Any

import torch

from lowprec.kernels import index_layout
from lowprec.kernels.devices import backend_of
from lowprec.tables.index.interface import IdIndex, IndexContents, Policies
from lowprec.tables.policies.admission import Admission, MinCount, sketch_size
from lowprec.tables.policies.eviction import Eviction, clocks_of


@torch.inference_mode(False)  # it may be trained with later
def new_index(
    capacity: int,
    policies: Policies,
    device: torch.device,
    contents: IndexContents | None = None,
    extent: int | None = None,
) -> IdIndex:
    """Return the index of a table on ``device``: empty, or with ``contents``. By default no row is unused."""
    kind, place = _home(device)
    if contents is not None and not kind.has_unused_rows:
        contents = contents.padded(capacity)
    index = kind(capacity, policies, place, capacity if extent is None else extent)
    if contents is not None:
        index.load(contents)
    return index


def prepare_index(
    capacity: int,
    policies: Policies,
    device: torch.device,
    contents: IndexContents,
    extent: int,
    old: Any = None,
) -> Callable[[], IdIndex]:
    """Check ``contents``, and return what gives their index. After that call, ``old`` may be unusable."""
    contents.check()
    if hasattr(old, "successor") and _home(device) == (type(old), old.device):
        return old.successor(new_index(capacity, policies, device, extent=0), contents, extent)
    index = new_index(capacity, policies, device, contents, extent)
    return lambda: index


def moved(index: IdIndex, device: torch.device) -> IdIndex:
    """Return ``index`` if it suits a table on ``device``, and otherwise a copy that does."""
    if (type(index), index.device) == _home(device):
        return index
    return new_index(index.capacity, index.policies, device, index.contents(), index.extent)


def index_bytes(capacity: int, eviction: Eviction | None, admission: Admission | None) -> int:
    """Return the memory of an index on the CPU, and of its rows' stamps, without making them."""
    words = index_layout.header(capacity, len(clocks_of(eviction)))[index_layout.END]
    sketch = sketch_size(admission, capacity) if isinstance(admission, MinCount) else 0
    return 8 * words + torch.int32.itemsize * capacity + sketch


def _home(device: torch.device) -> tuple[Any, torch.device]:
    """Return the class of the index, and its device. Numba is slow to import, so that waits."""
    has_no_float64 = device.type == "mps"
    if device.type == "meta" or has_no_float64 or backend_of(device) == "cpu":
        from lowprec.tables.index.host import HostIndex

        return HostIndex, torch.device("cpu")
    from lowprec.tables.index.device import DeviceIndex

    return DeviceIndex, device
