"""Checking values inside a graph that is being captured, where Python cannot look at them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_captured() -> bool:
    """Return whether ops are being recorded. TorchScript keeps branches, so scripting does not count."""
    if torch.jit.is_scripting():
        return False
    else:  # TorchScript skips only an explicit branch
        return torch.jit.is_tracing() or torch.compiler.is_compiling()


def is_for_onnx() -> bool:
    """Return whether ops are being recorded for ONNX."""
    if torch.jit.is_scripting():
        return False
    else:
        if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
            raise RuntimeError(
                "torch's old ONNX exporter lacks ops that a frozen table needs; pass dynamo=True"
            )
        return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()


@torch.jit.unused
def guarded(value: Tensor, faults: Tensor) -> Tensor:
    """Return the integers ``value``, through ops that fail unless the count ``faults`` is zero.

    ONNX and tracing drop an assertion, and Inductor may put it in a parallel loop, where it aborts the
    process. So the result depends on a read that a fault puts out of range.
    """
    if torch.jit.is_tracing() or is_for_onnx():
        return value + value.new_zeros(1).index_select(0, faults.view(1))
    # Inductor leaves this read to torch, and so keeps it out of its loops.
    zero = F.embedding_bag(faults.view(1, 1), faults.new_zeros(1, 1, dtype=torch.float32), mode="sum")
    return value + zero.view(1).long()


def numbers_beside(values: list[int], like: Tensor) -> Tensor:
    """Return ``values`` as an int64 tensor on the device of ``like``."""
    return torch.tensor(values, dtype=torch.int64, device=like.device)


def after_zero(values: Tensor) -> Tensor:
    """Return ``values`` with a zero in front. Inductor's code for ``F.pad`` crashes on an empty tensor."""
    return torch.cat([values.new_zeros([1]), values])


def runs_of(starts: Tensor, count: int) -> Tensor:
    """Return the run that each of ``count`` places is in. ``starts`` goes from 0 to ``count``."""
    ends = starts[1:]
    return ends.new_zeros([count + 1]).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def repeated(values: Tensor, starts: Tensor, count: int) -> Tensor:
    """Return the value of the run that each place is in. Exporters get only the simplest ops."""
    if is_captured():
        return values.gather(0, runs_of(starts, count))
    return values.repeat_interleave(starts.diff(), output_size=count)
