"""The table behind a ``ZCHManagedCollisionModule``: starting its rows, and following their gradients.

torchrec resets a reused row only in part, and never tells a module when a gradient has been applied.
"""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchrec import DataType, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from lowprec.integrations.autograd import after_backward, keeps_graph
from lowprec.integrations.patching import once
from lowprec.tables import optimizer_state
from lowprec.tables.gradients.row_gradient import RowGradient, drop_rows_
from lowprec.tensor.subclass import SRTensor

USE_ZCH_COLLECTION = "use lowprec.torchrec.ZCHEmbeddingBagCollection or ZCHEmbeddingCollection"

_TRAINING: "weakref.WeakSet[UnshardedTable]" = weakref.WeakSet()


class CollisionTable(ABC):
    """This rank's rows of one table. The last row is the one that misses read."""

    def __init__(self, config: BaseEmbeddingConfig) -> None:
        self.config = config
        self.lookups: weakref.WeakSet[_PendingLookup] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no graph and has no optimizer, so it leaves out what is weakly held."""
        return {
            name: weakref.WeakSet() if isinstance(value, weakref.WeakSet) else value
            for name, value in vars(self).items()
        }

    @property
    @abstractmethod
    def weight(self) -> Tensor:
        """The rows, in place."""

    @abstractmethod
    def prepare_to_train(self, evicts: bool) -> None:
        """Raise if training would lose updates. This comes before each training lookup."""

    @abstractmethod
    def reset_optimizer_state(self, rows: Tensor) -> None:
        """Give ``rows`` the state of rows that were never trained."""

    @abstractmethod
    def drop_miss_gradient(self) -> None:
        """Undo what a backward pass has done for the last row."""

    def pending_rows(self) -> list[Tensor]:
        """Return the rows that a gradient has yet to reach."""
        return [lookup.rows for lookup in self.lookups]

    def restart(self, rows: Tensor) -> None:
        """Give ``rows`` new weights from the config's ``init_fn``, and new optimizer state."""
        weight = self.weight
        rows = rows.to(weight.device)
        fresh = torch.empty(len(rows), weight.shape[1], dtype=weight.dtype, device=weight.device)
        self.config.init_fn(fresh)
        self.reset_optimizer_state(rows)
        weight.data[rows] = fresh  # no live graph uses these rows, so autograd need not hear of it

    def clear_miss_row(self) -> None:
        """Zero the last row, which an initialiser, a load or old momentum may have written."""
        if (row := self.weight.data[-1]).any():
            row.zero_()


class UnshardedTable(CollisionTable):
    """An ``nn.Embedding`` or ``nn.EmbeddingBag``, which any optimizer may train."""

    def __init__(self, config: BaseEmbeddingConfig, module: nn.Embedding | nn.EmbeddingBag) -> None:
        super().__init__(config)
        self.module = module
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # An optimizer is found at its first step. If it was loaded, it has old state for these rows.
        self._reused_since_step: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    def prepare_to_train(self, evicts: bool) -> None:
        weight = self.weight
        if weight.requires_grad and weight.dtype.itemsize < 4 and not isinstance(weight, SRTensor):
            raise ValueError(
                f"table {self.config.name!r}, of data_type {self.config.data_type.name}, is stored as "
                f"{weight.dtype} and rounds to nearest, so training would lose small updates. Make it FP32, "
                "which quantize_(model, lowprec.stochastic_rounding_config()) can then store in 16 bits, "
                f"or {USE_ZCH_COLLECTION}."
            )
        if evicts:
            once(register_optimizer_step_pre_hook, _find_optimizer)
            _TRAINING.add(self)

    def reset_optimizer_state(self, rows: Tensor) -> None:
        for optimizer in self._optimizers:
            self._reset(optimizer, rows)
        earlier = self._reused_since_step
        self._reused_since_step = rows if earlier is None else torch.cat([earlier.to(rows), rows]).unique()

    def drop_miss_gradient(self) -> None:
        weight = self.weight
        if weight.grad is not None:
            drop_rows_(weight.grad, torch.tensor([len(weight) - 1], device=weight.device))

    def pending_rows(self) -> list[Tensor]:
        gradient = self.weight.grad
        in_gradient = [] if gradient is None else [_rows_of(gradient)]
        return super().pending_rows() + in_gradient

    def before_step(self, optimizer: Optimizer) -> None:
        """Note an optimizer of this table, and reset the rows that were reused before it was known."""
        if optimizer not in self._optimizers and self._reused_since_step is not None:
            self._reset(optimizer, self._reused_since_step)
        self._optimizers.add(optimizer)
        self._reused_since_step = None

    def after_load(self) -> None:
        """Forget which rows were reused, since the loaded ids have them now."""
        self._reused_since_step = None

    def _reset(self, optimizer: Optimizer, rows: Tensor) -> None:
        if optimizer.state.get(self.weight):
            with torch.no_grad():
                optimizer_state.trainer_of(optimizer, self.weight).reset(rows)


