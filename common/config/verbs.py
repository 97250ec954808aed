"""The keys of `export`, `report` and `reproduce`, and the checks that several subcommands share."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from common.config.command import CommandConfig
from common.config.estimate import Estimated
from common.config.fields import Advice, Location, Name, Needed, Several, Some, Text, Whole
from common.config.section import Section
from common.errors import require_text

# Text that is neither empty nor broken UTF-8.
FreeText = Annotated[
    Text, BeforeValidator(lambda value, about: require_text(about.field_name or "text", value))
]
KeyName = Annotated[Name, Field(pattern=r"^[\w.]+$")]
Overrides = Annotated[Several[Name], Field(default_factory=list)]  # of the form key=value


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
    inline: bool = False
    """Run single-device jobs in this process, which saves each job's import time."""

    @classmethod
    def passes_on(cls, key: str) -> bool:
        return key.partition(".")[0] not in cls.model_fields

    @property
    def papers_keys(self) -> Scale:
        return next(value for _, value in self if isinstance(value, Scale))
