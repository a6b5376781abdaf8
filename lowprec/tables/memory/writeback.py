"""Whether a table's files can have huge pages.

Those make a cached table nearly as quick as one in memory. But a changed row then costs the disk 2 MiB, and
not 4 KiB. That is harmless only while Linux writes changed pages out seldom: by default twice a minute,
unless they fill a tenth of the memory.
"""

import mmap
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from lowprec.kernels.memory import HUGE_PAGE
from lowprec.tables.memory.limits import spare_memory

_PATIENCE, _LEAST_LOOKUPS = 30.0, 8  # seconds and lookups, which a periodic write does not outlast


def changed_bytes_allowed() -> float:
    """Return about how much of its files a process may change before Linux writes them out all the time."""
    with suppress(OSError, IndexError):
        pages = re.findall(r"nr_dirty_background_threshold (\d+)", Path("/proc/vmstat").read_text())[0]
        # That is for the whole machine, and a container has its share.
        return int(pages) * spare_memory() / os.sysconf("SC_PHYS_PAGES") * hasattr(mmap, "MADV_HUGEPAGE")
    return 0


class Rewrites:
    """Tells when Linux writes all the time even so, as it does if other processes change files too."""

    def __init__(self) -> None:
        self._written = 0
        self.restart()

    def restart(self) -> None:
        """Excuse what has been written so far."""
        self._since, self._lookups = time.monotonic(), 0

    def are_constant(self, written: int) -> bool:
        """Note how many bytes of clean pages the process has ever changed. Call this at each lookup."""
        if written - self._written < HUGE_PAGE:
            self.restart()
        self._written, self._lookups = written, self._lookups + 1
        return self._lookups > _LEAST_LOOKUPS and time.monotonic() - self._since > _PATIENCE
