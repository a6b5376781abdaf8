"""What replicas say to each other. It takes only dense collectives, which gloo and NCCL both have."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from operator import mul
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.kernels.memory import scratch

Form = tuple[torch.dtype, tuple[int, ...]]  # a tensor's dtype and shape

_ALIGNMENT = 8
_PATIENCE = timedelta(seconds=30)


class Channel:
    """Every method is a collective of two ranks or more. Results are in order of rank, this one included."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device, self.rank, self.size = group, device, group.rank(), group.size()
        # gloo's all-gather goes round a ring and through fresh buffers, and takes twice an all-to-all's time.
        self._is_direct = device.type == "cpu"

    def words(self, own: Sequence[int]) -> list[list[int]]:
        """Return every rank's integers. All give equally many."""
        gathered, work = self._gather(torch.tensor(own, dtype=torch.int64, device=self.device))
        work.wait()
        return gathered.tolist()

    def last_words(self, own: Sequence[int]) -> None:
        """Take part in ``words`` before raising an error, which ranks that never answer must not hide."""
        with suppress(RuntimeError):
            self._gather(torch.tensor(own, dtype=torch.int64, device=self.device))[1].wait(_PATIENCE)

    def objects(self, own: Any) -> list[Any]:
        """Return every rank's small object."""
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, own, group=self.group)
        return gathered

    def tensors(self, own: Sequence[Tensor], forms: Sequence[Sequence[Form]]) -> list[list[Tensor]]:
        """Return every rank's tensors, in one message. All ranks know the ``forms`` of all."""
        sizes = [sum(map(_room, each)) for each in forms]
        if self._is_direct:
            return list(map(_unpack, self._send_directly(own, forms[self.rank], sizes), forms))
        message = torch.zeros(max(sizes), dtype=torch.uint8, device=self.device)
        _pack(message, own, forms[self.rank])
        gathered = message.expand(self.size, -1)
        if any(sizes):
            gathered, work = self._gather(message)
            work.wait()
        return list(map(_unpack, gathered, forms))

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        """Overwrite a plain tensor with the bytes that it has on rank ``source``."""
        if tensor.numel():
            own = tensor.to(self.device).contiguous()
            dist.broadcast(own.view(-1).view(torch.uint8), group=self.group, group_src=source)
            if own is not tensor and self.rank != source:
                tensor.copy_(own)

    def _gather(self, own: Tensor) -> tuple[Tensor, Any]:
        gathered = own.new_empty((self.size, len(own)))
        if self._is_direct:
            copies = own.expand_as(gathered).contiguous()
            return gathered, dist.all_to_all_single(gathered, copies, group=self.group, async_op=True)
        return gathered, dist.all_gather(list(gathered), own, group=self.group, async_op=True)

    def _send_directly(self, own: Sequence[Tensor], forms: Sequence[Form], sizes: list[int]) -> list[Tensor]:
        """Return every rank's message, given their ``sizes``. None is padded, or sent to its own rank."""
        size, is_other = sizes[self.rank], [rank != self.rank for rank in range(self.size)]
        sent, received = [size * each for each in is_other], list(map(mul, sizes, is_other))
        copies, arrived = scratch((sum(sent),), torch.uint8), scratch((sum(received),), torch.uint8)
        _pack(message := copies[:size], own, forms)
        if self.size > 2:
            copies[size:].view(self.size - 2, size).copy_(message)
        if any(sizes):
            dist.all_to_all_single(arrived, copies, received, sent, self.group)
        return [
            other if each else message for other, each in zip(arrived.split(received), is_other, strict=True)
        ]


def _room(form: Form) -> int:
    return -(-form[0].itemsize * math.prod(form[1]) // _ALIGNMENT) * _ALIGNMENT


def _pack(message: Tensor, tensors: Sequence[Tensor], forms: Sequence[Form]) -> None:
    for place, tensor in zip(_unpack(message, forms), tensors, strict=True):
        place.copy_(tensor)


def _unpack(message: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    tensors, start = [], 0
    for dtype, shape in forms:
        tensors.append(message[start : start + dtype.itemsize * math.prod(shape)].view(dtype).view(shape))
        start += _room((dtype, shape))
    return tensors
