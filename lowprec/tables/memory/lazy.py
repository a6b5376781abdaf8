"""Tensors whose rows are fetched as they are asked for, so that saves and loads never hold a second table."""

import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.aten import is_composite, is_mutable
from lowprec.compat.tensors import disabled_torch_function, make_wrapper_subclass, tree_map_only
from lowprec.tables.memory.paging import piece_length, pieces

_aten = torch.ops.aten


class LazyRows(Tensor):
    """A CPU tensor, for reading only. ``fetch(first, end)`` returns a run of its rows.

    A slice, or indexing by a tensor of rows, fetches only those. Any other op fetches them all.
    Either way the result is a plain tensor. This one has no memory, so never give it to a kernel.
    """

    __torch_function__ = disabled_torch_function
    fetch: Callable[[int, int], Tensor]

    def __new__(cls, count: int, like: Tensor, fetch: Callable[[int, int], Tensor]) -> "LazyRows":
        lazy = make_wrapper_subclass(cls, (count, *like.shape[1:]), dtype=like.dtype, device="cpu")
        lazy.fetch = fetch
        return lazy

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if is_composite(op):
            return op.decompose(*args, **(kwargs or {}))
        if isinstance(lazy := args[0], LazyRows):
            match args[1:]:
                case () if op is _aten.detach.default:
                    return LazyRows(len(lazy), lazy, lazy.fetch)
                case ([count, *rest],) if op is _aten.view.default and count == len(lazy) and -1 not in rest:
                    like = _rows_like(lazy, 0).view(0, *rest)
                    return LazyRows(count, like, lambda first, end: lazy.fetch(first, end).view(-1, *rest))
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
    for place, piece in pieces(source, len(target)):
        target[place] = piece
    return target


def streamed(source: Tensor) -> LazyRows:
    """Return ``source``, such that a saved file's pages are let go of as soon as they are read."""

    def fetch(first: int, end: int) -> Tensor:
        return copy_rows_(_rows_like(source, end - first), source[first:end])

    return source if isinstance(source, LazyRows) else LazyRows(len(source), source, fetch)


def picked(source: Tensor, rows: Tensor) -> LazyRows:
    """Return ``source[rows]``."""
    return LazyRows(len(rows), source, lambda first, end: source[rows[first:end].long()])


def spread(source: Tensor, rows: Tensor, filler: float = 0) -> LazyRows:
    """Return a tensor that has ``source`` in the ascending ``rows``, and ``filler`` between them."""

    def fetch(first: int, end: int) -> Tensor:
        start, stop = rows.numpy().searchsorted([first, end]).tolist()
        found, places = _rows_like(source, end - first).fill_(filler), rows[start:stop] - first
        for place, piece in pieces(source[start:stop]):
            found[places[place]] = piece
        return found

    return LazyRows(int(rows[-1]) + 1 if len(rows) else 0, source, fetch)


def joined(parts: Sequence[Tensor], like: Tensor) -> LazyRows:
    """Return ``torch.cat(parts)``. There may be none."""
    starts = list(accumulate(map(len, parts), initial=0))

    def fetch(first: int, end: int) -> Tensor:
        numbers = range(bisect.bisect_right(starts, first) - 1, bisect.bisect_left(starts, end))
        runs = [parts[n][max(0, first - starts[n]) : end - starts[n]] for n in numbers]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    return LazyRows(starts[-1], like, fetch)


def _run(lazy: LazyRows, first: int, end: int) -> Tensor:
    return lazy.fetch(first, end) if first < end else _rows_like(lazy, 0)


def _gathered(lazy: LazyRows, rows: Tensor) -> Tensor:
    """Fetch the runs that ``rows`` fall in, which is quick if they ascend."""
    found, done = _rows_like(lazy, len(rows)), 0
    for size in (rows // piece_length(lazy)).unique_consecutive(return_counts=True)[1].tolist():
        some = rows[done : done + size]
        first, last = map(int, some.aminmax())
        if not 0 <= first <= last < len(lazy):
            raise IndexError(f"rows {first} to {last} are not all among the {len(lazy)} saved")
        torch.index_select(lazy.fetch(first, last + 1), 0, some - first, out=found[done : done + size])
        done += size
    return found


def _rows_like(like: Tensor, count: int) -> Tensor:
    return torch.empty(count, *like.shape[1:], dtype=like.dtype, device="cpu")
