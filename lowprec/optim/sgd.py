"""Stochastic gradient descent."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.rules import Rule, Update
from lowprec.optim.base import FusedOptimizer, check_at_least_zero, common_scalars
from lowprec.optim.stepper import Group, State


def sgd_update(group: Group, weight: Tensor, state: State, step: int, is_lazy: bool) -> Update:
    """Describe a step of SGD, ours or torch's."""
    if not group["momentum"]:
        return Update(Rule.SGD, common_scalars(group))
    gain = 1.0 if state.get("momentum_buffer") is None else 1.0 - group["dampening"]
    scalars = common_scalars(group)._replace(keep=float(group["momentum"]), gain=gain)
    return Update(Rule.NESTEROV if group["nesterov"] else Rule.MOMENTUM, scalars, SGD._ROW_STATE)


class SGD(FusedOptimizer):
    """``torch.optim.SGD``, fused. In a sparse step, an untouched row gets no momentum and no decay."""

    _ROW_STATE = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        sparse_step: bool = False,
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        own["capturable"] = capturable
        super().__init__(params, own, lr, weight_decay, maximize, differentiable, state_dtype, sparse_step)

    def _check_options(self, group: Group) -> None:
        check_at_least_zero(group, "momentum")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov=True needs momentum above 0 and dampening=0")

    _update = staticmethod(sgd_update)
