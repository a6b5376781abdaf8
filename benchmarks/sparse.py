"""A training step that touches few rows: forward, backward and update, with fresh ids each time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from harness import Contender, compare, on_gpu, optional
from torch import Tensor, nn
from torchao.quantization import quantize_

import lowprec

ROWS, WIDTH, BAGS, BAG = 4_000_000, 64, 4096, 20
LR = 0.05

_SPREAD = 0x1E3779B97F4A7C15  # odd, so that multiplying by it is one-to-one


def uniform() -> None:
    peers = [fbgemm("fp32"), _stock("nn.EmbeddingBag, sparse, Adagrad")]
    compare(f"{_title()}, uniform ids", _fused(), peers, _uniform_ids)


def one_thread() -> None:
    from memory_loop import memory_loop

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    if not on_gpu():
        compare(f"{_title()}, one thread", _fused(), [memory_loop(ROWS, WIDTH)], _uniform_ids)
    torch.set_num_threads(threads)


def zipf() -> None:
    weights = torch.arange(1, ROWS + 1, dtype=torch.float64).pow(-1.1).cumsum(0)
    places = torch.randperm(ROWS)

    def ids() -> Tensor:
        return places[torch.searchsorted(weights, torch.rand(BAGS * BAG, dtype=torch.float64) * weights[-1])]

    compare(f"{_title()}, Zipf(1.1) ids", _fused(traffic=False), [fbgemm("fp32", traffic=False)], ids)


def fp16() -> None:
    compare(f"{_title()}, uniform ids, fp16", _fused(dtype=torch.float16), [fbgemm("fp16")], _uniform_ids)


def through_zch() -> None:
    known = ROWS * 4 // 5
    table = lowprec.ZCHEmbeddingBag(ROWS, WIDTH, mode="sum", include_last_offset=True)
    with torch.no_grad():
        table(torch.arange(known) * _SPREAD, torch.tensor([0, known]))
    step = _training_step([table], lowprec.optim.RowwiseAdagrad(table.parameters(), LR, sparse_step=True))
    peer = fbgemm("fp32")
    compare(
        f"{_title()}, through a ZCH table that is 80% full",
        Contender("lowprec ZCHEmbeddingBag, bf16", lambda pair: step(pair[1]), _traffic(WIDTH, 2)),
        [replace(peer, step=lambda pair: peer.step(pair[0]))] if peer else [],
        lambda: (rows := _uniform_ids(known), rows * _SPREAD),
    )


def widths() -> None:
    for width in (16, 128):
        compare(
            f"{_title(width)}, uniform ids", _fused(width=width), [fbgemm("fp32", width=width)], _uniform_ids
        )


def small_batches() -> None:
    shape: dict[str, Any] = {"bags": 256}
    compare(
        "Sparse step: 4M x 64, 256 bags of 20",
        _fused(**shape),
        [fbgemm("fp32", **shape)],
        partial(_uniform_ids, count=256 * BAG),
    )
    for bags in (256, 4096):
        criteo: dict[str, Any] = {"rows": 200_000, "tables": 26, "bags": bags, "bag": 1}
        compare(
            f"Sparse step: 26 tables of 200,000 x 64, {bags:,} bags of one id",
            _fused(**criteo),
            [fbgemm("fp32", **criteo), _stock("nn.EmbeddingBag, sparse, Adagrad", **criteo)],
            partial(_uniform_ids, 200_000, 26 * bags),
        )


def more_rows() -> None:
    small, large = _fused(), _fused(rows=10 * ROWS)
    compare(
        "Sparse step at ten times the rows",
        Contender("4M rows", lambda pair: small.step(pair[0])),
        [Contender("40M rows", lambda pair: large.step(pair[1]))],
        lambda: (_uniform_ids(), _uniform_ids(10 * ROWS)),
    )


def _title(width: int = WIDTH) -> str:
    return f"Sparse step, row-wise Adagrad: 4M x {width}, 4,096 bags of 20"


def _uniform_ids(rows: int = ROWS, count: int = BAGS * BAG) -> Tensor:
    return torch.randint(rows, (count,))


def _traffic(width: int, element_size: int, count: int = BAGS * BAG) -> int:
    """A row is read by the lookup, then read and written by the update, as is a line of its state."""
    return count * (3 * width * element_size + 2 * 64)


@cache
def _output_grad(bags: int, width: int) -> Tensor:
    return torch.randn(bags, width) * 0.01


def _training_step(
    tables: list[Any], optimizer: Any, bags: int = BAGS, bag: int = BAG
) -> Callable[[Tensor], None]:
    offsets, grad = torch.arange(bags + 1) * bag, _output_grad(bags, tables[0].embedding_dim)

    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        outputs = [table(own, offsets) for table, own in zip(tables, ids.chunk(len(tables)), strict=True)]
        torch.autograd.backward(outputs, [grad] * len(tables))
        optimizer.step()

    return step


def _tables(
    count: int, rows: int, width: int, dtype: torch.dtype | None, sparse: bool = False
) -> nn.ModuleList:
    options: dict[str, Any] = {"mode": "sum", "include_last_offset": True, "sparse": sparse, "device": "meta"}
    tables = nn.ModuleList(nn.EmbeddingBag(rows, width, **options) for _ in range(count))
    if dtype is not None:
        quantize_(tables, lowprec.stochastic_rounding_config(dtype))
    for weight in tables.to_empty(device=torch.get_default_device()).parameters():
        getattr(weight, "stored", weight).detach().fill_(0.01)
    return tables


def _fused(
    rows: int = ROWS,
    width: int = WIDTH,
    tables: int = 1,
    bags: int = BAGS,
    bag: int = BAG,
    dtype: torch.dtype = torch.bfloat16,
    traffic: bool = True,
) -> Contender:
    model = _tables(tables, rows, width, dtype)
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), LR, sparse_step=True)
    name = f"lowprec, {'bf16' if dtype == torch.bfloat16 else 'fp16'}, sparse_step"
    return Contender(
        name,
        _training_step(list(model), optimizer, bags, bag),
        traffic * _traffic(width, 2, tables * bags * bag),
    )


def _stock(name: str, rows: int = ROWS, tables: int = 1, bags: int = BAGS, bag: int = BAG) -> Contender:
    model = _tables(tables, rows, WIDTH, None, sparse=True)
    return Contender(
        name, _training_step(list(model), torch.optim.Adagrad(model.parameters(), LR), bags, bag)
    )


@optional
def fbgemm(
    precision: str,
    rows: int = ROWS,
    width: int = WIDTH,
    tables: int = 1,
    bags: int = BAGS,
    bag: int = BAG,
    traffic: bool = True,
) -> Contender:
    import fbgemm_gpu
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    if on_gpu() and getattr(fbgemm_gpu, "__variant__", None) == "cpu":
        raise ImportError("this is FBGEMM's CPU build")
    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    if on_gpu():
        place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *place)] * tables,
        weights_precision=SparseType(precision),
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
    )
    offsets, grad = torch.arange(tables * bags + 1) * bag, _output_grad(bags, tables * width)
    moved = traffic * _traffic(width, 4 if precision == "fp32" else 2, tables * bags * bag)
    return Contender(f"FBGEMM, {precision}", lambda ids: table(ids, offsets).backward(grad), moved, True)
