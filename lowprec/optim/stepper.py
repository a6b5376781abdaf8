"""Taking an optimizer's step with our kernels: the checks, the new state, and the choice of a kernel."""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.integrations.dtensor import local_of, origin_of
from lowprec.integrations.tensors import sparse_indices, sparse_values
from lowprec.kernels import groups, ops
from lowprec.kernels.descriptors import Entries
from lowprec.kernels.device_steps import Clock, DeviceStep
from lowprec.kernels.rules import Update
from lowprec.kernels.streams import SEED, STEP, derive, new_stream, words_at
from lowprec.optim import capturable
from lowprec.optim.batches import PLAIN_SEED, TableBatch, Trained, plain_streams
from lowprec.optim.state import check_state, new_state
from lowprec.tables import step_hooks
from lowprec.tables.gradients.entries import as_dense
from lowprec.tables.gradients.row_gradient import RowGradient
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.optimizer_state import plain
from lowprec.tables.store import RowStore, zch_table_of
from lowprec.tensor.subclass import SRTensor, packing_of

Group = dict[str, Any]
State = dict[str, Any]

# `describe(group, weight, state, step, is_lazy)` describes step number `step`, counted from 1, and changes
# nothing. Of the weight and the state it may ask only what `Stepper._update` keys its answers by.
Describe = Callable[[Group, Tensor, State, int, bool], Update]


class _Plan(NamedTuple):
    """A parameter's checked step. If it ``is_lazy``, rows that have no gradient are left alone."""

    member: Trained
    grad: Tensor | Entries
    update: Update
    step: int
    is_lazy: bool

    @property
    def sweeps(self) -> bool:
        """Whether it changes rows that the gradient has no entries for."""
        return isinstance(self.grad, Entries) and not self.is_lazy and self.update.moves_idle_rows


