"""Compiling a kernel to C functions that take their arguments as a block of 8-byte words.

A kernel's annotations give the layout of the block. A ``NamedTuple`` stands for its fields, in
order, and pointers are bare addresses: whoever launches a kernel has checked what they point at.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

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


def words_of(body: Callable[..., None]) -> list[Word]:
    """Return the words that ``body(first, last, *arguments)`` takes after its first two."""
    return [word for hint in _hints(body) for word in _flattened(hint)]


def compile_variant(body: Callable[..., None], jitted: Any, constants: tuple[int | None, ...]) -> Any:
    """Return ``void f(int64 first, int64 last, int64 *words)``, given a constant or None for each word.

    Numba translates the ``jitted`` body once. LLVM then drops every branch on a constant.
    """
    unpack = _unpacker(_hints(body), constants)
    entry = FunctionType(_entry.__code__, {**globals(), "_body": jitted, "_unpack": unpack})
    variant = "_".join(str(constant) for constant in constants if constant is not None)
    name = f"{body.__module__.rpartition('.')[2]}_{body.__name__}_{variant}"
    return compile_function(entry, name, types.void(types.int64, types.int64, types.CPointer(types.int64)))


def compile_function(function: Any, name: str, signature: Any) -> Any:
    """Return a C function, whose ``address`` is good for as long as it lives."""
    # Unlike processors that shared a name would share an index file, and could race for its entries.
    processor = zlib.crc32(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    function.__qualname__ = f"{name}_{source_digest()}_{processor:08x}"
    try:
        return _compile_with_cache(function, signature)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return numba.cfunc(signature, **_OPTIONS)(function)


def _compile_with_cache(function: Any, signature: Any) -> Any:
    compile_it = numba.cfunc(signature, cache=True, **_OPTIONS)
    try:
        return compile_it(function)
    except Exception:  # unpickling a damaged file can raise anything
        FunctionCache(function).flush()
        return compile_it(function)


# Each kernel's copy of `_entry` finds its own pair of these.
_body: Any = None
_unpack: Any = None


def _entry(first: int, last: int, words: Any) -> None:
    _body(first, last, *_unpack(words))


def _hints(body: Callable[..., None]) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(body).parameters.values()][2:]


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


def _unpacker(hints: list[Any], constants: tuple[int | None, ...]) -> Any:
    arguments = types.Tuple([_numba_type(hint) for hint in hints])

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = iter(enumerate(constants))

        def value_of(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [value_of(field) for field in kind])
            place, constant = next(places)
            if constant is not None:
                return context.get_constant(kind, constant)
            word = builder.load(builder.gep(args[0], [context.get_constant(types.intp, place)]))
            if isinstance(kind, types.Float):
                return context.cast(builder, builder.bitcast(word, ir.DoubleType()), types.float64, kind)
            return word if kind == types.int64 else builder.inttoptr(word, context.get_value_type(kind))

        return value_of(arguments)

    return intrinsic(lambda _, words: (arguments(words), codegen))
