"""The keys of `export`, `report`, `reproduce` and `pilot`, and checks that subcommands share."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from common.config.command import CommandConfig
from common.config.estimate import Estimated
from common.config.fields import Advice, Count, Location, Name, Needed, Several, Some, Text, Whole
from common.config.section import Section
from common.errors import require_text

# Text that is neither empty nor broken UTF-8.
FreeText = Annotated[
    Text, BeforeValidator(lambda value, about: require_text(about.field_name or "text", value))
]
KeyName = Annotated[Name, Field(pattern=r"^[\w.]+$")]
Overrides = Annotated[Several[Name], Field(default_factory=list)]  # of the form key=value
UNTIMED_STEPS = 2  # of a pilot: they compile the kernels and allocate the optimizer's state


class ExportConfig(CommandConfig):
    run: Annotated[Location, Needed("the out= of a `train`")]
    """The finished run, export or checkpoint to export."""
    out: Annotated[Location, Needed("a new folder")]
    """The folder to write, which must be new or empty."""


class ReportConfig(CommandConfig):
    best_over: Annotated[KeyName | None, Advice("Give one config key, such as optimizer.lr.")] = (
        None
    )
    """A swept config key, such as `optimizer.lr`. The report compares each arm at its own
    [best value](evaluation.md#reports) of that key."""
    tasks: Several[Name] = Field([])
    """[Show only](evaluation.md#choosing-what-a-report-shows) these tasks. An empty list shows
    all."""
    metrics: Several[Name] = Field([])
    """Show only these metrics. An empty list shows all."""
    methods: Several[Name] = Field([])
    """Show only these methods and controls. An empty list shows all."""
    share_axes: bool = True
    """Give the panels of a plot the same range wherever they show the same quantity."""


class Scale(Section):
    """The keys of a `scale=`. Their defaults are the paper's."""

    seeds: Some[Whole] = Field([0])
    """The training seeds for the paper's tables."""
    train: Overrides
    """Overrides for every `train` job."""
    eval: Overrides
    """Overrides for every `eval` job."""


class ReproduceConfig(Estimated):
    scale: Name
    """The name of the chosen `scale=`."""
    out: Location | None = None
    """The output folder. Targets in the same folder share their runs. Null uses
    `runs/<command>-<scale>`."""
    dry_run: bool = False
    """List the jobs with their tokens, FLOPs, GPU hours and disk space, without running them."""
    budget_gpu_hours: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """Train the largest models, on the most tokens, that [fit this many GPU
    hours](reproducing.md#a-budget). Null runs the whole scale."""
    inline: bool = False
    """Run single-device jobs in this process, which saves each job's import time."""

    @classmethod
    def passes_on(cls, key: str) -> bool:
        return key.partition(".")[0] not in cls.model_fields

    @property
    def papers_keys(self) -> Scale:
        return next(value for _, value in self if isinstance(value, Scale))


class Piloted(Estimated):
    """The keys that `pilot` adds to those of `train` or of `reproduce`."""

    dry_run: bool = False
    """Run the checks, and take no steps."""
    steps: Annotated[int, Field(gt=UNTIMED_STEPS, le=10**6)] = 12
    """The optimizer steps to take of each training. The first two are not timed."""
    trainings: Count = 6
    """The most trainings of a target to time, taking first those that have no speed yet."""


class Prepared(Estimated):
    """The keys that `prepare` adds to those of `train` or of `reproduce`."""

    dry_run: bool = False
    """List the downloads with their sizes, and the tokens that are needed, and fetch nothing."""
