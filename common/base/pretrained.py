"""Other people's models and tokenizers, from a folder, transformers' cache or the Hub.

What is cached is used with no request. Nothing is sent to another service, and no code is run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, AutoTokenizer

from common.base.checksums import has_damaged_weights
from common.base.rotary import forget_earlier_lengths
from common.data.hub import http_status
from common.errors import UserError, first_line

# transformers treats these files as optional, so an interrupted download would look complete.
TOKENIZER_EXTRAS = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
MODEL_EXTRAS = ("generation_config.json",)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


@contextmanager
def loading(what: str, name: str | Path, if_missing: str, if_broken: str) -> Iterator[None]:
    """Turn whatever a loader raises into a `UserError` that tells a missing folder from a bad one.

    Args:
        if_missing, if_broken: the advice for each case.
    """
    require_findable(what, name, if_missing)
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the loaders raise all kinds
        where, cause = _located(name), first_line(error)
        if folder_of(name):
            raise UserError(f"The {what} {name} cannot be loaded: {cause}.", if_broken) from None
        raise UserError(
            f"The {what} {name} cannot be loaded: there is no folder {Path(where).absolute()}, "
            f"and the Hub did not provide it ({cause}).",
            if_missing,
        ) from None


def require_findable(what: str, name: str | Path, fix: str) -> None:
    """Refuse a name that is neither a folder nor shaped like a Hub id."""
    path = Path(_located(name))
    try:
        if not os.path.isdir(path):  # noqa: PTH112, as Path's raises for a name too long
            validate_repo_id(str(name))
    except HFValidationError:
        cause = f"The {what} {name} cannot be loaded: there is no folder {path.absolute()}."
        raise UserError(cause, fix) from None


def cached_file(name: str, file: str) -> Path | None:
    found = try_to_load_from_cache(name, file)
    return Path(found) if isinstance(found, str) else None


def download_optional(name: str, file: str) -> Path | None:
    try:
        return Path(hf_hub_download(name, file))
    except OSError as error:
        # By status, since a mirror of the Hub may not mark a missing file as the Hub does.
        if http_status(error) not in (403, 404):
            raise
    return None


def folder_of(name: str | Path) -> Path | None:
    """Return the folder of a model that is local, or whose config is in the cache."""
    if (path := Path(_located(name))).is_dir():
        return path
    return (config := cached_file(str(name), "config.json")) and config.parent


def load_tokenizer(name: str | Path) -> Any:
    """Return transformers' tokenizer for a Hub id or folder."""
    where = _located(name)
    # With a cached config.json alone, transformers builds an empty tokenizer and raises nothing.
    is_here = Path(where).is_dir() or any(cached_file(where, file) for file in VOCABULARIES)
    tokenizer = _load(AutoTokenizer, where, is_here, TOKENIZER_EXTRAS)
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
        raise FileNotFoundError("it has no tokenizer files")
    return tokenizer


def load_config(name: str | Path, extras: tuple[str, ...] = ()) -> Any:
    """If the config has to be downloaded, so are those of the files `extras` that exist."""
    return _load(AutoConfig, _located(name), True, extras)


def load_model(kind: Any, name: str | Path, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Return a model from its safetensors, and refuse to fill missing weights at random.

    Args:
        kind: a class with `from_pretrained`.
        unused: prefixes of the weights that may be missing.
    """
    if (folder := folder_of(name)) and has_damaged_weights(folder):
        raise ValueError("its weights are truncated or damaged")
    options = safe_options(name) | options | {"output_loading_info": True}
    # Otherwise transformers asks a service to convert .bin files and to open a pull request.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        model, report = _load(kind, _located(name), True, MODEL_EXTRAS, **options)
    if missing := [key for key in report["missing_keys"] if not key.startswith(unused)]:
        raise ValueError(f"its weights lack {min(missing)}")
    forget_earlier_lengths(model)
    return model


def safe_options(name: str | Path) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` that rule out pickles and the Hub's kernels."""
    kernels = {"attn_implementation": _own_attention(name), "experts_implementation": None}
    return {"use_safetensors": True} | kernels


def _own_attention(name: str | Path) -> str | None:
    """A config may name a kernel on the Hub, which transformers would fetch and import."""
    with suppress(ValueError):  # an adapter has no config
        if load_config(name)._attn_implementation == "eager":
            return "eager"
    return None


def _located(name: str | Path) -> str:
    return str(Path(name).expanduser()) if str(name).startswith("~") else str(name)


def _load(kind: Any, where: str, may_be_here: bool, extras: tuple[str, ...], **options: Any) -> Any:
    options["trust_remote_code"] = False
    if Path(where).is_dir():
        return kind.from_pretrained(where, **options)
    if may_be_here:
        local: dict[str, Any] = {"local_files_only": True}
        if kind not in (AutoConfig, AutoTokenizer):  # with PEFT, a model also looks for an adapter
            local["adapter_kwargs"] = dict(local)
        with suppress(OSError, ValueError):
            return kind.from_pretrained(where, **local, **options)
    for file in extras:
        download_optional(where, file)
    return kind.from_pretrained(where, **options)
