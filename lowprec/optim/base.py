"""What the optimizers share: their options, their state dicts, and their claim on tables."""

import functools
import math
import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lowprec.distributed import rank_local
from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.optimizer_hooks import is_step_watched
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.rules import Scalars, Update
from lowprec.optim.state import check_state, dtype_of_state, new_state
from lowprec.optim.stepper import Group, State, Stepper
from lowprec.tables import paged_state, step_hooks
from lowprec.tables.optimizer_state import PART_OF_ROWS, is_part_of_rows, trainer_of
from lowprec.tables.store import RowStore, nothing
from lowprec.tensor.dtypes import STORAGE_DTYPES, check_state_dtype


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

    @staticmethod
    def _update(group: Group, weight: Tensor, state: State, step: int, is_lazy: bool) -> Update:
        """See ``Describe``."""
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

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap ``step`` as torch does, but spare it a label for the profiler while nobody looks on."""
        hooked = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_watched = torch.compiler.is_compiling() or is_step_watched(optimizer)
            return (hooked if is_watched else func)(optimizer, *args, **kwargs)

        return step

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
        with torch.set_grad_enabled(False), no_subclass_functions():
            step_hooks.stepping(self, lambda: self._stepper.take(self._stepper.members()))

    def _start_state(self) -> None:
        """Make the state that the first step would."""
        for group in self.param_groups:
            for weight in group["params"]:
                update = self._update(group, weight, {}, 1, True)
                own = {name: new_state(weight, group["state_dtype"], update, name) for name in update.states}
                self.state[weight] = {"step": 0, **own}

    def _dtype_of_state(self, weight: Tensor, name: str) -> torch.dtype:
        """Return the dtype to which a load must bring some state."""
        group = trainer_of(self, weight).group
        return dtype_of_state(weight, group["state_dtype"], self._update(group, weight, {}, 1, True), name)

    def _loaded(self, group: Group, weight: Tensor, saved: State) -> State:
        state = {**saved, "step": int(saved.get("step", 1))}  # torch's SGD does not count its steps
        update = self._update(group, weight, state, state["step"] + 1, False)
        check_state(update, weight, state)
        if group.get("capturable"):
            state["step"] = torch.full((), state["step"], dtype=torch.int64, device=weight.device)
        for name in update.states:
            if state.get(name) is not None:
                state[name] = new_state(weight, group["state_dtype"], update, name, state[name])
        return state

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
        self._stores, self._stepper = stores, Stepper(self, self._update)
        paged_state.save_used_rows(self)
        step_hooks.look_again()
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
    sign = -1.0 if group["maximize"] else 1.0
    return Scalars(float(group["lr"]), sign, float(group.get("weight_decay", 0)))
