"""Timing contenders in turns, so that a noisy machine slows them alike."""

import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from lowprec.kernels import memory


@dataclass(frozen=True)
class Contender:
    """``step`` does the work once on an input. ``moved`` is the least memory traffic that takes.

    A peer that ``may_prefer_one_thread`` is tried both ways first, and given the better.
    """

    name: str
    step: Callable[[Any], object]
    moved: int = 0
    may_prefer_one_thread: bool = False


def use_device(device: torch.device) -> None:
    """Make tables and inputs on ``device`` from now on."""
    torch.set_default_device(None if device.type == "cpu" else device)


def on_gpu() -> bool:
    """Return whether the cases run on a GPU."""
    return torch.get_default_device().type == "cuda"


def processor() -> str:
    """Return the name of the CPU."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def optional(make: Callable[..., Contender]) -> Callable[..., Contender | None]:
    """Decorate the maker of a peer whose library may be absent, so that the others still run."""

    def attempt(*args: Any, **kwargs: Any) -> Contender | None:
        try:
            return make(*args, **kwargs)
        except (ImportError, OSError) as error:
            print(f"\nA peer of the next case is left out: {error}")
            return None

    return attempt


def compare(
    title: str,
    ours: Contender,
    peers: Iterable[Contender | None],
    make_input: Callable[[], Any] = lambda: None,
    rounds: int = 60,
) -> None:
    """Print each contender's median time, and the ratio to ours with its quartiles across rounds."""
    contenders = [ours, *filter(None, peers)]
    threads = {contender.name: _best_threads(contender, make_input) for contender in contenders}
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for turn in range(-3, rounds):  # the first rounds compile, and allocate state
        batch = make_input()
        for contender in contenders if turn % 2 else reversed(contenders):
            with _threads(threads[contender.name]):
                seconds = timed(contender.step, batch)
            if turn >= 0:
                times[contender.name].append(seconds)

    print(f"\n{title}")
    for contender in contenders:
        own = times[contender.name]
        median = statistics.median(own)
        line = f"  {contender.name:<46}{median * 1e3:9.3f} ms"
        line += f"  peak {peak_bytes(contender.step, make_input()) / 2**20:7.1f} MiB"
        line += (
            f"  {contender.moved / median / bandwidth():4.0%} of bandwidth" if contender.moved else " " * 19
        )
        if contender is not ours:
            low, ratio, high = statistics.quantiles(a / b for a, b in zip(own, times[ours.name], strict=True))
            line += f"  {ratio:6.2f}x our time ({low:.2f} to {high:.2f})"
        print(line, flush=True)


def _best_threads(contender: Contender, make_input: Callable[[], Any]) -> int:
    def seconds(count: int) -> float:
        with _threads(count):
            return statistics.median(timed(contender.step, make_input()) for _ in range(15))

    most = torch.get_num_threads()
    return min(most, 1, key=seconds) if contender.may_prefer_one_thread and not on_gpu() else most


@contextmanager
def _threads(count: int) -> Iterator[None]:
    if count == (before := torch.get_num_threads()):
        yield
        return
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def timed(step: Callable[[Any], object], batch: Any) -> float:
    """Return the seconds that one step takes."""
    device = torch.get_default_device()
    wait = torch.cuda.synchronize if on_gpu() else lambda: None
    use_device(torch.device("cpu"))  # a default device adds Python to every call of torch
    try:
        wait()
        start = time.perf_counter()
        step(batch)
        wait()
        return time.perf_counter() - start
    finally:
        use_device(device)


def peak_bytes(step: Callable[[Any], object], batch: Any) -> int:
    """Return the most that torch's allocator held during one step, beyond what it held before."""
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        timed(step, batch)
        return torch.cuda.max_memory_allocated() - before
    gc.collect()  # what is freed meanwhile would be taken off
    memory._blocks.clear()  # so that the scratch memory that we keep between steps is counted
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step(batch)
    results: Any = trace.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@cache
def bandwidth() -> float:
    """Return the bytes a second, read and written, of a 1 GiB copy on a GPU, or a 256 MiB add on a CPU."""
    if on_gpu():
        source, target = torch.ones(2**28), torch.ones(2**28)
        return 2 * source.nbytes / min(timed(target.copy_, source) for _ in range(7))
    source, target = torch.ones(2**26), torch.ones(2**26)
    return 3 * source.nbytes / min(timed(target.add_, source) for _ in range(7))
