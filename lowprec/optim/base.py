"""What the optimizers share: state, checks, and the choice of a dense or a sparse step."""

import math
import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lowprec._checks import warn
from lowprec.compat.compiler import disable_dynamo
from lowprec.compat.distributed import local_of, origin_of, with_local
from lowprec.compat.tensors import no_subclass_functions, sparse_indices, sparse_values
from lowprec.distributed import rank_local
from lowprec.kernels import groups, ops
from lowprec.kernels.descriptors import Entries
from lowprec.kernels.device_steps import Clock, DeviceStep
from lowprec.kernels.memory import empty_table
from lowprec.kernels.rules import Rule, Scalars, Update, working_dtype
from lowprec.kernels.streams import SEED, STEP, derive, new_stream, words_at
from lowprec.optim import capturable
from lowprec.optim.row_steps import PLAIN_SEED, RowSteps, plain_streams
from lowprec.tables import optimizers
from lowprec.tables.gradient import RowGradient
from lowprec.tables.state import PART_OF_ROWS, is_part_of_rows, plain
from lowprec.tables.store import RowStore, nothing
from lowprec.tensor.dtypes import STORAGE_DTYPES, check_state_dtype
from lowprec.tensor.subclass import SRTensor, packing_of

Group = dict[str, Any]


class _Plan(NamedTuple):
    """A parameter's checked step. ``own`` is this rank's part of the weight."""

    number: int
    group: Group
    weight: Tensor
    own: Tensor
    grad: Tensor | Entries
    update: Update
    step: int


