"""A training step of a torchrec collection with many tables, where the cost of each call shows."""

from functools import partial
from typing import Any

import torch
from harness import Contender, compare

import lowprec

TABLES, ROWS, WIDTH = 26, 200_000, 64
NAMES = [f"t{number}" for number in range(TABLES)]


def many_tables() -> None:
    for bags in (256, 4096):
        compare(
            f"Collection step: {TABLES} tables of {ROWS:,} x {WIDTH}, {bags:,} bags of one known id",
            _ours(),
            [_table_by_table(), _stock()],
            partial(_features, bags),
        )


def _features(bags: int) -> Any:
    from torchrec import KeyedJaggedTensor

    ids = torch.randint(ROWS, (TABLES * bags,))
    return KeyedJaggedTensor(NAMES, ids, lengths=torch.ones(TABLES * bags, dtype=torch.int32))


def _configs(data_type: str) -> list[Any]:
    from torchrec import DataType, EmbeddingBagConfig

    return [EmbeddingBagConfig(ROWS, WIDTH, name, DataType[data_type], [name]) for name in NAMES]


def _filled() -> Any:
    from lowprec.torchrec import ZCHEmbeddingBagCollection

    model = ZCHEmbeddingBagCollection(_configs("BF16"), eviction=lowprec.zch.LRU())
    with torch.no_grad():
        for table in model.embedding_bags.values():
            table(torch.arange(ROWS).view(1, -1))
    return model


def _ours() -> Contender:
    model = _filled()
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True)
    return _contender("ZCHEmbeddingBagCollection, bf16, LRU", lambda x: model(x).values(), [optimizer])


def _table_by_table() -> Contender:
    tables = _filled().embedding_bags
    optimizers = [lowprec.optim.RowwiseAdagrad(t.parameters(), sparse_step=True) for t in tables.values()]

    def forward(features: Any) -> torch.Tensor:
        ids = features.values().view(TABLES, -1, 1)
        return torch.cat([table(own) for table, own in zip(tables.values(), ids, strict=True)], dim=1)

    return _contender("the same tables, one at a time", forward, optimizers)


def _stock() -> Contender:
    from torchrec import EmbeddingBagCollection

    model = EmbeddingBagCollection(_configs("FP32"), device=torch.get_default_device())
    for table in model.embedding_bags.values():
        table.sparse = True
    optimizer = torch.optim.Adagrad(model.parameters())
    return _contender("torchrec's collection, sparse, Adagrad", lambda x: model(x).values(), [optimizer])


def _contender(name: str, forward: Any, optimizers: list[Any]) -> Contender:
    def step(features: Any) -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        output = forward(features)
        output.backward(output.detach())
        for optimizer in optimizers:
            optimizer.step()

    return Contender(name, step)
