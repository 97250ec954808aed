"""Packages that import torch and transformers only when those are used.

A command can then print its help, or refuse a wrong key, in a fraction of a second.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from common.base.versions import transformers_fault


@contextmanager
def importing(for_good: bool = False) -> Iterator[None]:
    """Pause the garbage collector, which otherwise takes over a third of the time to import torch.

    Args:
        for_good: also hide all objects so far from later collections, such as the one at exit.
            This is for a command's own process, since a caller's objects might never be freed.
    """
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if for_good and len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()


@importing()
def attribute(package: str, name: str, homes: Mapping[str, str], of_models: list[str]) -> Any:
    """Serve as a package's `__getattr__`, which also imports its submodules.

    Args:
        homes: the module that defines each name.
        of_models: the names that need transformers.
    """
    if name in of_models and find_spec("transformers") and (fault := transformers_fault()):
        raise fault
    if name in homes and (name not in of_models or find_spec("transformers")):
        return getattr(import_module(homes[name]), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
        return import_module(f"{package}.{name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def import_with_transformers(module: str) -> None:
    """Import `module` as soon as transformers has been imported, which may be now."""
    finder = _AfterTransformers(module)
    sys.meta_path.insert(0, finder)
    finder.import_if_due()


class _AfterTransformers(MetaPathFinder):
    """It also waits for its own package's modules, which `module` may need fully imported."""

    def __init__(self, module: str) -> None:
        self.module, self.own = module, module.partition(".")[0] + "."
        self.unfinished = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "transformers" and not name.startswith(self.own):
            return None
        specs = (other.find_spec(name, path) for other in sys.meta_path if other is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None and getattr(spec.loader, "name", None) == name:  # a loader of its own
            spec.loader.exec_module = self._watched(spec.loader.exec_module)
        return spec

    def import_if_due(self) -> None:
        if self in sys.meta_path and not self.unfinished and sys.modules.get("transformers"):
            sys.meta_path.remove(self)
            if transformers_fault() is None:
                with importing():
                    import_module(self.module)

    def _watched(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def watched(module: ModuleType) -> None:
            self.unfinished += 1
            try:
                execute(module)
            finally:
                self.unfinished -= 1
            self.import_if_due()

        return watched
