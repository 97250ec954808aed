"""Everything that defines a model, as saved in its `config.json`."""

import math
from dataclasses import fields, make_dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import PreTrainedConfig

from common.base.files import read_json, require_format
from common.base.plugins import as_saved
from common.base.versions import require_transformers
from common.config.values import Values
from common.errors import UserError
from common.runs import upgrade
from proteus.ops.kernels import require_kernel
from proteus.schema.model import Model
from proteus.schema.parents import WINDOWED
from proteus.schema.training import TrainConfig

if TYPE_CHECKING:
    from common.data.tokenizer import Tokenizer

MODEL_FORMAT = 2
HARNESS_WINDOW = 2048  # what lm_eval gives a model that states no limit
RECURRENT_KEYS = ("conv_size", "memory_expansion", "value_expansion", "write")
ATTENTIONS = {"attention", "window"}
HOPE_KEYS = ("decay_locked", "restart_bias_correction", "mask_forward")
USUAL_HEAD_DIM = 64

OF_TRANSFORMERS = {field.name for field in fields(PreTrainedConfig)}
MODEL_KEYS = [key for key in Model.model_fields if key not in {"name", *OF_TRANSFORMERS}]

# The `model` keys and their defaults as dataclass fields, which is what transformers wants.
if TYPE_CHECKING:
    _ModelKeys = Model
else:
    _FIELDS = [(key, object, Model.model_fields[key].default) for key in MODEL_KEYS]
    _ModelKeys = make_dataclass("_ModelKeys", _FIELDS, repr=False)


