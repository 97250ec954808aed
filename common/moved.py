"""Keeps moved modules and renamed objects importable under their released names."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED: dict[str, str] = {}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def keep_importable(moved: dict[str, str]) -> None:
    """Make each old name a second name of the module that it maps to."""
    if not MOVED:
        sys.meta_path.insert(0, _Aliases())
    MOVED.update(moved)


def renamed(module: str, **released: object) -> Callable[[str], object]:
    """Return a `__getattr__` for `module` that serves its objects under their released names."""

    def attribute(name: str) -> object:
        if name not in released:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return released[name]

    return attribute
