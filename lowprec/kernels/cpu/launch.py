"""Running kernels on torch's own threads: one alone, or a program of several over many tables.

A program is a list of stages, and a stage has a part for each table::

    block   | threads | stages | ...  | a stage's parts, done, next item of each span | ...  | shared words |
    part    | function | the table's own words |

The parts last, so a call only copies the block and fills in the shared words. Every thread walks the stages,
claiming ranges of each part's items until none is left. So threads share a large table and take small ones
whole, and each part has the function compiled for its own codec and width. No signal handler runs during a
call, so Python sees all of it or none.

Moving a cache line between cores can cost more than the work on it. So a thread always begins at the same
place, and helps elsewhere only afterwards. If threads outnumber the parts, those are cut into spans for that.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from torch import Tensor

from lowprec.kernels.cpu import compiler, threads
from lowprec.kernels.cpu.simd import address_of, atomic_add, atomic_read, pointer_at

_WORK_PER_CLAIM = 2**15  # below this many elements, waking a second thread costs more than it saves
_CLAIMS_PER_THREAD = 16
_MOST_SPLITS = 16  # spans that a lone part is cut into
_SPINS = 2**14  # a thread that waits longer than this may be keeping the one that it waits for off its core

_THREADS, _ARRIVED, _NUM_STAGES, _SHARED, _YIELD, _THREAD_NUMBER, _FIRST_STAGE = range(7)
_PARTS, _NUM_PARTS, _PART_LENGTH, _DONE, _NEXT = range(5)

_ZERO = array("q", [0])

Size = Callable[..., tuple[int, int]]
_Form = tuple[int | None, ...]  # the constants that a kernel is compiled for


class Kernel:
    """``body(first, last, *arguments)`` does items ``first`` to ``last`` of some work.

    A cost is the time of one item, counted in the time that rounding an element takes. The caller keeps
    alive the tensors whose addresses it gives.
    """

    def __init__(self, body: Callable[..., None], size: Size | None = None) -> None:
        self._name = f"{body.__module__.rpartition('.')[2]}_{body.__name__}"
        self._body, self._size = compiler.inlined(body), size and compiler.inlined(size)
        self._hints = compiler.hints_of(body)
        self._words = compiler.words_of(self._hints[:-1] if size else self._hints)
        self._constants = [(place, word.constant) for place, word in enumerate(self._words) if word.constant]
        self._own = _layout(self._words if size else [])
        self._shared = _layout(compiler.words_of(self._hints[-1:] if size else [int, int, *self._hints]))
        self._variants: dict[_Form, Any] = {}
        self._programs: dict[_Form, Program] = {}

    def __call__(self, items: int, cost: int, *words: Any) -> None:
        """Run a kernel that is no stage."""
        if items:
            if (form := self._form(words)) not in self._programs:
                part = array("q", [self._function(form)])
                self._programs[form] = Program([Stage(part, 1, self._shared)])
            self._programs[form].run(items * cost if items > 1 else 0, items, cost, *words)

    def over(self, tables: Sequence[Sequence[Any]]) -> "Stage":
        """Return the stage that has a part for each table, given that table's own words."""
        parts = array("q")
        for words in tables:
            parts.append(self._function(self._form(words)))
            parts.frombytes(self._own.pack(*words))
        return Stage(parts, len(tables), self._shared)

    def _form(self, words: Sequence[Any]) -> _Form:
        return tuple([constant(words[place]) for place, constant in self._constants])

    def _function(self, form: _Form) -> int:
        if form not in self._variants:
            given = {place: value for (place, _), value in zip(self._constants, form, strict=True)}
            constants = [given.get(place) for place in range(len(self._words))]
            compiled = compiler.compile_variant(self._name, self._body, self._size, self._hints, constants)
            self._variants.setdefault(form, compiled)
        return self._variants[form].address


def stage(size: Size) -> Callable[[Callable[..., None]], Kernel]:
    """Decorate a kernel whose last argument is the record that all the parts of a program share.

    ``size(*arguments)`` returns a part's number of items and their cost. Each thread asks for itself, so
    the answer must not depend on anything that the same stage writes.
    """
    return partial(Kernel, size=size)


