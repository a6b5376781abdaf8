"""What a ZCH table's gradient knows of where it came from, so that it trains only the ids that earned it.

A gradient holds its lookups, which pin their rows. Once they no longer do, the gradient's time tells which
rows have gone to other ids. A dense or sparse gradient carries both as a ``StampedGradient``, and so does
whatever is computed from it.
"""

import copy
from collections.abc import Iterable
from itertools import islice
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor

from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.tensors import no_subclass_functions, shares_memory, tree_leaves
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.kernels.devices import backend_of
from lowprec.tables.concurrency.lock import Guard
from lowprec.tables.gradients.pins import Lookup
from lowprec.tables.stamps import now

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

_HOLD_NO_VALUES = (Number, str, torch.dtype, torch.device, torch.layout, torch.autograd.graph.Node)
_ZEROING = ("zero_", "_foreach_zero_")

_MOST_KEPT, _SAMPLE = 1024, 16

# The lookups whose gradient has gone where it cannot be followed, oldest first, with some of their vectors.
_KEPT: dict[Lookup, list[Tensor]] = {}


class Origin(NamedTuple):
    """The parts of a gradient were each right for their rows at some time from ``oldest`` to ``newest``."""

    oldest: int
    newest: int
    lookups: frozenset[Lookup]
    guard: Guard | None = None  # of the tables, for as long as all the rows are known to be pinned

    @staticmethod
    def now(guard: Guard | None = None, lookups: Iterable[Lookup] = ()) -> "Origin":
        """Return the origin of a gradient that is right at present. Without ``lookups``, it pins nothing."""
        time, live = now(), frozenset(lookup for lookup in lookups if lookup.awaits_step)
        return Origin(time, time, live, guard if live else None)

    def renewed(self, time: int) -> "Origin":
        """Return the same as of ``time``, if none of its rows can have changed hands."""
        guard = self.guard and self.guard.current
        if guard is None or max(guard.rewritten_at, guard.stepped_at) > self.oldest:
            return self._replace(guard=None)
        if not all(lookup.pinned_tables() for lookup in self.lookups):
            return self._replace(guard=None)
        return self._replace(oldest=time, newest=time)


def combined(origins: list[Origin]) -> Origin:
    """Return the origin of something that is computed from several gradients."""
    if len(origins) == 1:
        return origins[0]
    time = now()
    oldest, newest, lookups, guards = zip(*[origin.renewed(time) for origin in origins], strict=True)
    live = frozenset(lookup for some in lookups for lookup in some if lookup.awaits_step)
    is_pinned = None not in guards and len({guard.current for guard in guards}) == 1
    return Origin(min(oldest), max(newest), live, guards[0] if is_pinned else None)


def of_sum(origins: list[Origin]) -> Origin | None:
    """Return the origin of a sum of gradients that were each mended as they were added."""
    origin = combined(origins) if origins else None
    return origin and origin._replace(newest=origin.oldest)


def origin_of(tensor: Tensor | None) -> Origin | None:
    """Return the origin of a gradient of any form, if it is known."""
    return tensor.cell[0] if type(tensor) is StampedGradient else getattr(tensor, "unbuilt_origin", None)


def stamp_(tensor: Tensor, origin: Origin) -> Tensor:
    """Have a plain tensor carry ``origin`` in place of any other, and return it."""
    if type(tensor) is StampedGradient:
        tensor.cell[0] = origin
    elif type(tensor) is Tensor:
        tensor.__class__ = StampedGradient
        vars(tensor)["cell"] = [origin]
    else:
        keep(origin)
    return tensor


def unstamp_(tensor: Tensor | None) -> None:
    """Make a gradient that an optimizer is about to use a plain tensor, so that its state is plain too."""
    if type(tensor) is StampedGradient:
        keep(vars(tensor).pop("cell")[0])
        tensor.__class__ = Tensor  # type: ignore[assignment]


