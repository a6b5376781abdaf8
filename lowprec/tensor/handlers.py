"""The tables through which every op on an ``SRTensor`` passes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowprec.integrations.aten import Op, is_composite, is_mutable

Handler = Callable[..., Any]
# Keys are overloads, overload packets, or the kinds that `kind_of` gives to all other ops.
ATEN_OPS: dict[Any, Handler] = {}
FUNCTIONS: dict[Any, Handler] = {}


class _Call(threading.local):
    """What an op is a part of. ``empty_like`` may make a user's table, a weight's next home, or scratch."""

    function: Handler | None = None  # the torch function that was called with an SRTensor, while it runs
    is_move = False


CALL = _Call()


@contextlib.contextmanager
def moving() -> Iterator[None]:
    """Have the copies made here take the place of their originals."""
    was_move, CALL.is_move = CALL.is_move, True
    try:
        yield
    finally:
        CALL.is_move = was_move


def implements(*keys: Any) -> Callable[[Handler], Handler]:
    """Register ``handler(func, *args, **kwargs)``. ``NotImplemented`` passes to the general rule."""
    return functools.partial(_register, ATEN_OPS, keys)


def overrides(*functions: Any) -> Callable[[Handler], Handler]:
    """Register an eager stand-in for a torch function. ``NotImplemented`` passes to torch's own."""
    return functools.partial(_register, FUNCTIONS, functions)


@functools.cache
def handler_of(func: Op) -> Handler:
    """Return what does ``func`` on 16-bit tensors."""
    return ATEN_OPS.get(func) or ATEN_OPS.get(func.overloadpacket) or ATEN_OPS[kind_of(func)]


@functools.cache
def kind_of(func: Op) -> str:
    """Return the key of the general rule for ``func``."""
    if "c10d" in func.namespace:
        return "collective"
    if is_composite(func):
        return "composite"
    if torch.Tag.inplace_view in func.tags:
        return "reshape in place"
    if is_mutable(func):
        return "write"
    return "view" if func.is_view else "read"


def _register(table: dict[Any, Handler], keys: tuple[Any, ...], handler: Handler) -> Handler:
    table.update(dict.fromkeys(keys, handler))
    return handler
