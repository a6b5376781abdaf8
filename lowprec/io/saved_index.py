"""An id index as saved tensors, and back."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from lowprec._checks import warn
from lowprec.io.fields import field, integers
from lowprec.io.position import Position
from lowprec.io.saved_table import LISTED_SKETCH, SKETCH, SKETCH_IN_USE, SavedTable
from lowprec.kernels.devices import backend_of
from lowprec.tables.index import prepare_index
from lowprec.tables.index.interface import COUNTERS, IdIndex, IndexContents, Policies
from lowprec.tables.memory import lazy
from lowprec.tables.memory.paging import pieces
from lowprec.tables.policies import eviction
from lowprec.tables.policies.admission import MinCount, for_saved_sketch, sketch_size

_LISTED_COUNTER_BYTES = 9  # its place and its value


def describe(index: IdIndex, rows: int | None = None) -> SavedTable:
    """Return an index on the CPU, as a table with no vectors: of ``rows`` rows, or all ever used."""
    return _described(index.contents().padded(index.extent if rows is None else rows), index.policies)


def describe_meta(capacity: int, policies: Policies) -> SavedTable:
    """Return what ``describe`` would for an empty table, without allocating its index."""
    _, evicts, admits = policies

    def meta(size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device="meta")

    scores = None if evicts is None else meta(capacity, torch.float64)
    times = [] if evicts is None else eviction.start_times(evicts)
    sketch = meta(sketch_size(admits, capacity), torch.uint8) if isinstance(admits, MinCount) else None
    rest = scores, times, sketch, 0, [0] * len(COUNTERS), Position().words()
    return _described(IndexContents(meta(capacity, torch.int64), meta(capacity, torch.bool), *rest), policies)


def with_short_sketch(header: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a header that has only the sketch's counters in use, if that is smaller."""
    header = dict(header)
    if SKETCH in header and _LISTED_COUNTER_BYTES * int(header[SKETCH_IN_USE]) < len(header[SKETCH]):
        sketch = header.pop(SKETCH)
        places = sketch.nonzero().view(-1)
        header |= zip(LISTED_SKETCH, (integers(len(sketch)), places, sketch[places]), strict=True)
    return header


def prepare(
    saved: SavedTable,
    capacity: int,
    policies: Policies,
    device: torch.device,
    used: int | None = None,
    old: IdIndex | None = None,
) -> Callable[[], IdIndex]:
    """Check ids that fit ``capacity``, and return what indexes them, in place of an ``old`` index if given.

    With ``used``, rows past both that many and those saved count as never used.
    """
    header = saved.header
    policies = policies._replace(seed=int(field(header, "seed", torch.int64)))
    ids, occupied = saved.by_row("ids"), lazy.fetched(saved.by_row("occupied"))
    scores, times = (None, []) if policies.eviction is None else _scores(saved, policies.eviction, occupied)
    sketch, in_use = None, 0
    if isinstance(policies.admission, MinCount) and (size := _sketch_size(header)) is not None:
        admits = for_saved_sketch(policies.admission, size, capacity)
        policies = policies._replace(admission=admits)
        if size == sketch_size(admits, capacity):  # one of another size starts empty
            sketch = _sketch(header, size)
            has_count = SKETCH_IN_USE in header  # the saved one may be above the true one
            in_use = int(field(header, SKETCH_IN_USE, torch.int64) if has_count else sketch.count_nonzero())
    if device.type != "cpu" or backend_of(device) != "cpu":  # only the CPU's index takes them in pieces
        ids, scores = lazy.fetched(ids), None if scores is None else lazy.fetched(scores)
    totals = header["counters"].tolist(), Position.from_saved(header).words()
    contents = IndexContents(ids.cpu(), occupied, scores, times, sketch, in_use, *totals)
    extent = capacity if used is None else max(used, saved.extent)
    try:
        return prepare_index(capacity, policies, device, contents, extent, old)
    except ValueError as error:
        raise ValueError(f"the checkpoint is damaged: {error}") from None


def _described(contents: IndexContents, policies: Policies) -> SavedTable:
    header = {"seed": integers(policies.seed), "counters": integers(contents.counters)}
    header |= Position.from_words(contents.last_delta).saved()
    rows = {"ids": contents.ids, "occupied": contents.occupied}
    if contents.scores is not None:
        rows["eviction_scores"], times = eviction.as_saved(policies.eviction, contents.scores, contents.times)
        header["eviction_policy"] = integers(eviction.describe(policies.eviction))
        header["eviction_times"] = torch.tensor(times, dtype=torch.float64, device="cpu")
    if contents.sketch is not None:
        header |= {SKETCH: contents.sketch, SKETCH_IN_USE: integers(contents.sketch_in_use)}
    return SavedTable(header, rows)


def _sketch_size(header: Mapping[str, Tensor]) -> int | None:
    if "admission_size" in header:
        return int(field(header, "admission_size", torch.int64))
    return len(field(header, SKETCH, torch.uint8, None)) if SKETCH in header else None


def _sketch(header: Mapping[str, Tensor], size: int) -> Tensor:
    if "admission_size" not in header:
        return lazy.fetched(field(header, SKETCH, torch.uint8, size)).cpu()
    places = lazy.fetched(field(header, "admission_places", torch.int64, None)).cpu()
    values = lazy.fetched(field(header, "admission_values", torch.uint8, len(places))).cpu()
    if ((places < 0) | (places >= size)).any():
        raise ValueError("the checkpoint is damaged: its admission_places are not all in the sketch")
    return values.new_zeros(size).index_copy_(0, places, values)


def _scores(saved: SavedTable, policy: eviction.Eviction, occupied: Tensor) -> tuple[Tensor, list[float]]:
    """Return the scores of the rows, of which only the ``occupied`` count, and the policy's clocks."""
    header, times = saved.header, eviction.start_times(policy)
    theirs = (
        field(header, "eviction_policy", torch.int64, 2).tolist() if "eviction_policy" in header else None
    )
    if theirs == eviction.describe(policy):
        field(saved.rows, "eviction_scores", torch.float64, len(saved))
        scores = saved.by_row("eviction_scores").cpu()
        times = field(header, "eviction_times", torch.float64, len(times))[:].tolist()
        are_finite = all((own.isfinite() | ~occupied[place]).all() for place, own in pieces(scores))
        if not (are_finite and all(time < math.inf for time in times)):
            raise ValueError("the checkpoint is damaged: an eviction score or time is not finite")
        return scores, times
    if theirs is not None:
        warn(
            f"the checkpoint was saved under another eviction policy than {policy}, "
            "so every id counts as just seen, once"
        )
    now = eviction.tick(policy, times, None, 0, reading=eviction.read_clock(policy)).value
    return occupied.new_full((), now, dtype=torch.float64).expand(len(occupied)), times
