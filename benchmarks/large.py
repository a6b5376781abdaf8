"""Large tables, on synthetic ids: what a high ceiling costs, a table in files, and peak memory. Linux only.

python benchmarks/large.py ceiling hashing peaks shards
python benchmarks/large.py files --folder /fast/disk --gib 36 --width 128
"""

import argparse
import copy
import ctypes
import gc
import mmap
import os
import re
import resource
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import Tensor

import lowprec
from lowprec.tables.index import index_bytes
from lowprec.tables.memory.paging import mapping_of
from lowprec.zch import LRU, DeltaLog

BAGS, BAG = 4096, 20
_RANDOM = np.random.default_rng(0)


class Job:
    """A bf16 table with LRU, and row-wise Adagrad."""

    def __init__(self, capacity: int, storage: Path | None = None, width: int = 64) -> None:
        self.table = lowprec.ZCHEmbeddingBag(
            capacity, width, mode="sum", eviction=LRU(), seed=0, storage=storage
        )
        self.optimizer = lowprec.optim.RowwiseAdagrad(self.table.parameters(), sparse_step=True)

    def fill(self, count: int) -> "Job":
        """Take in the ids below ``count``, and write the state of each."""
        for first in range(0, count, BAGS * BAG):
            self.step(torch.arange(first, first + BAGS * BAG).clamp_(max=count - 1))
        return self

    def step(self, ids: Tensor) -> None:
        self.optimizer.zero_grad()
        self.table(ids.view(BAGS, BAG)).sum().backward()
        self.optimizer.step()

    def drop_cache(self, folder: Path) -> None:
        """Write the table's files out, and have the system forget their pages."""
        for tensor in (self.table.weight.data, self.optimizer.state[self.table.weight]["sum"]):
            if (mapping := mapping_of(getattr(tensor, "stored", tensor))) is not None:
                mapping.madvise(mmap.MADV_DONTNEED)
        for link in list(Path("/proc/self/fd").iterdir()):  # the files have no names
            if link.is_symlink() and link.readlink().parent == folder.resolve():
                os.fsync(int(link.name))
                os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def ceiling(options: Any) -> None:
    count, jobs = options.ids, []
    Job(count).fill(BAGS)  # loads the kernels
    for capacity in (count, 2_000_000_000):
        before, start = _memory("VmRSS"), options.clock()
        jobs.append(Job(capacity))
        built = f"built in {1e3 * (options.clock() - start):.1f} ms and {_mb(_memory('VmRSS') - before)}"
        jobs[-1].fill(count)
        print(f"capacity {capacity:,}: {built}; {_mb(_memory('VmRSS') - before)} with {count:,} ids")
    exact, high = _step_times(jobs, lambda: torch.randint(count, (BAGS * BAG,)), options)
    print(f"a step takes {exact:.1f} and {high:.1f} ms: {high / exact:.2f} times")


def growing(options: Any) -> None:
    """The slowest steps while a narrow table fills. Every id of each step is new."""
    job, size = Job(2_000_000_000, None, 8), BAGS * BAG
    Job(2_000_000_000, None, 8).fill(size)  # loads the kernels
    times = [
        _timed(job, torch.arange(first, first + size), options.clock) for first in range(0, options.ids, size)
    ][1:]
    slowest = ", ".join(f"{each:.0f}" for each in sorted(times)[-3:])
    print(f"to {options.ids:,} ids: median step {statistics.median(times):.1f} ms, slowest {slowest}")


def files(options: Any) -> None:
    size, folder = int(options.gib * 2**30), options.folder / "rows"
    count, start = size // (2 * options.width + 4), time.perf_counter()

    def zipf() -> Tensor:
        """An id's chance is in proportion to one over its rank, and popular ids lie all over the table."""
        ranks = np.exp(_RANDOM.random(BAGS * BAG) * np.log(count)).astype(np.int64)
        return torch.from_numpy(ranks * 2_654_435_761 % count)

    job, memory = Job(count, folder, options.width).fill(count), os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    print(
        f"{count:,} ids in {options.gib} GiB of files, {size / memory:.2f} times the machine's memory: "
        f"filled in {time.perf_counter() - start:.0f} s, with {_mb(_memory('RssAnon'))} in memory"
    )
    if 4 * size < memory:
        on_disk, in_memory = _step_times([job, Job(count, None, options.width).fill(count)], zipf, options)
        print(f"cached: {on_disk:.1f} ms, and in memory {in_memory:.1f} ms: {on_disk / in_memory:.2f} times")
    job.drop_cache(folder)
    done = 0
    while done < options.warm_steps:  # the first step is the cold one
        end, before = min(4 * done or 1, options.warm_steps), _disk_bytes()
        times = [_timed(job, zipf(), time.perf_counter) for _ in range(done, end)]
        read, written = map(_mb, (_disk_bytes() - before) / len(times))
        print(
            f"steps {done + 1} to {end} from an empty cache: median {statistics.median(times):.0f} ms, "
            f"mean {statistics.mean(times):.0f} ms; each read {read} and wrote {written}"
        )
        done = end


