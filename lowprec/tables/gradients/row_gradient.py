"""The stand-in that keeps a table's gradient unbuilt in ``.grad``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeGuard

import torch
from torch import Tensor

from lowprec._checks import warn
from lowprec.integrations.aten import (
    Op,
    aten_op,
    foreach_method,
    is_composite,
    is_mutable,
    map_tensors,
    tensors_in,
    written_tensors,
)
from lowprec.integrations.compiler import never_compile_alone
from lowprec.integrations.tensors import (
    disabled_torch_function,
    make_wrapper_subclass,
    no_subclass_functions,
    sparse_indices,
    sparse_values,
)
from lowprec.kernels import ops
from lowprec.kernels.descriptors import Entries
from lowprec.kernels.devices import backend_of
from lowprec.kernels.groups import Gradients, cpu_record_of, fill_rows_
from lowprec.tables.checks import names_padding
from lowprec.tables.gradients.entries import as_dense, as_sparse, is_among, joined, summed
from lowprec.tables.gradients.origin import Origin, combined, keep, of_sum, origin_of, stamp_

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

aten = torch.ops.aten

_DETACH, _NORM = aten.detach.default, aten.linalg_vector_norm.default


class GradientParts:
    """Shared by a gradient and its aliases. Entries are replaced, never changed in place.

    Until someone needs its entries, it only points at table ``number``'s share of a lookup's ``gradients``.
    That of a ZCH table has an ``origin``. ``store`` is a weak reference to the table's ``RowStore``.
    """

    __slots__ = ("_parts", "dense", "gradients", "is_summed", "number", "origin", "store")

    def __init__(
        self, gradients: Gradients | None, number: int, origin: Origin | None, store: Callable[[], Any]
    ) -> None:
        self.gradients, self.number, self.origin, self.store = gradients, number, origin, store
        self._parts: list[Entries] = []
        self.dense: Tensor | None = None
        self.is_summed = False

    def table(self) -> Any:
        """Return the ZCH table that it is a gradient of, or None."""
        return None if (store := self.store()) is None else store.table()

    @property
    def spread(self) -> Any:
        """Its ``gradients``, if the CPU's kernels can measure, scale and step them in place."""
        return self.gradients if hasattr(self.gradients, "records") else None

    @property
    def parts(self) -> list[Entries]:
        """The gradients that it holds side by side, yet to be added up."""
        if (spread := self.spread) is not None and (factor := spread.factor(self.number)) != 1:
            rows, values, *_ = summed(spread[self.number], spread.heights[self.number])
            self.parts, self.is_summed = [Entries(rows, values * factor)], True
        elif self.gradients is not None:
            self.parts = [self.gradients[self.number]]
        return self._parts

    @parts.setter
    def parts(self, parts: list[Entries]) -> None:
        self._parts, self.gradients, self.is_summed = parts, None, False

    def with_parts(self, parts: list[Entries]) -> "GradientParts":
        """Return the contents of a gradient that is computed from this one."""
        contents = GradientParts(None, 0, self.origin, self.store)
        contents.parts = parts
        return contents


def row_gradient(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, contents: GradientParts
) -> "RowGradient":
    """Return a gradient of a table of ``shape``."""
    gradient = make_wrapper_subclass(RowGradient, shape, dtype=dtype, device=device)
    gradient._contents = contents
    return gradient