def keep(origin: Origin | None, target: Tensor | None = None) -> None:
    """Pin a gradient's rows until the next step, unless it has just gone into ``target``, their own table."""
    for lookup in origin.lookups if origin else ():
        if target is not None and target.layout == torch.strided:
            lookup.awaits_step -= {own for own in lookup.awaits_step if _is_weight_of(own(), target)}
        if lookup not in _KEPT and any(table.policies.eviction for table in _tables_of(lookup)):
            _KEPT[lookup] = _sample(lookup)
    for lookup, sample in list(islice(_KEPT.items(), 2)):
        are_same = [torch.equal(*pair) for pair in zip(sample, _sample(lookup), strict=False) if len(pair[0])]
        if len(_KEPT) > _MOST_KEPT or (are_same and not any(are_same)):  # no steps, or steps by hand
            _KEPT.pop(lookup, None)


def let_go() -> None:
    """Stop keeping the lookups that no longer await a step."""
    for lookup in list(_KEPT):
        if not lookup.pinned_tables():
            _KEPT.pop(lookup, None)


def _tables_of(lookup: Lookup) -> list["MappedTable"]:
    return [table for reference in lookup.numbers if (table := reference()) is not None]


def _sample(lookup: Lookup) -> list[Tensor]:
    """Return some vectors that a write through ``weight.data`` would change. A device is not waited for."""
    tables = [table for table in _tables_of(lookup) if backend_of(table.store.values.device) == "cpu"]
    rows = [lookup.rows[lookup.span_of(table.reference)][:_SAMPLE] for table in tables]
    return [table.store.read(own[own >= 0]) for table, own in zip(tables, rows, strict=True)]


class StampedGradient(Tensor):
    """A plain tensor in every way, but that the results of ops on it carry its origin too."""

    cell: list[Origin | None]  # which its views share

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_call_between_graphs if torch.compiler.is_compiling() else _call)(func, types, args, kwargs)

    def tolist(self) -> Any:
        return self._escaped().tolist()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        with no_subclass_functions():
            return repr(self.detach())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._escaped().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        with no_subclass_functions():
            twin, origin = copy.deepcopy(self.detach()), origin_of(self)
        return twin if origin is None else stamp_(twin, origin)

    def _escaped(self) -> Tensor:
        keep(origin_of(self))
        with no_subclass_functions():
            return self.detach()


def _call(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    origins = [origin for each in given if (origin := origin_of(each))]
    with no_subclass_functions():
        if not all(issubclass(kind, StampedGradient) or kind in PLAIN_TYPES for kind in types):
            keep(combined(origins) if origins else None)
            return NotImplemented
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _ZEROING:
            _forget(given)
        elif origins:
            _pass_on(origins, given, result, getattr(func, "__name__", "") == "__get__")
    return result


_call_between_graphs = disable_dynamo(_call)


def _is_weight_of(table: "MappedTable", tensor: Tensor) -> bool:
    return table is not None and shares_memory(tensor, table.store.values)


def _pass_on(origins: list[Origin], given: list[Tensor], result: object, is_attribute: bool) -> None:
    origin = combined(origins)
    for output in tree_leaves(result):
        if output is None and not is_attribute:  # it wrote to its first argument
            output = given[0]
        if not isinstance(output, Tensor):
            keep(None if output is None or isinstance(output, _HOLD_NO_VALUES) else origin)
        elif any(output is each for each in given):
            stamp_(output, origin) if type(output) is StampedGradient else keep(origin, output)
        elif output.dim():
            stamp_(output, origin)
            if type(output) is type(given[0]) is StampedGradient and shares_memory(output, given[0]):
                output.cell = given[0].cell


def _forget(zeroed: list[Tensor]) -> None:
    """A gradient that is all zeros has no origin. Zeroing a part of one changes nothing."""
    for tensor in zeroed:
        if type(tensor) is StampedGradient and (
            tensor.is_sparse or tensor.nbytes == tensor.untyped_storage().nbytes()
        ):
            tensor.cell[0] = None
