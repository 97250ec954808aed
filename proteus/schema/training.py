"""The keys of `proteus train`, and of `prepare`, `pilot` and `bench`, which take them too."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from common.config import training
from common.config.data import TokenizerKeys
from common.config.fields import FREE, Count, Limit, Location, Name, Several
from common.config.values import Values
from common.config.verbs import Piloted, Prepared
from common.errors import UserError
from proteus.schema import fla  # noqa: F401, as it declares a kind of model
from proteus.schema.model import Model, ScheduleKeys
from proteus.schema.pretrained import RECIPE, Pretrained, of_pretrained


class Vocabulary(TokenizerKeys):
    vocab_size: Annotated[Annotated[int, Field(ge=257)] | None, Limit(2**20)] = None
    """The vocabulary size. `tokenizer=bpe` [learns this many tokens](data.md#tokenizers) from the
    corpus, and `tokenizer=bytes` is padded to this size."""


class TrainConfig(training.TrainingConfig):
    yaml_file = "proteus/train.yaml"

    hf: Location | None = None
    """A Hugging Face model with gated-delta layers, as a Hub id or folder, to
    [continue training with Proteus attached](pretrained.md). It replaces `model` and
    `tokenizer`."""
    size: Name | None = None
    """The name of the chosen `size=`."""
    kernel: Annotated[Literal["auto", "torch", "reference", "fla", "triton", "cpp"], FREE] = "auto"
    """The [implementation of the memory rule](kernels.md) to run."""
    model: Model
    schedule: ScheduleKeys
    tokenizer: Vocabulary

    @classmethod
    def implied_groups(cls, given: Collection[str]) -> list[str]:
        return [RECIPE] if "hf" in given and not {"size", "recipe"} & set(given) else []

    @classmethod
    def settled(cls, values: Values, given: Collection[str]) -> Values:
        return of_pretrained(values, given) if values.get("hf") else values

    @model_validator(mode="after")
    def _suits_hf(self) -> Self:
        if self.hf is None and isinstance(self.model, Pretrained):
            raise UserError("model.mixer=hf names no model.", "Add hf=<a Hub id or folder>.")
        if self.hf and not self.trains:
            raise UserError("This command times only our own models.", "Leave out hf=.")
        if self.hf and self.kernel != "auto":
            raise UserError("A model given with hf= runs its own kernels.", "Leave out kernel=.")
        if self.hf and self.data.resets_documents and self.trainer.strategy == "fsdp":
            # Each rank would run the layers a different number of times, and FSDP would hang.
            raise UserError(
                "With hf=, data.reset_documents=true does not work under FSDP.",
                "Use trainer=ddp, or leave out data.reset_documents.",
            )
        return self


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
