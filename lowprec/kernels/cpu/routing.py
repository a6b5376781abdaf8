"""A counting sort of a batch by rank, in chunks of bags. ``kernels.routing`` says what it returns."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels.cpu.compiler import Constant, Ints, Reals, inlined
from lowprec.kernels.cpu.launch import Kernel, address
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.memory import scratch

_CHUNK = 2**13  # ids
_IDS, _PARTS, _LAST_BAG, _WORDS = range(4)  # what a chunk keeps for each rank
_LINE = 8  # words between two chunks' tallies, so that threads share no cache line


class _Chunks(NamedTuple):
    bounds: Ints  # of their bags
    tallies: Ints
    stride: int
    owners: Ints
    offsets: Ints
    has_offsets: Constant


class _Moved(NamedTuple):
    ids: Ints
    new_ids: Ints
    weights: Reals
    new_weights: Reals
    has_weights: Constant


def route(batch: Batch, owners: Tensor, size: int) -> tuple[Tensor | None, ...]:
    """Return the fields of ``Routes``."""
    ids, offsets, weights, _, bag_starts = batch
    count, cuts = len(ids), len(ids) // max(_CHUNK, 16 * size) + 1
    bounds = np.sort(np.concatenate([bag_starts, np.arange(1, cuts) * bag_starts[-1] // cuts]))
    memory = np.zeros((len(bounds), _WORDS * size + _LINE), np.int64)
    tallies = memory[:, :-_LINE].reshape(len(bounds), size, _WORDS)
    chunks = (
        *(len(bounds) - 1, 4 * count // len(bounds) + 1, bounds.ctypes.data, memory.ctypes.data),
        *(memory.shape[1], address(owners, torch.int64), address(offsets, torch.int64), offsets is not None),
    )
    _count(*chunks)
    by_rank = tallies[:, :, :_LAST_BAG].transpose(1, 0, 2).reshape(-1, 2)
    starts = (by_rank.cumsum(0) - by_rank).reshape(size, len(bounds), 2)
    tallies[:, :, :_LAST_BAG], tallies[:, :, _LAST_BAG] = starts.transpose(1, 0, 2), 0
    counts = np.diff(starts[:, np.searchsorted(bounds, bag_starts)], axis=1).transpose(0, 2, 1)

    new_ids, new_weights = (
        scratch((count,), torch.int64),
        None if weights is None else torch.empty_like(weights),
    )
    bags, ends = ids.new_empty(parts := int(starts[-1, -1, _PARTS])), ids.new_zeros(parts + 1)
    moved = address(ids, torch.int64), address(new_ids), address(weights, torch.float32), address(new_weights)
    _deal(*chunks, *moved, weights is not None, address(bags), address(ends))
    return new_ids, new_weights, bags, ends.diff(), torch.from_numpy(counts)


@Kernel
def _count(first: int, last: int, chunks: _Chunks) -> None:
    tallies = chunks.tallies
    for chunk in range(first, last):
        for bag in range(chunks.bounds[chunk], chunks.bounds[chunk + 1]):
            start, stop = _span(chunks, bag)
            for i in range(start, stop):
                own = chunk * chunks.stride + _WORDS * chunks.owners[i]
                tallies[own + _IDS] += 1
                tallies[own + _PARTS] += tallies[own + _LAST_BAG] != ~bag
                tallies[own + _LAST_BAG] = ~bag


@Kernel
def _deal(first: int, last: int, chunks: _Chunks, moved: _Moved, bags: Ints, ends: Ints) -> None:
    tallies = chunks.tallies
    for chunk in range(first, last):
        for bag in range(chunks.bounds[chunk], chunks.bounds[chunk + 1]):
            start, stop = _span(chunks, bag)
            for i in range(start, stop):
                own, value = chunk * chunks.stride + _WORDS * chunks.owners[i], moved.ids[i]
                place, parts = tallies[own + _IDS], tallies[own + _PARTS] + (tallies[own + _LAST_BAG] != ~bag)
                tallies[own + _IDS], tallies[own + _PARTS], tallies[own + _LAST_BAG] = place + 1, parts, ~bag
                moved.new_ids[place], bags[parts - 1], ends[parts] = value, bag, place + 1
                if moved.has_weights:
                    moved.new_weights[place] = moved.weights[i]


@inlined
def _span(chunks: _Chunks, bag: int) -> tuple[int, int]:
    return (chunks.offsets[bag], chunks.offsets[bag + 1]) if chunks.has_offsets else (bag, bag + 1)
