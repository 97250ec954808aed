"""The keys of `export`, `report` and `reproduce`, and the checks that several verbs share."""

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
    """A finished run, or a checkpoint."""
    out: Location
    """A new or empty folder."""

    @model_validator(mode="before")
    @classmethod
    def _has_both(cls, values: Values) -> Values:
        if values.get("run") is None or values.get("out") is None:
            raise UserError("Export needs a run and a folder.", "Add run=runs/a out=export/a.")
        return values


class ReportConfig(CommandConfig):
    best_over: Name | None
    """A config key, such as `optimizer.lr`. Each arm is then compared at its own
    [best value](evaluation.md#reports) of it."""


class Scale(Section):
    """A paper's part of a file in configs/scale/."""

    seeds: Some[Whole]
    """The seeds of the paper's tables."""
    train: Several[Name]
    """Overrides for every `train` job."""
    eval: Several[Name] = Field(default_factory=list)
    """Overrides for every `eval` job."""


class ReproduceConfig(Estimated):
    scale: Name
    """The name of the chosen `scale=`."""
    out: Location | None
    """The folder, in which targets share their runs. Null is `runs/<command>-<scale>`."""
    dry_run: bool
    """List the jobs, with their tokens, FLOPs, GPU hours and disk, and run none."""
    inline: bool
    """Run the jobs that take one device in this process, which spares each the imports."""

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
