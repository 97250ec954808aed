"""The keys of `mone train`, and of `prepare`, `pilot`, `bench` and `cost`, which take them too."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from common.config import training
from common.config.data import Qa
from common.config.fields import (
    FREE,
    Count,
    Length,
    Limit,
    NonNegative,
    Several,
    Some,
)
from common.config.methods import MethodKeys
from common.config.verbs import Piloted, Prepared
from common.errors import UserError
from mone.schema.model import PAPER, SLOTS, Backbone, Calibration, Init, Loss, MemoryKeys


class TrainConfig(training.TrainingConfig):
    yaml_file = "mone/train.yaml"
    options: ClassVar[Mapping[str, tuple[str, ...]]] = {"method": ("mone", "lora")}
    other_method: ClassVar[tuple[str, str]] = (
        "method={} has nothing to train.",
        "Train method=mone or method=lora, and give the others to `mone eval`.",
    )

    adapter_lr_share: NonNegative = 0.05
    """The adapters' learning rate, as a multiple of `optimizer.lr`."""
    same_final_lr: bool = True
    """End the adapters' learning rate where that of the other weights ends, as the paper does.
    False scales their final rate by `adapter_lr_share` too."""
    workers: Annotated[Annotated[int, Field(ge=0, le=64)] | Literal["auto"], FREE] = "auto"
    """The number of processes that build training samples ahead, per device. `auto` is 2 for a
    GPU and 0 on a CPU."""
    activation_cache_gb: Annotated[NonNegative, FREE] = 0
    """The disk budget, in GB, for
    [caching the backbone's activations](mone.md#caching-activations). 0 disables the cache."""
    separate_questions: bool = False
    """Ask each of an example's `data.questions` independently, so that it cannot see the earlier
    ones."""
    backbone: Backbone
    memory: MemoryKeys
    init: Init
    calibration: Calibration
    loss: Loss
    method: MethodKeys

    @property
    def has_memory(self) -> bool:
        """The in-context baseline has the adapters alone."""
        return self.method.name != "lora"

    @model_validator(mode="after")
    def _takes_the_method(self) -> Self:
        if self.method.name not in self.options["method"]:
            cause, fix = self.other_method
            raise UserError(cause.format(self.method.name), fix)
        return self

    @model_validator(mode="after")
    def _trains_with_adamw(self) -> Self:
        if self.optimizer.name == "muon":
            raise UserError(
                "Muon is for a network's hidden matrices, and the backbone's are frozen.",
                "Use optimizer.name=adamw.",
            )
        return self

    @model_validator(mode="after")
    def _init_suits_the_memory(self) -> Self:
        memory, init = self.memory, self.init.name
        if memory.key_lags and (self.loss.addressing or init != "random"):
            raise UserError(
                "Lagged heads have no addresses to initialize or to train.",
                "Set memory.key_lags=null, or init.name=random and loss.addressing=0.",
            )
        fix = "Set that, or init.name=random."
        if init != "random" and not memory.own_adapters:
            raise UserError(f"init.name={init} needs memory.own_adapters=true.", fix)
        if init == "calibrated" and memory.blocks > 1:
            raise UserError("init.name=calibrated needs memory.blocks=1.", fix)
        for aid in ("lookback", "early_exit", "copy_suppression"):
            if getattr(self.calibration, aid) and init != "calibrated":
                raise UserError(f"calibration.{aid} needs init.name=calibrated.", "Set that too.")
        return self

    @model_validator(mode="after")
    def _training_suits_the_kind(self) -> Self:
        if (kind := self.memory.kind) == PAPER:
            return self
        losses = self.loss.addressing, self.loss.sparsity, self.loss.distillation
        if self.init.name != "backbone" or any(losses):
            raise UserError(
                f"memory.kind={kind} has its own initialization and loss.",
                "Leave the `init` and `loss` keys at their defaults.",
            )
        is_marked = isinstance(self.data, Qa) and (self.data.answer_prefix or self.data.chat)
        if kind == SLOTS and self.has_memory and not is_marked:
            raise UserError(
                "Slots train on questions whose answers follow a fixed prefix.",
                "Use data=qa or data=squad with a data.answer_prefix, or memory=paper.",
            )
        if kind == SLOTS and self.has_memory and self.memory.adapted_layers != []:
            raise UserError("Slots have no adapters.", "Leave out memory.adapted_layers.")
        return self


class Counted(TrainConfig):
    """A command that counts the operations of an answer."""

    @model_validator(mode="after")
    def _is_countable(self) -> Self:
        if self.memory.kind == SLOTS:
            raise UserError(
                "The cost of reading slots depends on the answer, and needs trained weights.",
                "Time a trained model with `mone eval eval=serving`.",
            )
        return self


class PrepareConfig(Prepared, TrainConfig):
    pass


class PilotConfig(Piloted, TrainConfig):
    pass


class BenchConfig(training.BenchConfig, Counted):
    options: ClassVar = {"method": ("mone",)}
    other_method = (
        "Only MoNe itself is timed.",
        "Leave out method=; `mone cost` also measures icl.",
    )

    what: Several[Literal["write", "answer", "step"]] = Field([])
    """The operations to time. An empty list times all of them."""


class CostConfig(Counted):
    yaml_file = "mone/cost.yaml"
    trains = False
    options: ClassVar = BenchConfig.options
    other_method = ("`mone cost` always compares MoNe with icl.", "Leave out method=.")

    lengths: Some[Length] = Field([4096, 32768, 131072])
    """The context lengths, in tokens."""
    question_tokens: Annotated[Count, Limit(2**20)] = 64
    """The length of the question, in tokens."""
    answer_tokens: Annotated[Count, Limit(2**20)] = 16
    """The length of the answer, in tokens."""
    measure: bool = False
    """Also run the model, to measure time and peak memory in addition to counting FLOPs."""
    repeats: Annotated[Count, Limit(10**6)] = 3
    """The number of measurements."""
