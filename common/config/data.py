"""The `data` and `tokenizer` keys. Each source is a kind of `Data`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from common.config.fields import (
    FREE,
    LATER,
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


class TokenizerKeys(Section):
    name: Location
    """The tokenizer: `bytes`, `bpe` (trained on the corpus), a Hub id or a folder."""


class WithTokenizer(Section):
    tokenizer: TokenizerKeys


class OtherText(Section):
    path: Location | None = None
    """The text to score with `perplexity` and `position`, or the data of `qa` and `quotes`. Null
    uses the run's held-out text."""
    column: Location = "text"
    """The column or field of `data.path` that holds the text."""


class Data(Section):
    chosen_by = "_target_"
    fills_defaults = False
    is_open = True
    # For model cards: the source's names (the usual one first), and whether its data is text.
    titles: ClassVar[tuple[str, ...]] = ()
    is_text: ClassVar[bool | None] = False

    target: ImportPath = Field(alias="_target_")
    """The `Source` class that produces the samples. `data=` sets it, and it can be
    [your own](extending.md)."""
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

    @property
    def micro_batch_size(self) -> int:
        """The micro-batch size without GPU sizing: `auto` counts as 1."""
        return 1 if self.micro_batch_limit == "auto" else self.micro_batch_limit

    def source_keys(self) -> Values:
        """Return `_target_` and its arguments. The other keys size the batches."""
        return {key: value for key, value in self.given().items() if not key.endswith("batch_size")}

    def arguments(self) -> Values:
        return {key: value for key, value in self.source_keys().items() if key != "_target_"}

    @property
    def shortest_context(self) -> int:
        """`min_context`, which a user's source may have too."""
        return self._given.get("min_context") or self.context

    def task_keys(self, task: str | None = None) -> "Data":
        """Return the keys of the tasks that were trained on, alone or in a mixture, if any were.

        Nothing is imported, as the keys may come from a file. `task` is a task's import path.
        """
        mixed = self._given.get("sources")
        parts = [self._given, *(mixed.values() if isinstance(mixed, dict) else ())]
        parts = [part for part in parts if isinstance(part, dict)]
        own = [part for part in parts if task and part.get("_target_") == task]
        return Data.view(next(iter(own + [part for part in parts if "tasks" in part]), {}))

    @property
    def uses_chat(self) -> bool:
        return bool(self._given.get("chat", False))

    @property
    def keeps_context_apart(self) -> bool:
        return self._given.get("in_context") is False

    def card_name(self) -> str:
        return self.titles[0] if self.titles else f"A custom source, `{self.target}`"


class Corpus(Data):
    is_text: ClassVar[bool | None] = True

    column: Location = "text"
    """The column or field that holds the text."""
    validation_path: Location | None = None
    """A file, folder or glob to [validate](data.md#validation) on. Null holds out
    `data.validation_share` of the corpus."""
    validation_share: Annotated[float, Field(gt=0, le=0.5)] = 0.02
    """The fraction of the documents held out for validation."""
    cache_dir: Annotated[Location | None, FREE] = None
    """The folder of the [token cache](data.md#the-token-cache). Null uses `$PROTEUS_MONE_CACHE`, or
    else `proteus-mone` in `$XDG_CACHE_HOME` or `~/.cache`."""


class Stdlib(Corpus, when="common.data.local.Stdlib"):
    titles = ("Stdlib",)


class Local(Corpus, when="common.data.local.Local"):
    titles = ("Local",)

    path: Location | None = None
    """[Your files](data.md#your-own-files): a file, folder or glob."""


class FineWeb(Corpus, when="common.data.fineweb.FineWeb"):
    titles = ("FineWeb", "A corpus in FineWeb's layout")

    path: Location | None = None
    """[FineWeb's](data.md#fineweb) Hub id, or a folder with its layout."""
    subset: Name | None = None
    """The subset, such as `sample-10BT`, `sample-350BT` or a dump's name. Null uses
    `sample-100BT`."""
    revision: Name | None = None
    """The dataset's commit or branch on the Hub."""

    def card_name(self) -> str:
        return self.titles[self.path != "HuggingFaceFW/fineweb"]


class Pairs(Data):
    keys: Count
    """The number of different keys."""
    values: Annotated[int, Field(ge=2)]
    """The number of different values."""


class Recall(Pairs, when="common.data.recall.Recall"):
    titles = ("Recall",)

    pairs: Count
    """Key-value pairs per sequence."""
    gap: Whole
    """The minimum number of filler tokens between the pairs and the questions. A longer context
    adds more."""


class Interference(Pairs, when="common.data.interference.Interference"):
    titles = ("Interference",)

    questions: Count
    """The number of questions that each quarter of the context asks about itself, and about each
    earlier quarter."""


class Mqar(Pairs, when="common.data.mqar.Mqar"):
    titles = ("Multi-query associative recall",)

    loads: Annotated[Several[Count], Field(min_length=1)]
    """The possible numbers of key-value pairs per sequence. Each sequence draws one of them. Each
    must be a multiple of 4."""
    questions: Count
    """The maximum number of questions at the end of a sequence. It must be a multiple of 4."""


