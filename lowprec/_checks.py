"""Checks and warnings that several layers share."""

import operator
import sys
import warnings

# What may stand between a user's call and a warning.
_LIBRARIES = ("lowprec", "torch", "torchao", "torchrec", "contextlib")


def positive_int(name: str, value: int, most: int | None = None) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number from 1 to ``most``."""
    return int_at_least(name, value, 1, most)


def int_at_least(name: str, value: int, least: int, most: int | None = None) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number from ``least`` to ``most``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    value = operator.index(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least:,}, got {value:,}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}")
    return value


def warn(message: str) -> None:
    """Give a ``UserWarning`` at the line of the user's code that led here."""
    level, frame = 1, sys._getframe()  # noqa: TID251
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
