"""Whole copies of some tables, one on each rank, that stay identical to the bit.

They serve both DDP and a sharded model's data-parallel tables. The ranks start from one rank's tables, admit
each other's ids in every training lookup, and average their gradients after the backward pass.

Each exchange starts with a header of one fixed length, whatever it is for. So ranks that are out of step find
that out, and raise. No table's lock is held during a collective.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import Token
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowprec.distributed import copying
from lowprec.distributed.admission import JointAdmission, Lookups, Offer
from lowprec.distributed.gradients import LocalGradient, Sizes, averages
from lowprec.distributed.max_norm import RescaledRows
from lowprec.distributed.ranks import Ranks
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.tables.lookups.zch_group import AGREEMENT
from lowprec.tables.zch_table import MappedTable, Use, table_of

_WORDS_PER_TABLE = max(len(Offer._fields), len(Sizes._fields))
_FAILURE_TIMEOUT = timedelta(seconds=30)  # ranks that never answer must not hide an error


class FailedOnAnotherRank(RuntimeError):
    """A forward pass cannot go on, since it has raised on another rank."""


class _Stage(IntEnum):
    """What a header is sent for. The numbers are unlikely in another collective's data."""

    LOOKUP = 0x6C6F77_70726563
    FINISHED = LOOKUP + 1  # the rank's forward pass has no more lookups
    FAILED = LOOKUP + 2
    AVERAGE = LOOKUP + 3


class _Header(NamedTuple):
    stage: int
    has_inputs: int  # false once the rank has run out of them, under `Join`
    may_differ: int  # whether its ZCH tables may have changed without the other ranks
    tables: list[list[int]]


