"""Opening a model that Proteus attaches to, or is attached to, from a folder or the Hub."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from common.base.files import read_json
from common.base.pretrained import folder_of, load_config, load_model, loading, require_findable
from common.errors import UserError
from common.runs.cards import TERMS_FILES
from proteus.pretrained.attaching import require_attachable
from proteus.pretrained.auto import AttachedConfig
from proteus.schema.fla import is_fla

IF_MISSING = "Give its folder or Hub id as hf=."
IF_BROKEN = "It needs a complete causal language model as safetensors, and its tokenizer."


def hybrid_config(name: str | Path) -> PreTrainedConfig:
    """Return the text config of a model, with any saved schedule, or refuse the model."""
    require_findable("model", name, IF_MISSING)
    file = (folder := folder_of(name)) and folder / "config.json"
    if file and file.is_file() and (is_fla(saved := read_json(file)) or _is_ours(saved)):
        raise UserError(
            f"{name} is a {saved['model_type']} model, which hf= does not train.",
            "Give its folder as init_from=.",
        )
    with loading("model", name, IF_MISSING, IF_BROKEN):
        config = load_config(name, extras=TERMS_FILES)
    config = config.original() if isinstance(config, AttachedConfig) else config
    require_attachable(config, str(name))
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantized.", "Give the model with its original weights.")
    return config.get_text_config()


def load_hybrid(name: str | Path, config: PreTrainedConfig) -> PreTrainedModel:
    """Return the causal language model of `config` in float32, with no schedule attached yet."""
    with loading("model", name, IF_MISSING, IF_BROKEN):
        return load_model(AutoModelForCausalLM, name, config=config, dtype=torch.float32)


def empty_hybrid(config: PreTrainedConfig) -> PreTrainedModel:
    """Like `load_hybrid`, but the caller must load every weight."""
    kernels = {"attn_implementation": None, "experts_implementation": None}  # none from the Hub
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **kernels)
    model.tie_weights()
    return model


def _is_ours(saved: dict[str, object]) -> bool:
    return saved.get("model_type") == "proteus"
