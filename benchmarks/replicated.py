"""Time a training step under DDP beside stock torch: ``python benchmarks/replicated.py``.

Contenders take turns at the same synthetic batches. A step's time is that of its slowest rank.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchao.quantization import quantize_

import lowprec

WIDTH, BATCH, WARM_UP = 64, 4096, 3


def stepper(kind: str, rows: int) -> Callable[[Tensor], None]:
    """Return a step on one table, with fp32 Adagrad state."""
    table: nn.Module
    optimizer: torch.optim.Optimizer
    if kind == "zch":
        table = lowprec.ZCHEmbeddingBag(rows, WIDTH, mode="sum", eviction=lowprec.zch.LRU())
    else:
        table = nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=kind == "stock")
    if kind == "converted":
        quantize_(table, lowprec.stochastic_rounding_config())
    model = DistributedDataParallel(table)
    if kind == "stock":
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    else:
        optimizer = lowprec.optim.Adagrad(model.parameters(), lr=0.05, sparse_step=True)

    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        model(ids).square().sum().backward()
        optimizer.step()

    return step


def measure(rank: int, store: str, options: Any) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, options.threads // options.ranks))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=options.ranks)
    generator = np.random.default_rng(rank)
    steps = {kind: stepper(kind, options.rows) for kind in ("stock", *options.tables)}
    draws = {
        "uniform": lambda shape: generator.integers(options.rows, size=shape),
        "Zipf(1.1)": lambda shape: generator.zipf(1.1, shape) % options.rows,
    }
    for bag, (pattern, draw) in ((bag, each) for bag in options.bags for each in draws.items()):
        seconds = torch.zeros(WARM_UP + options.steps, len(steps), dtype=torch.float64)
        for turn in range(len(seconds)):
            ids = torch.from_numpy(draw((BATCH, bag)))
            for number, step in list(enumerate(steps.values()))[:: 1 if turn % 2 else -1]:
                dist.barrier()
                start = time.perf_counter()
                step(ids)
                seconds[turn, number] = time.perf_counter() - start
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if rank == 0:
            print(f"\n{BATCH:,} bags of {bag} on each rank, {pattern} ids")
            for kind, own in zip(steps, seconds[WARM_UP:].T, strict=True):
                low, ratio, high = np.quantile(seconds[WARM_UP:, 0] / own, [0.25, 0.5, 0.75])
                against = f"  stock takes {ratio:.2f}x as long ({low:.2f} to {high:.2f})"
                print(f"  {kind:<12}{own.median() * 1e3:9.1f} ms{against * (kind != 'stock')}", flush=True)
    dist.destroy_process_group()


def two_ranks() -> None:
    main([])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=["zch", "converted"], default=["zch", "converted"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--bags", type=int, nargs="+", default=[1, 20], help="ids in each bag")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="shared among the ranks")
    options = parser.parse_args(arguments)
    print(f"{options.ranks} ranks, {options.rows:,} x {WIDTH}; forward, backward and Adagrad")
    print("stock is a sparse fp32 nn.EmbeddingBag; the others are bf16, with sparse_step=True", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store", options), nprocs=options.ranks)


if __name__ == "__main__":
    main()
