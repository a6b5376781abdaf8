"""Tables of 8 and 4 bits, beside bf16 and FBGEMM's fp32 table."""

import torch
from harness import Contender, compare
from sparse import LR, ROWS, WIDTH, _tables, _title, _training_step, _uniform_ids, fbgemm
from torch import nn

import lowprec
from lowprec.kernels.reference.scaled import DTYPES

_BLOCK = 4000


def sparse_step() -> None:
    def fused(dtype: torch.dtype) -> Contender:
        model = _filled(ROWS, dtype)
        optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), LR, sparse_step=True)
        return Contender(f"lowprec, {dtype}, sparse_step", _training_step(list(model), optimizer))

    peers = [*map(fused, DTYPES), fbgemm("fp32", traffic=False)]
    compare(f"{_title()}, uniform ids", fused(torch.bfloat16), peers, _uniform_ids, rounds=60)


def dense_step() -> None:
    def stepper(dtype: torch.dtype, kind: type) -> Contender:
        model = _filled(100 * _BLOCK, dtype)
        for weight in model.parameters():
            weight.grad = torch.randn(weight.shape)
        optimizer = kind(model.parameters())
        return Contender(f"{dtype}", lambda _: optimizer.step())

    for name, kind in [("lowprec.optim", lowprec.optim.Adagrad), ("torch.optim", torch.optim.Adagrad)]:
        peers = [stepper(dtype, kind) for dtype in DTYPES]
        compare(f"Dense step, {name}.Adagrad: 400,000 x 64", stepper(torch.bfloat16, kind), peers, rounds=10)


@torch.no_grad()
def _filled(rows: int, dtype: torch.dtype) -> nn.ModuleList:
    """Return one table of random rows. Constant ones would take another path through the int4 codec."""
    model = _tables(1, rows, WIDTH, dtype)
    for weight in model.parameters():
        weight[:_BLOCK].normal_(0, 0.01)
        for block in weight[_BLOCK:].split(_BLOCK):
            block.copy_(weight[:_BLOCK])
    return model
