"""Keeping replicas identical under ``max_norm``, which rewrites the rows that one rank looks up.

Each rank rescales by itself, so a lookup needs no other. Before the step, the ranks send each other the rows
that they have looked up, and all keep the lowest rank's version of each.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from lowprec.distributed.copying import noise_of
from lowprec.distributed.gradients import LocalGradient
from lowprec.distributed.ranks import Form, Ranks
from lowprec.kernels.streams import STEP
from lowprec.tables.store import RowStore

_MOST_LOOKUPS = 16  # so many are kept apart. Then they are merged, so that a long evaluation takes no more.


class _Table:
    """A replica that has ``max_norm``, and the rows that it has rescaled since they were last sent."""

    def __init__(self, weight: Tensor, stream: Tensor) -> None:
        self.store, self.stream = RowStore.of(weight), stream
        self.lookups: list[Tensor] = []

    def distinct_rows(self, others: Sequence[Tensor] = ()) -> Tensor:
        values = self.store.values
        rows = torch.cat([values.new_empty(0, dtype=torch.int64), *self.lookups, *others]).unique()
        return rows[(rows >= 0) & (rows < len(values))]


_TABLES: "WeakValueDictionary[int, _Table]" = WeakValueDictionary()  # by the id of the weight


def has_max_norm(module: nn.Module) -> bool:
    """Return whether a table's lookups rescale its rows."""
    return getattr(module, "max_norm", None) is not None


def note_rescaled(weight: Tensor, ids: Tensor) -> None:
    """Note that a lookup applies ``max_norm`` to these rows, which need not have been checked."""
    if (table := _TABLES.get(id(weight))) is not None:
        table.lookups.append(ids.to(weight.device, torch.int64, copy=True).reshape(-1))
        if len(table.lookups) > _MOST_LOOKUPS:
            table.lookups = [table.distinct_rows()]


class RescaledRows:
    """The rescaled rows of those ``modules`` that are converted and have ``max_norm``."""

    def __init__(self, modules: Sequence[nn.Module], ranks: Ranks) -> None:
        self._ranks, self._tables = ranks, {}
        for number, module in enumerate(modules):
            weight = module.get_parameter("weight")
            if has_max_norm(module) and (stream := noise_of(weight)) is not None and ranks.size > 1:
                self._tables[number] = _TABLES.setdefault(id(weight), _Table(weight, stream))

    def clear(self) -> None:
        """Forget the lookups so far."""
        for table in self._tables.values():
            table.lookups = []

    def share(self, gradients: Sequence[LocalGradient]) -> None:
        """Make the tables and their noise the same on every rank, given the gradient of each weight."""
        for number, table in self._tables.items():
            # A compiled lookup is not noted, but its rows show in the gradient.
            rows, values = table.distinct_rows(gradients[number].rows()), table.store.values
            reports = self._ranks.gather_ints([len(rows), *table.stream.tolist()])
            forms: list[list[Form]] = [
                [(torch.int64, (count,)), (values.dtype, (count, values.shape[1]))] for count, *_ in reports
            ]
            for theirs, vectors in reversed(self._ranks.gather_uneven([rows, values[rows]], forms)):
                table.store.write(theirs, vectors)
            # Each rescaling has moved a rank's noise on. None may go back, or it would use some twice.
            table.stream.numpy()[:] = max((stream for _, *stream in reports), key=lambda words: words[STEP])
        self.clear()