class Stepper:
    """Updates the parameters of a ``lowprec.optim`` optimizer. A subclass keeps another's conventions.

    Tensor subclasses' ``__torch_function__`` must be off while it is used, and so must gradients.
    """

    def __init__(self, optimizer: Optimizer, describe: Describe) -> None:
        self._optimizer, self._describe = weakref.ref(optimizer), describe
        self._all: list[Trained] = []
        self._ids, self._streams = step_hooks.ids_in([]), plain_streams(0)
        self._updates: dict[tuple[int | bool, ...], Update] = {}  # of the present step
        self._explained: set[RowStore] = set()

    @property
    def optimizer(self) -> Optimizer:
        """It is held weakly, so that its state is freed as soon as it is dropped."""
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def members(self) -> list[Trained]:
        """Return the parameters that have gradients."""
        groups = self.optimizer.param_groups
        if (ids := step_hooks.ids_in(groups)) != self._ids:
            pairs = [(group, weight) for group in groups for weight in group["params"]]
            self._all = [Trained(number, *pair) for number, pair in enumerate(pairs)]
            self._ids, self._streams = ids, plain_streams(len(pairs))
        return [member for member in self._all if member.weight.grad is not None]

    def take(self, members: list[Trained]) -> None:
        """Check every parameter, make all new state, and only then change any."""
        self._updates = {}
        batches, others = self._batched(members)
        plans = [self._plan(member) for member in others]
        alone = self._prepare(plans, batches) if plans else []
        for batch in batches:
            batch.fill_for_decay()
        for batch in batches:
            self._set_counts(batch)
            batch.take()
        groups.step_on_device_([step for plan in alone if (step := self._begin(plan)) is not None])
        torch.autograd.graph.increment_version([member.weight for member in members])
        for member in others:
            if (table := zch_table_of(member.weight)) is not None:
                step_hooks.after_update(self.optimizer, table.store)

    def _count(self, member: Trained, state: State) -> int:
        """Return how many steps a parameter has taken."""
        return int(state.get("step", 0))

    def _set_count(self, member: Trained, step: int) -> None:
        self.optimizer.state[member.weight]["step"] = step

    def _set_counts(self, batch: TableBatch) -> None:
        states = self.optimizer.state
        for member, state in zip(batch.members, batch.states, strict=True):
            (state or states[member.weight])["step"] = batch.step

    def _is_lazy(self, group: Group, grad: Tensor) -> bool:
        """Return whether a step is to leave alone the rows that ``grad`` has no entries for."""
        return group["sparse_step"] or grad.is_sparse

    def _state_for(self, member: Trained, update: Update, name: str, old: Tensor | None) -> Tensor:
        """Return the state ``name`` that a step can use, given what the optimizer has."""
        return new_state(member.weight, member.group["state_dtype"], update, name) if old is None else old

    def _update(self, member: Trained, state: State, step: int, is_lazy: bool) -> Update:
        _, group, weight = member
        key = id(group), step, is_lazy, weight.dim() > 1, state.get("momentum_buffer") is None
        if (update := self._updates.get(key)) is None:
            # A `Clock` supplies what depends on the step and on `lr`.
            options = {**group, "lr": 1.0} if group.get("capturable") else group
            update = self._updates[key] = self._describe(options, weight, state, step, is_lazy)
        return update

    def _batched(self, members: Iterable[Trained]) -> tuple[list[TableBatch], list[Trained]]:
        """Return the tables that need no preparing, by the kernel call that they share, and the others."""
        batches: dict[tuple[int | bool, ...], TableBatch] = {}
        others, states = [], self.optimizer.state
        kept: list[object] = []
        for member in members:
            _, group, weight = member
            grad: Any = weight.grad
            record = grad.record(kept) if type(grad) is RowGradient else None
            if is_dense := record is None:
                record = _dense_record(member, kept)
            if record is None or group.get("capturable"):
                others.append(member)
                continue
            state = states.get(weight, {})
            step = self._count(member, state) + 1
            if (
                batch := batches.get(key := (id(group), step, is_dense, state.get("momentum_buffer") is None))
            ) is None:
                is_lazy = not is_dense and self._is_lazy(group, grad)
                update = self._update(member, state, step, is_lazy)
                sweeps = is_dense or (not is_lazy and update.moves_idle_rows)
                batch = batches[key] = TableBatch(update, step, sweeps, kept)
            batch.add(member, state, record)
        ready = []
        for batch in batches.values():
            if batch.prepare(self._streams):
                ready.append(batch)
            else:
                others += batch.members
        return ready, others

    def _plan(self, member: Trained) -> _Plan:
        _, group, weight = member
        own = _own_part(weight)
        if (kind := type(plain(own))).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # it has no memory
            raise TypeError(f"lowprec.optim cannot update a {kind.__name__}; use a torch.optim optimizer")
        if (table := zch_table_of(weight)) is not None:
            step_hooks.before_update(self.optimizer, table.store, is_ours=True)
        grad, state = _gradient(weight), self.optimizer.state.get(weight, {})
        assert weight.grad is not None
        is_lazy = isinstance(grad, Entries) and self._is_lazy(group, weight.grad)
        if not is_lazy and group.get("sparse_step"):
            self._explain_dense_step(weight)
        step = 1 if group.get("capturable") else self._count(member, state) + 1
        check_state(update := self._update(member, state, step, is_lazy), weight, state)
        if update.rule.num_rowwise and own is not weight and _splits_rows(weight):
            raise ValueError(
                f"{type(self.optimizer).__name__} needs whole rows on each rank; shard it with Shard(0)"
            )
        return _Plan(member, grad, update, step, is_lazy)

    def _prepare(self, plans: list[_Plan], batches: list[TableBatch]) -> list[_Plan]:
        """Make all that may not fit. Add the CPU's sweeps to ``batches``, and return the other steps."""
        states = self.optimizer.state
        fresh = [
            (member, name, self._state_for(member, update, name, states.get(member.weight, {}).get(name)))
            for member, _, update, *_ in plans
            for name in update.states
        ]
        for member, name, value in fresh:
            states[member.weight][name] = value
        alone = []
        for plan in plans:
            if plan.sweeps and (batch := self._sweep(plan)) is not None:
                batches.append(batch)
            else:
                alone.append(plan)
        return alone

    def _sweep(self, plan: _Plan) -> TableBatch | None:
        """Return a step of every row that needs no dense gradient, if the CPU's kernel can take it."""
        member = plan.member
        record = None if member.group.get("capturable") else groups.cpu_record_of(plan.grad)
        if record is not None and member.weight.dim() == 2:
            batch = TableBatch(plan.update, plan.step, True, [record])
            batch.add(member, self.optimizer.state.get(member.weight, {}), record.address)
            if batch.prepare(self._streams):
                return batch
        if (table := zch_table_of(member.weight)) is not None:
            table.fill_all("a dense step", USE_SPARSE_STEP)
        return None

    def _begin(self, plan: _Plan) -> DeviceStep | None:
        """Take a parameter's step, unless it can share its launches on a GPU: then return it."""
        (number, group, weight), grad, update, _, is_lazy = plan
        own = _own_part(weight)
        stored = plain(own).data
        states = [plain(local_of(self.optimizer.state[weight][name])) for name in update.states]
        if plan.sweeps and isinstance(grad, Entries):
            grad = as_dense(grad, torch.Size([len(own), grad.values.shape[1]]), grad.values.dtype)
        stream, nearest, clock = [PLAIN_SEED, number, plan.step, 0], False, None
        if isinstance(own, SRTensor):
            words = words_at(own._stream.data_ptr())
            stream, nearest = words[:], own._settings.nearest
        if group.get("capturable"):
            state = self.optimizer.state[weight]
            stream[STEP] = capturable.noise_offset(own, state)
            clock = capturable.clock_of(group, state, stored.device, update.rule, is_lazy)
        else:
            self._set_count(plan.member, plan.step)
            if isinstance(own, SRTensor):
                words[STEP] += 1  # first, so that a checkpoint taken at any moment replays no noise
        if own is not weight:  # a shard's replicas share its noise, and no other shard does
            stream[SEED] = derive(stream[SEED], origin_of(weight))
        if clock is not None or not stored.is_cpu:
            if step := _device_step(stored, states, grad, update, stream, nearest, clock):
                return step
            if clock is not None:
                stream[STEP] += (count := int(clock.steps.add_(1)))
                update = update._replace(scalars=clock.applied(update.scalars, count))
        _apply(stored, states, grad, update, new_stream(*stream[:3]), nearest)
        return None

    def _explain_dense_step(self, weight: Tensor) -> None:
        """Warn of a dense step under ``sparse_step=True``, unless its reason is known: a tie, or DDP."""
        if not isinstance(_own_part(weight), SRTensor):
            return
        if not (store := RowStore.of(weight)).was_looked_up and store not in self._explained:
            self._explained.add(store)
            warn(
                f"sparse_step=True, but the converted weight of shape {tuple(weight.shape)} has a dense "
                "gradient and takes dense steps. A lookup steps by rows unless it is compiled, float64 or "
                "scaled by frequency; put a weight that is not a table in a group with sparse_step=False."
            )


