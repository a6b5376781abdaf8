"""Installing a global hook or wrapper once, when the first object needs it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from lowprec.integrations.private_names import missing

_INSTALLED: dict[Any, object] = {}


def once(install: Callable[..., Any], *args: Any) -> None:
    """Call ``install(*args)``, unless that has been done. If it raises, the next call tries again."""
    key, claim = (install, args), object()
    # setdefault is atomic, and unlike a lock it cannot be left held in a forked child.
    if _INSTALLED.setdefault(key, claim) is claim:
        try:
            install(*args)
        except BaseException:
            del _INSTALLED[key]
            raise


def wrap_method(owner: type | ModuleType, name: str, wrapper: Callable[[Any], Any], feature: str) -> None:
    """Replace the method ``name`` of ``owner`` with ``wrapper(method)``."""
    if not hasattr(owner, name):
        package = f"{owner.__module__}." if isinstance(owner, type) else ""
        raise missing(f"{package}{owner.__name__}.{name}", feature)
    setattr(owner, name, wrapper(getattr(owner, name)))


def attribute(owner: Any, name: str, feature: str) -> Any:
    """Return a private attribute of an object from another library, or say that it has gone."""
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = next(kind for kind in type(owner).__mro__ if kind.__module__.startswith("torch"))
        raise missing(f"{kind.__module__}.{kind.__name__}.{name}", feature) from None
