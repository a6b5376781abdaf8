"""Work on every element of a table: the cast, and dense optimizer steps."""

from typing import Any

import torch
from harness import Contender, compare, on_gpu
from torch import nn
from torchao.optim import _AdamW
from torchao.optim.quant_utils import _fp32_to_bf16_sr

import lowprec

SIZE = 2**28 if on_gpu() else 2**24  # enough to outlast a launch, and to pass every cache
SHAPE = (SIZE // 64, 64)


def cast() -> None:
    x = torch.randn(SIZE)
    out, half = torch.empty_like(x, dtype=torch.bfloat16), torch.empty_like(x, dtype=torch.float16)
    compiled = torch.compile(_fp32_to_bf16_sr)
    compare(
        f"Cast {SIZE >> 20}M elements from fp32 to bf16",
        Contender(
            "stochastic_round(out=...)", lambda _: lowprec.stochastic_round(x, out.dtype, out=out), 6 * SIZE
        ),
        [
            Contender("out.copy_(x), to nearest", lambda _: out.copy_(x), 6 * SIZE),
            Contender(
                "stochastic_round, allocating", lambda _: lowprec.stochastic_round(x, out.dtype), 6 * SIZE
            ),
            Contender(
                "stochastic_round to fp16",
                lambda _: lowprec.stochastic_round(x, half.dtype, out=half),
                6 * SIZE,
            ),
            Contender("torchao, compiled", lambda _: compiled(x), 6 * SIZE),
            Contender("torchao, eager", lambda _: _fp32_to_bf16_sr(x), 6 * SIZE),
        ],
        rounds=15,
    )


def adamw() -> None:
    def stepper(name: str, weight: torch.Tensor, moved: int, optimizer: Any, **options: Any) -> Contender:
        weight = nn.Parameter(weight)
        weight.grad = torch.randn(SHAPE, dtype=weight.dtype)
        step = optimizer([weight], **options).step
        return Contender(name, lambda _: step(), moved * SIZE)

    x, narrow = torch.randn(SHAPE), {"state_dtype": torch.bfloat16}
    compare(
        f"AdamW step, {SIZE >> 20}M elements",
        stepper("lowprec.optim, all bf16", x.bfloat16(), 14, lowprec.optim.AdamW, **narrow),
        [
            stepper(
                "lowprec.optim, SRTensor, fp32 gradient",
                lowprec.SRTensor(x.bfloat16()),
                16,
                lowprec.optim.AdamW,
                **narrow,
            ),
            stepper(
                "torchao _AdamW, bf16_stochastic_round", x.bfloat16(), 14, _AdamW, bf16_stochastic_round=True
            ),
            stepper("torch fused, fp32", x, 28, torch.optim.AdamW, fused=True),
        ],
        rounds=15,
    )
