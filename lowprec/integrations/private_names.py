"""Looking up a private name, so that its loss fails one feature and not the import."""

import pkgutil
from typing import Any, NoReturn


def private(path: str, feature: str) -> Any:
    """Return the object at a dotted ``path``. If it has gone, return one that raises when it is used.

    >>> private("torch._C._no_such_name", "sparse steps")()
    Traceback (most recent call last):
    RuntimeError: lowprec needs torch._C._no_such_name for sparse steps, but this torch has no such name; install a version that docs/installing.md lists
    """  # noqa: E501
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing(path, feature)


def missing(path: str, feature: str) -> RuntimeError:
    """Return the error for a private name that has gone."""
    return RuntimeError(
        f"lowprec needs {path} for {feature}, but this {path.partition('.')[0]} has no such name; "
        "install a version that docs/installing.md lists"
    )


class _Missing:
    def __init__(self, path: str, feature: str) -> None:
        self._names = path, feature

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise missing(*self._names)

    __call__ = __bool__ = __instancecheck__ = __iter__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # inspection, as by doctest, is not use
            raise AttributeError(name)
        self._refuse()
