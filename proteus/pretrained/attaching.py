"""`proteus.attach`: a schedule for the gated-delta layers of one of transformers' models."""

from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from common.base.schedule import Schedule
from common.config.values import Values
from common.errors import UserError
from proteus.pretrained.masking import Masking, wrap_rules
from proteus.pretrained.saving import record, recorded, save_attached

Model = TypeVar("Model", bound=nn.Module)

# By the `model_type` of the text config: the name of the family, and the class of its layers.
FAMILIES = {
    "qwen3_next": ("Qwen3-Next", "Qwen3NextGatedDeltaNet"),
    "qwen3_5_text": ("Qwen3.5", "Qwen3_5GatedDeltaNet"),
    "qwen3_5_moe_text": ("Qwen3.5-MoE", "Qwen3_5MoeGatedDeltaNet"),
    "olmo_hybrid": ("OLMo-Hybrid", "OlmoHybridGatedDeltaNet"),
}
WIDTHS = {
    "keys": "linear_key_head_dim",
    "values": "linear_value_head_dim",
    "heads": "linear_num_value_heads",
}
SUPPORTED = f"Proteus attaches to {', '.join(name for name, _ in FAMILIES.values())}."


def attach(
    model: Model, blocks: int | None = None, horizon: int | None = None, **options: Any
) -> Model:
    """Give the gated-delta layers of a transformers model a schedule, in place, and return it.

    No weight is added or changed. What a call leaves out is taken from the schedule that the model
    has or was saved with, if any.

    Args:
        blocks: how many blocks each memory is cut into. With 1, the model is unchanged.
        horizon: the positions over which they open, usually the training context.
        options: further arguments of `proteus.Schedule`, such as `axis` or `name`.
    """
    if not isinstance(model, PreTrainedModel):
        raise UserError(
            f"{type(model).__name__} is not a model of transformers.",
            f"{SUPPORTED} Attach it before you wrap the model, as with PEFT or DDP.",
        )
    layers = _gated_delta_layers(model)
    given = {"blocks": blocks, "horizon": horizon} | options
    settings = _settings(model.config, {k: v for k, v in given.items() if v is not None})
    schedule = Schedule(**settings)
    width = _width(model.config, schedule)
    if (masking := masking_of(model)) is None:
        masking = Masking(schedule, width)
        text_model: Any = model.get_decoder()
        text_model.proteus_masking = masking
        text_model.register_forward_pre_hook(masking.add_mask, with_kwargs=True)
        for layer in layers:
            layer.register_forward_pre_hook(masking.begin_layer, with_kwargs=True)
            layer.register_forward_hook(masking.end_layer, with_kwargs=True)
    masking.schedule, masking.width = schedule, width
    wrap_rules(layers[0])
    record(model.config, schedule=settings)
    model.save_pretrained = partial(save_attached, model)  # type: ignore[method-assign]
    return model


def masking_of(model: nn.Module) -> Masking | None:
    """Return the hooks that `attach` has put on a model, if it has."""
    found = (getattr(module, "proteus_masking", None) for module in model.modules())
    return next(filter(None, found), None)


def require_attachable(config: PreTrainedConfig, name: str) -> None:
    text = config.get_text_config()
    if type(text).model_type not in FAMILIES:
        raise UserError(
            f"Proteus cannot be attached to {name}, which is a {config.model_type} model.",
            SUPPORTED,
        )
    if "linear_attention" not in text.layer_types:
        raise UserError(f"{name} has no gated-delta layers.", "Choose a model that has some.")


def _gated_delta_layers(model: PreTrainedModel) -> list[nn.Module]:
    require_attachable(model.config, type(model).__name__)
    _, kind = FAMILIES[type(model.config.get_text_config()).model_type]
    layers = [
        module
        for module in model.modules()
        if type(module).__name__ == kind and type(module).__module__.startswith("transformers.")
    ]
    if not layers:
        raise UserError(
            f"{type(model).__name__} does not use transformers' own {kind}.",
            "Load it without trust_remote_code.",
        )
    return layers


def _settings(config: PreTrainedConfig, given: Values) -> Values:
    earlier = recorded(config).get("schedule", {})
    if given.get("name", earlier.get("name")) != earlier.get("name"):  # its options differ
        earlier = {key: earlier[key] for key in ("blocks", "horizon") if key in earlier}
    settings = {"name": "uniform"} | earlier | given
    if missing := [key for key in ("blocks", "horizon") if key not in settings]:
        raise UserError(
            f"This model has no schedule yet, and proteus.attach was given no {missing[0]}.",
            "Call it as proteus.attach(model, blocks=16, horizon=8192).",
        )
    return settings


def _width(config: PreTrainedConfig, schedule: Schedule) -> int:
    """Return how many coordinates `schedule` divides, unless these layers cannot take it."""
    if schedule.name == "learned":
        raise UserError(
            "schedule=learned would add weights to a pretrained model.", "Choose another schedule."
        )
    if schedule.axis == "heads" and schedule.renormalize:
        raise UserError(
            "An attached model cannot renormalize blocks of heads.",
            "Leave out schedule.renormalize, or choose another schedule.axis.",
        )
    width: int = getattr(config.get_text_config(), WIDTHS[schedule.axis])
    schedule.openings(width)
    return width
