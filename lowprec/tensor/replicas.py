"""Converted tables under DDP, whose gradients travel as rows and not in DDP's buckets.

Ranks *meet* by gathering a header of one fixed length, whatever they have come for. So ranks that are
out of step find that out, and raise.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowprec.compat.ddp import offer_models
from lowprec.compat.modules import own_parameters
from lowprec.compat.tensors import no_subclass_functions
from lowprec.distributed.channel import Channel
from lowprec.distributed.gradients import Outline, Share, averages
from lowprec.kernels.memory import mark_changed
from lowprec.tables.store import RowStore
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use

_WORDS = len(Outline._fields)  # for each table, in any header


class Errand(IntEnum):
    """What a rank has come to a meeting for. The numbers are unlikely in another collective's data."""

    LOOKUP = 0x6C6F77_70726563
    FINISHED = LOOKUP + 1  # its forward pass has no more lookups
    FAILED = LOOKUP + 2
    AVERAGE = LOOKUP + 3


class Header(NamedTuple):
    """What one rank brings to a meeting."""

    errand: int
    has_inputs: int  # false once it has run out of them, under `Join`
    is_in_doubt: int  # whether its tables may have changed without the other ranks
    tables: list[list[int]]


class Replicas:
    """The tables of one DDP. See ``compat.ddp.Keeper``."""

    def __init__(self, ddp: Any, weights: dict[str, Tensor]) -> None:
        self.channel, self.names = Channel(ddp.process_group, ddp.device), list(weights)
        self.weights: Sequence[Tensor] = list(weights.values())
        self.has_inputs, self.is_in_doubt = True, False
        self.is_broken = False  # whether the other ranks have stopped listening

    def copy_from(self, rank: int) -> None:
        descriptions = self.channel.objects(self.describe())
        for other, described in enumerate(descriptions):
            if described != descriptions[0]:
                first = [table for table in descriptions[0] if table not in described]
                own = [table for table in described if table not in descriptions[0]]
                raise RuntimeError(
                    "DistributedDataParallel needs the same tables, in the same order, on every rank; "
                    f"rank 0 has {first or descriptions[0]}, but rank {other} has {own or described}"
                )
        for number in range(len(self.weights)):
            self.copy_table(number, rank)
        self.copy_noise(rank)

    def describe(self) -> list[str]:
        """Return what must be the same on every rank, for each table."""
        return [
            f"{name} of shape {tuple(weight.shape)} in {getattr(weight, 'storage_dtype', weight.dtype)}, "
            f"{getattr(weight, '_settings', 'unrounded')}, requires_grad={weight.requires_grad}"
            for name, weight in zip(self.names, self.weights, strict=True)
        ]

    def copy_table(self, number: int, rank: int) -> None:
        self.channel.broadcast_(RowStore.of(self.weights[number]).values, rank)
        mark_changed(self.weights[number])

    def copy_noise(self, rank: int) -> None:
        streams = [weight._stream for weight in self.weights if isinstance(weight, SRTensor)]
        theirs = self.channel.objects([stream.tolist() for stream in streams])[rank]
        for stream, words in zip(streams, theirs, strict=True):
            stream.numpy()[:] = words

    def begin_forward(self, will_sync: bool) -> None:
        """A converted table's lookups need no other rank."""

    def catch_up(self) -> None:
        """Nor do theirs need this one."""

    def end_forward(self, has_failed: bool) -> None:
        """So no rank is waiting for it."""

    def average(self, among_present: bool) -> None:
        with torch.no_grad(), no_subclass_functions():
            shares = [Share(weight, self.has_inputs) for weight in self.weights]
            headers = self.meet(Errand.AVERAGE, [share.outline for share in shares])
            outlines = [[Outline(*header.tables[n]) for header in headers] for n in range(len(shares))]
            divisor = sum(header.has_inputs or not among_present for header in headers)
            gradients = averages(self.channel, shares, outlines, divisor)
            for weight, gradient in zip(self.weights, gradients, strict=True):
                if gradient is not None and self.has_inputs:
                    weight.grad = gradient

    def shadow_forward(self, will_sync: bool) -> None:
        def forward() -> None:
            self.begin_forward(will_sync)
            try:
                self.catch_up()
            finally:
                self.end_forward(False)

        self._without_inputs(forward)

    def shadow_backward(self) -> None:
        self._without_inputs(lambda: self.average(False))

    def _without_inputs(self, work: Callable[[], None]) -> None:
        self.has_inputs = False
        try:
            work()
        finally:
            self.has_inputs = True

    def header(self, errand: Errand, tables: Sequence[Sequence[int]] = ()) -> list[int]:
        """Return this rank's header, as it is sent."""
        words = [int(word) for table in tables for word in table]
        padding = [0] * (_WORDS * len(self.weights) - len(words))
        return [errand, int(self.has_inputs), int(self.is_in_doubt), *words, *padding]

    def meet(self, errand: Errand, tables: Sequence[Sequence[int]]) -> list[Header]:
        """Return every rank's header. Raise, on every rank, unless their errands go together."""
        self.is_broken = True
        headers = [
            Header(
                words[0], words[1], words[2], [words[n : n + _WORDS] for n in range(3, len(words), _WORDS)]
            )
            for words in self.channel.words(self.header(errand, tables))
        ]
        errands = [header.errand for header in headers]
        if Errand.FAILED in errands:
            raise RuntimeError(
                f"the forward pass raised an error on rank {errands.index(Errand.FAILED)}, so it cannot "
                "go on here: the ranks' ZCH tables take in ids together"
            )
        if not (set(errands) <= {Errand.LOOKUP, Errand.FINISHED} or set(errands) == {Errand.AVERAGE}):
            raise RuntimeError(
                "the ranks are out of step. With a ZCH table in training mode, all must make the same "
                "forward and backward passes through DistributedDataParallel, under no_sync() too. To run "
                "the model on one rank alone, call eval() first."
            )
        self.is_broken = False
        return headers


def tables_of(ddp: Any, synced: set[int], is_table: Callable[[nn.Module], bool]) -> dict[str, Tensor]:
    """Return the weights of the modules that ``is_table`` picks, by name, if ``ddp`` would sync them."""
    modules = filter(is_table, ddp.module.modules())
    chosen = synced & {id(own_parameters(module).get("weight")) for module in modules}
    return {name: weight for name, weight in ddp.module.named_parameters() if id(weight) in chosen}


def is_converted_table(module: nn.Module) -> bool:
    """Return whether ``module`` is an embedding that trains a converted weight."""
    weight = own_parameters(module).get("weight")
    is_trained = isinstance(weight, SRTensor) and weight.requires_grad and weight.numel() > 0
    return is_trained and isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _adopt(ddp: Any, synced: set[int], obstacle: str) -> Replicas | None:
    weights = {} if obstacle else tables_of(ddp, synced, is_converted_table)
    return Replicas(ddp, weights) if weights else None


@on_first_use
def _install(_: Settings) -> None:
    offer_models(_adopt, priority=0)
