"""Adam and AdamW."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.rules import Rule
from lowprec.optim.base import FusedOptimizer, Group, Update, check_at_least_zero, common_scalars


class Adam(FusedOptimizer):
    """``torch.optim.Adam``, fused. A sparse step follows ``SparseAdam``, and decays the touched rows."""

    _ROW_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state_dtype: torch.dtype | None = None,
        sparse_step: bool = False,
    ) -> None:
        own = {
            "betas": betas,
            "eps": eps,
            "amsgrad": amsgrad,
            "capturable": capturable,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, own, lr, weight_decay, maximize, differentiable, state_dtype, sparse_step)

    def _check_options(self, group: Group) -> None:
        check_at_least_zero(group, "eps")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(
                f"betas must be two numbers, each at least 0 and below 1; got {group['betas']!r}"
            )

    def _update(
        self, group: Group, weight: Tensor, state: dict[str, Any], step: int, is_sparse: bool
    ) -> Update:
        (beta1, beta2), s = map(float, group["betas"]), common_scalars(group)
        if group["decoupled_weight_decay"]:
            s = s._replace(l2=0.0, shrink=1 - s.lr * s.l2)
        lr, root = s.lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
        # SparseAdam adds eps to the root before correcting its bias, and Adam afterwards.
        s = s._replace(lr=lr * root) if is_sparse else s._replace(lr=lr, root_scale=1 / root)
        s = s._replace(eps=float(group["eps"]), keep=beta1, gain=1 - beta1, square_gain=1 - beta2)
        if group["amsgrad"]:
            return Update(Rule.AMSGRAD, s, self._ROW_STATE)
        return Update(Rule.ADAM, s, self._ROW_STATE[:2])


class AdamW(Adam):
    """``torch.optim.AdamW``, fused. The decay and the update are rounded together, once."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        sparse_step: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=True,
            state_dtype=state_dtype,
            sparse_step=sparse_step,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state dict of an Adam must not change the kind of decay
            group["decoupled_weight_decay"] = True
