"""A training step of a torchrec collection with many tables, where the cost of each call shows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from harness import Contender, compare
from sparse import fbgemm

import lowprec

TABLES, ROWS, WIDTH = 26, 200_000, 64
NAMES = [f"t{number}" for number in range(TABLES)]


def many_tables() -> None:
    for bags in (1, 256, 4096):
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
    ours = _ours("ZCHEmbeddingBagCollection, bf16, LRU", _filled(), 256)
    compare(
        f"ZCH collection step: {TABLES} full tables of {ROWS:,} x {WIDTH}, 256 bags, a tenth of them new ids",
        *with_new_ids(ours, fbgemm("fp32", ROWS, WIDTH, TABLES, 256, 1), _ids(256)),
    )


def embedding_dict() -> None:
    names, grads = [f"t{number}" for number in range(30)], [torch.randn(256, WIDTH) * 0.01] * 30

    def contender(name: str, look_up: Callable[[Any, Any], Any]) -> Contender:
        bags = {key: lowprec.ZCHEmbeddingBag(ROWS, WIDTH, eviction=lowprec.zch.LRU()) for key in names}
        tables = lowprec.EmbeddingDict(bags)
        with torch.no_grad():
            tables(dict.fromkeys(names, torch.arange(ROWS).view(1, -1)))
        optimizer = lowprec.optim.RowwiseAdagrad(tables.parameters(), sparse_step=True)

        def step(inputs: dict[str, torch.Tensor]) -> None:
            optimizer.zero_grad()
            torch.autograd.backward(list(look_up(tables, inputs)), grads)
            optimizer.step()

        return Contender(name, step)

    compare(
        f"EmbeddingDict step: 30 ZCH tables of {ROWS:,} x {WIDTH}, 256 bags of one known id",
        contender("together", lambda tables, inputs: tables(inputs).values()),
        [contender("one by one", lambda tables, inputs: (tables[key](inputs[key]) for key in names))],
        lambda: {name: torch.randint(ROWS, (256, 1)) for name in names},
    )


def with_new_ids(
    ours: Contender, peer: Contender | None, make_ids: Callable[[], torch.Tensor]
) -> tuple[Contender, list[Contender], Callable[[], Any]]:
    """Return the arguments of ``compare`` that give ours a tenth of its ids new. The peer takes only rows."""

    def pair() -> tuple[torch.Tensor, torch.Tensor]:
        rows = make_ids()
        return rows, rows + (torch.arange(len(rows)) % 10 == 0) * int(torch.randint(2**60, ()))

    peers = [replace(peer, step=lambda pair: peer.step(pair[0]))] if peer else []
    return replace(ours, step=lambda pair: ours.step(pair[1])), peers, pair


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


def _ours(name: str, model: Any, bags: int) -> Contender:
    return _contender(name, model, lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True), bags)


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
