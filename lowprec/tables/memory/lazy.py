"""Tensors whose rows are fetched as they are asked for, so that saves and loads never hold a second table."""

import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.aten import is_composite, is_mutable
from lowprec.integrations.tensors import disabled_torch_function, make_wrapper_subclass, tree_map_only
from lowprec.tables.memory.paging import piece_length, pieces

_aten = torch.ops.aten


class LazyRows(Tensor):
    """A CPU tensor, for reading only. ``fetch(first, end)`` returns a run of its rows.

    A slice, or indexing by a tensor of rows, fetches only those. Any other op fetches them all.
    Either way the result is a plain tensor. This one has no memory, so never give it to a kernel.
    """

    __torch_function__ = disabled_torch_function
    fetch: Callable[[int, int], Tensor]
    read_into: Callable[[int, Tensor], Tensor] | None = None

    def __new__(cls, count: int, like: Tensor, fetch: Callable[[int, int], Tensor]) -> "LazyRows":
        lazy = make_wrapper_subclass(cls, (count, *like.shape[1:]), dtype=like.dtype, device="cpu")
        lazy.fetch = fetch
        return lazy

    @classmethod
    def reading_into(cls, count: int, like: Tensor, read_into: Callable[[int, Tensor], Tensor]) -> "LazyRows":
        """Return one whose ``read_into(first, rows)`` fills and returns a contiguous tensor of rows."""
        lazy = cls(count, like, lambda first, end: read_into(first, _rows_like(like, end - first)))
        lazy.read_into = read_into
        return lazy

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_composite(op):
            return op.decompose(*args, **(kwargs or {}))
        if isinstance(lazy := args[0], LazyRows):
            match args[1:]:
                case () if op is _aten.detach.default:
                    return _reshaped(lazy, lazy.shape[1:])
                case ([count, *rest],) if op is _aten.view.default and count == len(lazy) and -1 not in rest:
                    return _reshaped(lazy, rest)
                case (0, first, end) if op is _aten.slice.Tensor:
                    return _run(lazy, *slice(first, end).indices(len(lazy))[:2])
                case ([Tensor(dtype=torch.int64, ndim=1, is_cpu=True) as rows],) if op is _aten.index.Tensor:
                    return _gathered(lazy, rows)
            if is_mutable(op):
                raise RuntimeError("saved rows cannot be written")
        args, kwargs = tree_map_only(LazyRows, fetched, (args, kwargs or {}))
        return op(*args, **kwargs)


def fetched(tensor: Tensor) -> Tensor:
    """Return a plain tensor with all the rows of one that may be lazy."""
    if not isinstance(tensor, LazyRows):
        return tensor
    return copy_rows_(_rows_like(tensor, len(tensor)), tensor)


def copy_rows_(target: Tensor, source: Tensor) -> Tensor:
    """Fill ``target`` with the first rows of ``source``, a piece at a time, and return it."""
    is_alike = (target.dtype, target.shape[1:]) == (source.dtype, source.shape[1:])
    is_direct = is_alike and type(target) is Tensor and target.is_cpu and target.is_contiguous()
    if is_direct and isinstance(source, LazyRows) and source.read_into is not None:
        source.read_into(0, target.detach()[: len(source)])
        return target
    for place, piece in pieces(source, len(target)):
        target[place] = piece
    return target


def run_of(source: Tensor, first: int, end: int) -> Tensor:
    """Return ``source[first:end]``, without fetching it."""
    if not isinstance(source, LazyRows):
        return source[first:end]
    count, read_into = max(0, min(end, len(source)) - first), source.read_into
    if read_into is not None:
        return LazyRows.reading_into(count, source, lambda start, rows: read_into(first + start, rows))
    return LazyRows(count, source, lambda start, stop: source.fetch(first + start, first + stop))


def picked(source: Tensor, rows: Tensor) -> LazyRows:
    """Return ``source[rows]``."""
    return LazyRows(len(rows), source, lambda first, end: source[rows[first:end].long()].cpu())


def spread(source: Tensor, rows: Tensor, filler: float = 0) -> LazyRows:
    """Return a tensor that has ``source`` in the ascending ``rows``, and ``filler`` between them."""

    def fetch(first: int, end: int) -> Tensor:
        start, stop = torch.searchsorted(rows, rows.new_tensor([first, end])).tolist()
        found = _rows_like(source, end - first).fill_(filler)
        return found.index_copy_(0, rows[start:stop].long() - first, source[start:stop].cpu())

    return LazyRows(int(rows[-1]) + 1 if len(rows) else 0, source, fetch)


def joined(parts: Sequence[Tensor], like: Tensor) -> LazyRows:
    """Return ``torch.cat(parts)``. There may be none."""
    starts = list(accumulate(map(len, parts), initial=0))

    def fetch(first: int, end: int) -> Tensor:
        numbers = range(bisect.bisect_right(starts, first) - 1, bisect.bisect_left(starts, end))
        runs = [parts[n][max(0, first - starts[n]) : end - starts[n]].cpu() for n in numbers]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    return LazyRows(starts[-1], like, fetch)


def _reshaped(lazy: LazyRows, row_shape: Sequence[int]) -> LazyRows:
    like, read_into = _rows_like(lazy, 0).view(0, *row_shape), lazy.read_into
    if read_into is None:
        return LazyRows(len(lazy), like, lambda first, end: lazy.fetch(first, end).view(-1, *row_shape))

    def read_reshaped(first: int, rows: Tensor) -> Tensor:
        read_into(first, rows.view(len(rows), *lazy.shape[1:]))
        return rows

    return LazyRows.reading_into(len(lazy), like, read_reshaped)


def _run(lazy: LazyRows, first: int, end: int) -> Tensor:
    return lazy.fetch(first, end) if first < end else _rows_like(lazy, 0)


def _gathered(lazy: LazyRows, rows: Tensor) -> Tensor:
    """Fetch each run that ``rows`` fall in, once."""
    if (rows[1:] < rows[:-1]).any():
        rows, order = rows.sort()
        return _rows_like(lazy, len(rows)).index_copy_(0, order, _gathered(lazy, rows))
    found, done = _rows_like(lazy, len(rows)), 0
    for size in (rows // piece_length(lazy)).unique_consecutive(return_counts=True)[1].tolist():
        some = rows[done : done + size]
        first, last = int(some[0]), int(some[-1])
        if not 0 <= first <= last < len(lazy):
            raise IndexError(f"rows {first} to {last} are not all among the {len(lazy)} saved")
        torch.index_select(lazy.fetch(first, last + 1), 0, some - first, out=found[done : done + size])
        done += size
    return found


def _rows_like(like: Tensor, count: int) -> Tensor:
    return torch.empty(count, *like.shape[1:], dtype=like.dtype, device="cpu")