def _dense_record(member: Trained, kept: list[object]) -> int | None:
    """As ``RowGradient.record``, for a converted table's dense gradient."""
    _, group, weight = member
    grad: Any = weight.grad
    is_converted = isinstance(weight, SRTensor) and weight.dim() == 2 and zch_table_of(weight) is None
    if not is_converted or group.get("sparse_step") or grad.layout != torch.strided:
        return None
    if isinstance(grad, RowGradient):
        if not grad.is_built:
            return None
        grad = grad.built()
    if (record := groups.cpu_record_of(grad)) is None:
        return None
    kept.append(record)
    return record.address


def _own_part(weight: Tensor) -> Tensor:
    """Return this rank's part of a weight."""
    return weight if isinstance(weight, SRTensor) else local_of(weight)


def _gradient(weight: Tensor) -> Tensor | Entries:
    grad = weight.grad
    assert grad is not None
    if isinstance(grad, RowGradient):
        return grad.entries() or grad.built()
    if local_of(grad) is not grad:
        sharded: Any = weight
        grad = local_of(sharded.grad.redistribute(placements=sharded.placements))
    if grad.layout == torch.strided:
        return (grad + 0 if packing_of(grad) else plain(grad)).detach()
    if not grad.is_sparse or grad.sparse_dim() != 1:
        raise TypeError(
            "a sparse gradient must be COO and list whole rows, as grad.to_dense().to_sparse(1) does"
        )
    rows = sparse_indices(grad)[0]
    return Entries(rows, sparse_values(grad).reshape(len(rows), math.prod(grad.shape[1:])))


def _splits_rows(dtensor: Any) -> bool:
    return any(getattr(placement, "dim", 0) for placement in dtensor.placements)


def _device_step(
    stored: Tensor,
    states: list[Tensor],
    grad: Tensor | Entries,
    update: Update,
    stream: list[int],
    nearest: bool,
    clock: Clock | None,
) -> DeviceStep | None:
    """Return a step that can share its launches on a GPU, if this is one."""
    if not (stored.numel() and all(map(Tensor.is_contiguous, (stored, *states)))):
        return None
    rows = stored.shape[0] if stored.dim() else 1
    table, *own = (tensor.view(rows, -1) for tensor in (stored, *states))
    grad = grad if isinstance(grad, Entries) else grad.reshape(rows, -1)
    step = DeviceStep(table, own, grad, update.rule, update.scalars, stream, nearest, clock)
    return step if groups.can_step(step) else None


def _apply(
    stored: Tensor,
    states: list[Tensor],
    grad: Tensor | Entries,
    update: Update,
    stream: Tensor,
    nearest: bool,
) -> None:
    if not stored.numel():
        return
    # Kernels take contiguous tables of rows. Anything else goes through a copy that is one.
    targets = [stored, *states]
    rows = stored.shape[0] if stored.dim() else 1
    tables = [t.contiguous() if t.dim() == 2 else t.contiguous().view(rows, -1) for t in targets]
    step = (update.rule, list(update.scalars), stream, nearest)
    if isinstance(grad, Entries):
        ops.sparse_step_(tables[0], tables[1:], *grad, *step)
    else:
        ops.dense_step_(tables[0], tables[1:], grad.reshape(rows, -1), *step)
    for target, table in zip(targets, tables, strict=True):
        if not target.is_contiguous():
            target.copy_(table.view(target.shape))
