"""Whether a backbone computes its own logits when MoNe runs its layers and its attention."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from mone.model.adapters import PROJECTIONS
from mone.model.network import MoNe

PROBE_TOKENS = 12
ATTENTION_PARTS = {*PROJECTIONS, "q_norm", "k_norm"}
# Settings that a short input does not reach: they act on long texts, or on large activations.
LATE_SETTINGS = {
    "attention_chunk_size": "it attends within chunks",
    "attn_temperature_tuning": "it scales its queries by their position",
    "llama_4_scaling_beta": "it scales its queries by their position",
    "attn_logit_softcapping": "it caps its attention scores",
    "final_logit_softcapping": "it caps its logits",
    "clip_qkv": "it clips its queries, keys and values",
}


def late_difference(backbone: Any) -> str | None:
    """Return what its config or its modules show that MoNe's attention would leave out."""
    config = backbone.config
    settings = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    for key, cause in LATE_SETTINGS.items():
        if settings.get(key):
            return f"{cause} ({key})"
    if kinds := set(settings.get("layer_types") or ()) - {"full_attention"}:
        return f"it has layers of the type {min(kinds)}"
    names = (name for x in backbone.model.layers for name, _ in x.self_attn.named_parameters())
    if parts := {name.partition(".")[0] for name in names} - ATTENTION_PARTS:
        return f"its attention has further weights ({min(parts)})"
    return None


@torch.no_grad()
def measured_difference(model: MoNe, far: bool) -> str | None:
    """Return the first step at which untrained parts change the backbone's output, if any does.

    Args:
        far: also try positions at the end of its window, and as far again past it.
    """
    backbone, window = model.backbone, model.backbone.config.max_position_embeddings
    tokens = torch.arange(PROBE_TOKENS, device=backbone.device)[None] % backbone.config.vocab_size
    for first in (0, max(0, window - PROBE_TOKENS), 2 * window) if far else (0,):
        positions = first + torch.arange(PROBE_TOKENS, device=backbone.device)[None]
        own = backbone(tokens, position_ids=positions, use_cache=False, output_hidden_states=True)
        hidden = None
        with suppress(RuntimeError, TypeError, ValueError, AttributeError):
            hidden = model.hidden_states(tokens, None, first)
        if hidden is not None and _agree(backbone.lm_head(hidden), own.logits):
            continue
        if first:
            return f"its attention changes with the position, by {first + PROBE_TOKENS:,} tokens"
        if not _agree(backbone.model.embed_tokens(tokens), own.hidden_states[0]):
            return "it scales or normalizes its embeddings"
        if hidden is not None and _agree(hidden, own.hidden_states[-1]):
            return "it scales or caps its logits"
        return "its attention differs, as with other rotary positions or query and key norms"
    return None


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-3 * float(expected.std()))