class Stage(NamedTuple):
    """A kernel's parts, and the layout of the words that they share."""

    parts: "array[int]"
    num_parts: int
    shared: struct.Struct

    def address_of(self, part: int) -> int:
        """Return where a part is, for a kernel that runs it with :func:`run_part`."""
        return self.parts.buffer_info()[0] + 8 * part * (len(self.parts) // self.num_parts)


class Program:
    """Stages that run in one call, each once all of the one before is done.

    A stage's shared record may be only the start of another's.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages  # the block points into them
        self._shared = max((each.shared for each in stages), key=lambda layout: layout.size)
        words = [1, 0, len(stages), 0, threads.yield_address(), threads.number_address()]
        for parts, count, _ in stages:
            words += [parts.buffer_info()[0], count, len(parts) // max(count, 1), 0]
            words += [0] * max(count, _MOST_SPLITS)
        words[_SHARED] = len(words)
        self._block = array("q", words) + _ZERO * (self._shared.size // 8)

    def run(self, work: int, *shared: Any) -> None:
        """Run every stage. ``work`` is about the cost of all their items, and decides if threads help."""
        block = self._block[:]
        self._shared.pack_into(block, 8 * block[_SHARED], *shared)
        block[_THREADS] = count = team_for(work)
        if count == 1:
            _driver()[0](block.buffer_info()[0])
        else:
            threads.run(_driver()[0], block, count)


def team_for(work: int) -> int:
    """Return how many threads do this much work."""
    return threads.team_size() if work >= 2 * _WORK_PER_CLAIM else 1


@compiler.inlined
def run_part(part: int, first: int, last: int, shared: int) -> int:
    """Inside a kernel, run items of the part at the address ``part``."""
    return _call(pointer_at(part, types.int64)[0], first, last, part + 8, shared)


def packed(tensor: Tensor) -> Tensor:
    """Return an input as a kernel must have it: with its memory holding just its values, in order."""
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def address(tensor: Tensor | None, dtype: torch.dtype | None = None) -> int:
    """Return where a tensor is, checked for a kernel. None is a null pointer."""
    if tensor is None:
        return 0
    if dtype is not None and tensor.dtype is not dtype:
        raise TypeError(f"a CPU kernel needs {dtype} here, got {tensor.dtype}")
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"a CPU kernel needs contiguous CPU tensors, got one on {tensor.device}")
    if not (start := tensor.data_ptr()) and tensor.numel():
        raise ValueError(f"a CPU kernel needs plain tensors with storage, got a {type(tensor).__name__}")
    return start


def words(values: Iterable[int]) -> tuple["array[int]", int]:
    """Return numbers as words that a kernel can read, and their address."""
    own = array("q", values)
    return own, own.buffer_info()[0]


def results(count: int) -> tuple["array[int]", int]:
    """Return ``count`` zeroed words for kernels to report in, and their address."""
    own = _ZERO * count
    return own, own.buffer_info()[0]


def _layout(own: Sequence[compiler.Word]) -> struct.Struct:
    return struct.Struct("".join(word.layout for word in own))


@cache
def _driver() -> tuple[Any, Any]:
    """Return what each thread runs, and the object that owns its code."""
    compiled = compiler.compile_function(_drive, "drive", types.void(types.CPointer(types.int64)))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address), compiled


def _drive(block: Any) -> None:
    team, shared, at = block[_THREADS], address_of(block) + 8 * block[_SHARED], _FIRST_STAGE
    own_place = atomic_add(block, _ARRIVED, 1)
    if team > 1 and block[_THREAD_NUMBER]:  # the order of arrival changes from call to call
        own_place = _call(block[_THREAD_NUMBER], 0, 0, 0, 0) & 0xFFFFFFFF
    for stages_left in range(block[_NUM_STAGES], 0, -1):
        count, total, done = block[at + _NUM_PARTS], 0, 0
        splits = max(min(team, _MOST_SPLITS) // max(count, 1), 1)
        for turn in range(count * splits):
            span = (turn + own_place * count * splits // team) % (count * splits)
            part = block[at + _PARTS] + 8 * (span // splits) * block[at + _PART_LENGTH]
            items = claim = run_part(part, -1, 0, shared)
            if team > 1:
                least = -(-_WORK_PER_CLAIM // max(1, run_part(part, -1, 1, shared)))
                claim = max(least, items // (team * _CLAIMS_PER_THREAD))
            start, stop = -(-items * (span % splits) // splits), -(-items * (span % splits + 1) // splits)
            while start + atomic_read(block, at + _NEXT + span) < stop:
                first = start + atomic_add(block, at + _NEXT + span, claim)
                if first < stop:
                    run_part(part, first, min(first + claim, stop), shared)
                    done += min(claim, stop - first)
            total += stop - start
        atomic_add(block, at + _DONE, done)
        spins = 0
        while stages_left > 1 and atomic_read(block, at + _DONE) < total:
            spins += 1
            if spins > _SPINS and block[_YIELD]:
                _call(block[_YIELD], 0, 0, 0, 0)
        at += _NEXT + max(count, _MOST_SPLITS)


@intrinsic
def _call(_: object, function: Any, first: Any, last: Any, own: Any, shared: Any) -> Any:
    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Any) -> Any:
        word = ir.IntType(64)
        kind = ir.FunctionType(word, [word, word, word.as_pointer(), word.as_pointer()])
        blocks = [builder.inttoptr(block, word.as_pointer()) for block in args[3:]]
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), [*args[1:3], *blocks])

    return types.int64(*[types.int64] * 5), codegen
