"""Getting ranks to agree, above all on failure: a rank that raised alone would leave the rest waiting."""

import builtins
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.dist_data import TensorValuesAllToAll


class Ranks(NamedTuple):
    """The processes that share some tables. With no group, this one is alone."""

    group: Any = None
    device: torch.device = torch.device("cpu")

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def own(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's small ``value``."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def send_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send runs of ``rows`` to each rank in turn, and return what arrives, on the CPU."""
        if self.size == 1:
            return rows
        # As bytes, since back ends differ in the dtypes that they carry.
        width = math.prod(rows.shape[1:]) * rows.element_size()
        flat = rows.new_empty(1)[:0] if not rows.numel() else rows.contiguous().view(-1)
        sizes = (torch.tensor(counts) * width for counts in (sent, received))
        arrived = TensorValuesAllToAll(self.group)(flat.view(torch.uint8).to(self.device), *sizes).wait()
        arrived = arrived.cpu().view(rows.dtype) if len(arrived) else rows.new_empty(0, device="cpu")
        return arrived.view(sum(received), *rows.shape[1:])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that has no collective in it. If it raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.raise_any(error)
        else:
            self.raise_any(None)

    def raise_any(self, error: Exception | None) -> None:
        """Raise this rank's ``error``, or else a copy of another's. Every rank must call this."""
        text = error.args[0] if isinstance(error, KeyError) and error.args else error
        reports = self.gather(None if error is None else (type(error).__name__, str(text)))
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report is not None:
                name, text = report
                if name in _PLAIN_ERRORS:
                    raise getattr(builtins, name)(f"on rank {rank}: {text}")
                raise RuntimeError(f"{name} on rank {rank}: {text}")


_PLAIN_ERRORS = ("FileExistsError", "FileNotFoundError", "IndexError", "KeyError", "TypeError", "ValueError")
