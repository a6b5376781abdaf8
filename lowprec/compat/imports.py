"""Acting on another library's module when the program imports it, without importing it ourselves."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Action = Callable[[Any], None]


def when_imported(name: str, action: Action) -> None:
    """Call ``action`` with the module ``name``: now if it is loaded, and otherwise as soon as it is.

    The action may run in the middle of other imports, so it should import nothing.
    """
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        # A new list, since an import in another thread may be going through the old one.
        sys.meta_path = [_Finder(name, action), *sys.meta_path]


class _Finder:
    """Has the other finders find one module, and leaves ``sys.meta_path`` once that has loaded."""

    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *place: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = [f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, *place) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec.loader, self._on_loaded)
            spec.loader = loader
        return spec

    def _on_loaded(self, module: Any) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._action(module)


class _Loader:
    """Stands in for a module's loader until it runs."""

    def __init__(self, loader: Any, then: Action) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
