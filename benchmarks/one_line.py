"""What ``quantize_`` alone gains: the same program in fp32 and converted, under torch's own optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import Contender, compare, peak_bytes
from torch import Tensor, nn
from torchao.quantization import quantize_

import lowprec

ROWS, WIDTH = 1_000_000, 64

Optimize = Callable[..., torch.optim.Optimizer]


class Bag(nn.Module):
    def __init__(self, rows: int = ROWS, width: int = WIDTH) -> None:
        super().__init__()
        self.table, self.top = nn.EmbeddingBag(rows, width), nn.Linear(width, 1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(self.table(ids)).square().mean()


class Fields(nn.Module):
    """A table for each field, and an L2 term over every whole weight, as DeepFM libraries build it."""

    def __init__(self, sizes: list[int], width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, width) for size in sizes)
        self.top = nn.Sequential(nn.Linear(len(sizes) * width, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, ids: list[Tensor]) -> Tensor:
        vectors = torch.stack([table(own) for table, own in zip(self.tables, ids, strict=True)], 1)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1, keepdim=True)
        penalty = sum(torch.sum(weight**2) for weight in self.tables.parameters())
        return (self.top(vectors.flatten(1)) + pairs / 100).square().mean() + 1e-5 * penalty


class Graph(nn.Module):
    """Spreads whole weights along a graph's edges, as LightGCN does."""

    def __init__(self, nodes: int, edges: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(nodes // 2, WIDTH), nn.Embedding(nodes // 2, WIDTH)
        ends, shares = torch.randint(nodes, (2, edges)), torch.full((edges,), nodes / edges)
        self.edges = torch.sparse_coo_tensor(ends, shares, (nodes, nodes)).coalesce()

    def forward(self, pairs: Tensor) -> Tensor:
        layers = [torch.cat([self.users.weight, self.items.weight])]
        for _ in range(2):
            layers.append(torch.sparse.mm(self.edges, layers[-1]))
        users, items = torch.stack(layers).mean(0).chunk(2)
        penalty = self.users(pairs[0]).square().mean() + self.items(pairs[1]).square().mean()
        return (users[pairs[0]] * items[pairs[1]]).sum(1).sigmoid().mean() + 1e-4 * penalty


def _trainer(name: str, model: nn.Module, optimize: Optimize, config: Any = None) -> Contender:
    if config is not None:
        quantize_(model, config)
    optimizer = optimize(model.parameters(), lr=1e-3)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return Contender(name, step)


def _against_fp32(
    title: str, build: Callable[[], nn.Module], optimize: Optimize, make_input: Callable[[], Any], rounds: int
) -> None:
    ours = _trainer("converted to bf16", build(), optimize, lowprec.stochastic_rounding_config())
    compare(title, ours, [_trainer("fp32", build(), optimize)], make_input, rounds)


def _bags(rows: int = ROWS, count: int = 4096, size: int = 4) -> Tensor:
    return torch.randint(rows, (count, size))


OPTIMIZERS: dict[str, Optimize] = {
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
    "Adam, fused=True": partial(torch.optim.Adam, fused=True),
    "Adagrad": torch.optim.Adagrad,
    "SGD": torch.optim.SGD,
}


def one_bag() -> None:
    for name, optimize in OPTIMIZERS.items():
        _against_fp32(f"{name}, with clipping: 1M x 64, 4,096 bags of 4", Bag, optimize, _bags, 15)


def small_bag() -> None:
    build, make_input = partial(Bag, 5000, 24), partial(_bags, 5000, 128, 10)
    for name, optimize in OPTIMIZERS.items():
        _against_fp32(f"{name}, with clipping: 5,000 x 24, 128 bags of 10", build, optimize, make_input, 60)


def peaks() -> None:
    configs = {
        "fp32": None,
        "bf16": lowprec.stochastic_rounding_config(),
        "bf16 with bf16 state": lowprec.stochastic_rounding_config(state_dtype=torch.bfloat16),
    }

    def run(optimize: Optimize, config: Any, ids: Tensor) -> None:
        model = Bag()
        step = _trainer("", model, optimize, config).step
        step(ids)
        step(ids)

    print("\nPeak bytes a weight, from building the model to the end of the second step")
    for name, optimize in OPTIMIZERS.items():
        found = {key: peak_bytes(partial(run, optimize, each), _bags()) for key, each in configs.items()}
        print(f"  {name:<20}" + ", ".join(f"{key} {peak / ROWS / WIDTH:.1f}" for key, peak in found.items()))


def many_fields() -> None:
    for most in (2_000, 100_000):
        sizes = torch.logspace(1, torch.tensor(most).log10().item(), 26).long().tolist()
        _against_fp32(
            f"Adam: 26 tables of 10 to {most:,} x 16 with an L2 term, batch 2,048",
            partial(Fields, sizes, 16),
            torch.optim.Adam,
            lambda sizes=sizes: [torch.randint(size, (2048,)) for size in sizes],  # type: ignore[misc]
            40,
        )


def whole_weights() -> None:
    for nodes in (2_600, 70_000):
        _against_fp32(
            f"Adam: two layers over a graph of {nodes:,} nodes x 64, batch 2,048",
            partial(Graph, nodes, 20 * nodes),
            torch.optim.Adam,
            partial(torch.randint, nodes // 2, (2, 2048)),
            15,
        )
