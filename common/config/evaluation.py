"""The keys of `eval` that both commands share."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from common.config.command import CommandConfig
from common.config.fields import (
    Count,
    Device,
    ImportPath,
    Length,
    Limit,
    Location,
    Name,
    Several,
    Whole,
)
from common.config.methods import MethodKeys
from common.config.section import Section
from common.config.training import Devices
from common.config.values import Values, dotted


class Evaluation(Section):
    chosen_by = "_target_"
    # Whether its examples are generated, so that their count and lengths are known beforehand.
    is_generated: ClassVar[bool] = False

    target: ImportPath = Field(alias="_target_")
    """The task or suite. `eval=` sets it, and it can be [your own](extending.md)."""
    tasks: Several[Name] = Field(default=[])
    """[The tasks to score](evaluation.md). By default, those of the chosen `eval=`."""
    lengths: Several[Length] = Field(default=[])
    """The lengths to evaluate at, in tokens. The default depends on the task, and is usually the
    training context."""
    samples: Annotated[Count | None, Limit(10**6)] = None
    """The maximum number of examples per task. Null uses all rows of a benchmark, 500 generated
    examples, or 256 sequences."""
    batch_size: Annotated[Count | None, Limit(2**16)] = None
    """The number of examples per batch. Null uses about 32K tokens per batch, and at most 32
    examples."""
    seed: Whole = 0
    """The seed for generating and sampling examples."""
    controls: bool = False
    """Also score the controls, which should fail: `unwritten` and `swapped` for `method=mone`, and
    `echo` for the other methods."""
    data_dir: Location | None = None
    """A folder of [local benchmark data](evaluation.md#local-data) to use instead of the Hub."""
    stand_ins: Literal["never", "missing", "always"] = "never"
    """When to replace a benchmark's data with generated rows. Such scores only test the
    pipeline."""


class Needles(Evaluation, when="ruler"):
    is_generated = True


class Questions(Evaluation, when="qa"):
    questions_per_document: Annotated[Count, Limit(2**10)] = 1
    """The maximum number of examples that [share one document](own-text.md#long-documents), which
    is then read once for all of them."""


class Harness(Evaluation, when="harness"):
    shots: Annotated[Whole | None, Limit(2**16)] = None
    """The number of few-shot examples. Null uses the task's own number."""


class EvalConfig(CommandConfig):
    run: Location | None = None
    """A finished run, an export, a checkpoint, or a folder of them."""
    out: Location | None = None
    """The folder for the results. Null writes them into the run folder, or beside the
    checkpoint."""
    device: Device
    """The device of a single-process evaluation. For several devices, use `trainer=ddp`."""
    eval: Evaluation
    method: MethodKeys
    trainer: Devices

    @staticmethod
    def is_model(folder: Path) -> bool:
        """Whether a folder holds a model that this command scores."""
        raise NotImplementedError

    @property
    def results_folder(self) -> str:
        return str(self.out or str(self.run).removesuffix(".ckpt"))

    @property
    def destination(self) -> str:
        return self.results_folder

    @classmethod
    def unknown_keys(cls, values: Values) -> list[str]:
        """A task of the user's own is handed `data`, with whatever keys it has."""
        is_own = "." in str(dotted(values).get("eval._target_"))
        return [k for k in super().unknown_keys(values) if not (is_own and k.startswith("data."))]
