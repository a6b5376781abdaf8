"""Scoring queries against all of a frozen table's rows, a piece at a time, so that it is never wide."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.search import top_rows
from lowprec.serving import mapping, rows
from lowprec.serving.capture import guarded, is_captured
from lowprec.serving.mapping import Form
from lowprec.tables.retrieval import check_queries, checked_k


def topk(
    arrays: list[Tensor], form: Form, number: int, most_ids: int, queries: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """See ``ZCHEmbedding.topk``. An exported graph searches no more than ``most_ids``."""
    if not torch.jit.is_scripting():
        check_queries(queries, form.width, arrays[1].device)
    flat, shape = queries.reshape(-1, form.width).float(), list(queries.size())
    shape[-1] = k
    line, padding = _line(arrays, form, number, flat), form.padding if len(arrays) == 2 else None
    count = line[3] if padding is None else line[3] - 1
    if is_captured():
        line[3] = guarded(line[3], ((count < k) | (line[3] > most_ids)).sum())
    elif k < 0 or k > int(count):
        raise ValueError(f"k is {k}, but the table has only {int(count)} ids")
    else:
        most_ids = int(line[3])
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
        if not is_captured() and len(arrays) < 6 and padding is None:
            first = int(line[5])
            found = top_rows(arrays[1][first : first + most_ids], form.width, flat, checked_k(k, most_ids))
            return found[0].view(shape), mapping.held(arrays, line, found[1].view(-1))[0].view(shape)
    best = flat.new_zeros([flat.size(0), 0])
    best_places, size = best.long(), max(_piece_length(most_ids, form.width), k)
    for first in range(0, max(most_ids, 1), size):
        places = torch.arange(first, min(first + size, max(most_ids, k)), device=flat.device)
        is_absent = places >= line[3] if padding is None else (places >= line[3]) | (places == padding)
        own = mapping.held(arrays, line, places.masked_fill(is_absent, 0))[1]
        scores = (flat @ rows.read(arrays[1], form.width, form.bits, own).t()).masked_fill(
            is_absent, float("-inf")
        )
        scores, chosen = scores.topk(min(k, places.size(0)))
        best, kept = torch.cat([best, scores], 1).topk(k)
        best_places = torch.cat([best_places, chosen + first], 1).gather(1, kept)
    return best.view(shape), mapping.held(arrays, line, best_places.flatten())[0].view(shape)


def linear(
    arrays: list[Tensor], form: Form, number: int, size: int, input: Tensor, bias: Tensor | None, like: Tensor
) -> Tensor:
    """As ``F.linear``, with a table of ``size`` rows for its weight."""
    line, step = _line(arrays, form, number, input), _piece_length(size, form.width)
    pieces: list[Tensor] = []
    for first in range(0, size, step):
        own = torch.arange(first, min(first + step, size), device=input.device) + line[5]
        vectors = rows.decoded(arrays[1].index_select(0, own), form.width, form.bits).to(like.dtype)
        pieces.append(F.linear(input, vectors, None if bias is None else bias[first : first + step]))
    return torch.cat(pieces, -1)


def _line(arrays: list[Tensor], form: Form, number: int, input: Tensor) -> list[Tensor]:
    anything = input.flatten()[:1].isnan().long()
    return list(mapping.lines_of(arrays, form, anything.new_full([1], number), anything))


def _piece_length(size: int, width: int) -> int:
    """A captured graph has ops for each piece, so it takes at most 64."""
    return max(1048576 // width + 1, (size + 63) // 64 if is_captured() else 0)
