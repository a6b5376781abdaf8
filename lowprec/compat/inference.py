"""Wrappers around the tools with which torchrec's users hand a trained model to a server."""

import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any


def before_calls(path: str, prepare: Callable[..., Any]) -> None:
    """Have the function at ``path`` first call ``prepare(*arguments)``, which may return a new first one.

    Programs import these functions by name, often before lowprec, so the function object itself is changed.
    """
    module, _, name = path.rpartition(".")
    function = getattr(importlib.import_module(module), name)
    original = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__

    def prepared(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs)
        first = prepare(*given.args)
        return original(given.args[0] if first is None else first, *given.args[1:], **given.kwargs)

    function.__code__, function.__wrapped__ = _forward_call.__code__, original
    function.__defaults__, function.__kwdefaults__ = None, {"_target": prepared}


def _forward_call(*args: Any, _target: Any, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)
