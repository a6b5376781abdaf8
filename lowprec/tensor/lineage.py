"""Giving a copy of a tensor noise of its own, without touching that of the original.

An average that is rounded with the noise of its weight jumps whenever the weight has jumped, which is
a bias. So a copy *forks*: its table number becomes a hash of the original's table and step, plus its
place among the copies taken at that step. That place is fixed only at the copy's first write. A
snapshot is never written, so a rank that takes one still agrees with the ranks that do not.

A *twin*, such as a deep copy of a parameter, may be a saved run and not an average. Its first write
decides: in training it keeps the original's noise, and any other write makes it fork.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.compiler import AOT_AUTOGRAD
from lowprec.kernels.streams import SEED, STEP, TABLE
from lowprec.tensor.calls import SHARDING, is_called_by

_PLACES = 2**20
_UNWRITTEN = _PLACES // 2  # where the places start that copies have until their first write

Description = tuple[list[int], list[int], bool]


@dataclass
class _Family:
    """The copies that were taken of one stream at one step."""

    words: list[int]
    original: Callable[[], Tensor | None] = lambda: None  # a weak reference
    taken: int = 0
    written: list[int] = field(default_factory=lambda: [0, 0])  # other copies, and twins


@dataclass
class Notes:
    """What this process knows of a stream. The stream itself is saved and sent, so it carries nothing."""

    family: _Family | None = None  # the latest copies of it
    parent: _Family | None = None  # until its first write, the family in which it is a copy
    words: list[int] | None = None  # what it held on joining that; kernels write without telling us
    is_twin: bool = False
    is_pickled: bool = False
    is_replica: bool = False
    is_restored: bool = False
    first_twin_at: int | None = None  # its step when it was first deep-copied
    saved_at: int | None = None  # its step when it was last put in a state dict
    untrained_until: int = 0  # the step that it has reached by writes outside training


_NOTES: dict[int, Notes] = {}
_PICKLED: "weakref.WeakValueDictionary[tuple[int, ...], _Family]" = weakref.WeakValueDictionary()


def forked(stream: Tensor) -> Tensor:
    """Return the stream for a copy."""
    if _is_traced(stream):
        notes = notes_of(stream)
        notes.family = notes.family or _Family([])
        notes.family.taken += 1
        return torch.cat(
            [stream[:TABLE], (_first_fork(stream) + _UNWRITTEN - notes.family.taken)[None], stream[STEP:]]
        )
    family = _family(stream)
    family.taken += 1
    new = stream.clone()
    new.numpy()[TABLE] = _first_fork(family.words) + _UNWRITTEN + family.taken % _UNWRITTEN
    return _join(new, family, is_twin=False)


def twinned(stream: Tensor) -> Tensor:
    """Return the stream for a twin."""
    if _is_traced(stream):
        return stream.clone()
    notes, step = notes_of(stream), stream.tolist()[STEP]
    if notes.first_twin_at is None:
        notes.first_twin_at = step
    # A model that never trains, but is updated from copies that do, would give each round the same noise.
    if notes.first_twin_at != step and is_untrained(stream):
        return forked(stream)
    return _join(stream.clone(), _family(stream), is_twin=True)


def moved(stream: Tensor) -> Tensor:
    """Return the stream for a tensor that takes the place of another, or of a part of it."""
    new = stream.clone()
    if id(stream) in _NOTES and not _is_traced(stream):
        vars(notes_of(new)).update(vars(notes_of(stream)), family=None)
    return new


def before_write(stream: Tensor, has_gradient: bool) -> None:
    """Fork ``stream`` if it is a copy's, and note whether this write is training."""
    if is_untrained(stream):
        # A shard never has the gradient itself.
        is_training = has_gradient or is_called_by(("torch.optim.optimizer",))
        settle(stream, is_training)
        notes = notes_of(stream)
        notes.parent, notes.untrained_until = None, -1 if is_training else stream.tolist()[STEP] + 1


def before_copy(stream: Tensor, source: Tensor) -> None:
    """Prepare the owner of ``stream`` to take the values of the owner of ``source``.

    Compiled code, and some optimizers, update a copy of a weight and then bring the copy back. The
    weight's step must then move on, or the next copy would round as this one did.
    """
    if stream is source or is_called_by(SHARDING):
        return
    family = _parent(stream)
    is_fork = source[TABLE] - source[TABLE] % _PLACES == _first_fork(family.words if family else stream)
    is_later = (source[SEED] == stream[SEED]) & (source[STEP] > stream[STEP])
    is_ahead = is_later & (is_fork | (source[TABLE] == stream[TABLE]))
    if family is not None and is_later and is_fork:
        settle(stream, may_train=False)
    family = _parent(stream)
    is_alike = family is None and is_untrained(stream) and _is_stranger_alike(stream, source)
    _set(stream, torch.cat([stream[:STEP], torch.where(is_ahead, stream.maximum(source), stream)[STEP:]]))
    if family is not None:
        _join(stream, family, notes_of(stream).is_twin)
    elif is_alike:
        make_twin(stream, _family(source))


