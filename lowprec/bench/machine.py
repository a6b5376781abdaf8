"""What the testbed records of the process and the machine that it runs on."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

import lowprec


def versions() -> dict[str, str]:
    """Return the versions of all that a result may depend on, and the processor."""
    found = {"lowprec": lowprec.__version__, "python": platform.python_version()}
    for name in ("torch", "numba", "numpy", "pyarrow", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    found["torch"] = str(torch.__version__)  # the package's own record may leave out the build
    processor = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    return {**found, "system": platform.system(), "processor": f"{processor}, {os.cpu_count()} cores"}


def total_memory() -> int | None:
    """Return the machine's bytes of memory, where the system tells."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def settled_memory() -> int | None:
    """Hand freed memory back to the system, and return the bytes still resident. Linux only."""
    resident = None
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)
        resident = _field("/proc/self/status", "VmRSS")
    return int(resident.split()[0]) * 1024 if resident else None


def reset_peak_memory() -> None:
    """Start the peak again from the present use. Only Linux can; elsewhere it is the process's so far."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int | None:
    """Return the most bytes that the process has had resident, where the system tells."""
    if peak := _field("/proc/self/status", "VmHWM"):
        return int(peak.split()[0]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _field(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{name}\s*:\s*(.+)", Path(path).read_text(), re.MULTILINE):
            return found[1]
    return None
