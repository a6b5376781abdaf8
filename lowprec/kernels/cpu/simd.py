"""A 16-lane vector type for Numba, and the pointer primitives that Numba lacks.

Left to itself, LLVM vectorises few of our loops: rows are short, pointers may alias, and the
storage format is only known at run time. Written with explicit vectors, one kernel serves
every format, and LLVM still picks the instructions for the user's processor.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
Lanes: TypeAlias = Any  # a value of the type `Vector`, which exists only inside a kernel

_I32 = ir.IntType(32)
_TWO_WORDS = ir.VectorType(ir.IntType(64), 2)
_LANE_TYPES = {
    types.boolean: ir.IntType(1),
    types.uint8: ir.IntType(8),
    types.uint16: ir.IntType(16),
    types.uint32: _I32,
    types.uint64: ir.IntType(64),
    types.float32: ir.FloatType(),
}


class Vector(types.Type):
    """``LANES`` numbers of one type. Operators act on each lane; a plain number fills them all."""

    def __init__(self, lane: types.Type) -> None:
        self.lane = lane
        self.llvm = ir.VectorType(_LANE_TYPES[lane], LANES)
        super().__init__(name=f"Vector({lane})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic of ``emit(context, builder, signature, *values)``, typed by ``result``."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def marker(*_: object) -> None:
            raise NotImplementedError(f"{emit.__name__} only exists inside kernels")

        def codegen(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
        ) -> ir.Value:
            # Addresses are integers, so LLVM may take an offset of 0 for a null base, and drop the access.
            set.add(builder.function.attributes, "null_pointer_is_valid")
            value = emit(context, builder, signature, *values)
            return context.get_dummy_value() if value is None else value

        type_callable(marker)(lambda _: result)
        lower_builtin(marker, types.VarArg(types.Any))(codegen)
        return marker

    return decorate


def _filled(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, given: types.Type, vector: Vector
) -> ir.Value:
    if isinstance(given, Vector):
        return value
    lane = context.cast(builder, value, given, vector.lane)
    first = builder.insert_element(vector.llvm(None), lane, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))


def _common(*given: types.Type) -> Vector | None:
    vectors = {kind for kind in given if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _define_operator(function: Any, on_integers: str, on_floats: str = "") -> None:
    compares = not on_integers.strip("_").isalpha()

    def typer(a: types.Type, b: types.Type) -> Vector | None:
        vector = _common(a, b)
        return Vector(types.boolean) if vector and compares else vector

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        vector: Any = _common(*signature.args)
        a, b = (_filled(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True))
        floats = vector.lane == types.float32
        if compares:
            return (builder.fcmp_ordered if floats else builder.icmp_unsigned)(on_integers, a, b)
        return getattr(builder, on_floats if floats else on_integers)(a, b)

    type_callable(function)(lambda _: typer)
    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *pair)(codegen)


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.truediv, "udiv", "fdiv")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "lshr")
_define_operator(operator.lt, "<")
_define_operator(operator.gt, ">")


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _below(context: BaseContext, builder: ir.IRBuilder, count: ir.Value, given: types.Type) -> ir.Value:
    counts = _filled(context, builder, count, given, Vector(types.uint32))
    return builder.icmp_signed("<", counts.type(list(range(LANES))), counts)


@primitive(lambda value, lane: Vector(lane.instance_type))
def fill(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, value: ir.Value, _: object
) -> ir.Value:
    """Return ``value`` in every lane."""
    return _filled(context, builder, value, signature.args[0], signature.return_type)


@primitive(lambda: Vector(types.uint64))
def lane_numbers(context: BaseContext, builder: ir.IRBuilder, signature: Signature) -> ir.Value:
    """Return 0, 1, 2 and so on."""
    return signature.return_type.llvm(list(range(LANES)))


@primitive(lambda mask, a, b: _common(a, b))
def where(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    mask: ir.Value,
    a: ir.Value,
    b: ir.Value,
) -> ir.Value:
    """Return ``a`` in the lanes of ``mask`` and ``b`` in the others."""
    vector, (_, a_type, b_type) = signature.return_type, signature.args
    a, b = _filled(context, builder, a, a_type, vector), _filled(context, builder, b, b_type, vector)
    return builder.select(mask, a, b)


@primitive(lambda x, lane: Vector(lane.instance_type))
def view(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value, _: object
) -> ir.Value:
    """Return the same bits as another type."""
    return builder.bitcast(x, signature.return_type.llvm)


@primitive(lambda x, lane: Vector(lane.instance_type))
def convert(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value, _: object
) -> ir.Value:
    """Return the same values, all below 2**31, as another type. Floats are truncated."""
    source, target = signature.args[0].lane, signature.return_type
    if source == types.float32:
        return builder.fptosi(x, target.llvm)
    if target.lane == types.float32:
        return builder.sitofp(x, target.llvm)
    return (builder.zext if target.lane.bitwidth > source.bitwidth else builder.trunc)(x, target.llvm)


@primitive(lambda bits: Vector(types.float32))
def from_half(context: BaseContext, builder: ir.IRBuilder, signature: Signature, bits: ir.Value) -> ir.Value:
    """Return the values of fp16 bit patterns."""
    halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
    return builder.fpext(halves, signature.return_type.llvm)


@primitive(lambda x: Vector(types.uint16))
def to_half(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
    """Return the bit patterns of the nearest fp16 values."""
    halves = builder.fptrunc(x, ir.VectorType(ir.HalfType(), LANES))
    return builder.bitcast(halves, signature.return_type.llvm)


@primitive(lambda x: x)
def sqrt(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
    """Return each lane's square root."""
    return _call(builder, f"llvm.sqrt.v{LANES}f32", x.type, x)