class RowGradient(Tensor):
    """What a table's ``.grad`` holds: a dense gradient that is not built until something needs every row.

    Being a real gradient, it is cleared by any ``zero_grad``, accumulates, and is seen by hooks,
    clipping and GradScaler. Those work on its rows. Any other op gets the dense values.
    """

    _contents: GradientParts
    __torch_function__ = disabled_torch_function

    @property
    def data(self) -> Tensor:
        """An alias. Assigning to it replaces the gradient."""
        return _like(self, self._contents)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(f"a gradient's data must keep its shape, {tuple(self.shape)}")
        if _is_unbuilt(value):
            self._contents = value._contents
        else:
            _warn_of_dense_step(self, "assigning to .data")
            self._contents = self._contents.with_parts([])
            self._contents.dense = value.to_dense()
            self._contents.origin = origin_of(value) or self._contents.origin
        if (value.dtype, value.device) != (self.dtype, self.device):  # its module has been cast or moved
            twin = row_gradient(value.shape, value.dtype, value.device, self._contents)
            Tensor.data.__set__(self, twin)  # type: ignore[attr-defined]

    @property
    def is_built(self) -> bool:
        """Whether an op that needed every row has made it an ordinary dense gradient."""
        return self._contents.dense is not None

    @property
    def unbuilt_origin(self) -> Origin | None:
        """See ``origin_of``."""
        return self._contents.origin

    @property
    def num_parts(self) -> int:
        """How many gradients it holds side by side, yet to be added up."""
        return len(self._contents.parts)

    def entries(self) -> Entries | None:
        """Return all that the gradient holds, unless it has been built."""
        contents = self._contents
        if parts := contents.parts:
            return joined(parts) if parts[1:] else parts[0]
        rows = torch.empty(0, dtype=torch.int64, device=self.device)
        return (
            Entries(rows, rows.new_empty((0, self.shape[1]), dtype=torch.float32))
            if contents.dense is None
            else None
        )

    def record(self, kept: list[Any]) -> int | None:
        """Return the address of what a step on the CPU reads, if it can, and add its owner to ``kept``.

        Rows that have gone to other ids are left out.
        """
        contents = self._contents
        if contents.dense is not None:
            return None
        origin, table = contents.origin, contents.table()
        if origin is not None and table is not None and table.stamps.latest[0] > origin.oldest:
            mend_(self, table)
        if records := getattr(gradients := contents.gradients, "records", None):
            kept.append(gradients)
            return records[contents.number]
        if (entries := self.entries()) is None or (record := cpu_record_of(entries)) is None:
            return None
        kept.append(record)
        return record.address

    def built(self) -> Tensor:
        """Return the values as a plain tensor that does not carry their origin."""
        entries, dense = self.entries(), self._contents.dense
        return as_dense(entries, self.shape, self.dtype) if entries else dense  # type: ignore[return-value]

    def to_dense(self, *_: object, **__: object) -> Tensor:
        """Return the values as a plain tensor."""
        return _stamped(self.built().detach(), [self])

    def to_sparse(self, *_: object, **__: object) -> Tensor:
        """Return the rows as a sparse tensor."""
        entries = self.entries()
        return _stamped(
            as_sparse(entries, self.shape, self.dtype) if entries else self.built().to_sparse(1), [self]
        )

    def tolist(self) -> Any:
        """Return the values as nested lists."""
        return self.to_dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return the values as an array. Under ``sparse_step=True`` it is a read-only copy."""
        if self.is_built or not _takes_sparse_steps(self):
            return self._in_memory("numpy").numpy(force=force)
        array = self.to_dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def untyped_storage(self) -> torch.UntypedStorage:
        """Return the memory of the values, which are built for it."""
        return self._in_memory("untyped_storage").untyped_storage()

    def data_ptr(self) -> int:
        """Return the address of the values, which are built for native code to read and write."""
        return self._in_memory("data_ptr").data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self._in_memory("DLPack").__dlpack__(**options)

    def __getitem__(self, index: Any) -> Tensor:
        if self._is_padding(index):
            return torch.zeros(self.shape[1], dtype=self.dtype, device=self.device)
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self._is_padding(index):
            super().__setitem__(index, value)

    def _is_padding(self, index: object) -> bool:
        return (table := self._contents.table()) is not None and names_padding(
            index, table.options.padding_idx
        )

    def share_memory_(self) -> "RowGradient":
        """Do nothing. A module shares its gradients with its weights, but no other process is sent them."""
        return self

    def _in_memory(self, cause: str) -> Tensor:
        if not self.is_built:
            _build(self, cause)
        return self.built()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"RowGradient({self.to_dense() if self.is_built else self.to_sparse()!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _DETACH:  # autograd does this to each gradient that it stores
            return _like(args[0], args[0]._contents)
        kwargs = kwargs or {}
        result = _BY_ROWS[func](func, *args, **kwargs) if func in _BY_ROWS else NotImplemented
        if result is not NotImplemented:
            return result
        if is_composite(func):
            return func.decompose(*args, **kwargs)
        # A view may be written through, and the schemas of collectives do not say what they write.
        may_write_any = func.is_view or "c10d" in func.namespace
        for tensor in tensors_in(args) if may_write_any else written_tensors(func, args, kwargs):
            if _is_unbuilt(tensor):
                _build(tensor, func)
        plain_args, plain_kwargs = map_tensors(RowGradient, RowGradient.built, (args, kwargs))
        with no_subclass_functions():
            result = func(*plain_args, **plain_kwargs)
        given = tensors_in((args, kwargs))
        if not is_mutable(func):
            return map_tensors(Tensor, lambda each: _stamped(each, given) if each.dim() else each, result)
        for target in written_tensors(func, args, kwargs):
            _stamped(target, given, is_new=False)
        return args[0] if result is plain_args[0] else result


never_compile_alone(RowGradient.__torch_dispatch__)


def with_moved_rows(gradient: RowGradient, height: int, move: Callable[[Tensor], Tensor]) -> RowGradient:
    """Return an unbuilt gradient for a table of another height. ``move`` gives each row's new place."""
    parts = [
        part._replace(rows=part.rows.where(part.rows < 0, move(part.rows)))
        for part in gradient._contents.parts
    ]
    parts = [part._replace(rows=part.rows.masked_fill(part.rows >= height, -1)) for part in parts]
    shape = torch.Size([height, gradient.shape[1]])
    return row_gradient(shape, gradient.dtype, gradient.device, gradient._contents.with_parts(parts))


