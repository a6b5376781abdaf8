"""Running a kernel for many tables in one call, on torch's own threads.

A call is a block of words with a part for each table::

    | threads | length | left | must wait |  function | length | next | items | cost | arguments...  | ...

Every thread walks the block, claiming ranges of each part's items until none is left. So threads
share a large table and take small ones whole, and each part has the function compiled for its
own codec and width. No signal handler runs during a call, so Python sees all of it or none.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import starmap
from operator import add, itemgetter, mul
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from lowprec.kernels.cpu import compiler, threads
from lowprec.kernels.cpu.simd import address_of, atomic_add, atomic_read

_WORK_PER_CLAIM = 2**15  # below this many elements, waking a second thread costs more than it saves
_CLAIMS_PER_THREAD = 16

_THREADS, _END, _LEFT, _MUST_WAIT, _FIRST_PART = range(5)
_FUNCTION, _LENGTH, _NEXT, _ITEMS, _COST, _ARGUMENTS = range(6)

_ZERO = array("q", [0])
_HEADER = struct.Struct("q" * _FIRST_PART)

_items, _cost = itemgetter(0), itemgetter(1)


Parts = tuple[bytes, int, int]  # one kernel's share of a call: its words, its items and their cost


class Kernel:
    """Decorates ``body(first, last, *arguments)``, which does items ``first`` to ``last`` of a part.

    A part is a flat tuple: the number of items, the cost of one in the time that rounding an element
    takes, and the arguments' words. The caller keeps alive the tensors whose addresses it gives.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self._jitted, self._words = body, compiler.inlined(body), compiler.words_of(body)
        self._pack = struct.Struct("q" * _ARGUMENTS + "".join(word.layout for word in self._words)).pack
        self._places = [place for place, word in enumerate(self._words) if word.constant]
        self._form = itemgetter(*(2 + place for place in self._places), slice(0))
        self._heads: dict[tuple[Any, ...], tuple[int, int, int]] = {}
        self._variants: dict[tuple[int | None, ...], Any] = {}

    def __call__(self, parts: Sequence[tuple[Any, ...]]) -> None:
        """Run ``parts`` in one call."""
        _run(*self.parts(parts))

    def parts(self, parts: Sequence[tuple[Any, ...]]) -> Parts:
        """Pack ``parts`` for :func:`run`. The loops are ``map``'s, so a further table costs no Python."""
        try:
            if not parts[1:] and parts:
                (part,) = parts
                return self._pack(*self._heads[self._form(part)], *part), part[0], part[0] * part[1]
            heads = list(map(self._heads.__getitem__, map(self._form, parts)))
        except KeyError as new:
            (form,) = new.args
        else:
            words, items = b"".join(starmap(self._pack, map(add, heads, parts))), list(map(_items, parts))
            return words, sum(items), sum(map(mul, items, map(_cost, parts)))
        self._heads[form] = self._function(form).address, _ARGUMENTS + len(self._words), 0
        return self.parts(parts)

    def _function(self, form: tuple[Any, ...]) -> Any:
        given = dict(zip(self._places, form, strict=False))
        constants = tuple(word.constant and word.constant(given[n]) for n, word in enumerate(self._words))
        return self._variants.get(constants) or self._variants.setdefault(constants, self._compile(constants))

    def _compile(self, constants: tuple[int | None, ...]) -> Any:
        return compiler.compile_variant(self._body, self._jitted, constants)


def run(*kernels: Parts) -> None:
    """Run all the parts of ``kernels`` in one call. They may run in any order, or at once."""
    words, items, work = zip(*kernels, strict=True)
    _run(b"".join(words), sum(items), sum(work))


def _run(words: bytes, items: int, work: int) -> None:
    if not items:
        return
    count = threads.team_size() if items > 1 and work >= 2 * _WORK_PER_CLAIM else 1
    must_wait = count > 1 and not threads.joins()
    block = array("q", _HEADER.pack(count, _FIRST_PART + len(words) // 8, items, must_wait) + words)
    if count == 1:
        _driver()[0](block.buffer_info()[0])
    else:
        threads.run(_driver()[0], block, count)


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


def addresses(tensors: Iterable[Tensor]) -> Iterable[int]:
    """Return where tensors are that are known to suit a kernel."""
    return map(Tensor.data_ptr, tensors)


def results(count: int) -> tuple["array[int]", int]:
    """Return ``count`` zeroed words for kernels to report in, and their address."""
    words = _ZERO * count
    return words, words.buffer_info()[0]


@cache
def _driver() -> tuple[Any, Any]:
    """Return what each thread runs, and the object that owns its code."""
    compiled = compiler.compile_function(_drive, "drive", types.void(types.CPointer(types.int64)))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address), compiled


def _drive(block: Any) -> None:
    team, at, done = block[_THREADS], _FIRST_PART, 0
    while at < block[_END]:
        items, claim = block[at + _ITEMS], block[at + _ITEMS]
        if team > 1:
            claim = max(
                -(-_WORK_PER_CLAIM // max(1, block[at + _COST])), items // (team * _CLAIMS_PER_THREAD)
            )
        while atomic_read(block, at + _NEXT) < items:
            first = atomic_add(block, at + _NEXT, claim)
            if first < items:
                last = min(first + claim, items)
                _call(block[at + _FUNCTION], first, last, address_of(block) + 8 * (at + _ARGUMENTS))
                done += last - first
        at += block[at + _LENGTH]
    if block[_MUST_WAIT]:
        atomic_add(block, _LEFT, -done)
        while atomic_read(block, _LEFT):
            pass


@intrinsic
def _call(_: Any, function: Any, first: Any, last: Any, words: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        kind = ir.FunctionType(ir.VoidType(), [word, word, word.as_pointer()])
        callee = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(callee, [args[1], args[2], builder.inttoptr(args[3], word.as_pointer())])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), codegen
