"""flash-linear-attention's gated DeltaNet, DeltaNet and Comba: their keys, and ours for them."""

from pathlib import Path
from typing import Literal

from common.config.values import Values
from common.errors import UserError
from proteus.schema.model import Model

OutputGate = Literal["swish", "sigmoid", "none"]

MIXERS = {"gated_deltanet": "fla_gated_deltanet", "delta_net": "fla_deltanet", "comba": "fla_comba"}
# The keys that we translate, with flash-linear-attention's defaults.
_SHARED: Values = {
    "hidden_size": 2048,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "conv_size": 4,
    "norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_WIDE_HEADS: Values = {"num_hidden_layers": 21, "num_heads": 6, "head_dim": 256, "expand_v": 2}
TRANSLATED: dict[str, Values] = {
    "gated_deltanet": _SHARED
    | _WIDE_HEADS
    | {"use_gate": True, "output_gate_activation": "swish", "allow_neg_eigval": False},
    "delta_net": _SHARED
    | {"num_hidden_layers": 24, "num_heads": 16, "expand_k": 1, "expand_v": 1}
    | {"use_gate": False, "allow_neg_eigval": False},
    "comba": _SHARED | _WIDE_HEADS | {"use_output_gate": True},
}
SAME_NAME = (
    *("hidden_size", "num_hidden_layers", "num_heads", "conv_size", "tie_word_embeddings"),
    *("max_position_embeddings", "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id"),
)
# We reproduce these keys at one value. Any key that is not listed must be off.
FIXED: Values = {
    "use_short_conv": True,
    "use_beta": True,
    "use_output_norm": True,
    "use_output_correction": True,
    "use_inner_decay": True,
    "qk_norm": "l2",
    "qk_activation": "silu",
    "hidden_act": "swish",
}
# These do not change a trained model's logits.
IDLE = {
    *("model_type", "architectures", "auto_map", "transformers_version", "dtype", "torch_dtype"),
    *("use_cache", "return_dict", "attn_mode", "initializer_range", "correction_factor"),
    "use_l2warp",
}


class FlaLayer(Model, when=tuple(MIXERS.values())):
    output_gate: OutputGate = "swish"
    """The activation of the output gate, in a
    [model from flash-linear-attention](pretrained.md#flash-linear-attentions-checkpoints)."""
    negative_eigenvalues: bool = False
    """Let the write strength range up to 2, as flash-linear-attention's `allow_neg_eigval` does."""


def is_fla(saved: Values) -> bool:
    """Whether a `config.json` is that of a model which `translated` takes."""
    return str(saved.get("model_type")) in MIXERS


def translated(saved: Values, file: Path) -> Values:
    """Return our `config.json` for flash-linear-attention's, or refuse an option that we lack."""
    kind = saved["model_type"]
    keys = TRANSLATED[kind] | saved
    _require_reproducible(keys, file)
    try:
        shape = _shape(keys)
    except (TypeError, ZeroDivisionError):
        raise UserError(
            f"{file} has a size that is not a positive number.", "Copy the folder again."
        ) from None
    options = {
        "output_gate": _output_gate(keys),
        "negative_eigenvalues": bool(keys.get("allow_neg_eigval")),
    }
    return {
        "mixer": MIXERS[kind],
        "mixer_options": options,
        "rms_norm_eps": keys["norm_eps"],
        **shape,
        **{key: keys[key] for key in SAME_NAME},
    }


def _require_reproducible(keys: Values, file: Path) -> None:
    reproduced = FIXED | {"num_v_heads": keys["num_heads"], "expand_k": 1}
    for key, value in keys.items():
        if key in TRANSLATED[keys["model_type"]] or key in IDLE or key.startswith(("_", "fuse_")):
            continue
        if value is not None and (value != reproduced[key] if key in reproduced else value):
            only = f"{key}={reproduced[key]}" if key in reproduced else f"no {key}"
            raise UserError(
                f"{file} sets {key}={value}, which the models here do not reproduce.",
                f"Only a checkpoint with {only} can be opened.",
            )


def _shape(keys: Values) -> Values:
    head_dim, expansion = keys.get("head_dim"), keys["expand_v"]
    if keys["model_type"] == "delta_net":  # it expands the model's width, and not a head's
        head_dim = round(keys["hidden_size"] * keys["expand_k"]) // keys["num_heads"]
        expansion /= keys["expand_k"]
    # Two thirds of the ratio, since the MLP is gated, rounded up to a multiple of 256.
    width = int(keys["hidden_size"] * (keys["hidden_ratio"] or 4) * 2 / 3)
    width = keys["intermediate_size"] or -(-width // 256) * 256
    return {"head_dim": head_dim, "value_expansion": expansion, "intermediate_size": width}


def _output_gate(keys: Values) -> str:
    if keys["model_type"] == "comba":
        return "sigmoid" if keys["use_output_gate"] else "none"
    activation = keys.get("output_gate_activation", "swish")
    return "none" if not keys["use_gate"] else "swish" if activation == "silu" else activation
