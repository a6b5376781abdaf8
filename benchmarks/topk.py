"""Exact search of a ZCH table, against an fp32 ``matmul`` and ``topk``."""

from typing import Any

import torch
from harness import Contender, compare

import lowprec
from lowprec.kernels.reference.scaled import INT4


def _search(rows: int, width: int, count: int, k: int, dtype: torch.dtype) -> None:
    table, weight = lowprec.ZCHEmbedding(rows, width, dtype=dtype), torch.randn(rows, width)
    table.import_rows(torch.arange(rows) * 7919, weight)
    frozen: Any = lowprec.freeze(table)
    compare(
        f"The best {k} of {rows:,} x {width} in {dtype}, for {count} queries",
        Contender("table.topk", lambda queries: table.topk(queries, k)),
        [
            Contender("frozen", lambda queries: frozen.topk(queries, k)),
            Contender("fp32 matmul and topk", lambda queries: (queries @ weight.T).topk(k)),
        ],
        lambda: torch.randn(count, width),
        rounds=10,
    )


def many_queries() -> None:
    _search(1_000_000, 64, 64, 10, torch.int8)


def other_shapes() -> None:
    _search(1_000_000, 64, 1, 100, torch.int8)
    _search(200_000, 128, 16, 100, torch.bfloat16)
    _search(20_000, 50, 512, 20, INT4)
