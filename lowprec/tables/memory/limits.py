"""How much memory this process can still take, and refusing more before the system ends it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_TRIVIAL_BYTES = 2**26
_PROCESS = Path("/proc/self")


class TooLargeError(MemoryError, RuntimeError):
    """Also a ``RuntimeError``, as the refusals of torch's allocator are."""


class _Names(NamedTuple):
    """A control group's files, and the lines of ``memory.stat`` for cached pages that it can give up."""

    limit: str
    usage: str
    cached: tuple[str, str]


_BY_FILE_SYSTEM = {
    "cgroup2": _Names("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": _Names(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def check_fits(nbytes: int, what: str, way_out: str) -> None:
    """Raise if the process has less than ``nbytes`` to spare."""
    if nbytes > _TRIVIAL_BYTES and nbytes > (spare := spare_memory()):
        raise TooLargeError(
            f"{what} would take {gib(nbytes)}, but this process has {gib(spare)} to spare; {way_out}"
        )


def spare_memory() -> float:
    """Return the bytes that are free or could be freed: on the machine, and under every limit on the job.

    psutil knows only the machine. A container or a Slurm job is limited by a Linux control group.
    """
    spare = psutil.virtual_memory().available + psutil.swap_memory().free
    return min([spare, *(_spare_in(folder, names) for folder, names in _control_groups())])


def gib(nbytes: float) -> str:
    """Return a size as a message gives it."""
    return f"{nbytes / 2**30:,.1f} GiB"


def _control_groups() -> Iterator[tuple[Path, _Names]]:
    """Yield the folder of this process's group, and those of the groups above it that it can see."""
    try:
        groups, mounts = ((_PROCESS / name).read_text().splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    own = {}
    for line in groups:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        place, _, kind = line.partition(" - ")
        (root, mount), file_system = place.split()[3:5], kind.split()[0]
        if file_system in own:
            group = own[file_system]
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            for level in (below, *below.parents):
                yield Path(mount, level), _BY_FILE_SYSTEM[file_system]


def _spare_in(folder: Path, names: _Names) -> float:
    with suppress(OSError, ValueError):  # the group has no memory controller, or its limit is "max"
        limit, usage = (int((folder / name).read_text()) for name in (names.limit, names.usage))
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return max(0, limit - usage + sum(int(stats.get(name, 0)) for name in names.cached))
    return math.inf