def set_origin_(gradient: Tensor, origin: Origin) -> None:
    """Have a gradient of any form carry ``origin``."""
    if isinstance(gradient, RowGradient):
        gradient._contents.origin = origin
    else:
        stamp_(gradient, origin)


def mend_(gradient: Tensor, table: "MappedTable") -> Origin | None:
    """Drop what a gradient has for rows of ``table`` that have gone to other ids, and return its new origin.

    Raise if it has been added up from before and after such a change, since the two cannot be parted.
    """
    if (origin := origin_of(gradient)) is None or table is None:
        return origin
    mended = Origin.now(origin.renewed(0).guard, origin.lookups)
    if mended.guard is None and table.may_have_changed_hands(origin.oldest):
        stamps, extent = table.stamps, table.extent
        with no_subclass_functions():
            if origin.oldest < origin.newest:
                _check_has_nothing_for(gradient, stamps.rows_after(origin.oldest, extent, origin.newest))
            if _is_unbuilt(gradient):
                _mask_(gradient, lambda rows: stamps.are_after(rows, origin.oldest))
            else:
                drop_rows_(gradient, stamps.rows_after(origin.oldest, extent).to(gradient.device))
    set_origin_(gradient, mended)
    return mended


@torch.no_grad()
def drop_rows_(tensor: Tensor, rows: Tensor) -> None:
    """Zero ``rows`` of a gradient, or of a sparse buffer. A row of -1 is none."""
    if _is_unbuilt(tensor):
        _mask_(tensor, lambda own: is_among(own, rows))
        return
    if not tensor.is_sparse:
        fill_rows_((tensor.built() if isinstance(tensor, RowGradient) else tensor).detach(), rows, 0)
        return
    indices, values = sparse_indices(tensor), sparse_values(tensor)
    is_dropped = is_among(indices[0], rows)
    if backend_of(tensor.device) == "cpu":
        indices, values = indices[:, ~is_dropped], values[~is_dropped]
    else:  # to leave them out, the host would have to count them
        values = values.masked_fill(is_dropped.view(-1, *[1] * (values.dim() - 1)), 0)
    tensor.copy_(
        torch.sparse_coo_tensor(indices, values, tensor.shape, device=tensor.device, check_invariants=False)
    )


def _mask_(gradient: RowGradient, is_dropped: Callable[[Tensor], Tensor]) -> None:
    contents = gradient._contents
    contents.parts = [
        part._replace(rows=part.rows.masked_fill(is_dropped(part.rows), -1)) for part in contents.parts
    ]


def _check_has_nothing_for(gradient: Tensor, rows: Tensor) -> None:
    rows = rows[rows >= 0].to(gradient.device)
    if len(rows) and gradient.index_select(0, rows).to_dense().any():
        raise RuntimeError(
            "this gradient of a ZCH table was added up from before and after some of its rows went to other "
            "ids, so it would train an id with another's gradient; combine only gradients of the same step"
        )


