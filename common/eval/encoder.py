"""The encoder of `method=rag`. sentence-transformers reads its pooling and its prompts."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModel

from common.base.hashing import digest
from common.base.pretrained import (
    cached_file,
    download_optional,
    folder_of,
    load_model,
    load_tokenizer,
    loading,
    safe_options,
)
from common.eval.identity import model_identity, tokenizer_identity, weights_identity

ADVICE = "Give a folder or Hub id as method.encoder=."
MODULES = "modules.json"
SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
# The modules that may follow the transformer, with their files. Others may read a pickle.
LATER_MODULES = {
    "Pooling": ("config.json",),
    "Dense": ("config.json", "model.safetensors"),
    "Normalize": (),
}
# The prompts for a query and for a passage, where a model card states them and its files do not.
CARD_PROMPTS = {
    r"BAAI/bge-\w+-en(-v1\.5)?": ("Represent this sentence for searching relevant passages: ", ""),
    r"intfloat/(multilingual-)?e5-(small|base|large)(-v2)?": ("query: ", "passage: "),
}


def load_encoder(name: str, pooling: str | None, device: torch.device) -> Any:
    """Return a float32 `SentenceTransformer`, with `pooling` in place of its own if given."""
    with loading("encoder", name, ADVICE, f"It needs complete weights as safetensors. {ADVICE}"):
        _download_modules(name)
        # These fetch the files, and refuse missing weights, which the library would make up.
        load_model(AutoModel, name, unused=("pooler.",))
        load_tokenizer(name)
        folder = Path(str(folder_of(name)))
        _require_safe_modules(folder)

        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import Pooling

        # The library gives an absent pooler random weights, which are unused but hashed.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            encoder: Any = SentenceTransformer(
                str(folder),
                device=str(device),
                trust_remote_code=False,
                local_files_only=True,
                model_kwargs=safe_options(folder) | {"dtype": torch.float32},
            )
        encoder.tokenizer.pad_token = encoder.tokenizer.pad_token or encoder.tokenizer.eos_token
        if pooling:
            encoder[1] = Pooling(encoder[0].get_embedding_dimension(), pooling)
    return encoder.eval()


def own_prompts(encoder: Any, name: str) -> tuple[str, str]:
    """Return what the encoder expects before a query, and before a passage."""
    declared = encoder.prompts
    default = declared.get(encoder.default_prompt_name) or ""
    passage = next(filter(None, map(declared.get, ("document", "passage", "corpus"))), default)
    prompts = declared.get("query") or default, passage
    on_card = (own for pattern, own in CARD_PROMPTS.items() if re.fullmatch(pattern, str(name)))
    return prompts if any(prompts) else next(on_card, prompts)


def encoder_identity(encoder: Any) -> str:
    """Hash all that its vectors depend on."""
    transformer, *later = encoder
    parts = [model_identity(transformer.auto_model), tokenizer_identity(encoder.tokenizer)]
    parts += [weights_identity(module) for module in later]
    settings = [[type(module).__name__, module.get_config_dict()] for module in encoder]
    return digest([parts, json.dumps(settings, default=str), encoder.max_seq_length])


def _download_modules(name: str) -> None:
    """Fetch what sentence-transformers adds to a model, unless the cache knows of it."""
    if Path(name).expanduser().is_dir():
        return
    if try_to_load_from_cache(name, MODULES) is None:
        for file in (*SETTINGS, MODULES):
            download_optional(name, file)
    for file in _module_files(cached_file(name, MODULES)):
        if not cached_file(name, file):
            download_optional(name, file)


def _require_safe_modules(folder: Path) -> None:
    for file in _module_files(folder / MODULES):
        if not (folder / file).is_file():
            raise FileNotFoundError(f"it lacks {file}")


def _module_files(listing: Path | None) -> list[str]:
    """Return the files of the modules after the transformer, unless one is of an unknown kind."""
    if listing is None or not listing.exists():
        return []
    first, *later = json.loads(listing.read_bytes())
    if first["path"] or _kind(first) != "Transformer":
        raise ValueError("its first module is not the transformer in its main folder")
    if unknown := [module["type"] for module in later if _kind(module) not in LATER_MODULES]:
        raise ValueError(f"its module {unknown[0]} is not supported")
    return [f"{module['path']}/{file}" for module in later for file in LATER_MODULES[_kind(module)]]


def _kind(module: dict[str, str]) -> str:
    is_the_librarys = module["type"].startswith("sentence_transformers.")
    return module["type"].rpartition(".")[2] if is_the_librarys else ""
