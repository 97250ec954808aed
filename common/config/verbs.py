"""The keys of `export`, `report` and `reproduce`, and the checks that several subcommands share."""

from typing import Annotated

from pydantic import BeforeValidator, Field, model_validator

from common.config.command import CommandConfig
from common.config.estimate import Estimated
from common.config.fields import Location, Name, Several, Some, Text, Whole
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError, require_text

# Text that is neither empty nor broken UTF-8.
FreeText = Annotated[
    Text, BeforeValidator(lambda value, about: require_text(about.field_name or "text", value))
]


class ExportConfig(CommandConfig):
    run: Location
    """The finished run, export or checkpoint to export."""
    out: Location
    """The folder to write, which must be new or empty."""

    @model_validator(mode="before")
    @classmethod
    def _has_both(cls, values: Values) -> Values:
        if values.get("run") is None or values.get("out") is None:
            raise UserError("Export needs a run and a folder.", "Add run=runs/a out=export/a.")
        return values


class ReportConfig(CommandConfig):
    best_over: Name | None
    """A swept config key, such as `optimizer.lr`. The report compares each arm at its own
    [best value](evaluation.md#reports) of that key."""


class Scale(Section):
    """One paper's section of a file in configs/scale/."""

    seeds: Some[Whole]
    """The training seeds for the paper's tables."""
    train: Several[Name]
    """Overrides for every `train` job."""
    eval: Several[Name] = Field(default_factory=list)
    """Overrides for every `eval` job."""


class ReproduceConfig(Estimated):
    scale: Name
    """The name of the chosen `scale=`."""
    out: Location | None
    """The output folder. Targets in the same folder share their runs. Null uses
    `runs/<command>-<scale>`."""
    dry_run: bool
    """List the jobs with their tokens, FLOPs, GPU hours and disk space, without running them."""
    inline: bool
    """Run single-device jobs in this process, which saves each job's import time."""

    @classmethod
    def passes_on(cls, key: str) -> bool:
        return key.partition(".")[0] not in cls.model_fields

    @property
    def papers_keys(self) -> Scale:
        return next(value for _, value in self if isinstance(value, Scale))

    @classmethod
    def unknown_keys(cls, values: Values) -> list[str]:
        """A scale's file also has a section for each other command."""
        own = cls.model_fields
        ours = {k: v for k, v in values.items() if k in own or not isinstance(v, dict)}
        return super().unknown_keys(ours)
