"""A training step of a torchrec collection with many tables, where the cost of each call shows."""

from functools import partial
from typing import Any

import torch
from harness import Contender, compare
from sparse import fbgemm

import lowprec

TABLES, ROWS, WIDTH = 26, 200_000, 64
NAMES = [f"t{number}" for number in range(TABLES)]


def many_tables() -> None:
    for bags in (256, 4096):
        compare(
            f"ZCH collection step: {TABLES} tables of {ROWS:,} x {WIDTH}, {bags:,} bags of one known id",
            _ours("ZCHEmbeddingBagCollection, bf16, LRU", _filled(), bags),
            [fbgemm("fp32", ROWS, WIDTH, TABLES, bags, 1), _stock(bags)],
            _ids(bags),
        )


def converted() -> None:
    from torchao.quantization import quantize_
    from torchrec import EmbeddingBagCollection

    model = EmbeddingBagCollection(configs("FP32"), device=torch.get_default_device())
    quantize_(model, lowprec.stochastic_rounding_config())
    compare(
        f"Converted collection step: {TABLES} tables of {ROWS:,} x {WIDTH}, 256 bags of one id",
        _ours("EmbeddingBagCollection, converted to bf16", model, 256),
        [fbgemm("fp32", ROWS, WIDTH, TABLES, 256, 1)],
        _ids(256),
    )


def new_ids() -> None:
    count = TABLES * 256
    compare(
        f"ZCH collection step: {TABLES} full tables of {ROWS:,} x {WIDTH}, 256 bags, a tenth of them new ids",
        _ours("ZCHEmbeddingBagCollection, bf16, LRU", _filled(), 256, torch.arange(count) % 10 == 0),
        [fbgemm("fp32", ROWS, WIDTH, TABLES, 256, 1)],
        _ids(256),
    )


def configs(data_type: str, rows: list[int] | None = None) -> list[Any]:
    from torchrec import DataType, EmbeddingBagConfig

    sizes = zip(NAMES, rows or [ROWS] * TABLES, strict=True)
    return [EmbeddingBagConfig(size, WIDTH, name, DataType[data_type], [name]) for name, size in sizes]


def fill(collection: Any) -> None:
    """Give each table the ids from 0 to its capacity."""
    with torch.no_grad():
        for table in collection.embedding_bags.values():
            table(torch.arange(table.capacity).view(1, -1))


def _ids(bags: int) -> Any:
    return partial(torch.randint, ROWS, (TABLES * bags,))


def _filled() -> Any:
    from lowprec.torchrec import ZCHEmbeddingBagCollection

    fill(model := ZCHEmbeddingBagCollection(configs("BF16"), eviction=lowprec.zch.LRU()))
    return model


def _ours(name: str, model: Any, bags: int, is_new: torch.Tensor | None = None) -> Contender:
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True)
    known = _contender(name, model, optimizer, bags)
    if is_new is None:
        return known
    return Contender(name, lambda ids: known.step(ids + is_new * int(torch.randint(2**60, ()))))


def _stock(bags: int) -> Contender:
    from torchrec import EmbeddingBagCollection

    model = EmbeddingBagCollection(configs("FP32"), device=torch.get_default_device())
    for table in model.embedding_bags.values():
        table.sparse = True
    optimizer = torch.optim.Adagrad(model.parameters())
    return _contender("torchrec's collection, sparse, Adagrad", model, optimizer, bags)


def _contender(name: str, model: Any, optimizer: Any, bags: int) -> Contender:
    from torchrec import KeyedJaggedTensor

    lengths, grad = torch.ones(TABLES * bags, dtype=torch.int32), torch.randn(bags, TABLES * WIDTH) * 0.01

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(KeyedJaggedTensor(NAMES, ids, lengths=lengths)).values().backward(grad)
        optimizer.step()

    return Contender(name, step)
