"""Telling when accelerate, or transformers likewise, is about to replace a parameter."""

import sys
from typing import Any

_SETTERS = ("set_module_tensor_to_device", "set_param_for_module")


def outside_caller() -> Any:
    """Return the frame of the nearest caller that is neither ours nor torch's."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("lowprec.", "torch.")):
        frame = frame.f_back
    return frame


def is_called_by_setter() -> bool:
    """Return whether the caller is one that compares a parameter's shape with that of its saved form.

    Were they renamed, they would refuse packed rows for their shape.
    """
    return outside_caller().f_code.co_name in _SETTERS