class Replicas:
    """This rank's copies of ``tables``, which are ZCH modules or embeddings, by the names of their weights.

    Attributes:
        has_inputs: False while the rank only answers the others, having run out of inputs under ``Join``.
        num_rounds: How many headers it has sent since ``begin_forward``.
    """

    def __init__(self, tables: Mapping[str, nn.Module], ranks: Ranks) -> None:
        self.ranks, self.has_inputs, self.num_rounds = ranks, True, 0
        self._tables = dict(tables)
        self._zch = {name: module for name, module in tables.items() if copying.is_whole_zch(module)}
        self._admission = JointAdmission([table_of(module) for module in self._zch.values()], ranks)
        self._rescaled = RescaledRows(list(tables.values()), ranks)
        self._token: Token | None = None  # set during a forward pass
        self._is_broken = False  # whether the other ranks have stopped listening

    @property
    def weights(self) -> list[Tensor]:
        return [module.get_parameter("weight") for module in self._tables.values()]

    @property
    def has_zch(self) -> bool:
        return bool(self._zch)

    @property
    def is_admitting(self) -> bool:
        """Whether a lookup may give rows to new ids."""
        return any(module.training for module in self._zch.values())

    def copy_from(self, source: int) -> None:
        """Give every rank the tables of one, with their ids and their noise."""
        copying.check_alike([copying.describe_table(*each) for each in self._tables.items()], self.ranks)
        for (name, module), weight in zip(self._tables.items(), self.weights, strict=True):
            if name in self._zch:
                copying.copy_zch_table(name, module, self.ranks, source)
            else:
                copying.copy_rows(weight, self.ranks, source)
        copying.copy_noise(self.weights, self.ranks, source)
        self._admission.mark_identical()
        self._rescaled.clear()

    def begin_forward(self) -> None:
        """Until ``end_forward``, make each training lookup in a ZCH table together with the other ranks."""
        self._token, self._is_broken, self.num_rounds = AGREEMENT.set(self._admit), False, 0

    def catch_up(self) -> None:
        """Admit the ids of the other ranks' lookups, in any tables, until all have called this."""
        if self._token is not None:
            with no_subclass_functions():
                while self._round({}):
                    pass

    def report_failure(self) -> None:
        """Have the other ranks' next lookup or ``catch_up`` raise, since this rank's forward pass has."""
        if self._token is not None and not self._is_broken:
            with suppress(RuntimeError):
                self.ranks.gather_ints(self._header(_Stage.FAILED, []), _FAILURE_TIMEOUT)

    def end_forward(self) -> None:
        """Undo ``begin_forward``, if it was called."""
        if self._token is not None:
            AGREEMENT.reset(self._token)
            self._token = None

    def average_gradients(self, among_present: bool = False) -> None:
        """Replace each ``.grad`` with the mean over all ranks, or over those that still have inputs."""
        with torch.no_grad(), no_subclass_functions():
            own = [LocalGradient(weight, self.has_inputs) for weight in self.weights]
            self._admission.note_changes()
            headers = self._exchange(_Stage.AVERAGE, [gradient.sizes for gradient in own])
            self._rescaled.share(own)
            sizes = [
                [Sizes(*header.tables[number][: len(Sizes._fields)]) for header in headers]
                for number in range(len(own))
            ]
            divisor = sum(header.has_inputs or not among_present for header in headers)
            for gradient, mean in zip(own, averages(self.ranks, own, sizes, divisor), strict=True):
                if mean is not None and self.has_inputs:
                    gradient.weight.grad = mean

    def _admit(self, uses: Sequence[Use], ids: Sequence[Tensor]) -> set[MappedTable]:
        """Admit the ids of a lookup along with the other ranks'. Return the tables that did."""
        own = self._admission.select(uses, ids)
        if own:
            self._round(own)
        return {use.table for use, _ in own.values()}

    def _round(self, own: Lookups) -> bool:
        """Admit the ids of one lookup from each rank that has one, and return whether any had."""
        if self._is_broken:
            raise FailedOnAnotherRank("this forward pass has already failed on another rank")
        if not (own and self.num_rounds):  # not at each lookup, of what may be many tables
            self._admission.note_changes()
        offers, pinned = self._admission.offer(own)
        self.num_rounds += 1
        headers = self._exchange(_Stage.LOOKUP if own else _Stage.FINISHED, offers)
        everyones = [[Offer(*header.tables[number]) for header in headers] for number in range(len(offers))]
        return self._admission.admit(everyones, own, pinned)

    def _header(self, stage: _Stage, tables: Sequence[Sequence[int]]) -> list[int]:
        words = [0] * (_WORDS_PER_TABLE * len(self._tables))
        for number, table in enumerate(tables):
            start = number * _WORDS_PER_TABLE
            words[start : start + len(table)] = table
        return [stage, self.has_inputs, self._admission.may_differ, *words]

    def _exchange(self, stage: _Stage, tables: Sequence[Sequence[int]]) -> list[_Header]:
        """Return every rank's header. Raise, on every rank, unless the ranks are in step and alike."""
        self._is_broken = True
        headers = list(map(_parse, self.ranks.gather_ints(self._header(stage, tables))))
        stages = [header.stage for header in headers]
        if _Stage.FAILED in stages:
            raise FailedOnAnotherRank(
                f"the forward pass raised an error on rank {stages.index(_Stage.FAILED)}, so it cannot "
                "go on here: the ranks' ZCH tables take in ids together"
            )
        if not (set(stages) <= {_Stage.LOOKUP, _Stage.FINISHED} or set(stages) == {_Stage.AVERAGE}):
            raise RuntimeError(
                "the ranks are out of step. With a replicated ZCH table in training mode, all must make the "
                "same forward and backward passes, under no_sync() too. To run the model on one rank alone, "
                "call eval() first."
            )
        if any(header.may_differ for header in headers):
            self._check_identical([rank for rank, header in enumerate(headers) if header.has_inputs])
        self._is_broken = False
        return headers

    def _check_identical(self, present: list[int]) -> None:
        """Raise unless the ZCH tables have changed alike, as by a load on every rank. It reads them whole."""
        self._admission.may_differ = True
        found = self.ranks.gather([copying.checksums_of(module) for module in self._zch.values()])
        for name, checksums in zip(self._zch, zip(*found, strict=True), strict=True):
            indexes = {each.ids for each in checksums}
            if len(indexes) > 1 or len({checksums[rank].vectors for rank in present}) > 1:
                raise RuntimeError(
                    f"the ZCH table {name} is no longer the same on every rank. Load it, grow it or import "
                    "rows on all ranks alike, or before the model is wrapped, when rank 0's is copied. Look "
                    "ids up inside the forward pass of the wrapped model, or else in eval mode."
                )
        copying.copy_noise(self.weights, self.ranks, present[0])
        self._admission.mark_identical()


def _parse(words: list[int]) -> _Header:
    stage, has_inputs, may_differ, *rest = words
    tables = [rest[start : start + _WORDS_PER_TABLE] for start in range(0, len(rest), _WORDS_PER_TABLE)]
    return _Header(stage, has_inputs, may_differ, tables)
