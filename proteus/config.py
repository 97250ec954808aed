"""Everything that defines a model, as saved in its `config.json`."""

import math
from dataclasses import fields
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


class _HeadDim:
    """A field that reads as hidden_size // num_heads while it is None, and is saved as given."""

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None:  # the dataclass asks for the default
            return None
        return vars(config).get("head_dim") or config.hidden_size // config.num_heads

    def __set__(self, config: Any, value: int | None) -> None:
        vars(config)["head_dim"] = value


class ProteusConfig(PreTrainedConfig):
    """A pre-norm, Llama-like stack in which only the mixer differs.

    Args:
        mixer: a key of `proteus.layers.MIXERS`, or `module.Class` for a mixer of your own.
        mixer_options: further arguments of the mixer, such as Titans' `chunk`.
        pattern: a hybrid's mixers, repeated over the depth: built-in ones, or `mixer`. Here
            `titans` is the mixer of `model=titans`. Each takes those `mixer_options` that it has.
        attention_window: the tokens that a window sees. None is a quarter of the training context.
        head_dim: None is hidden_size // num_heads.
        value_expansion: the width of a matrix memory's values, as a multiple of head_dim.
        schedule: the arguments of `proteus.Schedule`; None is the base model.
        intermediate_size: the MLP's width. None gives every layer 12 x hidden_size² parameters,
            whatever its mixer.
        memory_expansion: multiplies the width of the keys, or Titans' hidden units.
        write: False keeps a recurrent memory from being written, as a control.
        start_as_lookup: initialize keys to equal the queries, and to see the previous token too.
        periods: Hope's chain of MLPs, by the optimizer steps between their updates. The schedule
            then runs over training steps and gates these MLPs' hidden units.
        decay_locked: apply weight decay to Hope's locked units.
        restart_bias_correction: count Adam's bias correction from each block's opening.
        mask_forward: leave Hope's locked units out of the forward pass.
        max_position_embeddings: the training context. Longer inputs are allowed.
        use_cache: whether a forward pass returns a cache. None: yes, unless it returns a tuple.
    """

    model_type = "proteus"
    attribute_map: ClassVar[dict[str, str]] = {"num_attention_heads": "num_heads"}

    format: int = MODEL_FORMAT
    mixer: str = "titans"
    mixer_options: dict[str, Any] | None = None
    schedule: dict[str, Any] | None = None
    vocab_size: int = 32000
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_heads: int = 12
    intermediate_size: int | None = None
    memory_expansion: int = 1
    conv_size: int = 4
    write: bool = True
    start_as_lookup: bool = False
    periods: list[int] | None = None
    decay_locked: bool = False
    restart_bias_correction: bool = True
    mask_forward: bool = False
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    kernel: str = "auto"
    use_cache: bool | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    head_dim: Any = _HeadDim()
    value_expansion: float = 1
    pattern: list[str] | None = None
    attention_window: int | None = None

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing, or transformers would copy this file into every save. See `remote_code`."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Mark import paths as read from a file, since `from_pretrained` comes through here."""
        saved = upgrade.proteus_model(config_dict)
        saved.pop("attn_implementation", None)  # it may name a kernel to fetch, and we use none
        if "mixer" in saved:
            saved["mixer"] = as_saved(saved["mixer"])
        if isinstance(schedule := saved.get("schedule"), dict) and "name" in schedule:
            saved["schedule"] = schedule | {"name": as_saved(schedule["name"])}
        return super().from_dict(saved, **kwargs)

    @classmethod
    def from_json_file(cls, json_file: Any) -> Any:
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
        Model.check_values("model.", **{key: vars(self)[key] for key in CHECKED_KEYS})
        if not isinstance(self.vocab_size, int) or self.vocab_size < 1:
            raise UserError(f"model.vocab_size={self.vocab_size} is not valid.", "Give a count.")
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


# The arguments that are also keys of a command.
CHECKED_KEYS = sorted(
    (ProteusConfig.__annotations__.keys() & Model.model_fields.keys()) - {"mixer", "use_cache"}
)


def require_used(model: Model) -> None:
    """Refuse the `model` keys that `ProteusConfig` has, and that this model would ignore."""
    inherited = PreTrainedConfig.__dataclass_fields__.keys() - ProteusConfig.__annotations__.keys()
    ignored = inherited - Model.model_fields.keys()
    mixers = set(ProteusConfig(mixer=model.mixer, pattern=model.pattern).mixers)
    unchangeable = [*RECURRENT_KEYS] if mixers <= ATTENTIONS else []
    unchangeable += [] if model.periods else HOPE_KEYS
    # A mixer of the user's own may have a window.
    unchangeable += [] if mixers & WINDOWED or "." in model.mixer else ["attention_window"]
    fields_of_layers = {key for name in mixers for key in Model.kind_named(name).model_fields}
    unchangeable += type(model).model_fields.keys() - fields_of_layers
    for key in unchangeable:
        if getattr(model, key) != type(model).model_fields[key].default:
            ignored.add(key)
    if unused := model.arguments().keys() & ignored:
        raise UserError(f"model.{min(unused)} has no effect on this model.", "Leave it out.")


def model_config(config: TrainConfig, tokenizer: "Tokenizer") -> ProteusConfig:
    """Return the model config of a `proteus train` config. Unknown keys go to the mixer."""
    settings = config.model.arguments()
    known = {field.name for field in fields(ProteusConfig)}
    derived: Values = {
        "mixer_options": {key: settings.pop(key) for key in list(settings) if key not in known},
        "schedule": config.schedule.given(),
        "kernel": config.kernel,
        "max_position_embeddings": config.data.context,
        "vocab_size": tokenizer.vocab_size,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_id),
    }
    if clash := settings.keys() & derived.keys():
        raise UserError(f"model.{min(clash)} is derived from other keys.", "Leave it out.")
    return ProteusConfig(**settings, **derived)
