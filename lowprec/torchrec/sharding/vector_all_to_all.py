"""An all-to-all of vectors that autograd can pass through, and that runs beside other work both ways.

torchrec's takes one joined tensor and allocates its own buffers. On the CPU, faulting those in costs more
than sending them. Its request also forms a cycle with its graph, which would keep a lookup's rows pinned.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torchrec.distributed.comm_ops import get_gradient_division

from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import Shard
from lowprec.distributed.whole_model import give_empty_gradients
from lowprec.kernels.memory import scratch


class Flight:
    """Flat float32 ``pieces`` on their way: ``sent`` elements to each rank, and ``received`` from each."""

    def __init__(
        self, pieces: Sequence[Tensor], sent: list[int], received: list[int], ranks: Ranks, empty: list[Shard]
    ) -> None:
        """``empty`` has the shards of the tables that this rank holds none of."""
        self._channel = _Channel(sent, received, ranks)
        # A rank that holds no table must take part in the backward pass too.
        anchor = torch.zeros(0, dtype=torch.float32, device=ranks.device, requires_grad=True)
        anchor.register_post_accumulate_grad_hook(lambda _: give_empty_gradients(empty))
        self._ticket = _Depart.apply(self._channel, anchor, *pieces)

    def wait(self) -> Tensor:
        """Return what has arrived, in order of rank. Call this once."""
        return _Arrive.apply(self._channel, self._ticket)


def new_buffer(count: int, device: torch.device) -> Tensor:
    """Return an uninitialised float32 vector for one step's work."""
    is_here = device.type == "cpu"
    return (
        scratch((count,), torch.float32)
        if is_here
        else torch.empty(count, dtype=torch.float32, device=device)
    )


class _Channel:
    """What a flight's two nodes share. It refers to no graph."""

    def __init__(self, sent: list[int], received: list[int], ranks: Ranks) -> None:
        self.sent, self.received, self.ranks = sent, received, ranks
        self._pending: Any = None

    def start(self, values: Tensor, sent: list[int], received: list[int]) -> None:
        target = new_buffer(sum(received), self.ranks.device)
        self._pending = dist.all_to_all_single(target, values, received, sent, self.ranks.group, True), target

    def finish(self) -> Tensor:
        (work, target), self._pending = self._pending, None
        work.wait()
        return target


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: _Channel, *pieces: Tensor) -> Tensor:
        ctx.channel, ctx.sizes = channel, [piece.shape[0] for piece in pieces]
        joined = torch.cat(pieces, out=new_buffer(sum(ctx.sizes), channel.ranks.device))
        channel.start(joined, channel.sent, channel.received)
        return joined.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grad = ctx.channel.finish()
        return None, *(grad.div_(ctx.channel.ranks.size) if get_gradient_division() else grad).split(
            ctx.sizes
        )


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: _Channel, _: Tensor) -> Tensor:
        ctx.channel = channel
        return channel.finish()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.channel.start(grad.contiguous(), ctx.channel.received, ctx.channel.sent)
        return None, grad.new_empty(0)
