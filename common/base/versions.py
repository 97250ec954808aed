"""Our version, and the oldest transformers that the models run on. The ops do not import it."""

from importlib.util import find_spec

from common.errors import UserError

__version__ = "0.3.0"

# pyproject.toml's floor. Below it, the cache has another name, and ours is silently dropped.
TRANSFORMERS_FLOOR = (5, 27)


def transformers_fault() -> UserError | None:
    """Return why the installed transformers cannot be used, if it cannot."""
    floor = ".".join(map(str, TRANSFORMERS_FLOOR))
    fix = f"Run `pip install 'transformers>={floor}'`."
    if find_spec("transformers") is None:
        return UserError("The models need transformers, which is not installed.", fix)
    import transformers

    installed = transformers.__version__
    if tuple(map(int, installed.split(".")[:2])) < TRANSFORMERS_FLOOR:
        cause = f"transformers {installed} is installed, and {floor} or later is needed."
        return UserError(cause, fix)
    return None


def require_transformers() -> None:
    if fault := transformers_fault():
        raise fault