class ProteusConfig(PreTrainedConfig, _ModelKeys):
    """A pre-norm, Llama-like stack in which only the mixer differs.

    It takes the `model` keys of `proteus train`, which `proteus.schema.model.Model` declares, and
    those below, which a training derives from its other keys.

    Args:
        mixer_options: further arguments of the mixer, such as Titans' `chunk`. Each layer of a
            hybrid takes those that it has.
        schedule: the arguments of `proteus.Schedule`. None is the baseline.
        max_position_embeddings: the training context. Longer inputs are allowed.
        reset_documents: `score` and perplexity start anew at each `eos_token_id`. A forward pass
            does so only where its arguments mark a packed sample.
    """

    model_type = "proteus"
    attribute_map: ClassVar[dict[str, str]] = {"num_attention_heads": "num_heads"}

    format: int = MODEL_FORMAT
    mixer_options: Values | None = None
    schedule: Values | None = None
    kernel: str = "auto"
    max_position_embeddings: int = 8192
    reset_documents: bool = False
    vocab_size: int = 32000
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    if TYPE_CHECKING:
        num_heads: int  # never None after `__post_init__`

    def __post_init__(self, **kwargs: object) -> None:
        super().__post_init__(**kwargs)
        if self.num_heads is None:
            width = vars(self)["head_dim"] or USUAL_HEAD_DIM
            if self.hidden_size % width:
                raise UserError(
                    f"model.hidden_size={self.hidden_size} does not split into heads of {width}.",
                    "Make it a multiple of that, or give model.head_dim or model.num_heads.",
                )
            self.num_heads = self.hidden_size // width

    @property  # type: ignore[misc]
    def head_dim(self) -> int:
        """It is saved as it was given, which may be None."""
        return vars(self)["head_dim"] or self.hidden_size // self.num_heads

    @head_dim.setter
    def head_dim(self, value: int | None) -> None:
        vars(self)["head_dim"] = value

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, or transformers would copy this file into every save. See `remote_code`."""

    @classmethod
    def from_dict(cls, config_dict: Values, **kwargs: Any) -> Any:
        """Upgrade a saved config, and mark its import paths. `from_pretrained` calls this."""
        saved = upgrade.proteus_model(config_dict)
        saved.pop("attn_implementation", None)  # it may name a kernel to fetch, and we use none
        if "mixer" in saved:
            saved["mixer"] = as_saved(saved["mixer"])
        if isinstance(schedule := saved.get("schedule"), dict) and "name" in schedule:
            saved["schedule"] = schedule | {"name": as_saved(schedule["name"])}
        return super().from_dict(saved, **kwargs)

    @classmethod
    def from_json_file(cls, json_file: str | PathLike[str]) -> "ProteusConfig":
        return cls.from_dict(read_json(Path(json_file)))

    @property
    def n_positions(self) -> int:
        """The length to which lm_eval cuts inputs. It fails on an answer that is longer.

        A recurrent memory works beyond its training context, but rotary attention does not.
        """
        floor = 0 if "attention" in self.mixers else HARNESS_WINDOW
        return max(self.max_position_embeddings, floor)

    @property
    def value_dim(self) -> int:
        return round(self.head_dim * self.value_expansion)

    @property
    def mixers(self) -> list[str]:
        """The mixers that are repeated over the depth."""
        # `self.mixer` itself, and not an equal string, knows whether a file named it.
        return [self.mixer if name == self.mixer else name for name in self.pattern or [self.mixer]]

    def check(self) -> None:
        """Refuse values from which no model can be built."""
        require_transformers()
        require_format("The model", self.format, MODEL_FORMAT)
        require_kernel(self.kernel)
        Model.check_values("model.", **{key: vars(self)[key] for key in MODEL_KEYS})
        if not isinstance(self.vocab_size, int) or self.vocab_size < 1:
            raise UserError(f"model.vocab_size={self.vocab_size} is not valid.", "Give a count.")
        if self.reset_documents and not isinstance(self.eos_token_id, int):
            raise UserError(
                f"reset_documents needs one end token, and eos_token_id is {self.eos_token_id}.",
                "Give the id of the token that ends a document.",
            )
        if vars(self)["head_dim"] is None and self.hidden_size % self.num_heads:
            raise UserError(
                f"model.hidden_size={self.hidden_size} does not split into {self.num_heads} heads.",
                "Make it a multiple of model.num_heads, or give model.head_dim.",
            )
        if not math.isclose(self.value_dim, self.head_dim * self.value_expansion):
            raise UserError(
                f"model.value_expansion={self.value_expansion} does not give heads of "
                f"{self.head_dim} a whole number of values.",
                "Change it, or model.head_dim.",
            )
        if len(self.mixers) > self.num_hidden_layers:
            raise UserError(
                f"model.pattern names {len(self.mixers)} layers, and the model has "
                f"{self.num_hidden_layers}.",
                "Shorten it, or raise model.num_hidden_layers.",
            )


def require_used(model: Model) -> None:
    """Refuse the `model` keys that this model would ignore."""
    mixers = set(model.pattern or [model.mixer])
    own_fields = type(model).model_fields
    read_by_layers = {key for name in mixers for key in Model.kind_named(name).model_fields}
    idle = own_fields.keys() - read_by_layers
    if mixers <= ATTENTIONS:
        idle.update(RECURRENT_KEYS)
    if not model.periods:
        idle.update(HOPE_KEYS)
    if not (mixers & WINDOWED or "." in model.mixer):  # a user's own mixer may have a window
        idle.add("attention_window")
    unused = {key for key in idle if getattr(model, key) != own_fields[key].default}
    # These would reach neither the model nor a user's own mixer.
    unused |= (model.arguments().keys() - own_fields.keys()) & OF_TRANSFORMERS
    if unused:
        raise UserError(f"model.{min(unused)} has no effect on this model.", "Leave it out.")


def model_config(config: TrainConfig, tokenizer: "Tokenizer") -> ProteusConfig:
    """Return the model config of a `proteus train` config. Unknown keys go to the mixer."""
    settings = config.model.arguments()
    del settings["name"]
    known = {field.name for field in fields(ProteusConfig)}
    derived: Values = {
        "mixer_options": {key: settings.pop(key) for key in list(settings) if key not in known},
        "schedule": config.schedule.to_dict(),
        "kernel": config.kernel,
        "max_position_embeddings": config.data.context,
        "reset_documents": config.data.resets_documents,
        "vocab_size": tokenizer.vocab_size,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_id),
    }
    if clash := settings.keys() & derived.keys():
        raise UserError(f"model.{min(clash)} is derived from other keys.", "Leave it out.")
    return ProteusConfig(**settings, **derived)
