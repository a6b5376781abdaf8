"""Following a gradient that ``torch.autograd.grad`` has returned, so that its rows stay pinned.

Such a gradient is not in ``.grad``, and may be summed by hand. Its rows are pinned while any tensor
computed from it lives. If its values go where they cannot be followed, such as into a plain tensor
in place, they are pinned until the next step.
"""

import copy
import weakref
from collections.abc import Iterable
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.engine import version_of
from lowprec.compat.tensors import no_subclass_functions, shares_memory, tree_leaves

_HOLD_NO_VALUES = (Number, str, torch.dtype, torch.device, torch.layout, torch.autograd.graph.Node)


class Claim:
    """The rows of one such gradient. The tensors computed from it hold its ``Token``."""

    def __init__(self, weight: Tensor, values: Tensor, rows: Tensor, token: "Token") -> None:
        self.rows, self.values, self.version = rows, values, version_of(weight)
        self._token, self._is_kept, self._is_released = weakref.ref(token), False, False
        token.claims.append(self)

    @property
    def is_live(self) -> bool:
        return not self._is_released and (self._is_kept or self._token() is not None)

    def keep(self, target: Any = None) -> None:
        """Keep the rows until the next step, unless the gradient has just gone into the table itself."""
        is_plain = isinstance(target, Tensor) and target.layout == torch.strided
        self._is_kept = True
        if is_plain and shares_memory(target, self.values):
            self.release()

    def release(self) -> None:
        self._is_released = True


class Token:
    """Its claims last as long as it does."""

    def __init__(self) -> None:
        self.claims: list[Claim] = []


def keep(tokens: Iterable[Token], target: Any = None) -> None:
    """Note that the gradients of ``tokens`` have gone where they cannot be followed."""
    for token in tokens:
        for claim in token.claims:
            claim.keep(target)


def follow(gradient: Tensor, tokens: frozenset[Token]) -> None:
    """Have a tensor that nobody else has seen yet hold ``tokens``, and pass them on."""
    if type(gradient) in (Tensor, LooseGradient):
        tokens |= vars(gradient).get("tokens", tokens)
        gradient.__class__ = LooseGradient
        vars(gradient)["tokens"] = tokens
    elif hasattr(gradient, "follow"):
        gradient.follow(tokens)
    else:
        keep(tokens)


def settle(gradient: Tensor | None) -> None:
    """Make a gradient that an optimizer is about to use a plain tensor, so that its state is plain too."""
    if type(gradient) is LooseGradient:
        keep(vars(gradient).pop("tokens"))
        gradient.__class__ = Tensor  # type: ignore[assignment]


class LooseGradient(Tensor):
    """A plain tensor in every way, but that the results of ops on it hold its tokens too."""

    tokens: frozenset[Token]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        held = (token for each in given if type(each) is cls for token in each.tokens)
        tokens = frozenset(token for token in held if any(claim.is_live for claim in token.claims))
        if all(issubclass(kind, cls) for kind in types):
            with no_subclass_functions():
                result = func(*args, **kwargs or {})
        else:
            keep(tokens)
            return NotImplemented
        with no_subclass_functions():
            for output in tree_leaves(result) if tokens else ():
                if output is None and func.__name__ != "__get__":  # it wrote to an argument
                    keep(tokens, given[0])
                elif not isinstance(output, Tensor):
                    keep(() if output is None or isinstance(output, _HOLD_NO_VALUES) else tokens)
                elif any(output is each for each in given):
                    keep(tokens - vars(output).get("tokens", frozenset()), output)
                elif output.dim():
                    follow(output, tokens)
        return result

    def _plain(self) -> Tensor:
        with no_subclass_functions():
            return self.detach()

    def tolist(self) -> Any:
        keep(self.tokens)
        return self._plain().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        keep(self.tokens)
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        follow(twin := copy.deepcopy(self._plain()), self.tokens)
        return twin