def _like(gradient: RowGradient, contents: GradientParts) -> RowGradient:
    return row_gradient(gradient.shape, gradient.dtype, gradient.device, contents)


def _stamped(result: Tensor, sources: list[Tensor], is_new: bool = True) -> Tensor:
    """Return ``result`` with the origin of the gradients that it has been computed from."""
    if origins := [origin for source in sources if (origin := origin_of(source))]:
        if is_new or isinstance(result, RowGradient) or origin_of(result):
            set_origin_(result, combined(origins))
        else:
            keep(combined(origins), result)
    return result


def _is_unbuilt(value: Any) -> TypeGuard[RowGradient]:
    return isinstance(value, RowGradient) and not value.is_built


def _takes_sparse_steps(gradient: RowGradient) -> bool:
    return (store := gradient._contents.store()) is not None and store.stepper() is not None


def _warn_of_dense_step(gradient: RowGradient, cause: object) -> None:
    if _takes_sparse_steps(gradient):
        warn(
            f"{cause} needs the whole of a gradient that sparse_step=True keeps as rows, so it is built and "
            "this step is dense. To read it without that, use grad.to_sparse() or grad.to_dense()."
        )


def _build(gradient: RowGradient, func: Any) -> None:
    _warn_of_dense_step(gradient, func)
    gradient._contents.dense, gradient._contents.parts = gradient.built(), []


def _summed(gradient: RowGradient) -> Entries:
    contents = gradient._contents
    if not contents.is_summed and (entries := gradient.entries()):
        contents.parts, contents.is_summed = [summed(entries, len(gradient))], True
    return contents.parts[0]


def _derived(gradient: RowGradient, parts: list[Entries]) -> RowGradient:
    return _like(gradient, gradient._contents.with_parts(parts))


def _share(func: Op, gradient: RowGradient) -> RowGradient:
    return _like(gradient, gradient._contents)


def _clone(func: Op, gradient: RowGradient, **_: object) -> Any:
    return _derived(gradient, gradient._contents.parts) if _is_unbuilt(gradient) else NotImplemented


def _zero(func: Op, gradient: RowGradient) -> RowGradient:
    contents = gradient._contents
    contents.parts, contents.dense, contents.origin = [], None, None
    return gradient


