"""Where a serving copy stands in the deltas that it follows, and which delta may come next."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.io.fields import field, integers
from lowprec.kernels.streams import derive

POSITION_KEYS = ("last_delta", "last_digest", "last_shard_deltas", "replaced_logs")
MOST_SHARDS = 2**16

_WAY_BACK = (
    "To get back in step, apply the missing deltas in order, load a checkpoint that was saved with the "
    "log, or apply the first delta of a new DeltaLog."
)


class Mark(NamedTuple):
    """A delta: its log's random name, its number, and a digest of it and of all before it. 0 names no log."""

    log: int = 0
    number: int = 0
    digest: int = 0

    @staticmethod
    def without_digest(log: int, number: int) -> "Mark":
        """Return the mark of a delta in format 1, 2 or 3, whose number never repeats in its log."""
        return Mark(log, number, derive(log, number) % 2**63 if log else 0)


class Link(NamedTuple):
    """A delta's place: its mark, the digests of what it may follow, and which of the ranks' logs it is in."""

    mark: Mark
    follows: Sequence[int]
    shard: int
    shards: int

    @property
    def name(self) -> str:
        return f"delta {self.mark.number}" + f" of shard {self.shard}" * (self.shards > 1)


class Position(NamedTuple):
    """The last delta of each rank's log, and the logs whose place those have taken."""

    marks: tuple[Mark, ...] = ()
    replaced: tuple[int, ...] = ()

    def is_before(self, link: Link) -> bool:
        """Return whether ``link`` is the delta that comes next."""
        digest = self._marks_of(link.shards)[link.shard].digest
        return digest != 0 and digest in link.follows

    def after(self, link: Link, is_whole: bool) -> "Position":
        """Return the position after a delta, or raise. One that ``is_whole`` needs none before it."""
        (log, number, _), marks = link.mark, self._marks_of(link.shards)
        if log in self.replaced:
            raise ValueError(
                f"{link.name} is from a log that a newer one has replaced, and would roll this copy back; "
                "go on with the newer log's deltas"
            )
        own = marks[link.shard]
        if not self.is_before(link):
            if own.log == log:
                raise ValueError(f"{link.name} {_why_not(own.number, number)}. {_WAY_BACK}")
            if not is_whole:
                raise ValueError(
                    f"{link.name} needs the base (delta 0) of its log and the deltas since; this copy has "
                    f"not had them, or has been changed in another way, as by a lookup outside eval mode. "
                    f"{_WAY_BACK}"
                )
        marks[link.shard] = link.mark
        return self.succeeded_by(Position(tuple(marks)))

    def succeeded_by(self, new: "Position") -> "Position":
        """Return ``new``, remembering the logs that it replaces."""
        known = dict.fromkeys([*self.replaced, *new.replaced, *(mark.log for mark in self.marks)])
        current = {0, *(mark.log for mark in new.marks)}
        return Position(new.marks, tuple(log for log in known if log not in current))

    def _marks_of(self, shards: int) -> list[Mark]:
        """If the trainer has resumed on another number of ranks, each new log follows all the old ones."""
        if len(self.marks) == shards:
            return list(self.marks)
        return [Mark(digest=joint_digest([mark.digest for mark in self.marks]))] * shards

    def words(self) -> tuple[int, ...]:
        """Return it as an id index keeps it."""
        flat = (word for mark in self.marks for word in mark)
        return (len(self.marks), *flat, *self.replaced) if self.marks else (0, 0)

    @staticmethod
    def from_words(words: Sequence[int]) -> "Position":
        end = 1 + 3 * words[0]
        marks = tuple(Mark(*words[at : at + 3]) for at in range(1, end, 3))
        return Position(marks, tuple(words[end:]) if marks else ())

    def saved(self) -> dict[str, Tensor]:
        """Return it as a table's saved form has it. Only a copy that follows deltas has the later keys."""
        log, number, digest = self.marks[0] if len(self.marks) == 1 else Mark()
        state = {"last_delta": integers([log, number]), "last_digest": integers(digest)}
        if len(self.marks) > 1:
            state["last_shard_deltas"] = integers(self.marks)
        return state | ({"replaced_logs": integers(self.replaced)} if self.replaced else {})

    @staticmethod
    def from_saved(state: Mapping[str, Tensor]) -> "Position":
        if "last_shard_deltas" in state:
            found = field(state, "last_shard_deltas", torch.int64, None, None)
        else:
            found = field(state, "last_delta", torch.int64, 2)[None]
            if "last_digest" in state:
                found = torch.cat([found, field(state, "last_digest", torch.int64).view(1, 1)], 1)
        if found.shape[1] not in (2, 3) or len(found) > MOST_SHARDS:
            raise ValueError(f"the checkpoint is damaged: its last deltas have shape {tuple(found.shape)}")
        build = Mark if found.shape[1] == 3 else Mark.without_digest
        marks = tuple(build(*words) for words in found[:].tolist())
        replaced = (
            field(state, "replaced_logs", torch.int64, None) if "replaced_logs" in state else integers([])
        )
        return Position(marks, tuple(replaced[:].tolist())) if any(map(any, marks)) else Position()


def joint_digest(digests: Sequence[int]) -> int:
    """Return one digest for those of all the ranks' logs."""
    return sum(digests) % 2**63


def _why_not(last: int, number: int) -> str:
    if number == last + 1:
        return f"follows another delta {last} than this copy's, since the trainer went back to a checkpoint"
    problem = "has been applied already, or another in its place" if number <= last else "skips some"
    return f"{problem}: this copy needs delta {last + 1} next"
