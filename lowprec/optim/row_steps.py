"""Sparse steps on the CPU, of which all the tables that share an update take one kernel call."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lowprec.kernels import ops
from lowprec.kernels.descriptors import forms_of
from lowprec.kernels.rules import Update
from lowprec.kernels.streams import STEP, Purpose, derive
from lowprec.tensor.subclass import SRTensor

PLAIN_SEED = derive(Purpose.OPTIMIZER)  # a plain parameter's noise follows from its place and step


@dataclass(eq=False)
class RowSteps:
    """The tables that are at the same ``step`` of one ``update``."""

    update: Update
    step: int
    weights: list[Tensor] = field(default_factory=list)
    _states: list[dict[str, Any]] = field(default_factory=list)
    _records: list[Any] = field(default_factory=list)
    _tables: list[tuple[Any, ...]] = field(default_factory=list)
    _take: Any = None

    def add(self, weight: Any, stream: "array[int]", state: dict[str, Any], record: Any) -> bool:
        """Add a table, given the record of its gradient, and return True, unless it lacks some state.

        ``stream`` holds the noise of a table that has none of its own.
        """
        forms = forms_of(
            [getattr(weight, "stored", weight), *[state.get(name) for name in self.update.states]]
        )
        if None in forms:
            return False
        if isinstance(weight, SRTensor):
            noise, nearest = weight._stream.data_ptr(), weight._settings.nearest
        else:
            noise, nearest, stream[STEP] = stream.buffer_info()[0], False, self.step
        self._tables.append((forms, weight.shape[1], noise, nearest))
        self.weights.append(weight)
        self._states.append(state)
        self._records.append(record)
        return True

    def prepare(self) -> bool:
        """Return whether the kernel can take these tables as they are."""
        self._take = ops.load("cpu").row_steps(tuple(self._tables), self.update.rule, self.update.scalars)
        return self._take is not None

    def take(self) -> None:
        """Step the tables."""
        for state in self._states:
            state["step"] = self.step
        self._take([record.address for record in self._records], self.update.scalars)


def plain_streams(count: int) -> Sequence["array[int]"]:
    """Return a noise stream for each place in an optimizer. They last, since a kernel has their addresses."""
    return [array("q", [PLAIN_SEED, number, 0, 0]) for number in range(count)]
