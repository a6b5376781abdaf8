"""Compiling a kernel to C functions that take their arguments as blocks of 8-byte words.

A kernel's annotations give the layout of a block. A ``NamedTuple`` stands for its fields, in order, and
pointers are bare addresses: whoever launches a kernel has checked what they point at.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic, register_jitable

from lowprec.kernels.cpu.simd import address_of, pointer_at
from lowprec.kernels.sources import source_digest

_OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined = register_jitable(forceinline=True, **_OPTIONS)

_COMMON_WIDTHS = (16, 32, 64, 128, 256)  # rows this wide get kernels of their own, with their loops unrolled


class Word(NamedTuple):
    """One argument. If ``constant`` returns a number for its value, the kernel is compiled for that."""

    numba_type: Any
    layout: str = "q"
    constant: Callable[[int], int | None] | None = None


# What a kernel's parameters may be annotated with, besides int and float, which is 32 bits wide.
Ints: TypeAlias = Annotated[Any, Word(types.CPointer(types.int64))]
Ints32: TypeAlias = Annotated[Any, Word(types.CPointer(types.int32))]
Bytes: TypeAlias = Annotated[Any, Word(types.CPointer(types.uint8))]
Reals: TypeAlias = Annotated[Any, Word(types.CPointer(types.float32))]
Doubles: TypeAlias = Annotated[Any, Word(types.CPointer(types.float64))]
Double: TypeAlias = Annotated[float, Word(types.float64, "d")]
Constant: TypeAlias = Annotated[int, Word(types.int64, constant=int)]
Width: TypeAlias = Annotated[int, Word(types.int64, constant=lambda n: n if n in _COMMON_WIDTHS else None)]

_NUMBERS = {int: Word(types.int64), float: Word(types.float32, "d")}


def hints_of(body: Callable[..., None]) -> list[Any]:
    """Return the annotations of the arguments of ``body(first, last, *arguments)``."""
    return [parameter.annotation for parameter in inspect.signature(body).parameters.values()][2:]


def words_of(hints: Sequence[Any]) -> list[Word]:
    """Return the words that arguments with these annotations take."""
    return [word for hint in hints for word in _flattened(hint)]


def compile_variant(
    name: str, body: Any, size: Any, hints: list[Any], constants: Sequence[int | None]
) -> Any:
    """Return ``int64 f(int64 first, int64 last, int64 *own, int64 *shared)``, which runs the jitted ``body``.

    ``constants`` has a number or None for each word of ``own``, and the remaining words are in ``shared``.
    Numba translates the body once, and LLVM then drops every branch on a constant.

    With ``first`` at -1, it returns item ``last`` of ``size(*arguments)``. With no ``size``, ``shared`` holds
    that pair and then all the words.
    """
    template = _entry if size else _entry_without_size
    names = {"_body": body, "_size": size, "_unpack": _unpacker(hints, constants)}
    variant = "_".join(str(constant) for constant in constants if constant is not None)
    words = types.CPointer(types.int64)
    signature = types.int64(types.int64, types.int64, words, words)
    return compile_function(
        FunctionType(template.__code__, globals() | names), f"{name}_{variant}", signature
    )


def compile_function(function: Any, name: str, signature: Signature) -> Any:
    """Return a C function, whose ``address`` is good for as long as it lives."""
    # Unlike processors that shared a name would share an index file, and could race for its entries.
    processor = zlib.crc32(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    function.__qualname__ = f"{name}_{source_digest()}_{processor:08x}"
    try:
        return _compile_with_cache(function, signature)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return numba.cfunc(signature, **_OPTIONS)(function)


def _compile_with_cache(function: Any, signature: Signature) -> Any:
    compile_it = numba.cfunc(signature, cache=True, **_OPTIONS)
    try:
        return compile_it(function)
    except Exception:  # unpickling a damaged file can raise anything
        FunctionCache(function).flush()
        return compile_it(function)


# Each kernel's copy of an entry finds its own values of these.
_body: Any = None
_size: Any = None
_unpack: Any = None


def _entry(first: int, last: int, own: Any, shared: Any) -> int:
    if first < 0:
        items, cost = _size(*_unpack(own, shared))
        return cost if last else items
    _body(first, last, *_unpack(own, shared))
    return 0


def _entry_without_size(first: int, last: int, own: Any, shared: Any) -> int:
    if first < 0:
        return shared[last]
    _body(first, last, *_unpack(pointer_at(address_of(shared) + 16, types.int64), shared))
    return 0


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple)


def _flattened(hint: Any) -> Iterator[Word]:
    if _is_record(hint):
        for field in hint.__annotations__.values():
            yield from _flattened(field)
    else:
        yield _NUMBERS.get(hint) or hint.__metadata__[0]


def _numba_type(hint: Any) -> Any:
    if _is_record(hint):
        return types.BaseTuple.from_types(
            [_numba_type(field) for field in hint.__annotations__.values()], hint
        )
    return next(_flattened(hint)).numba_type


def _unpacker(hints: list[Any], constants: Sequence[int | None]) -> Any:
    arguments = types.Tuple([_numba_type(hint) for hint in hints])

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Any) -> Any:
        places = count()

        def value_of(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [value_of(field) for field in kind])
            block, place = args[0], next(places)
            if place >= len(constants):
                block, place = args[1], place - len(constants)
            elif constants[place] is not None:
                return context.get_constant(kind, constants[place])
            word = builder.load(builder.gep(block, [context.get_constant(types.intp, place)]))
            if isinstance(kind, types.Float):
                return context.cast(builder, builder.bitcast(word, ir.DoubleType()), types.float64, kind)
            return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

        return value_of(arguments)

    return intrinsic(lambda _, own, shared: (arguments(own, shared), codegen))
