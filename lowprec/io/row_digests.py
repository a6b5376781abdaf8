"""A digest of each row of a tensor, by which a log finds the rows that have changed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lowprec.kernels.idmaps import hashed
from lowprec.kernels.streams import derive
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import piece_length, pieces


def digests_of(by_row: Tensor, is_wanted: Tensor | None = None) -> Tensor:
    """Return the sum of the hashes of each row's 64-bit words, each keyed by its column. Others get 0."""
    digests = torch.zeros(len(by_row if is_wanted is None else is_wanted), dtype=torch.int64, device="cpu")
    for rows, found in pieces(by_row) if is_wanted is None else _chosen_rows(is_wanted, by_row):
        data = found.cpu().contiguous().view(-1).view(torch.uint8).view(len(found), -1)
        words = torch.nn.functional.pad(data, (0, -data.shape[1] % 8)).view(torch.int64)
        columns = hashed(torch.arange(words.shape[1], device="cpu"), derive(1))
        digests[rows] = hashed((words ^ columns).view(-1), 0).view(words.shape).sum(1)
    return digests


def rows_where(is_chosen: Tensor, by_row: Tensor) -> Tensor:
    """Return ``by_row[is_chosen]`` on the CPU, without listing all of those rows at once."""
    count, done = int(is_chosen.count_nonzero()), 0
    check_fits(count * by_row[:1].nbytes, "the delta", "serve a checkpoint")
    chosen = by_row.new_empty(count, *by_row.shape[1:], device="cpu")
    for rows, found in _chosen_rows(is_chosen, by_row):
        chosen[done : done + len(rows)] = found
        done += len(rows)
    return chosen


def _chosen_rows(is_chosen: Tensor, by_row: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the numbers of some chosen rows at a time, and a copy of them."""
    for place, piece in pieces(is_chosen):
        numbers = piece.nonzero().view(-1) + place.start
        for rows in numbers.split(piece_length(by_row)) if len(numbers) else ():
            yield rows, by_row.index_select(0, rows.to(by_row.device))
