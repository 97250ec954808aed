"""The keys of `mone write`, `mone ask`, `mone inspect` and `mone reproduce`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from common.config import verbs
from common.config.command import CommandConfig
from common.config.fields import (
    Count,
    Device,
    Limit,
    Location,
    Name,
    Needed,
    Several,
    Some,
    Text,
    Whole,
)
from common.config.verbs import FreeText, Overrides
from common.errors import UserError, require_text
from mone.schema.methods import Answering, FromMemory


class ReaderConfig(CommandConfig):
    run: Annotated[Location, Needed("the out= of a `mone train`")]
    """A finished run, an export or a checkpoint."""
    device: Device = "auto"
    """A torch device. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""


class WriteConfig(ReaderConfig):
    context: Annotated[Location, Needed("a text file")]
    """The text file to write to the memory."""
    out: Annotated[Location, Needed("a memory file to make")]
    """The memory file to create. An existing file is replaced only if it is a memory file or
    empty."""
    memory_file: Location | None = None
    """An existing memory file to add the text to. Null starts from an empty memory."""


class InspectConfig(ReaderConfig):
    context: Annotated[Location, Needed("a text file")]
    """The text file to write to the memory. It may have at most 2,097,152 characters."""
    out: Annotated[Location, Needed("an HTML file to make")]
    """The HTML file to create or replace."""


class AskConfig(Answering, ReaderConfig):
    yaml_file = "mone/ask.yaml"
    options: ClassVar = {"method": ("mone", "icl", "lora", "rag", "bm25", "streaming", "keydiff")}

    context: Location | None = None
    """A text file to answer from. With `memory_file`, it is added to that memory for this command
    alone."""
    memory_file: Location | None = None
    """A file from `mone write` to answer from."""
    question: FreeText | None = None
    """The question. Give either this or `questions`."""
    questions: Location | None = None
    """A text file with one question per line, or a table with the column `question`, instead of
    `question`. Each question and its answer are printed as a line of JSON."""
    prefix: Text = ""
    """The start of the answer, which the model continues. If it is empty, the answer starts as it
    did in training."""
    max_new_tokens: Annotated[Count, Limit(2**20)] = 64
    """The maximum number of tokens to generate."""

    @field_validator("prefix")
    @classmethod
    def _is_text(cls, prefix: str) -> str:
        return prefix and require_text("prefix", prefix)

    @model_validator(mode="after")
    def _has_one_or_many(self) -> Self:
        if (self.question is None) == (self.questions is None):
            raise UserError(
                "There is no question." if self.question is None else "Questions are given twice.",
                'Give either question="..." or questions=<file>.',
            )
        return self

    @model_validator(mode="after")
    def _has_a_text_for_its_method(self) -> Self:
        method = self.method
        if method.name in ("unwritten", "swapped", "echo"):
            cause = f"method={method.name} is a control of `mone eval`."
            raise UserError(cause, f"Choose from {', '.join(self.options['method'])}.")
        if not isinstance(method, FromMemory):
            if self.memory_file or not self.context:
                cause = f"method={method.name} answers from a text, and not from a memory."
                raise UserError(cause, "Give context=<a text file>, and no memory_file=.")
        elif method.context:
            raise UserError("method.context is for `mone eval`.", "Give the file as context=.")
        elif self.adapters:
            raise UserError("method=mone does not take adapters=true.", "Leave it out.")
        elif not (self.context or self.memory_file):
            raise UserError(
                "There is nothing to answer from.",
                "Give context=<a text file>, or memory_file=<a file from `mone write`>.",
            )
        return self


class Scale(verbs.Scale):
    rag: Overrides
    """Additional overrides for `method=rag`."""
    lengths: Some[Count] = Field([4096, 8192, 16384, 32768, 49152, 65536, 98304, 131072])
    """The lengths to evaluate at, in tokens."""
    table1_recipe: Overrides
    """Overrides that train a dedicated model for Table 1. They are ignored if the command sets a
    `recipe` or a `recipe` or a `backbone` key."""
    table1_words_recipe: Overrides
    """Overrides that train a second model for Table 1's FWE. If empty, one model has all tasks."""
    table1_lengths: Several[Count] = Field([])
    """The evaluation lengths for Table 1's dedicated models, in tokens."""
    table1_baselines_up_to: Count | None = None
    """The longest of `mone.table1_lengths` at which `icl` and `rag` are also scored. Null scores
    them at every length."""
    layers: Some[Count] = Field([24, 16, 8])
    """The numbers of memory layers in Figure 4. The main model uses the first."""
    segments: Some[Count] = Field([512, 256, 128])
    """The segment lengths in Figure 4. The main model uses the first."""
    study_seeds: Some[Whole] = Field([0, 1, 2])
    """The training seeds for the studies."""
    study_recipe: Overrides
    """Overrides for the studies' `mone train` jobs."""
    facts: Some[Count] = Field([1, 2, 4, 8, 16, 32, 64, 128, 256])
    """The numbers of facts in the `capacity` study, each a power of two up to 256."""
    facts_length: Count = 8192
    """The context length of the `capacity` study, in tokens."""
    switches: Several[Name] = Field(
        [
            "memory.read_while_writing=false",
            "memory.momentum=false",
            "memory.renormalize=false",
            "memory.local_positions=false",
            "loss.sparsity=0.05",
        ]
    )
    """The variants of the `fairness` study, each given as its overrides."""
    blocks: Some[Count] = Field([2, 4, 8])
    """The numbers of blocks in the `proteus` study."""
    serving_lengths: Some[Count] = Field([8192, 32768, 131072])
    """The lengths of the `serving` study, in tokens."""
    serving_repeats: Count = 5
    """The number of measurements in the `serving` study."""
    questions_recipe: Overrides
    """Overrides for the `questions` study's `mone train` jobs."""
    questions_lora: Several[Name] = Field(
        [f"memory.adapted_layers=[{','.join(map(str, range(24)))}]", "optimizer.lr=6e-3"]
    )
    """Additional overrides for the `questions` study's `lora` baseline. Slots have no adapters, so
    these name the layers and the learning rate for its own."""
    questions_rag: Overrides
    """Additional overrides for the `questions` study's `method=rag`, in place of `mone.rag`."""
    questions_path: Location | None = "rajpurkar/squad"
    """The test data of the `questions` study, as files or a Hub id. Null uses the rows held out
    from training."""
    questions_lengths: Several[Count] = Field([512, 1024, 2048, 4096, 8192, 16384, 32768])
    """The document lengths of the `questions` study, in tokens."""
    questions_per_document: Count = 25
    """The maximum number of the `questions` study's questions that share a document."""
    questions_further_lengths: Several[Count] = Field([2048])
    """The document lengths at which the `questions` study also scores declining, and a second
    text."""
    questions_cache_factors: Several[Count] = Field([4, 16])
    """The sizes of the `questions` study's larger evicted caches, as multiples of the memory's."""
    questions_longbench: Several[Name] = Field(
        ["narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique"]
    )
    """The LongBench tasks that the `questions` study also scores."""


class ReproduceConfig(verbs.ReproduceConfig):
    yaml_file = "mone/reproduce.yaml"

    mone: Scale


class PrepareTargetConfig(verbs.Prepared, ReproduceConfig):
    pass


class PilotTargetConfig(verbs.Piloted, ReproduceConfig):
    pass