@primitive(lambda a, b, c: a)
def multiply_add(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, a: ir.Value, b: ir.Value, c: ir.Value
) -> ir.Value:
    """Return ``a * b + c``. Whether the product is rounded first depends on the processor."""
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", a.type, a, b, c)


@primitive(lambda x: x)
def rint(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
    """Return the nearest whole numbers, with ties going to even ones."""
    return _call(builder, f"llvm.rint.v{LANES}f32", x.type, x)


@primitive(lambda mask: types.boolean)
def any_lane(context: BaseContext, builder: ir.IRBuilder, signature: Signature, mask: ir.Value) -> ir.Value:
    """Return whether a mask has any lane set, which is expected to be rare."""
    found = cgutils.is_not_null(builder, builder.bitcast(mask, ir.IntType(LANES)))
    return _call(builder, "llvm.expect.i1", found.type, found, found.type(0))


@primitive(lambda x: x.lane)
def first_lane(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
    """Return lane 0 as a number."""
    return builder.extract_element(x, _I32(0))


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return a primitive that combines all the lanes, in the same order on every processor."""

    def reduce(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
        for distance in (8, 4, 2, 1):
            partners = ir.VectorType(_I32, LANES)([lane ^ distance for lane in range(LANES)])
            x = combine(builder, x, builder.shuffle_vector(x, x, partners))
        return builder.extract_element(x, _I32(0))

    return primitive(lambda x: types.float32)(reduce)


total = _reduction(lambda builder, a, b: builder.fadd(a, b))
least = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
greatest = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _shuffle(source: Callable[[int], int]) -> Any:
    """Return a primitive that gives each lane the value of its ``source``."""

    def shuffle(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
        return builder.shuffle_vector(x, x, ir.VectorType(_I32, LANES)(list(map(source, range(LANES)))))

    return primitive(lambda x: x)(shuffle)


doubled = _shuffle(lambda lane: lane // 2)
evens = _shuffle(lambda lane: 2 * lane % LANES)
odds = _shuffle(lambda lane: 2 * lane % LANES + 1)


@primitive(lambda word: Vector(types.uint8))
def spread_bytes(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, word: ir.Value
) -> ir.Value:
    """Return the eight bytes of a word, and then zeros."""
    return builder.bitcast(
        builder.insert_element(_TWO_WORDS(None), word, _I32(0)), signature.return_type.llvm
    )


@primitive(lambda x: types.uint64)
def first_bytes(context: BaseContext, builder: ir.IRBuilder, signature: Signature, x: ir.Value) -> ir.Value:
    """Return the first eight lanes of bytes as a word."""
    return builder.extract_element(builder.bitcast(x, _TWO_WORDS), _I32(0))


@primitive(lambda a, b, half: a)
def interleave(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    a: ir.Value,
    b: ir.Value,
    half: ir.Value,
) -> ir.Value:
    """Return the first (0) or second (1) half of a0, b0, a1, b1 and so on."""
    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    halves = [
        builder.shuffle_vector(a, b, ir.VectorType(_I32, LANES)(order[at : at + LANES])) for at in (0, LANES)
    ]
    return builder.select(cgutils.is_null(builder, half), *halves)


def _mangled(vector: Vector) -> str:
    return f"v{LANES}{'f' if vector.lane == types.float32 else 'i'}{vector.lane.bitwidth}.p0"


@primitive(lambda address, lane, count: Vector(lane.instance_type))
def load(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    _: object,
    count: ir.Value,
) -> ir.Value:
    """Read ``count`` lanes, or all if it is larger. The others are zero and touch no memory."""
    vector = signature.return_type
    pointer = builder.inttoptr(address, vector.llvm.as_pointer())
    result = cgutils.alloca_once(builder, vector.llvm)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=1), result)
        with part:
            rest = (_I32(1), _below(context, builder, count, signature.args[2]), vector.llvm(None))
            builder.store(
                _call(builder, f"llvm.masked.load.{_mangled(vector)}", vector.llvm, pointer, *rest), result
            )
    return builder.load(result)


@primitive(lambda address, x, count: types.none)
def store(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    x: ir.Value,
    count: ir.Value,
) -> None:
    """Write the first ``count`` lanes, or all if it is larger."""
    pointer = builder.inttoptr(address, x.type.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(x, pointer, align=1)
        # One lane must not go through a mask. Given a constant one-lane mask on a vector that was
        # just narrowed, LLVM stores the lane at its old width, over the next element.
        with part, builder.if_else(builder.icmp_signed("==", count, count.type(1))) as (one, several):
            with one:
                lane = builder.extract_element(x, _I32(0))
                builder.store(lane, builder.inttoptr(address, lane.type.as_pointer()))
            with several:
                mask = _below(context, builder, count, signature.args[2])
                name = f"llvm.masked.store.{_mangled(signature.args[1])}"
                _call(builder, name, ir.VoidType(), x, pointer, _I32(1), mask)


@primitive(lambda address, x: types.none)
def stream(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, address: ir.Value, x: ir.Value
) -> None:
    """Write a whole cache line past the caches. Other threads may not see it until ``fence``."""
    write = builder.store(x, builder.inttoptr(address, x.type.as_pointer()), align=64)
    write.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@primitive(lambda: types.none)
def fence(context: BaseContext, builder: ir.IRBuilder, signature: Signature) -> None:
    """Wait for this thread's writes."""
    builder.fence("seq_cst")


@primitive(lambda address: types.none)
def prefetch(context: BaseContext, builder: ir.IRBuilder, signature: Signature, address: ir.Value) -> None:
    """Start loading a cache line. Any address is safe."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


@primitive(lambda address: types.none)
def prefetch_to_write(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, address: ir.Value
) -> None:
    """As ``prefetch``, but take the line from other cores now, and not in a second trip at the write."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(1), _I32(3), _I32(1))


@primitive(lambda element, count: types.CPointer(element.instance_type))
def stack(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, _: object, count: ir.Value
) -> ir.Value:
    """Return scratch space that lasts until the calling function returns."""
    pointer = builder.alloca(context.get_data_type(signature.return_type.dtype), size=count)
    pointer.align = 64
    return pointer


@primitive(lambda pointer: types.int64)
def address_of(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, pointer: ir.Value
) -> ir.Value:
    """Return a pointer as an integer, which is 0 for a tensor given as None."""
    return builder.ptrtoint(pointer, ir.IntType(64))


@primitive(lambda address, element: types.CPointer(element.instance_type))
def pointer_at(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, address: ir.Value, _: object
) -> ir.Value:
    """Return an integer as a pointer."""
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


@primitive(lambda mask: types.int64)
def lane_bits(context: BaseContext, builder: ir.IRBuilder, signature: Signature, mask: ir.Value) -> ir.Value:
    """Return a mask as a number, with lane 0 in its lowest bit."""
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))


