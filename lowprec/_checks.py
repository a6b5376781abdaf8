"""Argument checks that several layers share."""

import operator


def positive_int(name: str, value: int, most: int | None = None) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number from 1 to ``most``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    value = operator.index(value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value:,}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}")
    return value
