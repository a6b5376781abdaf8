"""Adam and AdamW, and Adam by row."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.rules import Rule, Scalars, Update
from lowprec.optim.base import FusedOptimizer, check_at_least_zero, common_scalars
from lowprec.optim.stepper import Group, State


def adam_update(group: Group, weight: Tensor, state: State, step: int, is_lazy: bool) -> Update:
    """Describe a step of Adam or AdamW, ours or torch's. A lazy one is that of ``SparseAdam``."""
    (beta1, beta2), s = map(float, group["betas"]), _uncorrected_scalars(group)
    lr, root = s.lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
    # SparseAdam adds eps to the root before correcting its bias, and Adam afterwards.
    s = s._replace(lr=lr * root) if is_lazy else s._replace(lr=lr, root_scale=1 / root)
    if group.get("amsgrad"):
        return Update(Rule.AMSGRAD, s, Adam._ROW_STATE)
    return Update(Rule.ADAM, s, Adam._ROW_STATE[:2])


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

    _update = staticmethod(adam_update)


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


class RowwiseAdam(Adam):
    """Adam with one second moment and one step count for each row, which take 8 bytes together.

    The second moment follows the row's mean squared gradient. Each row corrects its bias by its own count,
    so one that is first used late, or has gone to a new id, starts as the first did. A row whose gradient is
    all zeros takes no step. The momentum is kept in ``state_dtype``, and with ``betas[0] == 0`` not at all.

    >>> from lowprec import ZCHEmbedding
    >>> table = ZCHEmbedding(1000, 64, dtype=torch.int8)
    >>> optimizer = RowwiseAdam(table.parameters(), lr=0.01, betas=(0, 0.999), sparse_step=True)
    >>> for ids in ([3, 2**50], [3]):
    ...     optimizer.zero_grad()
    ...     table(torch.tensor(ids)).sum().backward()
    ...     optimizer.step()
    >>> optimizer.state[table.weight]["row_steps"][:3]
    tensor([2., 1., 0.])
    """

    _ROW_STATE = ("exp_avg_sq", "row_steps", "exp_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
        state_dtype: torch.dtype | None = None,
        sparse_step: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            maximize=maximize,
            capturable=capturable,
            decoupled_weight_decay=decoupled_weight_decay,
            state_dtype=state_dtype,
            sparse_step=sparse_step,
        )

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        if group["amsgrad"]:
            raise ValueError("RowwiseAdam does not support amsgrad=True; use Adam")

    @staticmethod
    def _update(group: Group, weight: Tensor, state: State, step: int, is_lazy: bool) -> Update:
        if group["betas"][0]:
            return Update(Rule.ROWWISE_ADAM, _uncorrected_scalars(group), RowwiseAdam._ROW_STATE)
        return Update(Rule.ROWWISE_RMSPROP, _uncorrected_scalars(group), RowwiseAdam._ROW_STATE[:2])


def _uncorrected_scalars(group: Group) -> Scalars:
    """Return the numbers of a step of Adam, before any correction of its bias."""
    (beta1, beta2), s = map(float, group["betas"]), common_scalars(group)
    if group.get("decoupled_weight_decay"):
        s = s._replace(l2=0.0, shrink=1 - s.lr * s.l2)
    return s._replace(eps=float(group["eps"]), keep=beta1, gain=1 - beta1, square_gain=1 - beta2)
