"""Opening a checkpoint of flash-linear-attention as one of our models. It needs no Triton."""

import re
from pathlib import Path

import torch
from torch import Tensor

from common.base.checksums import DamagedError, load_checked
from common.base.files import read_json
from common.errors import UserError
from proteus.config import ProteusConfig
from proteus.model import ProteusForCausalLM
from proteus.schema.fla import translated

Weights = dict[str, Tensor]

# The end of a name in the checkpoint, and ours for it.
RENAMED = {
    "embeddings.weight": "embed_tokens.weight",
    "attn_norm.weight": "norm.weight",
    "attn.g_proj.weight": "mixer.gate_proj.weight",
    "attn.o_norm.weight": "mixer.norm.weight",
    "attn.o_proj.weight": "mixer.o_proj.weight",
    "attn.b_proj.weight": "mixer.beta.weight",
    "attn.a_proj.weight": "mixer.step.weight",
    "attn.dt_bias": "mixer.step.bias",
    "attn.A_log": "mixer.log_rate",
    "attn.decay": "mixer.feedback",
    "attn.D": "mixer.correction",
    "mlp_norm.weight": "mlps.0.norm.weight",
    **{f"mlp.{part}_proj.weight": f"mlps.0.{part}_proj.weight" for part in ("gate", "up", "down")},
}
# Ours has one tensor for those of the queries, keys and values.
JOINED = {
    "mixer.qkv_proj.weight": "attn.{}_proj.weight",
    "mixer.conv.weight": "attn.{}_conv1d.weight",
}
FIX = "Give the complete folder of a checkpoint, as its `save_pretrained` wrote it."


def load_fla(folder: Path) -> ProteusForCausalLM:
    """Return the model in float32. Every weight must be there, and none may be left over."""
    file = folder / "config.json"
    config = ProteusConfig(**translated(read_json(file), file))
    with torch.random.fork_rng([]):
        model = ProteusForCausalLM(config)
    theirs = _in_todays_layout(_read_weights(folder), config)
    if config.tie_word_embeddings:
        _drop_tied_head(theirs)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("mixer.beta.bias"):  # their gate has none
                parameter.zero_()
            else:
                parameter.copy_(_take(theirs, _their_names(name), parameter.shape, folder))
    if theirs:
        raise UserError(f"{folder} holds {min(theirs)}, which its config.json does not use.", FIX)
    return model.eval()


def _read_weights(folder: Path) -> Weights:
    if not (files := sorted(folder.glob("model*.safetensors"))):
        raise UserError(
            f"{folder} has no model.safetensors.",
            "Convert its weights to safetensors, since a .bin file is a pickle and may run code.",
        )
    weights: Weights = {}
    for file in files:
        try:
            weights |= load_checked(file, required=False)[0]
        except DamagedError as error:
            raise UserError(f"{file} is truncated or damaged: {error}.", FIX) from None
    return weights


def _in_todays_layout(weights: Weights, config: ProteusConfig) -> Weights:
    """Until early 2025, the MLP's two inputs shared a matrix, and gated DeltaNet had an idle D."""
    for name in list(weights):
        up = name.replace("gate_proj", "up_proj")
        if name.endswith("mlp.gate_proj.weight") and up not in weights:
            if len(weights[name]) // 2 == config.intermediate_size:
                weights[name], weights[up] = weights[name].chunk(2)
        elif name.endswith("attn.D") and config.mixer == "fla_gated_deltanet":
            del weights[name]
    return weights


def _drop_tied_head(weights: Weights) -> None:
    """A checkpoint may hold either name of a tied matrix, or both."""
    head = weights.get("lm_head.weight")
    if head is not None and torch.equal(head, weights.setdefault("model.embeddings.weight", head)):
        del weights["lm_head.weight"]


def _their_names(name: str) -> list[str]:
    if not (found := re.fullmatch(r"(model\.layers\.\d+\.|model\.(?=embed))(.*)", name)):
        return [name]
    prefix, ours = found.groups()
    if ours in JOINED:
        return [prefix + JOINED[ours].format(part) for part in "qkv"]
    return [prefix + theirs for theirs, renamed in RENAMED.items() if renamed == ours]


def _take(weights: Weights, names: list[str], shape: torch.Size, folder: Path) -> Tensor:
    """Remove the tensors of `names` from `weights`, and return them joined."""
    if missing := [name for name in names if name not in weights]:
        raise UserError(f"The weights in {folder} lack {missing[0]}.", FIX)
    parts = [weights.pop(name) for name in names]
    if any(part.shape[1:] != shape[1:] for part in parts) or sum(map(len, parts)) != shape[0]:
        raise UserError(f"The shape of {names[0]} does not fit {folder / 'config.json'}.", FIX)
    return torch.cat(parts)
