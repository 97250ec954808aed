"""The keys of `proteus train`, and of `proteus bench`, which takes them too."""

from typing import Annotated, Literal

from common.config import training
from common.config.data import TokenizerKeys
from common.config.fields import FREE, Name, Several
from proteus.schema.model import Model, ScheduleKeys


class TrainConfig(training.TrainingConfig):
    size: Name | None = None
    """The name of the chosen `size=`."""
    kernel: Annotated[Literal["auto", "torch", "reference", "fla", "triton", "cpp"], FREE]
    """The [form of the rule](kernels.md) that runs."""
    model: Model
    schedule: ScheduleKeys
    tokenizer: TokenizerKeys


class BenchConfig(training.BenchConfig, TrainConfig):
    what: Several[Literal["op", "step", "decode"]]
    """What to time. Null times all."""
