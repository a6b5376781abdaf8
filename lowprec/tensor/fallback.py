"""Running any op that writes to an ``SRTensor`` on wide copies of its arguments."""

from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.aten import FUSED_STEPS, Op, map_tensors, tensors_in
from lowprec.integrations.tensors import shares_memory
from lowprec.kernels import ops
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.kernels.memory import CHUNK_ELEMENTS, chunk_size, chunks
from lowprec.kernels.rules import working_dtype
from lowprec.tensor.dtypes import STORAGE_DTYPES
from lowprec.tensor.noise import steps_taken
from lowprec.tensor.subclass import SRTensor, storage_of, store_

_APART = 2**58  # between the positions of an op's outputs, which may share a key


def run_wide(func: Op, args: Any, kwargs: Any, written: list[Tensor], is_elementwise: bool) -> Any:
    """Call ``func`` on wide copies, and round each of ``written`` back."""
    tensors = {id(t): t for t in tensors_in((args, kwargs))}
    outputs = {id(t): t for t in written}
    sources = {key: storage_of(tensor) for key, tensor in tensors.items()}
    shape = written[0].shape
    # The last bit of torch's fused steps depends on where a shard ends, so it must not select the noise.
    by_value = func.overloadpacket not in FUSED_STEPS
    # Traced tensors are left whole: the compiler fuses the widening away.
    can_cut = all(type(t) in PLAIN_TYPES and t.layout == torch.strided for t in sources.values())
    if is_elementwise and can_cut and shape.numel() > CHUNK_ELEMENTS and not written[0].is_meta:
        for key, source in sources.items():
            if key not in outputs and source.dim():
                # A chunk must not read what an earlier chunk wrote.
                overlaps = any(shares_memory(source, sources[output]) for output in outputs)
                sources[key] = (source.clone() if overlaps else source).expand(shape)
        plan: Any = chunks(shape, 0, chunk_size(written[0]))
    else:
        plan = [((), 0)]

    for index, position in plan:
        pieces = {key: source[index] if index and source.dim() else source for key, source in sources.items()}
        wide = {key: widen(piece, working_dtype(tensors[key])) for key, piece in pieces.items()}
        wide_args, wide_kwargs = substitute((args, kwargs), wide)
        result = func(*wide_args, **wide_kwargs)
        if any(wide[key].shape != pieces[key].shape for key in outputs):
            raise RuntimeError(f"{func} would resize an SRTensor; give it an output of the right shape")
        for number, (key, output) in enumerate(outputs.items()):
            if isinstance(output, SRTensor):
                store_(output, pieces[key], wide[key], position + number * _APART, by_value)
            elif wide[key] is not pieces[key]:
                pieces[key].copy_(wide[key])
    for output in outputs.values():
        if isinstance(output, SRTensor):
            ops.advance_(output._stream, steps_taken(func, kwargs.get("alpha")))
    return substitute(result, {id(wide[key]): output for key, output in outputs.items()})


def widen(value: Any, dtype: torch.dtype | None = None) -> Any:
    """Return 16-bit values in ``dtype``, by default their working dtype, and anything else as it is."""
    if isinstance(value, Tensor) and storage_of(value).dtype in STORAGE_DTYPES:
        return storage_of(value).to(dtype or working_dtype(value))
    return value


def substitute(tree: Any, replacements: dict[int, Tensor]) -> Any:
    """Return ``tree`` with other tensors in place of those whose ids are keys."""
    return map_tensors(Tensor, lambda tensor: replacements.get(id(tensor), tensor), tree)
