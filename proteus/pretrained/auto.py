"""What transformers' Auto classes find in the folder of an attached model."""

from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from common.base.plugins import trusting_saved_names
from common.errors import UserError
from proteus.pretrained.attaching import attach
from proteus.pretrained.saving import original_keys, recorded
from proteus.schema.pretrained import ATTACHED_TYPE


class AttachedConfig(PreTrainedConfig):
    """The original model's keys, under a `model_type` that transformers alone does not know."""

    model_type = ATTACHED_TYPE

    use_cache: bool = True  # transformers drops this key unless it is a field

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, or transformers would copy this file into every save."""

    def original(self) -> PreTrainedConfig:
        """Return the config in the class of the original model."""
        config = AutoConfig.for_model(**original_keys(self.to_dict()))
        if not recorded(config):
            raise UserError(
                "The config.json of this attached model has no schedule.", "Copy the folder again."
            )
        return config


class AttachedModel:
    """Not a model itself: it loads the original one, and attaches the saved schedule."""

    config_class = AttachedConfig

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """See `AttachedConfig`."""

    @classmethod
    def from_pretrained(
        cls, name: str, *arguments: Any, config: AttachedConfig, **options: Any
    ) -> Any:
        options.pop("_from_auto", None)  # the inner call adds it again
        # `AutoConfig` has taken these from the caller's arguments.
        kernels = {
            "attn_implementation": config._attn_implementation,
            "experts_implementation": config._experts_implementation,
        }
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, *arguments, config=config.original(), **kernels | options
        )
        with trusting_saved_names(bool(options.get("trust_remote_code"))):
            attach(loaded[0] if options.get("output_loading_info") else loaded)
        return loaded


AutoConfig.register(ATTACHED_TYPE, AttachedConfig)
AutoModelForCausalLM.register(AttachedConfig, AttachedModel)
