"""How both commands read their options, so that one set of habits serves for each."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NoReturn

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


class Parser(argparse.ArgumentParser):
    """Raises ``ValueError`` for a mistake, with a message of one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working as soon as a later release added a flag that began the same.
        super().__init__(allow_abbrev=False, **options)

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse a command line, in which flags may come anywhere."""
        options, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            word = next((each for each in unknown if each.startswith("-")), unknown[0]).partition("=")[0]
            if likely := difflib.get_close_matches(
                word, re.findall(r"--[\w-]+", self.format_help()), 1, 0.75
            ):
                raise ValueError(f"there is no option {word}; did you mean {likely[0]}?")
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return options

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; --help lists the options")


def number(text: str) -> Decimal:
    """Read a number exactly, however many digits it has.

    >>> number("2.5M") == number("2_500_000") == number("25e5")
    True
    """
    match = re.fullmatch(r"(-?\d+(?:\.\d+)?(?:e\d\d?)?)([kmb]?)", text.lower().replace("_", ""))
    if match is None:
        raise ValueError(f"{text!r} is not a number such as 5000, 2.5M or 1e10")
    return Decimal(match[1]) * _SUFFIXES[match[2]]


def whole(text: str) -> int:
    """Read a number that must have no fraction."""
    value = number(text)
    if value != int(value):
        raise ValueError(f"{text!r} is not a whole number")
    return int(value)


def explained(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a ``type`` for an option. argparse would replace the message of a plain ``ValueError``."""

    def converted(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return converted
