"""Compiling kernels, and running them on torch's own threads.

A kernel is compiled to a C function that takes one block of 8-byte arguments. Every
thread runs that function, claiming ranges of the work until none is left. The threads are those
of torch's OpenMP runtime: a second pool would fight torch's spinning workers for the cores, and
Numba's ``parallel=True`` aborts forked children and triples the time to compile. Several jobs
make one call: each thread goes through all of them, claiming what the others have left.

Kernels receive bare addresses. Dtypes and contiguity are checked here; sizes and indices are
checked by the function that launches each kernel.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeAlias

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from lowprec.kernels.forks import is_forked_child
from lowprec.kernels.rules import Scalars
from lowprec.kernels.tasks import Job

FP32, BF16, FP16 = range(3)
FORMATS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}

# Below this many elements, waking a second thread costs more than it saves.
_ELEMENTS_PER_CLAIM = 2**15
_CLAIMS_PER_THREAD = 16
_HEADER = 3  # words ahead of the arguments: the next unclaimed item, the total, the size of a claim

# Rows this wide get kernels of their own, with their loops unrolled.
_COMMON_WIDTHS = (16, 32, 64, 128, 256)

_OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined = register_jitable(forceinline=True, **_OPTIONS)


class _Argument(NamedTuple):
    """How a Python value reaches a kernel.

    ``encode`` gives the values to pack by ``layout``, then a constant. Unless that is None, the
    kernel is compiled for it: it takes the place of the argument, or of a pair's second half.
    """

    numba_type: Any
    layout: str
    encode: Callable[[Any], tuple[Any, ...]]


def packed(tensor: Tensor) -> Tensor:
    """Return an input as a kernel must have it: with its memory holding just its values, in order."""
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


def _address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"a CPU kernel needs contiguous CPU tensors, got one on {tensor.device}")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise ValueError(f"a CPU kernel needs plain tensors with storage, got a {type(tensor).__name__}")
    return address


def _pointer(element: Any, dtype: torch.dtype) -> _Argument:
    def encode(tensor: Tensor | None) -> tuple[int, None]:
        if tensor is None:
            return 0, None
        if tensor.dtype is not dtype:
            raise TypeError(f"a CPU kernel needs {dtype} here, got {tensor.dtype}")
        return _address(tensor), None

    return _Argument(types.CPointer(element), "q", encode)


def _floats(tensor: Tensor | None) -> tuple[int, int]:
    return (0, FP32) if tensor is None else (_address(tensor), FORMATS[tensor.dtype])


def _width(width: int) -> tuple[int, int | None]:
    return width, width if width in _COMMON_WIDTHS else None


def _several(values: Any) -> tuple[Any, ...]:
    return (*values, None)


_PAIR = types.UniTuple(types.int64, 2)
_SCALARS = types.NamedUniTuple(types.float32, len(Scalars._fields), Scalars)

# What a kernel's parameters may be annotated with, besides int and float. None is a null pointer.
Ints: TypeAlias = Annotated[Any, _pointer(types.int64, torch.int64)]
Reals: TypeAlias = Annotated[Any, _pointer(types.float32, torch.float32)]
Doubles: TypeAlias = Annotated[Any, _pointer(types.float64, torch.float64)]
Floats: TypeAlias = Annotated[Any, _Argument(_PAIR, "q8x", _floats)]  # (address, format)
Key: TypeAlias = Annotated[Any, _Argument(_PAIR, "qq", _several)]  # (Philox key, step)
StepScalars: TypeAlias = Annotated[Any, _Argument(_SCALARS, f"{len(Scalars._fields)}f0q", _several)]
Constant: TypeAlias = Annotated[int, _Argument(types.int64, "8x", lambda n: (int(n),))]
Width: TypeAlias = Annotated[int, _Argument(types.int64, "q", _width)]

_NUMBERS = {
    int: _Argument(types.int64, "q", lambda n: (n, None)),
    float: _Argument(types.float64, "d", lambda x: (x, None)),
}


class Kernel:
    """Decorates ``body(first, last, *arguments)``, which does items ``first`` to ``last`` of a job.

    Numba translates the body once. LLVM then makes a variant for each set of formats and
    constants that is used, with every branch on them gone.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = inlined(body)
        hints = [p.annotation for p in inspect.signature(body).parameters.values()][2:]
        self._arguments = [_NUMBERS.get(hint) or hint.__metadata__[0] for hint in hints]
        self._encoders = [argument.encode for argument in self._arguments]
        self._layout = struct.Struct("q" * _HEADER + "".join(a.layout for a in self._arguments))
        self._block = ctypes.c_int64 * (self._layout.size // 8)
        self._variants: dict[tuple[int | None, ...], tuple[Any, int, Any]] = {}

    def __call__(self, items: int, *arguments: Any, cost: int = 0) -> None:
        """Run a ``job`` now."""
        if job := self.job(items, *arguments, cost=cost):
            run([job])

    def job(self, items: int, *arguments: Any, cost: int = 0, work: int = 0) -> Job | None:
        """Prepare to do ``items`` items of about ``cost`` elements each.

        Without a cost, one thread does them in order, and ``work`` says how long all of that takes.
        """
        if items <= 0:
            return None
        claims = min(items, items * cost // _ELEMENTS_PER_CLAIM)
        threads = 1 if claims < 2 or is_forked_child() else min(claims, torch.get_num_threads())
        claim = items if threads == 1 else -(-items // min(claims, threads * _CLAIMS_PER_THREAD))
        words, constants = [0, items, claim], []
        for encode, value in zip(self._encoders, arguments, strict=True):
            words += encode(value)
            constants.append(words.pop())
        block = self._block.from_buffer_copy(self._layout.pack(*words))
        variant = tuple(constants)
        function, address, _ = self._variants.get(variant) or self._variants.setdefault(
            variant, self._compile(variant)
        )
        return Job(function, address, block, threads, items * cost + work, arguments)

    def _compile(self, constants: tuple[int | None, ...]) -> tuple[Any, int, Any]:
        """Return the C function, its address, and the object that owns its code."""
        unpack = _unpacker([a.numba_type for a in self._arguments], constants)
        entry = FunctionType(_entry.__code__, {**globals(), "_body": self._body, "_unpack": unpack})
        # Numba's cache only watches the entry's own file, so the name carries the rest.
        variant = "_".join(str(constant) for constant in constants if constant is not None)
        entry.__qualname__ = f"{self._body.__name__}_{variant}_{_source_digest()}"
        signature = types.void(types.CPointer(types.int64))
        try:
            compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(entry)
        except (RuntimeError, OSError):  # there is nowhere to write the cache
            compiled = numba.cfunc(signature, **_OPTIONS)(entry)
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address), compiled.address, compiled


def run(jobs: Sequence[Job]) -> None:
    """Run jobs in one call. They may run in any order, or at once."""
    job: Any = jobs[0]
    if len(jobs) > 1:
        work = sum(job.work for job in jobs)
        most_threads = min(work // _ELEMENTS_PER_CLAIM, sum(job.most_threads for job in jobs))
        calls = [word for job in jobs for word in (job.address, ctypes.addressof(job.block))]
        packed_calls = torch.frombuffer(array("q", calls), dtype=torch.int64)
        job = _call_each.job(max(1, most_threads), packed_calls, len(jobs), cost=_ELEMENTS_PER_CLAIM)
    if job.most_threads == 1:
        job.function(job.block)
    else:
        _thread_pool()(job.function, job.block, job.most_threads, 0)


@Kernel
def _call_each(first: int, last: int, calls: Ints, count: int) -> None:
    """An item here stands for a thread: each enters every job, and does what is still unclaimed."""
    for i in range(count):
        _call(calls[2 * i], calls[2 * i + 1])


# Each kernel's copy of `_entry` finds its own pair of these.
_body: Any = None
_unpack: Any = None


def _entry(block: Any) -> None:
    total, claim = block[1], block[2]
    first = _claim(block, claim)
    while first < total:
        _body(first, min(first + claim, total), *_unpack(block))
        first = _claim(block, claim)


@intrinsic
def _claim(_: Any, block: Any, count: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[1], "monotonic")

    return types.int64(block, count), codegen


@intrinsic
def _call(_: Any, function: Any, block: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = ir.IntType(64).as_pointer()
        callee = builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [pointer]).as_pointer())
        builder.call(callee, [builder.inttoptr(args[1], pointer)])
        return context.get_dummy_value()

    return types.void(function, block), codegen


def _unpacker(kinds: list[Any], constants: tuple[int | None, ...]) -> Any:
    arguments = types.Tuple(kinds)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.gep(args[0], [context.get_constant(types.intp, _HEADER)])
        values = builder.load(builder.bitcast(first, context.get_value_type(arguments).as_pointer()))
        for place, (kind, constant) in enumerate(zip(kinds, constants, strict=True)):
            if constant is not None:
                value = context.get_constant(types.int64, constant)
                values = builder.insert_value(values, value, [place, 1] if kind == _PAIR else place)
        return values

    return intrinsic(lambda _, block: (arguments(block), codegen))


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def _thread_pool() -> Callable[[Any, Any, int, int], None]:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):  # this build of torch has no GNU-compatible OpenMP
        return _python_threads
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _python_threads(function: Any, block: Any, threads: int, _flags: int) -> None:
    helpers = [threading.Thread(target=function, args=(block,)) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        function(block)
    finally:
        for helper in helpers:
            helper.join()
