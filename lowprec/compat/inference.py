"""Wrappers around the tools with which torchrec's users hand a trained model to a server."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable, Collection
from typing import Any

from lowprec.compat.hooks import wrap_method

_FEATURE = "refusing to load a ZCH table into a stock one"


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


class _Refused(ValueError):
    """Tells our error from the others in a ``CheckpointException``."""


def check_checkpoint_loads(check: Callable[[Collection[str], Collection[str]], None]) -> None:
    """Have ``dcp.load`` call ``check(saved keys, wanted keys)`` before it reads, and raise its ValueError."""
    dcp: Any = importlib.import_module("torch.distributed.checkpoint")

    def checking(plan: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(plan)
        def create_local_plan(planner: Any) -> Any:
            try:
                check(planner.metadata.state_dict_metadata, planner.state_dict)
            except ValueError as error:
                raise _Refused(*error.args) from None
            return plan(planner)

        return create_local_plan

    def plainly(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def _load_state_dict(*args: Any, **kwargs: Any) -> Any:
            try:
                return load(*args, **kwargs)
            except dcp.CheckpointException as failed:  # which `except Exception` would miss
                for error, _ in failed.failures.values():
                    if isinstance(error, _Refused):
                        raise ValueError(*error.args) from None
                raise

        return _load_state_dict

    wrap_method(dcp.DefaultLoadPlanner, "create_local_plan", checking, _FEATURE)
    if hasattr(dcp.state_dict_loader, "_load_state_dict"):  # without it, the error is only less plain
        dcp.state_dict_loader._load_state_dict = plainly(dcp.state_dict_loader._load_state_dict)