class FusedOptimizer(Optimizer):
    """A subclass checks its own options, and says what a step is."""

    _ROW_STATE: tuple[str, ...] = ()  # the names of all the state that it may keep for each row
    reports_its_steps = True  # to ZCH tables, which otherwise hear of them through torch's hooks

    def __init__(
        self,
        params: ParamsT,
        own_options: Group,
        lr: float | Tensor,
        weight_decay: float | Tensor,
        maximize: bool,
        differentiable: bool,
        state_dtype: torch.dtype | None,
        sparse_step: bool,
    ) -> None:
        if isinstance(params, torch.nn.Module) and not isinstance(params, torch.nn.ParameterList):
            raise TypeError(f"params is a {type(params).__name__}; pass its .parameters()")
        shared = {
            "lr": lr,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(
            params, {**shared, **own_options, "state_dtype": state_dtype, "sparse_step": sparse_step}
        )

    def _check_options(self, group: Group) -> None:
        raise NotImplementedError

    def _update(
        self, group: Group, weight: Tensor, state: dict[str, Any], step: int, is_sparse: bool
    ) -> Update:
        """Describe step number ``step``, counted from 1. Change nothing."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise
        self._claim_tables()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_tables()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of this optimizer, or of its ``torch.optim`` namesake."""
        # torch would cast state to the dtype of its parameter, so it is kept out of torch's sight.
        hidden: dict[Any, dict[str, Any]] = {}

        def hide(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = []
            for own, group in zip(self.param_groups, saved["param_groups"], strict=False):
                groups.append({**own, **group})
                self._check_group({**groups[-1], "params": own["params"]})
                for weight, number in zip(own["params"], group["params"], strict=False):
                    if state := saved["state"].get(number):
                        hidden[weight] = self._loaded(groups[-1], weight, state)
            return {"state": {}, "param_groups": groups + saved["param_groups"][len(groups) :]}

        with (
            self.register_load_state_dict_pre_hook(hide),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(hidden), prepend=True),
        ):
            super().load_state_dict(state_dict)

    @disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            super().zero_grad(False)
            return
        with no_subclass_functions():  # which would cost each converted weight six Python calls
            for group in self.param_groups:  # torch's own spends longer on a label for the profiler
                for weight in group["params"]:
                    weight.grad = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what ``closure`` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    @disable_dynamo
    def _step_all(self) -> None:
        with no_subclass_functions():
            optimizers.stepping(self, self._update_all)

    def _update_all(self) -> None:
        """Check every parameter, make all new state, and only then change any."""
        by_rows, others = self._sorted_by_way()
        updates: dict[Any, Update] = {}
        plans = [self._plan(number, group, weight, updates) for number, group, weight in others]
        fresh = [  # a table's disk may be full
            (plan.weight, name, _new_state(plan.group, plan.update, name, plan.weight))
            for plan in plans
            for name in plan.update.states
            if self.state.get(plan.weight, {}).get(name) is None
        ]
        for weight, name, value in fresh:
            self.state[weight][name] = value
        for steps in by_rows:
            steps.take()
        groups.step_on_device_([step for plan in plans if (step := self._begin(plan)) is not None])
        changed = [weight for steps in by_rows for weight in steps.weights] + [plan.weight for plan in plans]
        torch.autograd.graph.increment_version(changed)
        for plan in plans:
            if (store := _zch_store(plan.weight)) is not None:
                optimizers.after_update(self, store)

    def _sorted_by_way(self) -> tuple[list[RowSteps], list[tuple[int, Group, Tensor]]]:
        """Return the sparse steps that share a kernel call, and the other parameters that have gradients."""
        members = [(group, weight) for group in self.param_groups for weight in group["params"]]
        if len(getattr(self, "_plain_streams", ())) != len(members):
            self._plain_streams = plain_streams(len(members))
        batches: dict[tuple[int, int], RowSteps] = {}
        others = []
        kept: list[Any] = []
        for number, (group, weight) in enumerate(members):
            if (grad := weight.grad) is None:
                continue
            state = (
                self.state.get(weight) if type(grad) is RowGradient and not group.get("capturable") else None
            )
            if not state or type(step := state.get("step")) is not int or not (record := grad.record(kept)):
                others.append((number, group, weight))
                continue
            if (steps := batches.get(key := (id(group), step))) is None:
                update = self._update(group, weight, state, step + 1, True)
                steps = batches[key] = RowSteps(update, step + 1, kept)
            steps.weights.append(weight)
            steps.states.append(state)
            steps.records.append(record)
            steps.streams.append(self._plain_streams[number])
        ready = [steps for steps in batches.values() if steps.prepare()]
        if len(ready) < len(batches):
            left = {id(each) for steps in batches.values() if steps not in ready for each in steps.weights}
            others += [(number, *member) for number, member in enumerate(members) if id(member[1]) in left]
        return ready, others

    def _plan(self, number: int, group: Group, weight: Tensor, updates: dict[Any, Update]) -> _Plan:
        own = weight if isinstance(weight, SRTensor) else local_of(weight)
        if (kind := type(plain(own))).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # it has no memory
            raise TypeError(f"lowprec.optim cannot update a {kind.__name__}; use a torch.optim optimizer")
        if (store := _zch_store(weight)) is not None:
            optimizers.before_update(self, store, is_ours=True)
        is_sparse = isinstance(grad := _gradient(weight), Entries)
        if not is_sparse and group["sparse_step"] and isinstance(own, SRTensor):
            self._explain_dense_step(weight)
        state = self.state.get(weight, {})
        is_clocked = group.get("capturable")  # a `Clock` then supplies what depends on the step and `lr`
        step = 1 if is_clocked else int(state.get("step", 0)) + 1
        key = id(group), step, is_sparse, weight.dim() > 1, state.get("momentum_buffer") is None
        if key not in updates:  # these are all that `_update` asks, so most parameters share one answer
            updates[key] = self._update(
                {**group, "lr": 1.0} if is_clocked else group, weight, state, step, is_sparse
            )
        self._check_state(update := updates[key], weight, state)
        if update.rule.num_rowwise and own is not weight and _splits_rows(weight):
            raise ValueError(
                f"{type(self).__name__} needs whole rows on each rank; shard the weight with Shard(0)"
            )
        return _Plan(number, group, weight, own, grad, update, step)

    def _begin(self, plan: _Plan) -> DeviceStep | None:
        """Take a parameter's step, unless it can share its launches on a GPU: then return it."""
        number, group, weight, own, grad, update, _ = plan
        state, stored = self.state[weight], plain(own).data
        states = [local_of(state[name]) for name in update.states]
        stream, nearest, clock = [PLAIN_SEED, number, plan.step, 0], False, None
        if isinstance(own, SRTensor):
            words = words_at(own._stream.data_ptr())
            stream, nearest = words[:], own._settings.nearest
        if group.get("capturable"):
            stream[STEP] = capturable.noise_offset(own, state)
            clock = capturable.clock_of(group, state, stored.device, update.rule, isinstance(grad, Entries))
        else:
            state["step"] = plan.step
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
        """A table whose lookups we saw is dense for a reason that is known: a tie, or DDP."""
        if not (store := RowStore.of(weight)).was_looked_up:
            store.was_looked_up = True
            self._stores.append(store)
            warn(
                f"sparse_step=True, but the converted weight of shape {tuple(weight.shape)} has a dense "
                "gradient and takes dense steps. A lookup steps by rows unless it is compiled, float64 or "
                "scaled by frequency; put a weight that is not a table in a group with sparse_step=False."
            )

    def _loaded(self, group: Group, weight: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        state = {**saved, "step": int(saved.get("step", 1))}  # torch's SGD does not count its steps
        update = self._update(group, weight, state, state["step"] + 1, False)
        self._check_state(update, weight, state)
        if group.get("capturable"):
            state["step"] = torch.full((), state["step"], dtype=torch.int64, device=weight.device)
        for name in update.states:
            if state.get(name) is not None:
                state[name] = _new_state(group, update, name, weight, state[name].to_dense())
        return state

    def _check_state(self, update: Update, weight: Tensor, state: dict[str, Any]) -> None:
        for name in update.states:
            value, shape = state.get(name), weight.shape[:1] if update.is_rowwise(name) else weight.shape
            if value is None and update.rule not in (Rule.MOMENTUM, Rule.NESTEROV) and state.get("step"):
                raise ValueError(f"the optimizer's state has no {name!r}; was it saved by another optimizer?")
            if value is not None and value.shape != shape:
                raise ValueError(
                    f"the optimizer's {name!r} has shape {tuple(value.shape)}, but a parameter of shape "
                    f"{tuple(weight.shape)} needs {tuple(shape)}; to resize a ZCH table, pass the "
                    "optimizer to its grow() or load()"
                )

    def _check_group(self, group: Group) -> None:
        check_at_least_zero(group, "lr", "weight_decay")
        if group["state_dtype"] is not None:
            check_state_dtype(group["state_dtype"])
        if group.get("differentiable"):
            raise ValueError(
                "lowprec.optim does not support differentiable=True; use a torch.optim optimizer"
            )
        for weight in group["params"]:
            if weight.dtype not in (torch.float64, torch.float32, *STORAGE_DTYPES) and weight.requires_grad:
                raise TypeError(f"lowprec.optim cannot update a parameter of dtype {weight.dtype}")
            if is_part_of_rows(weight):
                raise TypeError(PART_OF_ROWS)
        self._check_options(group)

    def _claim_tables(self) -> None:
        """Tell each table's store what state it has here, and whether to keep its gradient as rows.

        The newest optimizer of a weight decides the latter.
        """
        stores = []
        for group in self.param_groups:
            for store in (RowStore.of(weight) for weight in group["params"] if weight.dim() == 2):
                store.stepper = weakref.ref(self) if group["sparse_step"] else nothing
                store.add_trainer(self, group, self._ROW_STATE)
                stores.append(store)
        self._stores = stores
        optimizers.look_again()
        rank_local.watch_optimizer(self)


def check_at_least_zero(group: Group, *names: str) -> None:
    """Raise unless each of these options is a finite number, zero or more."""
    for name in names:
        value = group[name]
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        if not (is_number and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}")


def common_scalars(group: Group) -> Scalars:
    """Return the numbers of a plain gradient step."""
    return Scalars(float(group["lr"]), -1.0 if group["maximize"] else 1.0, float(group["weight_decay"]))


def _zch_store(weight: Tensor) -> RowStore | None:
    store = RowStore.existing(weight)
    return store if store is not None and store.table() is not None else None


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


def _new_state(
    group: Group, update: Update, name: str, weight: Tensor, saved: Tensor | None = None
) -> Tensor:
    if saved is None:
        capturable.check_started(weight.device)
    own = local_of(weight)
    dtype = group["state_dtype"] or (
        own._settings.state_dtype if isinstance(own, SRTensor) else torch.float32
    )
    # bf16 could not count a row's steps, and would save row-wise Adam's second moment only two bytes.
    if dtype == torch.float32 or (update.is_rowwise(name) and update.rule != Rule.ROWWISE_ADAGRAD):
        dtype = working_dtype(plain(own))
    shape = own.shape[:1] if update.is_rowwise(name) else own.shape
    if (store := _zch_store(weight)) is not None:
        table = store.table()
        state = table.new_state(shape, dtype, used := table.extent if saved is None else len(saved))
        state[:used] = update.start if saved is None else saved
        return state
    state = with_local(weight, empty_table(shape, dtype, weight.device))
    return state.fill_(update.start) if saved is None else state.copy_(saved)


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