def _add(func: Op, target: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    """Accumulate. As with torch's sparse gradients, the sum is dense once either term is."""
    if (
        alpha != 1
        or not isinstance(other, Tensor)
        or (other.shape, other.dtype) != (target.shape, target.dtype)
    ):
        return NotImplemented
    if func is aten.add.Tensor:
        first, second = (target, other) if _is_unbuilt(other) else (other, target)
        return _add(aten.add_.Tensor, first.clone(), second) if _is_unbuilt(second) else NotImplemented
    table = next(each._contents.table() for each in (target, other) if isinstance(each, RowGradient))
    origins = [origin for each in (target, other) if (origin := mend_(each, table))]
    with no_subclass_functions():
        if not _is_unbuilt(target):
            if not _is_unbuilt(other):
                return NotImplemented
            return _stamped(_add_rows_(target, other), [target, other], is_new=False)
        contents = target._contents
        if _is_unbuilt(other):
            contents.parts = contents.parts + other._contents.parts
        elif other.is_sparse and other.sparse_dim() == 1:
            added = Entries(sparse_indices(other)[0].clone(), sparse_values(other).clone())
            contents.parts = [*contents.parts, added]
        else:
            contents.dense, contents.parts = target.built().add_(other), []
            if (store := contents.store()) is not None:
                store.has_dense_terms = True
    contents.origin = of_sum(origins)
    return target


def _add_rows_(target: Tensor, gradient: RowGradient) -> Tensor:
    contents = gradient._contents
    if contents.spread is None or torch.is_grad_enabled() or cpu_record_of(target) is None:
        return target.add_(gradient.to_sparse())
    contents.spread.add_to_(target, contents.number)
    return target


def _map_values(func: Op, gradient: Tensor, *args: Any) -> Any:
    """Scale or clamp, where that would leave the untouched rows at zero."""
    if not _is_unbuilt(gradient) or any(isinstance(arg, Tensor) and arg.dim() for arg in args):
        return NotImplemented
    if func.overloadpacket in _CLAMPS and func(torch.zeros(1, device="cpu"), *args).item() != 0:
        return NotImplemented
    if func is aten.mul_.Tensor and _scale_(gradient, args[0]):
        return gradient
    rows, values, *_ = _summed(gradient)
    result = gradient if is_mutable(func) else _derived(gradient, [])
    result._contents.parts, result._contents.is_summed = [Entries(rows, func(values.clone(), *args))], True
    return result


def _scale_(gradient: RowGradient, factor: Any) -> bool:
    """Leave ``factor`` in the gradient's record, for the step to apply. Return whether that could be done."""
    contents = gradient._contents
    if (spread := contents.spread) is None or spread.factor(contents.number) != 1:
        return False
    spread.set_factor(contents.number, float(factor))
    return True


def _norm(
    func: Op, gradient: RowGradient, order: Any = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    if not _is_unbuilt(gradient) or dim is not None or order < 0:
        return NotImplemented
    contents, dtype = gradient._contents, kwargs.get("dtype") or gradient.dtype
    spread = contents.spread if order == 2 and not keepdim else None
    if spread is not None and (known := ops.load("cpu").norm_of(spread, contents.number)) is not None:
        return torch.scalar_tensor(known, dtype=dtype, device="cpu")
    values = _summed(gradient).values
    norm = func(values if len(values) else values.new_zeros(1, 1), order, dim, keepdim, **kwargs)
    return norm.to(dtype)


def _norms(func: Op, gradients: list[Tensor], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    others = [each for each in gradients if not isinstance(each, RowGradient)]
    their_norms = iter(func(others, order, dtype) if others else ())

    def norm_of(gradient: RowGradient) -> Tensor:
        norm = _norm(_NORM, gradient, order, dtype=dtype)  # to dispatch each would cost more than its norm
        return _NORM(gradient, order, dtype=dtype) if norm is NotImplemented else norm

    return [norm_of(each) if isinstance(each, RowGradient) else next(their_norms) for each in gradients]


def _map_each(func: Op, gradients: list[Tensor], argument: Any) -> None:
    if others := [each for each in gradients if not isinstance(each, RowGradient)]:
        func(others, argument)
    name = str(foreach_method(func))
    for gradient in gradients:
        if isinstance(gradient, RowGradient) and not (name == "mul_" and _scale_(gradient, argument)):
            getattr(gradient, name)(argument)


def _zero_each(func: Op, gradients: list[Tensor]) -> None:
    for gradient in gradients:
        gradient.zero_()


def _unscale(func: Op, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    def values(gradient: Tensor) -> Tensor:
        if not _is_unbuilt(gradient):
            return gradient.built() if isinstance(gradient, RowGradient) else gradient
        own = _summed(gradient)
        gradient._contents.parts, gradient._contents.is_summed = [Entries(own.rows, own.values.clone())], True
        return gradient._contents.parts[0].values

    for gradient in gradients:
        func([values(gradient)], found_inf, inverse_scale)


_CLAMPS = (aten.clamp_, aten.clamp_min_, aten.clamp_max_)
_BY_ROWS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _share,
    aten.clone.default: _clone,
    aten.zero_.default: _zero,
    aten.add.Tensor: _add,
    aten.add_.Tensor: _add,
    aten.mul.Tensor: _map_values,
    aten.mul_.Tensor: _map_values,
    aten.div.Tensor: _map_values,
    aten.div_.Tensor: _map_values,
    aten.clamp_.default: _map_values,
    aten.clamp_min_.default: _map_values,
    aten.clamp_max_.default: _map_values,
    _NORM: _norm,
    aten_op("_foreach_norm.Scalar"): _norms,
    aten_op("_foreach_zero_.default"): _zero_each,
    aten_op("_foreach_mul_.Tensor"): _map_each,
    aten_op("_foreach_mul_.Scalar"): _map_each,
    aten_op("_foreach_div_.Scalar"): _map_each,
    aten_op("_foreach_clamp_min_.Scalar"): _map_each,
    aten_op("_foreach_clamp_max_.Scalar"): _map_each,
    aten_op("_amp_foreach_non_finite_check_and_unscale_.default"): _unscale,
}
