"""Sparse steps on the CPU, of which all the tables that share an update take one kernel call."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lowprec.kernels import ops
from lowprec.kernels.descriptors import forms_of
from lowprec.kernels.rules import Update
from lowprec.kernels.streams import STEP, Purpose, derive
from lowprec.tensor.subclass import SRTensor

PLAIN_SEED = derive(Purpose.OPTIMIZER)  # a plain parameter's noise follows from its place and step


@dataclass(eq=False)
class RowSteps:
    """The tables that are at the same ``step`` of one ``update``.

    For each it has its state, the address of its gradient's record, and the noise that it uses if it has none
    of its own.
    """

    update: Update
    step: int
    kept: list[Any]  # what owns the records
    weights: list[Any] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    records: list[int] = field(default_factory=list)
    streams: list["array[int]"] = field(default_factory=list)
    _take: Any = None

    def prepare(self) -> bool:
        """Return whether the kernel can take these tables as they are."""
        weights, update = self.weights, self.update
        tensors = [getattr(weight, "stored", weight) for weight in weights]
        tensors += [state.get(name) for name in update.states for state in self.states]
        roundings = [
            (weight._stream.data_ptr(), weight._settings.nearest, weight.shape[1])
            if isinstance(weight, SRTensor)
            else (self._moved_on(stream), False, weight.shape[1])
            for weight, stream in zip(weights, self.streams, strict=True)
        ]
        self._take = ops.load("cpu").row_steps(
            forms_of(tensors), tuple(roundings), update.rule, update.scalars
        )
        return self._take is not None

    def take(self) -> None:
        """Step the tables."""
        for state in self.states:
            state["step"] = self.step
        self._take(self.records, self.update.scalars)

    def _moved_on(self, stream: "array[int]") -> int:
        stream[STEP] = self.step
        return stream.buffer_info()[0]


def plain_streams(count: int) -> Sequence["array[int]"]:
    """Return a noise stream for each place in an optimizer. They last, since a kernel has their addresses."""
    return [array("q", [PLAIN_SEED, number, 0, 0]) for number in range(count)]
