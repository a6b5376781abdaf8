"""Tables that the backward pass updates, as ``fused_params`` and ``apply_optimizer_in_backward`` ask."""

import weakref
from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer

from lowprec.integrations import in_backward
from lowprec.integrations.autograd import after_backward, backward_pass_id
from lowprec.tables.store import RowStore
from lowprec.torchrec.collections.fused_params import Choice, choose


class InBackward(FusedOptimizer):
    """Shows an optimizer to torchrec's schedulers and checkpoints. The backward pass takes its steps."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, Tensor]) -> None:
        super().__init__(weights, optimizer.state, optimizer.param_groups)
        self._optimizer, self._queued_in = optimizer, -1

    def step(self, closure: object = None) -> None:
        """Do nothing."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Do nothing."""

    def _queue(self) -> None:
        if self._queued_in != backward_pass_id():
            self._queued_in = backward_pass_id()
            after_backward(partial(after_backward, self._take_step))  # after any averaging between ranks

    def _take_step(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()


def for_shards(weights: Mapping[str, Tensor], choices: Mapping[str, Choice]) -> list[InBackward]:
    """Give a sharded module's weights their optimizers. Those with the same choice share one, for speed."""
    alike: dict[str, dict[str, Tensor]] = {}
    for key, choice in choices.items():
        alike.setdefault(repr(choice), {})[key] = weights[key]
    shown = []
    for own in alike.values():
        kind, options = choices[next(iter(own))]
        optimizer = kind(list(own.values()), **options)
        optimizer._start_state()  # torchrec loads state only into state that exists
        shown.append(InBackward(optimizer, own))
        for weight in own.values():
            in_backward.detach(weight)
            in_backward.mark(weight, optimizer)
            RowStore.of(weight).on_gradient = weakref.WeakMethod(shown[-1]._queue)
    return shown


def carry_over(name: str, old: Tensor, new: Tensor) -> None:
    """Give ``new`` the optimizers that step ``old`` in the backward pass, outside any sharded module.

    torch's classes stay. torchrec's would make a dense gradient, or cannot step at all, so ours take over.
    """
    pairs = []
    for request, optimizer in zip(in_backward.requests_of(old), in_backward.optimizers_of(old), strict=False):
        if request.kind.__module__.startswith("torchrec."):
            defaults = vars(optimizer).get("defaults", {})  # a placeholder has none
            own = {key: value for key, value in defaults.items() if key == "eps"} | request.options
            choice = choose(name, [request._replace(options=own)], None)
            assert choice is not None
            # One that has stepped has state to keep.
            if not (old is new and getattr(optimizer, "state", {}).get(old, {}).get("step")):
                optimizer = choice.kind([new], **choice.options)
        elif old is not new:
            optimizer = request.kind([new], **request.options)
        pairs.append((request, optimizer))
    has_hook = in_backward.detach(new) or old is not new
    for number, (request, optimizer) in enumerate(pairs):
        in_backward.attach(new, request, optimizer, has_hook and not number)


def fused_optimizer_of(collection: nn.Module) -> CombinedOptimizer:
    """Return the optimizers that ``apply_optimizer_in_backward`` gave to an unsharded collection."""
    return CombinedOptimizer(
        [
            InBackward(optimizer, {name: weight})
            for name, weight in collection.named_parameters()
            for optimizer in in_backward.optimizers_of(weight)
        ]
    )