@primitive(lambda bits: types.int64)
def lowest_bit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, bits: ir.Value) -> ir.Value:
    """Return the place of the lowest bit that is set."""
    return builder.cttz(bits, ir.IntType(1)(0))


@primitive(lambda bits: types.int64)
def count_bits(context: BaseContext, builder: ir.IRBuilder, signature: Signature, bits: ir.Value) -> ir.Value:
    """Return how many bits are set."""
    return builder.ctpop(bits)


def _element(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    pointer: ir.Value,
    at: ir.Value,
    *values: ir.Value,
) -> list[Any]:
    """Return the address of ``pointer[at]``, and ``values`` in its type."""
    kind, (_, at_type, *given) = signature.args[0].dtype, signature.args
    place = builder.gep(pointer, [context.cast(builder, at, at_type, types.int64)])
    return [place, *(context.cast(builder, *pair, kind) for pair in zip(values, given, strict=True))]


@primitive(lambda pointer, at: pointer.dtype)
def atomic_read(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, *arguments: ir.Value
) -> ir.Value:
    """Return ``pointer[at]``, which other threads may be writing."""
    (place,) = _element(context, builder, signature, *arguments)
    kind = signature.return_type
    return builder.load_atomic(place, "acquire", kind.bitwidth // 8, typ=context.get_data_type(kind))


@primitive(lambda pointer, at, value: pointer.dtype)
def atomic_add(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, *arguments: ir.Value
) -> ir.Value:
    """Add to ``pointer[at]``, and return what it was."""
    operation = "fadd" if isinstance(signature.return_type, types.Float) else "add"
    return builder.atomic_rmw(operation, *_element(context, builder, signature, *arguments), "acq_rel")


@primitive(lambda pointer, at, expected, value: types.boolean)
def atomic_replace(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, *arguments: ir.Value
) -> ir.Value:
    """Set ``pointer[at]`` to ``value`` if it is ``expected``, and return whether it was."""
    outcome = builder.cmpxchg(*_element(context, builder, signature, *arguments), "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)