def peaks(options: Any) -> None:
    count, path, base = options.ids, options.folder / "table", options.folder / "base"
    job = Job(count, None, options.width).fill(count)
    size = int(job.table.stats()["bytes"]) + 4 * count
    fresh, serving = Job(count, None, options.width), Job(count, None, options.width).table
    log = DeltaLog(job.table)
    copy.deepcopy(job.table).grow(count + 1)  # loads the kernels
    for name, call in {
        "save": lambda: job.table.save(path, job.optimizer),
        "load into a new table": lambda: fresh.table.load(path, fresh.optimizer),
        "load over a full table": lambda: fresh.table.load(path, fresh.optimizer),
        "grow 2 times": lambda: fresh.table.grow(2 * count, fresh.optimizer),
        "grow 100 times": lambda: fresh.table.grow(min(200 * count, 2**31 - 1), fresh.optimizer),
        "make a base delta": lambda: log.next(base),
        "apply a base delta": lambda: serving.apply_delta(base),
    }.items():
        print(f"{name}: {_peak_of(call) / size:.2f} times the table's {_mb(size)}, beyond its result")


def shards(options: Any) -> None:
    """Peak memory of ``lowprec.torchrec``'s save and load, on three gloo ranks. Two save ``--ids`` each."""
    torch.multiprocessing.spawn(_on_rank, (2 * options.ids, options.folder), 3)


def _on_rank(rank: int, count: int, folder: Path) -> None:
    from lowprec.torchrec import load, save, shard

    def build(ranks: int) -> tuple[Any, Any]:
        table = lowprec.ZCHEmbeddingBag(2 * 10**9, 64, mode="sum", eviction=LRU(), seed=0)
        model = shard(table, process_group=groups[ranks]) if ranks > 1 else table
        return model, lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True)

    def run(total: int, path: Path) -> Iterator[tuple[str, int, Callable[[], Any]]]:
        if rank < 2:
            model, optimizer = build(2)
            for ids in torch.arange(total).split(2 * BAGS):
                optimizer.zero_grad()
                model(ids[rank::2, None]).sum().backward()
                optimizer.step()
            yield "save on 2 ranks", 2, partial(save, path, model, optimizer)
        for ranks in (2, 3, 1):
            dist.barrier()
            if rank < ranks:
                call = partial(load, path, *build(ranks))
                yield f"load into a new table on {ranks}", ranks, call
                yield f"load over a full table on {ranks}", ranks, call

    dist.init_process_group("gloo", f"file://{folder}/store", world_size=3, rank=rank)
    groups = {ranks: dist.new_group(list(range(ranks))) for ranks in (2, 3)}
    for _, _, call in run(BAGS, folder / "warm-up"):
        call()
    for name, ranks, call in run(count, folder / "saved"):
        extra, size = _peak_of(call), (count * (2 * 64 + 4) + index_bytes(count, LRU(), None)) / ranks
        if rank == 0:
            print(f"{name}: {extra / size:.2f} times a rank's {_mb(size)}, beyond its result")
    dist.barrier()
    dist.destroy_process_group()


def hashing(options: Any) -> None:
    words, uuids = [f"user:{n}@example.com" for n in range(200_000)], [uuid.uuid4() for _ in range(200_000)]
    forms = {"list": words, "NumPy": np.array(words), "Arrow": pa.array(words), "UUIDs": uuids}
    for name, values in (forms | {"Arrow UUIDs": pa.array([u.bytes for u in uuids], pa.uuid())}).items():
        start = options.clock()
        lowprec.hash_ids(values)
        print(f"hash_ids, {name}: {len(values) / (options.clock() - start) / 1e6:.1f} million a second")


def _step_times(jobs: list[Job], draw: Callable[[], Tensor], options: Any) -> list[float]:
    """Return each job's median step, taking turns on the same ids."""
    rounds = [
        [_timed(job, ids, options.clock) for job in jobs] for ids in (draw() for _ in range(options.steps))
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _timed(job: Job, ids: Tensor, clock: Callable[[], float]) -> float:
    start = clock()
    job.step(ids)
    return 1e3 * (clock() - start)


def _peak_of(call: Callable[[], Any]) -> int:
    """Return the most memory that ``call`` took, beyond what it left in use or found so."""
    _trim()
    before = _memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _result = call()  # it is still in use below
    peak = _memory("VmHWM")
    _trim()
    return peak - max(before, _memory("VmRSS"))


def _trim() -> None:
    """Have the allocator give back what is free, which would otherwise hide a peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _memory(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _disk_bytes() -> np.ndarray:
    """Return how much the process has read from disk, and how much it has left to be written."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return 512 * np.array([usage.ru_inblock, usage.ru_oublock])


def _mb(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def main() -> None:
    parts = {part.__name__: part for part in (ceiling, growing, files, peaks, shards, hashing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--ids", type=int, default=1_000_000, help="for ceiling, growing, peaks and shards")
    parser.add_argument("--gib", type=float, default=0.25, help="the size of the table in files")
    parser.add_argument("--width", type=int, default=64, help="for files and peaks")
    parser.add_argument("--warm-steps", type=int, default=256, help="steps after its cache is emptied")
    parser.add_argument("--folder", type=Path, help="where files go; it should be on a disk")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        options.folder = Path(folder)
        for name in options.parts:
            parts[name](options)


if __name__ == "__main__":
    main()
