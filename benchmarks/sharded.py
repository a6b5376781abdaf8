"""Time a sharded training step beside torchrec's sorted ZCH: ``python benchmarks/sharded.py``.

Contenders take turns at the same synthetic batches. The figure is the mean of the slowest rank's
times, since torchrec's cost comes in bursts when it evicts at intervals.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, shard

NAMES, WIDTH, BATCH = ["a", "b", "c", "d"], 64, 4096
META = torch.device("meta")

Step = Callable[[KeyedJaggedTensor], None]


def ours(rows: int) -> Step:
    """bf16 with stochastic rounding, and fp32 Adagrad state."""
    configs = [EmbeddingBagConfig(rows, WIDTH, name, DataType.BF16) for name in NAMES]
    model = shard(ZCHEmbeddingBagCollection(configs, device=META, eviction=lowprec.zch.LFU()))
    optimizer = lowprec.optim.Adagrad(model.parameters(), lr=0.05, sparse_step=True)

    def step(features: KeyedJaggedTensor) -> None:
        optimizer.zero_grad()
        model(features).values().square().sum().backward()
        optimizer.step()

    return step


def sorted_zch(rows: int, interval: int) -> Step:
    """FBGEMM's fp32 tables with its fused Adagrad. ``shard`` hands these to torchrec's own sharder.

    With row-wise Adagrad it cannot evict on a CPU, where FBGEMM lacks the op that resets a row's state.
    """
    configs = [EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name in NAMES]
    tables = EmbeddingBagCollection(configs, device=META)
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.05})
    maps = {name: MCHManagedCollisionModule(rows, META, LFU_EvictionPolicy(), interval) for name in NAMES}
    model = shard(ManagedCollisionEmbeddingBagCollection(tables, ManagedCollisionCollection(maps, configs)))
    return lambda features: model(features)[0].values().square().sum().backward()


def batch(generator: np.random.Generator, rows: int, bag: int) -> KeyedJaggedTensor:
    """Zipf(1.1) over twice as many ids as rows, spread over 63 bits."""
    popular = (generator.zipf(1.1, len(NAMES) * BATCH * bag) % (2 * rows)).astype(np.uint64)
    ids = torch.from_numpy((popular * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1)).astype(np.int64))
    return KeyedJaggedTensor(NAMES, ids, lengths=torch.full((len(NAMES) * BATCH,), bag, dtype=torch.int32))


def measure(rank: int, size: int, store: str, options: Any) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, options.threads // size))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    generator = np.random.default_rng(rank)
    for bag in options.bags:
        steps = {"lowprec": ours(options.rows)}
        for interval in options.intervals:
            steps[f"torchrec, eviction_interval={interval}"] = sorted_zch(options.rows, interval)
        seconds = torch.zeros(options.warm_up + options.steps, len(steps), dtype=torch.float64)
        for turn in range(len(seconds)):
            features = batch(generator, options.rows, bag)
            for number, step in list(enumerate(steps.values()))[:: 1 if turn % 2 else -1]:
                own = KeyedJaggedTensor(NAMES, features.values().clone(), lengths=features.lengths().clone())
                dist.barrier()
                start = time.perf_counter()
                step(own)
                seconds[turn, number] = time.perf_counter() - start
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        means = seconds[options.warm_up :].mean(0).tolist()
        if rank == 0:
            print(f"\n{size} ranks of {torch.get_num_threads()} threads, {BATCH:,} bags of {bag} on each")
            print(f"  after {options.warm_up} steps")
            for name, mean in zip(steps, means, strict=True):
                print(f"  {name:<36}{mean * 1e3:9.1f} ms  {mean / means[0]:6.1f}x our time", flush=True)
        del steps, step
    dist.destroy_process_group()


def two_ranks() -> None:
    for warm_up in ("3", "63"):  # tables that are filling, and full ones
        main(["--ranks", "2", "--bags", "20", "--intervals", "10", "--steps", "30", "--warm-up", warm_up])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--bags", type=int, nargs="+", default=[1, 20], help="ids in each bag")
    parser.add_argument(
        "--intervals", type=int, nargs="+", default=[1, 10], help="torchrec's eviction_interval"
    )
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each table")
    parser.add_argument("--steps", type=int, default=10, help="a multiple of every interval")
    parser.add_argument("--warm-up", type=int, default=3, help="steps that are not timed")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="shared among the ranks")
    options = parser.parse_args(arguments)
    if any(options.steps % interval for interval in options.intervals):
        parser.error("--steps must be a multiple of every interval, or evictions are miscounted")
    print(f"{len(NAMES)} tables of {options.rows:,} x {WIDTH}; forward, backward and Adagrad", flush=True)
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (size, f"{folder}/store", options), nprocs=size)


if __name__ == "__main__":
    main()
