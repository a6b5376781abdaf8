"""Getting ranks to agree, above all on failure: a rank that raised alone would leave the rest waiting."""

import builtins
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.tables.memory.limits import TooLargeError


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
            with self.on_device():
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_tensors(self, own: Tensor) -> list[Tensor]:
        """Return every rank's tensor. All have one shape."""
        tensors = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(tensors, own, self.group)
        return tensors

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Make this rank's device the current one, which is where NCCL puts the objects that it sends."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def send_rows(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send runs of ``rows`` to each rank in turn, and return what arrives, on the CPU."""
        if self.size == 1:
            return rows
        # As bytes, since back ends differ in the dtypes that they carry.
        width = math.prod(rows.shape[1:]) * rows.element_size()
        flat = rows.new_empty(1)[:0] if not rows.numel() else rows.contiguous().view(-1)
        arrived = torch.empty(sum(received) * width, dtype=torch.uint8, device=self.device)
        sizes = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(arrived, flat.view(torch.uint8).to(self.device), *sizes, group=self.group)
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
        reports = self.gather(None if error is None else Failure.of(error))
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report is not None:
                raise report.error(rank)


class Failure(NamedTuple):
    """An error in a form that any rank can unpickle."""

    kind: str
    text: str
    errno: int | None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, OSError):
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            return cls(kind.__name__, str(error).removeprefix(f"[Errno {error.errno}] "), error.errno)
        text = error.args[0] if isinstance(error, KeyError) and error.args else error
        return cls(type(error).__name__, str(text), None)

    def error(self, rank: int) -> Exception:
        """Return what another rank raises for it: the same type, if that is one that callers catch."""
        kind, text = getattr(builtins, self.kind, RuntimeError), f"on rank {rank}: {self.text}"
        if issubclass(kind, OSError):
            return kind(text) if self.errno is None else kind(self.errno, text)
        if self.kind in (MemoryError.__name__, TooLargeError.__name__):
            return TooLargeError(text)
        if kind in (IndexError, KeyError, TypeError, ValueError):
            return kind(text)
        return RuntimeError(f"{self.kind} {text}")


def default_device(group: dist.ProcessGroup) -> torch.device:
    """Return this rank's CUDA device if the group has NCCL for it, alone or beside another back end."""
    if "cuda:nccl" not in dist.get_backend_config(group).split(","):
        return torch.device("cpu")
    return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
