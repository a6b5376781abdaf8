"""Taking the pads out of a training lookup, so that no index, policy or counter ever sees one."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.memory import sent_to


class Unpadded:
    """A lookup's ``ids`` and ``starts`` without the ``pads``, which are given by their table's number."""

    def __init__(self, ids: Tensor, starts: Sequence[int], pads: Mapping[int, int]) -> None:
        check_not_captured(ids.device, "a training lookup with padding_idx", "expect pads in the same places")
        is_real = torch.ones_like(ids, dtype=torch.bool)
        for number, pad in pads.items():
            span = slice(starts[number], starts[number + 1])
            torch.ne(ids[span], pad, out=is_real[span])
        self._size, self._places = len(ids), is_real.nonzero().view(-1)
        self.ids, self.starts = ids.index_select(0, self._places), [0, len(self._places)]
        if len(starts) > 2:
            self.starts = torch.searchsorted(self._places, sent_to(starts, ids.device)).tolist()

    def padded(self, rows: Tensor) -> Tensor:
        """Return the rows of ``ids`` in the places of the whole lookup, with -1 for each pad."""
        return rows.new_full((self._size,), -1).index_copy_(0, self._places, rows)