def settle(stream: Tensor, may_train: bool) -> None:
    """Fork an unwritten copy, unless it is a twin that ``may_train``."""
    if (family := _parent(stream)) is None:
        return
    notes, original = notes_of(stream), family.original()
    # A pickle is a saved run, unless the tensor that it came from is here too, and training.
    is_saved_run = notes.is_pickled and (original is None or is_untrained(original))
    if not (notes.is_twin and (may_train or is_saved_run)):
        place = (2 * family.written[notes.is_twin] + notes.is_twin) % _UNWRITTEN
        stream.numpy()[TABLE], notes.parent = _first_fork(family.words) + place, None
        family.written[notes.is_twin] += 1


def settle_all(streams: Sequence[Tensor], may_train: Sequence[bool]) -> None:
    """Settle the streams of one model. A twin is no saved run if its original is among them."""
    keys = [tuple(stream.tolist()[:STEP]) for stream in streams]
    counts = Counter(keys)
    for stream, key, trains in zip(streams, keys, may_train, strict=True):
        settle(stream, trains and counts[key] == 1)


def make_twin(stream: Tensor, family: _Family | None = None) -> None:
    """Treat the owner of ``stream`` as a twin, since another tensor may have the very same noise."""
    if not notes_of(stream).is_replica:
        _join(stream, family or _Family(stream.tolist()), is_twin=True)


def is_untrained(stream: Tensor) -> bool:
    """Return whether the owner of ``stream`` has taken no training step since it was made or copied."""
    return not _is_traced(stream) and stream.tolist()[STEP] <= notes_of(stream).untrained_until


def restore(stream: Tensor, words: Tensor) -> None:
    """Have ``stream`` go on from ``words`` exactly, whatever it was copied from."""
    _set(stream, words)
    notes = notes_of(stream)
    notes.parent, notes.is_restored = None, True


def replicate(stream: Tensor, words: list[int]) -> None:
    """Have ``stream`` go on from ``words``, and forget all that other ranks may not know of theirs."""
    stream.numpy()[:] = words
    vars(notes_of(stream)).update(vars(Notes(is_replica=True, untrained_until=words[STEP])))


def describe(stream: Tensor, requires_grad: bool) -> Description | None:
    """Return what a pickle must hold besides ``stream``: nothing, unless it is an unwritten copy's."""
    if (family := _parent(stream)) is not None:
        return family.words, family.written.copy(), notes_of(stream).is_twin
    if requires_grad and not _is_traced(stream) and not stream.is_shared():
        _PICKLED[tuple(stream.tolist())] = _family(stream)
    return None


def unpickled(stream: Tensor, description: Description | None) -> None:
    """Undo :func:`describe`. In another process than the one that pickled it, a tensor just goes on."""
    if _is_traced(stream) or id(stream) in _NOTES:
        return
    if description is not None:
        words, written, is_twin = description
        _join(stream, _Family(words, written=written), is_twin)
    elif (family := _PICKLED.get(tuple(stream.tolist()))) is not None:
        original = family.original()
        if original is not None and original.tolist() == family.words:  # or it has left this behind
            notes_of(_join(stream, family, is_twin=True)).is_pickled = True


def _parent(stream: Tensor) -> _Family | None:
    notes = _NOTES.get(id(stream))
    if notes is None or notes.parent is None or notes.words != stream.tolist():
        return None
    return notes.parent


def _family(stream: Tensor) -> _Family:
    """Return the family that a copy of ``stream`` joins. Copies of an unwritten copy are its siblings."""
    if (family := _parent(stream)) is not None:
        return family
    notes, words = notes_of(stream), stream.tolist()
    if notes.family is None or notes.family.words != words:
        notes.family = _Family(words, weakref.ref(stream))
    return notes.family


def _join(stream: Tensor, family: _Family, is_twin: bool) -> Tensor:
    notes = notes_of(stream)
    notes.parent, notes.words, notes.is_twin = family, stream.tolist(), is_twin
    notes.untrained_until = notes.words[STEP]
    return stream


def _is_stranger_alike(stream: Tensor, source: Tensor) -> bool:
    """Return whether ``source`` has the same key and is no copy of ``stream``, as in a model built twice."""
    if _is_traced(source) or is_called_by((AOT_AUTOGRAD,)):
        return False
    family = _family(source)
    return family.words[:STEP] == stream.tolist()[:STEP] and family.original() is not stream


def _first_fork(words: Any) -> Any:
    """Return the table number of the copy in place 0. It is negative, unlike those that a config gives.

    ``words`` is a stream or a list. Compiled code does this too, so nothing may overflow. Philox's key
    is a proper hash of the number, so it is enough that numbers differ.
    """
    number = 0
    for prime, factor in ((2**22 - 3, 2_654_435), (2**21 - 9, 1_296_071)):
        number = number * prime + (words[TABLE] % prime * factor + words[STEP] % prime) % prime
    return (-1 - number) * _PLACES


def _set(stream: Tensor, words: Tensor) -> None:
    if _is_traced(stream):
        stream.copy_(words)
    else:  # torch would refuse, were the stream made under inference_mode
        stream.numpy()[:] = words.tolist()


def _is_traced(stream: Tensor) -> bool:
    return type(stream) is not Tensor


def notes_of(stream: Tensor) -> Notes:
    """Return the notes on ``stream``, which last as long as it does."""
    if id(stream) not in _NOTES:
        _NOTES[id(stream)] = Notes()
        weakref.finalize(stream, _NOTES.pop, id(stream), None)
    return _NOTES[id(stream)]
