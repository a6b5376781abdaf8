"""The step of ``collection.many_tables`` at other shapes, each against FBGEMM's fp32 tables."""

from functools import partial
from typing import Any

import torch
from collection import with_new_ids
from harness import Contender, compare
from sparse import fbgemm

import lowprec
from lowprec import zch


def widths() -> None:
    for width in (8, 24, 100, 256):
        _case(f"width {width}", width=width)


def bags() -> None:
    for count, size in ((32, 1), (1024, 1), (64, 50), (1024, 5)):
        _case(f"{count:,} bags of {size}", count=count, size=size)


def policies() -> None:
    for eviction in (zch.LFU(), zch.Adaptive(), zch.TTL(10**6)):
        _case(f"{type(eviction).__name__}, a tenth of the ids new", has_new_ids=True, eviction=eviction)
    _case("LRU and MinCount(2), a tenth of the ids new", has_new_ids=True, admission=zch.MinCount(2))


def formats() -> None:
    for data_type in ("FP32", "FP16", "INT8", "INT4"):
        _case(data_type, data_type=data_type)


def sequences() -> None:
    _case("a vector for each id", is_pooled=False)


def tables() -> None:
    for number in (2, 200):
        _case(f"{number} tables", number=number, rows=50_000)


def clipping() -> None:
    _case("with clip_grad_norm_, which FBGEMM does not do", clips=True)


def _case(
    title: str,
    number: int = 26,
    rows: int = 200_000,
    width: int = 64,
    count: int = 256,
    size: int = 1,
    data_type: str = "BF16",
    is_pooled: bool = True,
    has_new_ids: bool = False,
    clips: bool = False,
    **options: Any,
) -> None:
    import torchrec

    from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection

    names = [f"t{table}" for table in range(number)]
    config = torchrec.EmbeddingBagConfig if is_pooled else torchrec.EmbeddingConfig
    configs = [config(rows, width, name, torchrec.DataType[data_type], [name]) for name in names]
    kind = ZCHEmbeddingBagCollection if is_pooled else ZCHEmbeddingCollection
    model = kind(configs, **{"eviction": zch.LRU(), **options})
    for table in model.modules():
        if isinstance(table, (lowprec.ZCHEmbedding, lowprec.ZCHEmbeddingBag)):
            table.import_rows(torch.arange(rows), torch.rand(1, width).expand(rows, width))
    weights = list(model.parameters())
    optimizer = lowprec.optim.RowwiseAdagrad(weights, sparse_step=True)
    lengths = torch.full((number * count,), size, dtype=torch.int32)
    grad = 0.01 * (torch.randn(count, number * width) if is_pooled else torch.randn(count * size, width))

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        output = model(torchrec.KeyedJaggedTensor(names, ids, lengths=lengths))
        vectors = [output.values()] if is_pooled else [each.values() for each in output.values()]
        torch.autograd.backward(vectors, [grad] * len(vectors))
        if clips:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    ours, peer = Contender("lowprec", step), fbgemm("fp32", rows, width, number, count, size, traffic=False)
    make_ids = partial(torch.randint, rows, (number * count * size,))
    contest = with_new_ids(ours, peer, make_ids) if has_new_ids else (ours, [peer], make_ids)
    compare(f"ZCH collection step: {title}", *contest)
