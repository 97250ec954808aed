"""The keys of `mone train`, and of `mone bench` and `mone cost`, which take them too."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from common.config import training
from common.config.fields import (
    FREE,
    LATER,
    Count,
    Length,
    Limit,
    NonNegative,
    Several,
    Some,
)
from common.config.methods import MethodKeys
from common.errors import UserError
from mone.schema.model import Backbone, MemoryKeys


class TrainConfig(training.TrainingConfig):
    yaml_file = "mone/train.yaml"
    options: ClassVar = {"method": ("mone", "lora")}
    other_method: ClassVar[tuple[str, str]] = (
        "method={} has nothing to train.",
        "Train method=mone or method=lora, and give the others to `mone eval`.",
    )

    adapter_lr_share: NonNegative
    """The adapters' learning rate, as a multiple of `optimizer.lr`."""
    same_final_lr: Annotated[bool, LATER] = False
    """End the adapters' learning rate where that of the other weights ends, as the paper does.
    False scales their final rate by `adapter_lr_share` too."""
    workers: Annotated[Annotated[int, Field(ge=0, le=64)] | Literal["auto"], FREE] = "auto"
    """The number of processes that build training samples ahead, per device. `auto` is 2 for a
    GPU and 0 on a CPU."""
    activation_cache_gb: Annotated[NonNegative, FREE] = 0
    """The disk budget, in GB, for
    [caching the backbone's activations](mone.md#caching-activations). 0 disables the cache."""
    distillation: Annotated[NonNegative, LATER] = 0.0
    """The weight of a [KL distillation loss](mone.md#distillation). The teacher is the backbone
    with the context in its prompt."""
    separate_questions: Annotated[bool, LATER] = False
    """Ask each of an example's `data.questions` independently, so that it cannot see the earlier
    ones."""
    backbone: Backbone
    memory: MemoryKeys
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


class BenchConfig(training.BenchConfig, TrainConfig):
    options: ClassVar = {"method": ("mone",)}
    other_method = (
        "Only MoNe itself is timed.",
        "Leave out method=; `mone cost` also measures icl.",
    )

    what: Several[Literal["write", "answer", "step"]] = Field([])
    """The operations to time. Null times all of them."""


class CostConfig(TrainConfig):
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
