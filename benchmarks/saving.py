"""``save`` and ``load`` beside torch's own, on the same bytes. Both flush, and read from the cache."""

import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from harness import timed
from torch import nn

import lowprec

ROWS, WIDTH = 6_000_000, 64


def large_model() -> None:
    """2 GB: a ZCH table and a converted one in bf16, a dense layer, and their row-wise Adagrad."""
    from torchao.quantization import quantize_

    model = nn.ModuleDict({"zch": lowprec.ZCHEmbedding(ROWS, WIDTH, eviction=lowprec.zch.LRU())})
    model.update({"converted": nn.Embedding(ROWS, WIDTH), "dense": nn.Linear(8192, 8192)})
    quantize_(model, lowprec.stochastic_rounding_config())
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True)
    for ids in torch.arange(ROWS).split(500_000):
        optimizer.zero_grad()
        (model["zch"](ids * 7919) + model["converted"](ids)).sum().backward()
        optimizer.step()
    tensors = {name: value.clone() for name, value in model.state_dict().items()}
    tensors |= {str(number): state["sum"] for number, state in optimizer.state_dict()["state"].items()}

    def torch_save(folder: Path) -> None:
        with (folder / "torch.pt").open("wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    pairs = {
        "save": (lambda folder: lowprec.save(folder / "ours", model, optimizer), torch_save),
        "load": (
            lambda folder: lowprec.load(folder / "ours", model, optimizer),
            lambda folder: torch.load(folder / "torch.pt"),
        ),
    }
    times = defaultdict(list)
    for turn in range(6):
        folder = Path(tempfile.mkdtemp())
        try:
            for name, pair in pairs.items():
                for side in (0, 1) if turn % 2 else (1, 0):
                    times[name, side].append(timed(pair[side], folder))
        finally:
            shutil.rmtree(folder)
    print(f"\nA model of {sum(tensor.nbytes for tensor in tensors.values()) / 1e9:.1f} GB")
    for name in pairs:
        ours, theirs = times[name, 0][1:], times[name, 1][1:]
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        print(
            f"  lowprec.{name} {statistics.median(ours):.2f} s, torch's {statistics.median(theirs):.2f} s: "
            f"{statistics.median(ratios):.2f} times as long ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
