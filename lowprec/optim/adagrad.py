"""Adagrad, by element and by row."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowprec.kernels.rules import Rule, Update
from lowprec.optim.base import FusedOptimizer, check_at_least_zero, common_scalars
from lowprec.optim.stepper import Group, State


def adagrad_update(group: Group, weight: Tensor, state: State, step: int, is_lazy: bool) -> Update:
    """Describe a step of Adagrad, ours or torch's."""
    lr = float(group["lr"]) / (1 + (step - 1) * group["lr_decay"])
    scalars = common_scalars(group)._replace(lr=lr, eps=float(group["eps"]))
    return Update(Rule.ADAGRAD, scalars, Adagrad._ROW_STATE, group["initial_accumulator_value"])


class Adagrad(FusedOptimizer):
    """``torch.optim.Adagrad``, fused. In a sparse step, weight decay applies to the touched rows."""

    _ROW_STATE = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        sparse_step: bool = False,
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        own["capturable"] = capturable
        super().__init__(params, own, lr, weight_decay, maximize, differentiable, state_dtype, sparse_step)

    def _check_options(self, group: Group) -> None:
        check_at_least_zero(group, "lr_decay", "initial_accumulator_value", "eps")

    _update = staticmethod(adagrad_update)


class RowwiseAdagrad(Adagrad):
    """Adagrad with one number of state for each row: the sum of its mean squared gradients.

    This is FBGEMM's ``EXACT_ROWWISE_ADAGRAD``. A row is an index of the first dimension, so for a
    bias it is plain Adagrad.

    >>> from lowprec import ZCHEmbeddingBag
    >>> table = ZCHEmbeddingBag(1000, 64, mode="sum")
    >>> optimizer = RowwiseAdagrad(table.parameters(), lr=0.05, sparse_step=True)
    >>> table(torch.tensor([[3, 2**50]])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["sum"][:3]
    tensor([1., 1., 0.])
    """

    @staticmethod
    def _update(group: Group, weight: Tensor, state: State, step: int, is_lazy: bool) -> Update:
        update = adagrad_update(group, weight, state, step, is_lazy)
        return update._replace(rule=Rule.ROWWISE_ADAGRAD) if weight.dim() > 1 else update
