"""The keys of the sources that make or read questions."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from common.config.data.base import VALIDATION_SHARE, Data, Share
from common.config.fields import (
    FREE,
    Count,
    Flag,
    Fraction,
    Length,
    Limit,
    Location,
    Name,
    Pair,
    Several,
    Text,
    Whole,
)
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError


class Pairs(Data):
    keys: Count = 128
    """The number of different keys."""
    values: Annotated[int, Field(ge=2)] = 64
    """The number of different values."""


class Recall(Pairs, when="recall"):
    titles = ("Recall",)

    pairs: Count = 8
    """The number of key-value pairs per sequence."""
    gap: Whole = 32
    """The minimum number of filler tokens between the pairs and the questions. A longer context
    adds more."""


class Interference(Pairs, when="interference"):
    titles = ("Interference",)

    questions: Count = 1
    """The number of questions that each quarter of the context asks about itself, and about each
    earlier quarter."""


class Mqar(Pairs, when="mqar"):
    titles = ("Multi-query associative recall",)

    loads: Annotated[Several[Count], Field(min_length=1)] = Field(default=[4, 8, 24])
    """The possible numbers of key-value pairs per sequence. Each sequence draws one of them. Each
    must be a multiple of 4."""
    questions: Count = 8
    """The maximum number of questions at the end of a sequence. It must be a multiple of 4."""


class Tasks(Data):
    """How any `Task` is trained on. The keys that are not declared here are the task's own."""

    tasks: Annotated[list[str], Field(min_length=1)] | None = None
    """The tasks to train on, in rotation. A task that is listed twice gets twice as many samples.
    Null uses the source's default tasks."""
    min_context: Length | None = None
    """The minimum example length, in tokens. Lengths are drawn between this and `data.context`.
    Null always uses `data.context`."""
    length_step: Count = 1
    """The spacing of the example lengths, in tokens."""
    easy_samples: Whole = 0
    """A curriculum: training starts with this many samples of the first task, at the length
    `data.easy_context`."""
    easy_context: Length = 1024
    """The length of the `data.easy_samples`, in tokens."""
    questions: Count = 1
    """The maximum number of questions about one context in a training example."""
    chat: Flag = False
    """Format the questions with the tokenizer's chat template."""
    in_context: Annotated[bool | None, FREE] = None
    """Whether the prompt includes the context before the question. The command sets this for
    you."""

    def task_settings(self) -> Values:
        """Return the keys that the task finds in `Request.data`."""
        return self.model_dump(exclude=set(Tasks.model_fields))


class RulerSettings(Section):
    """The settings of the needle tasks and FWE. The defaults are RULER's."""

    wording: Literal["ruler", "distant", "short", "bare"] = "ruler"
    """The wording of the prompts and needles. `ruler` is the benchmark's own."""
    haystack: Location = "essays"
    """The text that hides the needles: `essays` (RULER's), `noise`, `words` (random nouns),
    `manual` (Python's help), or a file or folder with at least 100 words of prose."""
    any_offset: Flag = False
    """Allow needles between any two words. RULER puts them between sentences, at 40 fixed
    depths."""
    keys: Annotated[int, Field(ge=64)] | None = None
    """Draw the needles' keys from this many nouns. RULER uses any adjective-noun pair."""
    values: Pair[Whole] = Field(default=[1_000_000, 9_999_999])
    """The smallest and largest value of a needle. RULER's values have seven digits."""
    max_new_tokens: Annotated[Count | None, Limit(2**20)] = None
    """The token budget of the answer, which counts toward the example's length. RULER uses 128, or
    50 for FWE."""
    fwe_vocabulary: Annotated[Annotated[int, Field(ge=5)] | None, Limit(10**6)] = None
    """The number of distinct words in an FWE example. RULER uses one per 50 tokens."""
    fwe_pool: Annotated[int, Field(ge=5)] | None = None
    """Draw FWE's words from this many nouns. RULER builds them from random letters."""

    def changes(self) -> Values:
        """Return the settings that are not RULER's."""
        fields = RulerSettings.model_fields.items()
        return {
            name: own for name, field in fields if (own := getattr(self, name)) != field.default
        }


