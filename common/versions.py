"""The oldest transformers that the models run on. The ops do not import it."""

from importlib.util import find_spec

from common.errors import UserError

# pyproject.toml's floor. Earlier releases name the cache differently, and silently drop ours.
TRANSFORMERS_FLOOR = (5, 27)


def transformers_fault() -> UserError | None:
    """Return why the installed transformers cannot be used, if it cannot."""
    floor = ".".join(map(str, TRANSFORMERS_FLOOR))
    fix = f"Run `pip install 'transformers>={floor}'`."
    if find_spec("transformers") is None:
        return UserError("The models need transformers, which is not installed.", fix)
    from transformers import __version__

    if tuple(map(int, __version__.split(".")[:2])) < TRANSFORMERS_FLOOR:
        cause = f"transformers {__version__} is installed, and {floor} or later is needed."
        return UserError(cause, fix)
    return None


def require_transformers() -> None:
    if fault := transformers_fault():
        raise fault


def missing_attribute(package: str, name: str, needing_transformers: list[str]) -> Exception:
    """Return what a package's `__getattr__` raises."""
    installed = name in needing_transformers and find_spec("transformers") is not None
    fault = transformers_fault() if installed else None
    return fault or AttributeError(f"module {package!r} has no attribute {name!r}")
