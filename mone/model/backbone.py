"""Loading a pretrained backbone, and finding out whether MoNe can attach to it."""

from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from common.base.pretrained import load_config, load_model, loading
from common.config.values import Values
from common.errors import UserError
from mone.model.adapters import PROJECTIONS
from mone.model.compatibility import late_difference, measured_difference
from mone.model.fast import FastMoNe
from mone.schema.model import MemoryKeys

SUPPORTED = "Choose a Llama- or Qwen-like model with backbone.name=, or use recipe=tiny."
NAME_IT = "Give its folder or Hub id as backbone.name=, or use recipe=tiny."
OPTIONS: Values = {"dtype": torch.float32, "attn_implementation": "sdpa"}

PAPERS_BACKBONE = "Qwen/Qwen2.5-0.5B-Instruct"
PAPERS_SHAPE = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}


def untrained_backbone(name: str) -> PreTrainedModel:
    """Return a backbone's shape with random weights. The paper's needs no download."""
    if name == PAPERS_BACKBONE:
        config = AutoConfig.for_model("qwen2", **PAPERS_SHAPE)
    else:
        config = load_backbone(name, weights=False).config
    return AutoModelForCausalLM.from_config(config, **OPTIONS)


def load_backbone(
    name: str | Path, weights: bool = True, if_missing: str = NAME_IT
) -> PreTrainedModel:
    """Return the float32 model of a Hub id or folder; without `weights`, just its shape."""
    with loading("backbone", name, if_missing, f"It needs weights as safetensors. {SUPPORTED}"):
        config = load_config(name)
        with torch.device("meta"):
            shape = AutoModelForCausalLM.from_config(config, trust_remote_code=False, **OPTIONS)
        _require_layout(str(name), shape)
        return load_model(AutoModelForCausalLM, name, **OPTIONS) if weights else shape


def attach(
    backbone: PreTrainedModel,
    settings: MemoryKeys,
    with_memory: bool = True,
    is_stored: bool = False,
) -> FastMoNe:
    """Return `backbone` with new trained parts, unless our way of running it changes its output.

    Args:
        is_stored: the parts were trained already. They open even if the backbone differs in
            long texts, since they learned to work with that.
    """
    has_weights = backbone.device.type != "meta"
    cause = None if is_stored else late_difference(backbone)
    model = FastMoNe(backbone, settings, with_memory)
    if has_weights and not cause:
        cause = measured_difference(model, far=not is_stored)
    if cause:
        raise UserError(
            f"The backbone is not supported: {backbone.config.model_type} has Llama's layout, "
            f"but computes something else: {cause}.",
            SUPPORTED,
        )
    return model


def window_of(backbone: PreTrainedModel) -> int:
    return backbone.config.max_position_embeddings


def _require_layout(name: str, model: PreTrainedModel) -> None:
    decoder = getattr(model, "model", None)
    layers = getattr(decoder, "layers", [])
    attentions = [getattr(layer, "self_attn", None) for layer in layers]
    if not (
        all(hasattr(decoder, part) for part in ("embed_tokens", "rotary_emb", "norm", "layers"))
        and all(hasattr(layer, "input_layernorm") for layer in layers)
        and all(isinstance(getattr(a, p, None), nn.Linear) for a in attentions for p in PROJECTIONS)
        and all(hasattr(a, part) for a in attentions for part in ("head_dim", "scaling"))
    ):
        raise UserError(
            f"The backbone {name} is not supported: {model.config.model_type} lacks separate "
            "q, k, v and o projections with rotary positions.",
            SUPPORTED,
        )
    if getattr(model.config, "sliding_window", None):
        raise UserError(f"The backbone {name} is not supported: it has sliding windows.", SUPPORTED)


def round_to_bfloat16(backbone: nn.Module) -> None:
    """Round the linear maps once, as autocast would at every call. A tied embedding stays as is."""
    for module in backbone.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.bfloat16(), requires_grad=False)