class FusedTable(CollisionTable):
    """One of the tables of an FBGEMM kernel, which has its own optimizer and steps in the backward pass."""

    def __init__(self, config: BaseEmbeddingConfig, kernel: Any, number: int) -> None:
        super().__init__(config)
        self._kernel, self._number = kernel, number
        self._weight = kernel.split_embedding_weights()[number]

    @property
    def weight(self) -> Tensor:
        return self._weight

    def prepare_to_train(self, evicts: bool) -> None:
        name, data_type, weight = self.config.name, self.config.data_type, self.weight
        is_stochastic = data_type == DataType.FP16 and not weight.is_cpu and self._kernel.stochastic_rounding
        if data_type != DataType.FP32 and not is_stochastic:
            raise ValueError(
                f"table {name!r} has data_type {data_type.name}, but FBGEMM rounds stochastically only "
                f"FP16 on a GPU, so training would lose small updates. Make it FP32, or {USE_ZCH_COLLECTION}."
            )

    def reset_optimizer_state(self, rows: Tensor) -> None:
        for values in self._optimizer_state:
            values[rows] = 0

    def drop_miss_gradient(self) -> None:
        self.clear_miss_row()

    @functools.cached_property
    def _optimizer_state(self) -> list[Tensor]:
        by_table = self._kernel.split_optimizer_states()
        return by_table[self._number] if by_table else []  # SGD has none


def follow_lookups(module: nn.Module, tables: Sequence[CollisionTable]) -> None:
    """Have ``tables`` hear of each call of ``module``, which takes their rows in a ``KeyedJaggedTensor``."""
    module.register_forward_hook(functools.partial(_after_lookup, tables), with_kwargs=True)


class _PendingLookup:
    """A hook on an output's node in the graph. That alone holds it, so its rows are freed with the graph."""

    def __init__(self, table: CollisionTable, rows: Tensor, has_misses: bool) -> None:
        self._table, self.rows, self._has_misses = table, rows, has_misses
        table.lookups.add(self)

    def __call__(self, _gradients: object) -> None:
        after_backward(functools.partial(self._finish, is_last=not keeps_graph()))

    def _finish(self, is_last: bool) -> None:
        if self._has_misses:
            self._table.drop_miss_gradient()
        if is_last:
            self._table.lookups.discard(self)


@torch.compiler.disable
def _after_lookup(
    tables: Sequence[CollisionTable], _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
) -> None:
    features: KeyedJaggedTensor = args[0] if args else kwargs["features"]
    if not (nodes := [values.grad_fn for values in _tensors(output) if values.grad_fn is not None]):
        return
    for table in tables:
        rows = torch.cat([features[name].values() for name in table.config.feature_names]).long()
        has_misses = bool((rows == len(table.weight) - 1).any())
        for node in nodes:
            node.register_prehook(_PendingLookup(table, rows, has_misses))


def _rows_of(gradient: Tensor) -> Tensor:
    if isinstance(gradient, RowGradient) and (entries := gradient.entries()):
        return entries.rows[entries.rows >= 0]
    return gradient.coalesce().indices()[0] if gradient.is_sparse else gradient.any(1).nonzero().view(-1)


def _tensors(output: Tensor | KeyedTensor | dict[str, Any]) -> Iterator[Tensor]:
    for part in output.values() if isinstance(output, dict) else [output]:
        yield part if isinstance(part, Tensor) else part.values()


@torch.compiler.disable
def _find_optimizer(optimizer: Optimizer, *_: object) -> None:
    if tables := list(_TRAINING):
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        for table in tables:
            if id(table.weight) in trained:
                table.before_step(optimizer)
