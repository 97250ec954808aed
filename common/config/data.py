"""The `data` and `tokenizer` keys. Each source is a kind of `Data`, chosen by its short name."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, create_model, field_validator, model_validator

from common.config.fields import (
    FREE,
    Count,
    Flag,
    Fraction,
    ImportPath,
    Length,
    Limit,
    Location,
    Name,
    NonNegative,
    Pair,
    Several,
    Text,
    Whole,
)
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError
from common.runs import upgrade

Share = Annotated[float, Field(gt=0, le=0.5)]
VALIDATION_SHARE = 0.02


class TokenizerKeys(Section):
    name: Location
    """The tokenizer: `bytes`, `bpe` (trained on the corpus), a Hub id or a folder."""


class Data(Section):
    chosen_by = "_target_"
    is_open = True
    # For model cards: the source's names (the usual one first), and whether its data is text.
    titles: ClassVar[tuple[str, ...]] = ()
    is_text: ClassVar[bool | None] = False

    target: ImportPath = Field(alias="_target_")
    """The source of the samples. `data=` sets it, and it can be [your own](extending.md)."""
    context: Length
    """The sequence length in tokens. If examples vary in length, this is the maximum."""
    batch_size: Annotated[Count, Limit(2**20)]
    """The global batch size, in sequences per optimizer step. It must be a multiple of the total
    number of devices."""
    micro_batch_limit: Annotated[Count | Literal["auto"], FREE] = Field(alias="micro_batch_size")
    """The most sequences that one device processes at once. `auto` picks the largest size that
    [fits in GPU memory](cluster.md#fitting-the-memory), and 1 on a CPU."""
    validation_samples: Annotated[Count, Limit(10**6)]
    """The number of sequences to validate on."""

    @classmethod
    def with_defaults(cls, values: Values) -> Values:
        """Also complete a mixture's parts, but for the keys that they take from the mixture."""
        complete = super().with_defaults(values)
        if cls.kind_for(values) is Mix and isinstance(parts := complete["sources"], dict):
            complete["sources"] = {name: _part_with_defaults(keys) for name, keys in parts.items()}
        return complete

    @property
    def micro_batch_size(self) -> int:
        """The micro-batch size without GPU sizing: `auto` counts as 1."""
        return 1 if self.micro_batch_limit == "auto" else self.micro_batch_limit

    def source_keys(self) -> Values:
        """Return `_target_` and its arguments. The other keys size the batches."""
        return self.model_dump(by_alias=True, exclude={"batch_size", "micro_batch_limit"})

    def arguments(self) -> Values:
        return {key: value for key, value in self.source_keys().items() if key != "_target_"}

    @property
    def shortest_context(self) -> int:
        return getattr(self, "min_context", None) or self.context

    @property
    def keeps_context_apart(self) -> bool:
        return getattr(self, "in_context", None) is False

    def card_name(self) -> str:
        return self.titles[0] if self.titles else f"A custom source, `{self.target}`"


def task_keys(data: Values, target: str | None = None) -> Values:
    """Return the part of a run's `data` keys that names `target`, or else any that lists tasks."""
    parts = [data, *(data.get("sources") or {}).values()]
    named = [part for part in parts if target and part.get("_target_") == target]
    return next(iter(named + [part for part in parts if part.get("tasks")]), {})


class Corpus(Data):
    is_text: ClassVar[bool | None] = True

    column: Location = "text"
    """The column or field that holds the text."""
    validation_path: Location | None = None
    """A file, folder or glob to [validate](data.md#validation) on. Null holds out
    `data.validation_share` of the corpus."""
    validation_share: Share = VALIDATION_SHARE
    """The fraction of the documents held out for validation."""
    cache_dir: Annotated[Location | None, FREE] = None
    """The folder of the [token cache](data.md#the-token-cache). Null uses `$PROTEUS_MONE_CACHE`, or
    else `proteus-mone` in `$XDG_CACHE_HOME` or `~/.cache`."""


class Stdlib(Corpus, when="stdlib"):
    titles = ("Stdlib",)


class Local(Corpus, when="local"):
    titles = ("Local",)

    path: Location | None = None
    """[Your files](data.md#your-own-files): a file, folder or glob."""


class FineWeb(Corpus, when="fineweb"):
    titles = ("FineWeb", "A corpus in FineWeb's layout")

    path: Location = "HuggingFaceFW/fineweb"
    """[FineWeb's](data.md#fineweb) Hub id, or a folder with its layout."""
    subset: Name | None = None
    """The subset, such as `sample-10BT`, `sample-350BT` or a dump's name. Null uses
    `sample-100BT`, or all the files of a folder that lacks it."""
    revision: Name | None = "9bb295ddab0e05d785b879661af7260fed5140fc"
    """The dataset's commit or branch on the Hub. The default is v1.4.0."""

    def card_name(self) -> str:
        return self.titles[self.path != FineWeb.model_fields["path"].default]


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
    question_prefix: Text = "Question:"
    """The text placed before each question, both in training and when the trained model is
    asked."""
    answer_prefix: Text = "Answer:"
    """The text placed before each answer, both in training and when the trained model is asked."""


class Qa(Tasks, QaSettings, when="qa"):
    titles = ("Questions and answers",)

    validation_share: Share = VALIDATION_SHARE
    """The fraction of the contexts held out for validation."""


class QuoteSettings(Validation):
    path: Location | None = None
    """The plain text to quote from: a file, folder or glob."""
    column: Location = "text"
    """The column or field that holds the text."""


class Quotes(Tasks, QuoteSettings, when="quotes"):
    titles = ("Quotes",)

    validation_share: Share = VALIDATION_SHARE
    """The fraction of the sentences held out for validation."""


def _listed(paths: object) -> object:
    """Unlike `Several`, this keeps a path that is given twice, since each has its weight."""
    return [] if paths is None else paths if isinstance(paths, list) else [paths]


class Mix(Corpus, when="mix"):
    titles = ("A mixture",)
    is_text = None

    paths: Annotated[list[Location], BeforeValidator(_listed)] = Field(default=[])
    """The corpora of a [mixture](data.md#mixtures), each a file, folder or glob."""
    sources: dict[str, Values] | None = None
    """Additional parts of the mixture, by name. Add one with
    `+data@data.sources.<name>=<option>`."""
    weights: list[NonNegative] | None = None
    """Each part's relative number of sequences: first one weight per path, then one per source.
    Null weights the parts equally."""
    in_context: Annotated[bool | None, FREE] = None
    """Whether the tasks' prompts include the context before the question. `mone train` sets this
    for you."""

    def part(self, keys: Values, prefix: str = "data.") -> Data:
        """Return a part's section. It takes the mixture's sizes, and a corpus its other keys."""
        is_corpus = issubclass(Data.kind_named(keys["_target_"]), Corpus)
        shared = set((Corpus if is_corpus else Data).model_fields)
        return Data.parse(self.model_dump(by_alias=True, include=shared) | keys, prefix)

    @field_validator("sources", mode="before")
    @classmethod
    def _holds_named_parts(cls, sources: object) -> object:
        fix = "Add a part as +data@data.sources.<name>=<option>, with a plain word as its name."
        for name, keys in sources.items() if isinstance(sources, dict) else ():
            is_word = isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
            if not (is_word and isinstance(keys, dict) and "_target_" in keys):
                raise UserError(f"data.sources.{name} is not a part of a mixture.", fix)
        return sources

    @model_validator(mode="after")
    def _has_valid_parts(self) -> Self:
        if self.validation_path is not None:
            raise UserError(
                "A mixture validates on each of its parts, and takes no data.validation_path.",
                "Give it to one part, as data.sources.<name>.validation_path=.",
            )
        for name, keys in (self.sources or {}).items():
            part = self.part(keys, prefix := f"data.sources.{name}.")
            if part.model_extra and not part.is_open:
                key = prefix + min(part.model_extra)
                now = upgrade.dotted_key(key)
                fix = "--help lists the keys." if now == key else f"It is now {now}."
                raise UserError(f"There is no key {key}.", fix)
        return self


def _part_with_defaults(keys: object) -> object:
    if not isinstance(keys, dict):
        return keys
    is_corpus = issubclass(Data.kind_for(keys), Corpus)
    shared = ("in_context", *(("validation_share", "cache_dir") if is_corpus else ()))
    return {k: v for k, v in Data.with_defaults(keys).items() if k in keys or k not in shared}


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


class OtherText(Section):
    path: Location | None = None
    """The text to score with `perplexity` and `position`, or the data of `qa` and `quotes`. Null
    uses the run's held-out text."""
    column: Location | None = None
    """The column or field of `data.path` that holds the text. Null uses `text`."""
