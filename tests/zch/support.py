import ctypes
import dis
import gc
import itertools
import linecache
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from lowprec.kernels.devices import backend_of

WIDTH = 5


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


def held(table):
    return set(table.export_rows()[0].tolist())


def hear_from(table):
    """On a device, a full table warns when it is next asked for a count."""
    if backend_of(table.weight.device) != "cpu":
        table.stats()


def vectors(table):
    ids, values = table.export_rows()
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


def snapshot(table):
    return {name: value.clone() for name, value in table.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def train(table, optimizer, ids):
    """One step, in which an id's gradient depends on the id and its vector alone."""
    optimizer.zero_grad()
    (table(ids) - (ids % 7 + 1)[:, None]).square().sum().backward()
    optimizer.step()


def peak_of(call):
    """Return the most bytes that ``call`` took beyond what was in use before or after it, on Linux."""

    def memory(name):
        ctypes.CDLL(None).malloc_trim(0)  # or else free memory would hide the peak
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()  # or else what it frees during the call would lower the baseline after it
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _result = call()
    return memory("VmHWM") - max(before, memory("VmRSS"))


def open_files(folder):
    """A table's files have no names, but Linux shows those that a process has open."""
    links = [link for link in sorted(Path("/proc/self/fd").iterdir()) if link.is_symlink()]
    return [link for link in links if link.readlink().parent == folder]


def elsewhere(call):
    """Return ``call()``, made in another thread."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(call).result(60)
    finally:
        pool.shutdown(wait=False)


def interrupt():
    raise KeyboardInterrupt


def at_line(number, action, call):
    """Make ``call``, with ``action()`` before that one of lowprec's lines. Return whether it got so far."""
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("lowprec."):
            return None
        if event == "line" and not _is_out_of_reach(frame) and next(lines) == number:
            reached.append(True)
            action()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        assert reached
    finally:
        sys.settrace(before)
    return bool(reached)


def _is_out_of_reach(frame):
    """Python runs no signal handler at a bare ``try:``, or between a ``with`` block and its ``__exit__``."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    opname = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    is_leaving = line.lstrip().startswith("with ") and opname in ("LOAD_CONST", "SWAP", "PUSH_EXC_INFO")
    return opname == "NOP" or is_leaving
