"""A frozen ``EmbeddingDict``, which reads all the tables of a bank at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.integrations.exporting import has_forward_hooks
from lowprec.integrations.module_internals import has_global_hooks
from lowprec.modules.embedding_dict import Arguments, EmbeddingDict, checked_inputs
from lowprec.serving.capture import is_captured, numbers_beside, repeated, runs_of
from lowprec.serving.frozen_tables import FrozenEmbedding, FrozenEmbeddingBag
from lowprec.serving.lookups import look_up
from lowprec.serving.mapping import lines_of

_ID_DTYPES = (torch.int64, torch.int32)


class _Call(NamedTuple):
    name: str
    table: Any
    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None


class FrozenDict(EmbeddingDict):
    """Whatever is not an ordinary call of a frozen table goes to its own module, as does bad input."""

    def forward(self, inputs: dict[str, Tensor], insert: bool = True) -> dict[str, Tensor]:  # type: ignore[override]
        """Return the output of each table that ``inputs`` names. Under TorchScript, each takes only ids."""
        if torch.jit.is_scripting():
            found: dict[str, Tensor] = {}
            for name, table in self.items():
                if name in inputs:
                    found[name] = table(inputs[name])
            return {name: found[name] for name in inputs.keys()}  # noqa: SIM118
        else:  # TorchScript skips only an explicit branch
            return self._by_bank(inputs)

    def _by_bank(self, inputs: Mapping[str, Arguments]) -> dict[str, Tensor]:
        given = checked_inputs(self, inputs)
        groups: dict[object, list[_Call]] = defaultdict(list)
        outputs: dict[str, Tensor] = {}
        for name, arguments in () if _must_call_each() else given.items():
            if _is_ordinary(table := self[name], arguments):
                call = _Call(name, table, *arguments)
                is_closed = call.offsets is not None and table.include_last_offset
                kind = call.offsets is None, is_closed, call.weights is None, table.output_like.dtype
                groups[table.bank, table.form, kind].append(call)
        for calls in groups.values():
            outputs.update(zip([call.name for call in calls], _together(calls), strict=False))
        return {name: outputs[name] if name in outputs else self[name](*given[name]) for name in inputs}


def _must_call_each() -> bool:
    """A trace would take the sizes in a list for constants."""
    return torch.jit.is_tracing() or (not torch.compiler.is_compiling() and has_global_hooks())


def _is_ordinary(table: Any, arguments: Sequence[Any]) -> bool:
    if type(table) not in (FrozenEmbedding, FrozenEmbeddingBag) or has_forward_hooks(table):
        return False
    if not 1 <= len(arguments) <= (3 if table.form.mode else 1):
        return False
    ids, (offsets, weights) = arguments[0], (*arguments[1:], None, None)[:2]
    if not _are_ids(ids) or not table.form.mode:
        return _are_ids(ids)
    has_bags = ids.dim() == 2 if offsets is None else _are_ids(offsets) and ids.dim() == offsets.dim() == 1
    if weights is None or not has_bags:
        return has_bags
    is_real = isinstance(weights, Tensor) and weights.is_floating_point() and not weights.is_nested
    return is_real and table.form.mode == "sum" and weights.shape == ids.shape


def _are_ids(ids: object) -> bool:
    return isinstance(ids, Tensor) and ids.dtype in _ID_DTYPES and not ids.is_nested


def _together(calls: Sequence[_Call]) -> Sequence[Tensor]:
    """Return each call's output, or none if some offsets are bad."""
    _, table, _, offsets, weights = calls[0]
    arrays, form = table.arrays(), table.form
    ids, sizes = _joined([call.ids for call in calls]).long(), [call.ids.numel() for call in calls]
    starts, bounds, faults = numbers_beside([0, *accumulate(sizes)], ids), None, None
    is_closed = offsets is not None and table.include_last_offset
    if form.mode:
        sizes = [(call.ids if call.offsets is None else call.offsets).size(0) for call in calls]
        bounds, faults = _bounds(calls, starts, sizes, is_closed)
        if faults is not None and not is_captured() and faults:
            return ()
        weights = None if weights is None else _joined([call.weights for call in calls])
    numbers = repeated(numbers_beside([call.table.number for call in calls], ids), starts, ids.size(0))
    vectors = look_up(arrays, form, lines_of(arrays, form, numbers, ids, faults), ids, bounds, weights)
    vectors = vectors.to(table.output_like.dtype)
    if is_closed:  # each table's last offset has begun an empty bag
        sizes = [count for size in sizes for count in (size - 1, 1)]
    parts = torch.ops.aten.split_with_sizes_copy(vectors, sizes)  # views could not be changed in place
    if form.mode:
        return parts[:: 1 + is_closed]
    return [
        own if c.ids.dim() == 1 else own.view(*c.ids.shape, form.width)
        for c, own in zip(calls, parts, strict=True)
    ]


def _bounds(
    calls: Sequence[_Call], starts: Tensor, sizes: list[int], is_closed: bool
) -> tuple[Tensor, Tensor | None]:
    """Return where each bag starts among all the ids, and how many faults those offsets have."""
    firsts = numbers_beside([0, *accumulate(sizes)], starts)
    tables = runs_of(firsts, sum(sizes))
    if calls[0].offsets is None:
        places = torch.arange(sum(sizes), device=starts.device) - firsts.gather(0, tables)
        own = places * numbers_beside([call.ids.size(1) for call in calls], starts).gather(0, tables)
        return torch.cat([own + starts.gather(0, tables), starts[-1:]]), None
    bounds = torch.cat([_joined([call.offsets for call in calls]) + starts.gather(0, tables), starts[-1:]])
    faults = (bounds[1:] < bounds[:-1]).sum() + (bounds.gather(0, firsts) != starts).sum()
    if is_closed:
        lasts = (firsts[1:] - 1).clamp(min=0)
        faults = faults + ((bounds.gather(0, lasts) != starts[1:]) | (lasts < firsts[:-1])).sum()
    return bounds, faults


def _joined(tensors: Sequence[Any]) -> Tensor:
    return torch.cat([tensor if tensor.dim() == 1 else tensor.flatten() for tensor in tensors])
