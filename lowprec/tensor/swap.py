"""Changing what a parameter is without changing which object it is, so ties and optimizers hold."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.in_backward import detached
from lowprec.integrations.tensors import restore_hooks, use_count
from lowprec.tensor.pickling import foreign_attributes


def replace_(parameter: Tensor, new: Tensor) -> None:
    """Make ``parameter`` become ``new``, but keep its attributes and hooks. Its gradient is dropped."""
    with detached(parameter):
        keep_attributes(vars(parameter), new)
        parameter.grad = None
        torch.utils.swap_tensors(parameter, new)
        restore_hooks(parameter)


def keep_attributes(attributes: dict[str, Any], new: Tensor) -> None:
    """Give ``new`` what others had set on the tensor that it replaces."""
    for name, value in foreign_attributes(attributes).items():
        vars(new).setdefault(name, value)


def check_replaceable(name: str, parameter: Any) -> None:
    """Raise if ``replace_`` would fail. A graph whose backward pass is over is no obstacle."""
    with detached(parameter):
        allowed, accumulator = 1, None
        if use_count(parameter) > 1 and parameter.requires_grad:
            allowed, accumulator = 2, torch.autograd.graph.get_gradient_edge(parameter).node
        is_in_use = use_count(parameter) > allowed or bool(weakref.getweakrefs(parameter))
        del accumulator  # it was held so that it would be counted, whether or not a graph holds it too
    if is_in_use:
        raise RuntimeError(
            f"{name} cannot be replaced in place while a view of it, a weak reference to it or an "
            "unfinished autograd graph is alive; delete those first"
        )
