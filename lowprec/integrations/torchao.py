"""Letting a config see the whole model, and choose the default filter of torchao's ``quantize_``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

_WALK = "_replace_with_custom_fn_if_matches_filter"
_WALK_PARAMETERS = ["model", "replacement_fn", "filter_fn", "cur_fqn", "device", "extra_args"]


def take_over_walk(api: Any, handler: Callable[..., Any], convert: Callable[..., nn.Module]) -> None:
    """Have ``api.quantize_`` call ``convert(walk, model, filter_fn, config, device)`` for ``handler``.

    ``filter_fn`` is ``None`` where the user gave none. torchao's default matches only ``nn.Linear``,
    and no supported API lets a config change it. Were this to stop working unnoticed, the wrong layers
    would be converted, so it is checked.
    """
    walk: Any = getattr(api, _WALK, None)
    default = getattr(api, "_is_linear", api)
    entry = inspect.unwrap(api.quantize_)
    is_called = _WALK in entry.__code__.co_names and default in entry.__defaults__
    if walk is None or not is_called or list(inspect.signature(walk).parameters) != _WALK_PARAMETERS:
        raise RuntimeError(
            f"lowprec needs torchao's quant_api.{_WALK} for quantize_, but it has changed; "
            "install a version that docs/installing.md lists"
        )

    @functools.wraps(walk)
    def route(
        model: nn.Module,
        replacement_fn: Any,
        filter_fn: Any,
        cur_fqn: str = "",
        device: Any = None,
        extra_args: Any = (),
    ) -> Any:
        if replacement_fn is not handler:
            return walk(model, replacement_fn, filter_fn, cur_fqn, device, extra_args)
        return convert(walk, model, None if filter_fn is default else filter_fn, extra_args[0], device)

    setattr(api, _WALK, route)