class RulerKeys(Section):
    """The settings of the needle tasks and FWE."""

    wording: Literal["ruler", "distant", "short", "bare"] | None = None
    """The wording of the prompts and needles. `ruler` is the benchmark's own."""
    haystack: Location | None = None
    """The text that hides the needles: `essays` (RULER's), `noise`, `words` (random nouns),
    `manual` (Python's help), or a file or folder with at least 100 words of prose."""
    any_offset: Flag | None = None
    """Allow needles between any two words. RULER puts them between sentences, at 40 fixed
    depths."""
    keys: Annotated[int, Field(ge=64)] | None = None
    """Draw the needles' keys from this many nouns. RULER uses any adjective-noun pair."""
    values: Pair[Whole] | None = None
    """The smallest and largest value of a needle. RULER's values have seven digits."""
    room: Annotated[Count | None, Limit(2**20)] = None
    """The token budget of the answer (`max_new_tokens`), which counts toward the example's length.
    RULER uses 128, or 50 for FWE."""
    fwe_vocabulary: Annotated[Annotated[int, Field(ge=5)] | None, Limit(10**6)] = None
    """The number of distinct words in an FWE example. RULER uses one per 50 tokens."""
    fwe_pool: Annotated[int, Field(ge=5)] | None = None
    """Draw FWE's words from this many nouns. RULER builds them from random letters."""


class NiahFwe(Data, RulerKeys, when="common.data.niah_fwe.NiahFwe"):
    tasks: Annotated[list[str], Field(min_length=1)]
    """The tasks to train on, in rotation. A task that is listed twice gets twice as many
    samples."""
    min_context: Length
    """The minimum example length, in tokens."""
    length_step: Count
    """The spacing of the example lengths between `data.context` and `data.min_context`, in
    tokens."""
    easy_samples: Whole = 0
    """A curriculum: training starts with this many samples of the first task, at the length
    `data.easy_context`."""
    easy_context: Length = 1024
    """The length of the `data.easy_samples`, in tokens."""
    decoys: Annotated[Fraction, LATER] = 0.0
    """The fraction of haystack words at which training inserts a distractor number that is not a
    needle."""
    questions: Count = 1
    """The number of needles that each training example asks about."""
    chat: Flag = True
    """Format the questions with the tokenizer's chat template."""
    in_context: Annotated[bool | None, FREE] = None
    """Whether the prompt includes the context before the question. The command sets this for
    you."""


class QaKeys(Section):
    """Where rows of a context, a question and its answers come from."""

    path: Location | None = None
    """The [question-answering data](own-text.md#your-own-questions): a file, folder, glob or Hub
    dataset id."""
    subset: Name | None = None
    """The configuration name of a Hub dataset. It is refused for local files."""
    split: Location | None = None
    """The split of a Hub dataset. It is refused for local files. Null uses `train`, or `validation`
    in an evaluation that sets `data.path`."""
    context_column: Location | None = None
    """The column or field that holds the context. Null uses `context`."""
    question_column: Location | None = None
    """The column or field that holds the question. Null uses `question`."""
    answers_column: Location | None = None
    """The column or field that holds the answer, or a list of alternative answers. Null uses
    `answers`."""


class Spans(Data):
    """Tasks whose answers are passages of their contexts."""

    validation_path: Location | None = None
    """Separate files to validate on. Null holds out `data.validation_share` of `data.path`."""
    validation_share: Annotated[float, Field(gt=0, le=0.5)] = 0.02
    """The fraction of the contexts (or, for quotations, the sentences) held out for validation."""
    min_context: Length | None = None
    """The minimum example length, in tokens. Lengths are drawn between this and `data.context`.
    Null always uses `data.context`."""
    chat: Flag = False
    """Format the questions with the tokenizer's chat template."""
    in_context: Annotated[bool | None, FREE] = None
    """Whether the prompt includes the context before the question. The command sets this for
    you."""


class Qa(Spans, QaKeys, when="common.tasks.qa.Qa"):
    titles = ("Questions and answers",)

    tasks: Annotated[
        list[Literal["qa_sentence", "qa_paragraph", "qa_document"]], Field(min_length=1)
    ]
    """The tasks to train on, in rotation. They differ in the context: the answer's sentence, the
    row's whole text, or that text among other rows' texts."""
    questions: Count = 1
    """The maximum number of questions about one context in a training example."""
    train_rows: Count | None = None
    """Train on only this many rows, so that later epochs reuse cached activations. Null uses all
    rows."""
    question_prefix: Text = "Question:"
    """The text placed before each question, both in training and when the trained model is
    asked."""
    answer_prefix: Text = "Answer:"
    """The text placed before each answer, both in training and when the trained model is asked."""


class Quotes(Spans, when="common.tasks.quotes.Quotes"):
    titles = ("Quotes",)

    path: Location | None = None
    """The plain text to quote from: a file, folder or glob."""
    column: Location = "text"
    """The column or field that holds the text."""


class Mix(Corpus, when="common.tasks.mix.Mix"):
    titles = ("A mixture",)
    is_text = None

    paths: Several[Location] = Field(default_factory=list)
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

    @model_validator(mode="after")
    def _has_valid_parts(self) -> Self:
        sizes = {"context": self.context, "validation_samples": self.validation_samples}
        sizes |= {"batch_size": self.batch_size, "micro_batch_size": self.micro_batch_size}
        for name, keys in (self.sources or {}).items():
            Data.parse(sizes | keys, f"data.sources.{name}.")
        return self
