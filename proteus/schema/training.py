"""The keys of `proteus train`, and of `prepare`, `pilot` and `bench`, which take them too."""

from typing import Annotated, Literal

from pydantic import Field

from common.config import training
from common.config.data import TokenizerKeys
from common.config.fields import FREE, Count, Limit, Name, Several
from common.config.verbs import Piloted, Prepared
from proteus.schema.model import Model, ScheduleKeys


class Vocabulary(TokenizerKeys):
    vocab_size: Annotated[Annotated[int, Field(ge=257)] | None, Limit(2**20)] = None
    """The vocabulary size. `tokenizer=bpe` [learns this many tokens](data.md#tokenizers) from the
    corpus, and `tokenizer=bytes` is padded to this size."""


class TrainConfig(training.TrainingConfig):
    yaml_file = "proteus/train.yaml"

    size: Name | None = None
    """The name of the chosen `size=`."""
    kernel: Annotated[Literal["auto", "torch", "reference", "fla", "triton", "cpp"], FREE] = "auto"
    """The [implementation of the memory rule](kernels.md) to run."""
    model: Model
    schedule: ScheduleKeys
    tokenizer: Vocabulary


class Tokenizing(Prepared):
    workers: Annotated[Count | None, Limit(2**10)] = None
    """The number of [tokenizer processes](data.md#preparing-ahead), each working on one shard. Null
    uses one per four cores, up to 16."""


class PrepareConfig(Tokenizing, TrainConfig):
    pass


class PilotConfig(Piloted, TrainConfig):
    pass


class BenchConfig(training.BenchConfig, TrainConfig):
    what: Several[Literal["op", "step", "decode"]] = Field([])
    """The operations to time. An empty list times all of them."""
