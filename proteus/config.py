"""Everything that defines a model, as saved in its `config.json`."""

from typing import Any

from transformers import PreTrainedConfig

from common.errors import UserError, require_number, require_switch
from common.files import require_format
from proteus.ops.kernels import require_kernel

MODEL_FORMAT = 1


class ProteusConfig(PreTrainedConfig):
    """A pre-norm, Llama-like stack in which only the mixer differs.

    Args:
        mixer: a key of `proteus.layers.MIXERS`, or `module.Class` for a mixer of your own.
        mixer_options: further arguments of the mixer, such as Titans' `chunk`.
        schedule: the arguments of `proteus.Schedule`; None is the base model.
        intermediate_size: the MLP's width. None gives every layer 12 x hidden_size² parameters,
            whatever its mixer.
        memory_expansion: multiplies the width of the keys, or Titans' hidden units.
        write: False keeps a recurrent memory from being written, as a control.
        start_as_lookup: start with keys that equal the queries and also see the previous token.
        periods: Hope's chain of MLPs, by the optimizer steps between their updates. The schedule
            then runs over training steps and gates these MLPs' hidden units.
        decay_locked: apply weight decay to Hope's locked units.
        restart_bias_correction: count Adam's bias correction from each block's opening.
        mask_forward: leave Hope's locked units out of the forward pass.
        max_position_embeddings: the training context. Longer inputs are allowed.
    """

    model_type = "proteus"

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
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Else transformers would copy this file into every save; see `proteus.remote_code`."""

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    def check(self) -> None:
        """Refuse values from which no model can be built."""
        require_format("The model", self.format, MODEL_FORMAT)
        require_kernel(self.kernel)
        sizes = "vocab_size hidden_size num_hidden_layers num_heads memory_expansion conv_size"
        for key in sizes.split() + ["intermediate_size"] * (self.intermediate_size is not None):
            require_number(f"model.{key}", getattr(self, key), whole=True, at_least=1)
        require_number("model.rms_norm_eps", self.rms_norm_eps, above=0)
        switches = "write decay_locked restart_bias_correction mask_forward tie_word_embeddings"
        for key in [*switches.split(), "start_as_lookup"]:
            require_switch(f"model.{key}", getattr(self, key))
        if self.hidden_size % self.num_heads:
            raise UserError(
                f"model.hidden_size={self.hidden_size} does not split into {self.num_heads} heads.",
                "Make it a multiple of model.num_heads.",
            )
        if self.periods is not None and not (isinstance(self.periods, list) and self.periods):
            raise UserError(f"model.periods={self.periods} is not a list like [1,2,4].")
        for period in self.periods or ():
            require_number("model.periods", period, whole=True, at_least=1)
