"""Time the testbed's reader on generated ratings, in turns with another checkout's if one is given."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

_KINDS = ("csv", "long-ids", "text-ids", "parquet")
# Each reading has a process of its own, so that its peak memory is its own.
_READ = """
import json, re, sys, time
from lowprec.bench.data import read
from lowprec.bench.data.events import fingerprint

wall, cpu = time.perf_counter(), time.process_time()
events = read(sys.argv[1])
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps({"wall": wall, "cpu": cpu, "peak": peak, "events": fingerprint(events)}))
"""


def write_ratings(path: Path, kind: str, rows: int) -> None:
    """Write ratings in no order, with a distinct id for each ten rows."""
    generator = np.random.default_rng(0)
    users, items = (pa.array(generator.integers(rows * share // 100 + 1, size=rows)) for share in (9, 1))
    if kind == "long-ids":
        users, items = (pc.multiply(ids, 1_000_000_007) for ids in (users, items))
    if kind == "text-ids":
        users, items = (pc.utf8_lpad(ids.cast(pa.string()), 10, "A") for ids in (users, items))
    ratings, times = generator.integers(1, 11, rows) / 2, generator.integers(14 * 10**8, 17 * 10**8, rows)
    table = pa.table({"userId": users, "movieId": items, "rating": ratings, "timestamp": times})
    if kind == "parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))


def measure(checkout: Path, path: Path) -> dict[str, float]:
    """Read a file with one checkout's code."""
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", _READ, path], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).parents[1]} | (
        {"baseline": options.baseline} if options.baseline else {}
    )
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as folder:
            write_ratings(path := Path(folder, "ratings"), kind, options.rows)
            rounds = [[measure(each, path) for each in checkouts.values()] for _ in range(options.rounds)]
        if len({reading["events"] for readings in rounds for reading in readings}) > 1:
            sys.exit(f"{kind}: the readings gave different events")
        for name, readings in zip(checkouts, zip(*rounds, strict=True), strict=True):
            wall, cpu, peak = (
                statistics.median(own[key] for own in readings) for key in ("wall", "cpu", "peak")
            )
            print(f"{kind:<9} {name:<9}{wall:6.2f} s  {cpu:6.2f} s of CPU  peak {peak:5.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
