"""Other people's models and tokenizers, from a folder, transformers' cache or the Hub.

What is cached is used with no request. Nothing is sent to another service, and no code is run.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer

from common.data.hub import http_status

# transformers treats these files as optional, so an interrupted download would look complete.
TOKENIZER_EXTRAS = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
MODEL_EXTRAS = ("generation_config.json",)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def load_tokenizer(name: str | Path) -> Any:
    """Return transformers' tokenizer for a Hub id or folder."""
    where = _located(name)
    # With a cached config.json alone, transformers builds an empty tokenizer and raises nothing.
    is_here = Path(where).is_dir() or any(
        isinstance(try_to_load_from_cache(where, file), str) for file in VOCABULARIES
    )
    tokenizer = _load(AutoTokenizer, where, is_here, TOKENIZER_EXTRAS)
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 2:
        raise FileNotFoundError("it has no tokenizer files")
    return tokenizer


def load_config(name: str | Path) -> Any:
    return _load(AutoConfig, _located(name), True, ())


def load_model(kind: Any, name: str | Path, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Return a model from its safetensors, and refuse to fill missing weights at random.

    Args:
        kind: a class with `from_pretrained`.
        unused: prefixes of the weights that may be missing.
    """
    options |= {"use_safetensors": True, "output_loading_info": True}
    options = {
        "attn_implementation": _own_attention(name),
        "experts_implementation": None,
    } | options
    # Otherwise transformers asks a service to convert .bin files and to open a pull request.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        model, report = _load(kind, _located(name), True, MODEL_EXTRAS, **options)
    if missing := [key for key in report["missing_keys"] if not key.startswith(unused)]:
        raise ValueError(f"its weights lack {min(missing)}")
    return model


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
        try:
            hf_hub_download(where, file)
        except OSError as error:
            # By status, since a mirror of the Hub may not mark a missing file as the Hub does.
            if http_status(error) not in (403, 404):
                raise
    return kind.from_pretrained(where, **options)
