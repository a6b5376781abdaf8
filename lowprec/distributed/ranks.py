"""The channel between ranks. It takes only dense collectives, which gloo and NCCL both have."""

import builtins
import contextlib
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.kernels.memory import scratch, sent_to
from lowprec.tables.memory.limits import TooLargeError

_T = TypeVar("_T")

Form = tuple[torch.dtype, tuple[int, ...]]  # a tensor's dtype and shape

_ALIGNMENT = 8


class Ranks(NamedTuple):
    """The processes that share some tables. With no group, this one is alone.

    Every rank must make each call that communicates. Results are in order of rank, this one included.
    """

    group: "dist.ProcessGroup | None" = None
    device: torch.device = torch.device("cpu")

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def own(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def gather(self, value: _T) -> list[_T]:
        """Return every rank's small ``value``."""
        values = [value] * self.size
        if self.size > 1:
            with self.on_device():
                dist.all_gather_object(values, value, self.group)
        return values

    def gather_ints(self, own: Sequence[int], timeout: timedelta | None = None) -> list[list[int]]:
        """Return every rank's integers. All give equally many."""
        return self.gather_tensors(sent_to(own, self.device), timeout).tolist()

    def gather_tensors(self, own: Tensor, timeout: timedelta | None = None) -> Tensor:
        """Return every rank's tensor, stacked. All have one shape."""
        if self.size == 1:
            return own[None]
        gathered = own.new_empty((self.size, *own.shape))
        if own.is_cpu:  # gloo's all-gather goes round a ring, and takes twice an all-to-all's time
            copies = own.expand_as(gathered).contiguous()
            work = dist.all_to_all_single(gathered, copies, group=self.group, async_op=True)
        else:
            work = dist.all_gather(list(gathered), own, group=self.group, async_op=True)
        work.wait(*([] if timeout is None else [timeout]))
        return gathered

    def gather_uneven(self, own: Sequence[Tensor], forms: Sequence[Sequence[Form]]) -> list[list[Tensor]]:
        """Return every rank's list of tensors, in one message. All ranks know the ``forms`` of all."""
        sizes = [sum(map(_num_bytes, each)) for each in forms]
        if self.device.type == "cpu" and self.size > 1:
            return list(map(_unpack, self._send_to_all(own, forms[self.own], sizes), forms))
        message = torch.zeros(max(sizes), dtype=torch.uint8, device=self.device)
        _pack(message, own, forms[self.own])
        messages = self.gather_tensors(message) if any(sizes) else message.expand(self.size, -1)
        return list(map(_unpack, messages, forms))

    def _send_to_all(self, own: Sequence[Tensor], forms: Sequence[Form], sizes: list[int]) -> list[Tensor]:
        """Return every rank's message, given their ``sizes``. None is padded, or sent to its own rank."""
        size = sizes[self.own]
        sent, received = [size] * self.size, list(sizes)
        sent[self.own] = received[self.own] = 0
        copies, arrived = scratch((sum(sent),), torch.uint8), scratch((sum(received),), torch.uint8)
        _pack(message := copies[:size], own, forms)
        copies[size:].view(self.size - 2, size).copy_(message)
        if any(sizes):
            dist.all_to_all_single(arrived, copies, received, sent, self.group)
        messages = list(arrived.split(received))
        messages[self.own] = message
        return messages

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        """Overwrite a plain tensor with the bytes that it has on rank ``source``."""
        if tensor.numel() and self.size > 1:
            own = tensor.to(self.device).contiguous()
            dist.broadcast(own.view(-1).view(torch.uint8), group=self.group, group_src=source)
            if own is not tensor and self.own != source:
                tensor.copy_(own)

    def on_device(self) -> contextlib.AbstractContextManager[None]:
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
        incoming, outgoing = ([count * width for count in counts] for counts in (received, sent))
        message = flat.view(torch.uint8).to(self.device)
        dist.all_to_all_single(arrived, message, incoming, outgoing, self.group)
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


def _num_bytes(form: Form) -> int:
    dtype, shape = form
    return -(-dtype.itemsize * math.prod(shape) // _ALIGNMENT) * _ALIGNMENT


def _pack(message: Tensor, tensors: Sequence[Tensor], forms: Sequence[Form]) -> None:
    for place, tensor in zip(_unpack(message, forms), tensors, strict=True):
        place.copy_(tensor)


def _unpack(message: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    tensors, start = [], 0
    for dtype, shape in forms:
        tensors.append(message[start : start + dtype.itemsize * math.prod(shape)].view(dtype).view(shape))
        start += _num_bytes((dtype, shape))
    return tensors
