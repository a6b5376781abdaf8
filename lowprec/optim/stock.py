"""Our one-pass step for the tables in torch's own SGD, Adagrad, Adam, AdamW and SparseAdam.

After the closure and the user's pre-hooks, the tables are updated with the optimizer's own options and state.
Their gradients are then hidden while torch's code updates the other parameters.
"""

from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lowprec.integrations.autograd import version_of
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.kernels.devices import is_captured
from lowprec.kernels.rules import Update
from lowprec.optim.adagrad import adagrad_update
from lowprec.optim.adam import adam_update
from lowprec.optim.batches import TableBatch, Trained
from lowprec.optim.sgd import sgd_update
from lowprec.optim.state import new_state
from lowprec.optim.stepper import Describe, Group, State, Stepper
from lowprec.tables import paged_state, step_hooks
from lowprec.tables.optimizer_state import is_part_of_rows, plain
from lowprec.tables.store import RowStore, zch_table_of
from lowprec.tensor import bf16_state
from lowprec.tensor.handlers import overrides
from lowprec.tensor.subclass import SRTensor, on_first_use

_RULES: dict[type[Optimizer], Describe] = {
    optim.SGD: sgd_update,
    optim.Adagrad: adagrad_update,
    optim.Adam: adam_update,
    optim.AdamW: adam_update,
    optim.SparseAdam: adam_update,
}


class StockStepper(Stepper):
    """Steps the tables of one of torch's optimizers, and keeps its state as torch does."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, _RULES[type(optimizer)])
        self._kind = type(optimizer)
        self._hidden: list[tuple[Tensor, Tensor | None]] = []  # weights, and the gradients that they had
        self._stores: dict[int, RowStore] = {}  # kept, since a lookup would make each again
        self._counts: dict[int, tuple[Tensor, int, int]] = {}  # those on a device, with version and value

    def after_load(self) -> None:
        """Move the state of large ZCH tables to their own kind of memory, where unused rows are free."""
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                if (table := zch_table_of(weight)) is None or not (table.is_paged or table.folder):
                    continue
                state = self.optimizer.state.get(weight, {})
                update = self._describe(group, weight, state, 1, False)
                for name in update.states:
                    if getattr(state.get(name), "shape", None) == weight.shape:
                        state[name] = _new_state(weight, update, name, state[name])

    def step_tables(self) -> None:
        """Update the tables, and hide their gradients from torch's code."""
        members = []
        for member in self.members():
            if not step_hooks.is_table(weight := member.weight):
                continue
            if not self._can_step(member):
                step_hooks.before_stock_update(self.optimizer, weight)
                continue
            members.append(member)
            if member.number not in self._stores:
                self._stores[member.number] = RowStore.of(weight)
        if members and self._unscale(members):
            self.take(members)
        self._hidden = [(member.weight, member.weight.grad) for member in members]
        for member in members:
            member.weight.grad = None

    def show_gradients(self) -> None:
        """Put back the gradients that ``step_tables`` hid."""
        for weight, grad in self._hidden:
            weight.grad = grad
        self._hidden = []

    def _can_step(self, member: Trained) -> bool:
        """Return False for what only torch's code can do, and for what it would refuse."""
        _, group, weight = member
        grad: Any = weight.grad
        if group.get("differentiable") or group.get("capturable") or weight.dtype == torch.float64:
            return False
        if not isinstance(weight, SRTensor) and weight.dtype != torch.float32:
            return False
        if type(plain(weight)) not in PLAIN_TYPES or weight.is_meta or is_part_of_rows(weight):
            return False
        if not weight.is_cpu and is_captured(weight.device):
            return False
        if grad.is_sparse:
            is_refused = (
                self._kind in (optim.Adam, optim.AdamW) or group.get("weight_decay") or group.get("fused")
            )
            return not is_refused and grad.sparse_dim() == 1
        return grad.layout == torch.strided and self._kind is not optim.SparseAdam

    def _unscale(self, members: list[Trained]) -> bool:
        """Do what ``GradScaler`` leaves to an optimizer with ``fused=True``. Return whether to step."""
        if getattr(self.optimizer, "found_inf", None):
            return False
        if (scale := getattr(self.optimizer, "grad_scale", None)) is not None:
            for _, _, weight in members:
                weight.grad.div_(scale.to(weight.device))  # type: ignore[union-attr]
        return True

    def _count(self, member: Trained, state: State) -> int:
        steps = state.get("step", 0)
        if isinstance(steps, Tensor) and not steps.is_cpu:  # to read it, the host would have to wait
            known, version, count = self._counts.get(member.number, (None, 0, 0))
            if known is steps and version == version_of(steps):
                return count
        return int(steps)

    def _set_count(self, member: Trained, step: int) -> None:
        if self._kind is optim.SGD:
            return
        state = self.optimizer.state[member.weight]
        if "step" not in state:  # torch has it first
            state.update({"step": 0} | {name: state.pop(name) for name in list(state)})
        if self._kind is optim.SparseAdam:
            state["step"] = step
            return
        if not isinstance(steps := state["step"], Tensor):
            steps = state["step"] = _new_count(member)
        steps.fill_(step)
        if not steps.is_cpu:
            self._counts[member.number] = steps, version_of(steps), step

    def _set_counts(self, batch: TableBatch) -> None:
        for member in batch.members:
            self._set_count(member, batch.step)

    def _is_lazy(self, group: Group, grad: Tensor) -> bool:
        return self._kind is optim.SparseAdam

    def _state_for(self, member: Trained, update: Update, name: str, old: Tensor | None) -> Tensor:
        if old is not None and type(plain(old)) is Tensor and old.layout == torch.strided:
            return old
        return _new_state(member.weight, update, name, old)


def _new_count(member: Trained) -> Tensor:
    """Return a count of steps, where torch would keep it."""
    if member.group.get("fused"):
        return torch.zeros((), dtype=torch.float32, device=member.weight.device)
    return torch.zeros((), dtype=torch.promote_types(torch.float32, torch.get_default_dtype()), device="cpu")


def _new_state(weight: Tensor, update: Update, name: str, saved: Tensor | None) -> Tensor:
    """Return state that torch's own code could use too, so one that reports the weight's dtype."""
    if isinstance(weight, SRTensor) and bf16_state.keeps_16_bit_state(weight._settings):
        return bf16_state.new_state(weight, new_state(weight, torch.bfloat16, update, name, saved))
    return new_state(weight, weight.dtype, update, name, saved)


step_hooks.TABLE_STEPPERS.update(dict.fromkeys(_RULES, StockStepper))
overrides(torch.full_like)(paged_state.full_like)
on_first_use(lambda _: step_hooks.hear_of_steps())
