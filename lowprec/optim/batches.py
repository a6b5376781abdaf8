"""Steps on the CPU, of which all the tables that share an update take one kernel call."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lowprec.kernels import ops
from lowprec.kernels.descriptors import forms_of
from lowprec.kernels.rules import Scalars, Update
from lowprec.kernels.streams import STEP, Purpose, derive
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.store import zch_table_of
from lowprec.tensor.subclass import SRTensor

PLAIN_SEED = derive(Purpose.OPTIMIZER)  # a plain parameter's noise follows from its place and step


class Trained(NamedTuple):
    """A parameter of an optimizer, with its place among them all and its group's options."""

    number: int
    group: dict[str, Any]
    weight: Tensor


@dataclass(eq=False)
class TableBatch:
    """The tables that are at the same ``step`` of one ``update``.

    Attributes:
        sweeps: Whether every row is updated, or only those that the gradient names.
        records: The address of the record of each table's gradient.
        kept: What owns those records.
    """

    update: Update
    step: int
    sweeps: bool
    kept: list[object]
    members: list[Trained] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    records: list[int] = field(default_factory=list)
    _take: Callable[[Sequence[int], Scalars, Sequence[int]], None] | None = None

    def add(self, member: Trained, state: dict[str, Any], record: int) -> None:
        """Add a table."""
        self.members.append(member)
        self.states.append(state)
        self.records.append(record)

    def prepare(self, streams: Sequence["array[int]"]) -> bool:
        """Return whether the kernel can take these tables as they are. ``streams`` is ``plain_streams``."""
        tensors = [member.weight for member in self.members]
        tensors += [state.get(name) for name in self.update.states for state in self.states]  # type: ignore[misc]
        forms = forms_of([getattr(tensor, "stored", tensor) for tensor in tensors])
        roundings = [
            (weight._stream.data_ptr(), weight._settings.nearest, weight.shape[1])
            if isinstance(weight, SRTensor)
            else (self._moved_on(streams[number]), False, weight.shape[1])
            for number, _, weight in self.members
        ]
        rule, scalars = self.update[:2]
        self._take = ops.load("cpu").table_steps(forms, tuple(roundings), rule, scalars, self.sweeps)
        return self._take is not None

    def fill_for_decay(self) -> None:
        """Start a ZCH table's unused rows if this step decays them. Otherwise a sweep leaves them out."""
        for member in self.members if self.sweeps and self.update.decays else ():
            if (table := zch_table_of(member.weight)) is not None:
                table.fill_all("weight decay of every row", USE_SPARSE_STEP)

    def take(self) -> None:
        """Step the tables, once they are prepared."""
        assert self._take is not None
        extents = [_rows_in_use(member.weight) for member in self.members] if self.sweeps else ()
        self._take(self.records, self.update.scalars, extents)

    def _moved_on(self, stream: "array[int]") -> int:
        stream[STEP] = self.step
        return stream.buffer_info()[0]


def plain_streams(count: int) -> list["array[int]"]:
    """Return a noise stream for each place in an optimizer. They last, since a kernel has their addresses."""
    return [array("q", [PLAIN_SEED, number, 0, 0]) for number in range(count)]


def _rows_in_use(weight: Tensor) -> int:
    return weight.shape[0] if (table := zch_table_of(weight)) is None else table.extent
