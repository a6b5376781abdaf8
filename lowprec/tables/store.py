"""The row store: the one owner of a table's rows, which knows the optimizers that keep state for each."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.integrations.clipping import allow_foreach_clipping
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import no_subclass_functions, shares_memory
from lowprec.kernels.memory import mark_changed
from lowprec.tables.gradients.row_gradient import RowGradient
from lowprec.tables.optimizer_state import PART_OF_ROWS, Trainer, is_part_of_rows, plain

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

# By the id of the weight, which its store holds. A weak reference to the weight would stop `.to()`.
_STORES: dict[int, "weakref.ref[RowStore]"] = {}
_BY_STREAM: "weakref.WeakValueDictionary[int, RowStore]" = weakref.WeakValueDictionary()


def nothing() -> None:
    """Stands for a weak reference to something that there is none of."""


class RowStore:
    """The rows of one weight. The table or the ``lowprec.optim`` optimizer that needs it keeps it alive.

    Attributes:
        stepper: Returns the optimizer that steps the rows lazily, if there is one.
        on_gradient: Returns what to call when a backward pass gives the rows a gradient, if anything.
        table: Returns the ZCH table that hands out the rows, if there is one.
        trainers: The optimizers that keep state for the rows, by their ids.
        has_dense_terms: Whether its gradient has been seen to take a term from a read of the whole weight.
    """

    def __init__(self, weight: Tensor) -> None:
        if is_part_of_rows(weight):
            raise TypeError(PART_OF_ROWS)
        once(allow_foreach_clipping, RowGradient)
        self.weight = weight
        self.stepper: Callable[[], Optimizer | None] = nothing
        self.on_gradient: Callable[[], Callable[[], None] | None] = nothing
        self.table: Callable[[], Any] = nothing
        self.trainers: dict[int, Trainer] = {}
        self.was_looked_up = self.has_dense_terms = False
        self.reference = weakref.ref(self)

    @staticmethod
    def of(weight: Tensor) -> "RowStore":
        """Return the store of ``weight``."""
        if (store := RowStore.existing(weight)) is None:
            store = RowStore(weight)
            _STORES[id(weight)] = weakref.ref(store, partial(_forget, id(weight)))
        return store

    @staticmethod
    def existing(weight: Tensor) -> "RowStore | None":
        """Return the store of ``weight``, if anything has needed one."""
        return _STORES.get(id(weight), nothing)()

    def watch_views(self) -> None:
        """Let ``zch_table_behind`` know the views of an ``SRTensor``, by the noise stream that they share."""
        if plain(self.weight) is not self.weight:
            _BY_STREAM[id(vars(self.weight)["_stream"])] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return RowStore.of, (self.weight,)

    @property
    def values(self) -> Tensor:
        """The plain tensor that holds the rows. Autograd does not count writes to it."""
        with no_subclass_functions():
            return plain(self.weight).data

    @property
    def dtype(self) -> torch.dtype:
        """How the rows are stored. For packed rows this is not the dtype of ``values``, which is uint8."""
        return getattr(self.weight, "storage_dtype", self.weight.dtype)

    def read(self, rows: Tensor) -> Tensor:
        """Return a copy of ``rows``, as they are stored."""
        values = self.values
        return values[rows.to(values.device)]

    def write(self, rows: Tensor | slice, vectors: Tensor) -> None:
        """Put ``vectors`` in ``rows``, rounded to nearest. For packed rows they must be packed already."""
        values = self.values
        if isinstance(rows, slice):
            values[rows] = vectors
        else:
            values[rows.to(values.device)] = vectors.to(values)
        mark_changed(self.weight)

    def add_trainer(
        self, optimizer: Optimizer, group: dict[str, Any], names: Sequence[str] | None = None
    ) -> Trainer:
        """Note that ``optimizer`` has new state for each row: under ``names``, if it can say."""
        key, trainers = id(optimizer), self.trainers
        names = trainers[key].names if names is None and key in trainers else names
        trainers[key] = Trainer(weakref.ref(optimizer, partial(trainers.pop, key)), group, self.weight, names)
        return trainers[key]

    def reset_state(self, rows: Tensor, but: Optimizer | None = None) -> None:
        """Return ``rows`` to the state that they would have in new optimizers."""
        for key, trainer in list(self.trainers.items()):
            if key != id(but):
                trainer.reset(rows)


def zch_table_of(weight: Tensor) -> "MappedTable | None":
    """Return the ZCH table that hands out the rows of ``weight``, or None."""
    return None if (store := RowStore.existing(weight)) is None else store.table()


def zch_table_behind(tensor: Tensor) -> "MappedTable | None":
    """Return the ZCH table whose weight ``tensor`` is, or is a known view of, or None."""
    if (table := zch_table_of(tensor)) is not None:
        return table
    own = getattr(tensor, "__dict__", {})
    store = _BY_STREAM.get(id(own["_stream"])) if "_stream" in own else own.get("_store", nothing)()
    return store.table() if store is not None and shares_memory(plain(tensor), store.values) else None


def _forget(key: int, reference: object) -> None:
    if _STORES.get(key) is reference:
        del _STORES[key]