class NiahFwe(Tasks, RulerSettings, when="niah_fwe"):
    tasks: Annotated[list[str], Field(min_length=1)] = Field(
        ["niah_single_2", "niah_multikey_1", "fwe"]
    )
    """The tasks to train on, in rotation. One that is listed twice gets twice as many samples."""
    decoys: Fraction = 0.0
    """The fraction of haystack words at which training inserts a distractor number that is not a
    needle."""


class QaRows(Section):
    """Where rows of a context, a question and its answers come from."""

    path: Location | None = None
    """The [question-answering data](own-text.md#your-own-questions): a file, folder, glob or Hub
    dataset id."""
    subset: Name | None = None
    """The configuration name of a Hub dataset. It is refused for local files."""
    split: Location | None = None
    """The split of a Hub dataset. It is refused for local files. The default is `train`, or
    `validation` in an evaluation that sets `data.path`."""
    context_column: Location = "context"
    """The column or field that holds the context."""
    question_column: Location = "question"
    """The column or field that holds the question."""
    answers_column: Location = "answers"
    """The column or field that holds the answer, or a list of alternative answers."""


class Validation(Section):
    """What a task that reads files holds out. With neither key, all of `data.path` is scored."""

    validation_path: Location | None = None
    """Separate files to validate on. Null holds out `data.validation_share` of `data.path`."""
    validation_share: Share | None = None


class QaSettings(QaRows, Validation):
    train_rows: Count | None = None
    """Train on only this many rows, so that later epochs reuse cached activations. Null uses all
    rows."""
    absent_share: Fraction = 0.0
    """The fraction of the training and validation questions that are replaced by
    [one that the context does not answer](own-text.md#declining), with the target `unknown`."""
    contexts: list[Annotated[Count, Limit(2**10)]] = Field(default=[1], min_length=1)
    """The number of contexts that a training example of `qa_paragraph` joins, each with its own
    questions. Examples take these numbers in rotation."""
    question_prefix: Text = "Question:"
    """The text placed before each question, both in training and when the trained model is
    asked."""
    answer_prefix: Text = "Answer:"
    """The text placed before each answer, both in training and when the trained model is asked."""


class Qa(Tasks, QaSettings, when="qa"):
    titles = ("Questions and answers",)

    validation_share: Share = VALIDATION_SHARE
    """The fraction of the contexts held out for validation."""

    @model_validator(mode="after")
    def _rotations_meet(self) -> Self:
        if self.tasks and math.gcd(len(self.tasks), len(self.contexts)) > 1:
            raise UserError(
                "data.tasks and data.contexts rotate together, so with "
                f"{len(self.tasks)} and {len(self.contexts)} items a task would skip some sizes.",
                "Repeat or drop an item, so that the two lengths have no common factor.",
            )
        return self


class QuoteSettings(Validation):
    path: Location | None = None
    """The plain text to quote from: a file, folder or glob."""
    column: Location = "text"
    """The column or field that holds the text."""


class Quotes(Tasks, QuoteSettings, when="quotes"):
    titles = ("Quotes",)

    validation_share: Share = VALIDATION_SHARE
    """The fraction of the sentences held out for validation."""


def _overrides(section: type[Section]) -> Any:
    """Return a section with the same keys, for `eval`, where null keeps the run's own value."""
    fields: Values = {
        name: (
            Annotated[field.annotation, *field.metadata, None] | None,
            Field(None, description=field.description),
        )
        for name, field in section.model_fields.items()
    }
    return create_model(f"{section.__name__}Overrides", __base__=Section, **fields)


class RulerKeys(_overrides(RulerSettings)):  # type: ignore[misc]
    pass


class QaKeys(_overrides(QaRows)):  # type: ignore[misc]
    pass
