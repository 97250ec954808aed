"""The keys of `eval` that both commands share."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from common.config.catalog import shipped_targets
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
    """The task or suite, which may be [your own](extending.md). `eval=` sets it."""
    tasks: Several[Name]
    """[The tasks to score](evaluation.md). Null takes those of the chosen `eval=`."""
    lengths: Several[Length]
    """The lengths to score at, in tokens. Null follows the training context."""
    samples: Annotated[Count | None, Limit(10**6)]
    """Score the first this many examples. Null takes all rows, 500 needles or 256 texts."""
    batch_size: Annotated[Count | None, Limit(2**16)]
    """The examples that run at once. Null takes about 32K tokens at once."""
    seed: Whole
    """The seed of generated examples."""
    controls: bool
    """Also score what must fail: an echo of the context, or a wrong memory."""
    data_dir: Location | None
    """A folder of [local benchmarks](evaluation.md#local-data), in place of the Hub."""
    stand_ins: Literal["never", "missing", "always"] = "never"
    """When generated rows take the place of a benchmark."""


class Needles(Evaluation, when="common.tasks.needles.RulerTask"):
    is_generated = True


class Harness(Evaluation, when="common.eval.harness_tasks.harness"):
    shots: Annotated[Whole | None, Limit(2**16)] = None
    """The solved examples before each question. Null takes the task's own number."""


class EvalConfig(CommandConfig):
    run: Location | None
    """A finished run, an export, a checkpoint, or a folder of runs or of checkpoints."""
    out: Location | None
    """The folder for the results. Null puts them into the run, or beside a checkpoint."""
    device: Device
    """Where one process runs. `trainer=ddp` takes several devices."""
    eval: Evaluation
    method: MethodKeys = Field(default_factory=MethodKeys.in_context)
    trainer: Devices

    @property
    def results_folder(self) -> str:
        return str(self.out or str(self.run).removesuffix(".ckpt"))

    @property
    def destination(self) -> str:
        return self.results_folder

    @classmethod
    def unknown_keys(cls, values: Values) -> list[str]:
        """A task of the user's own is handed `data`, with whatever keys it has."""
        is_own = dotted(values).get("eval._target_") not in shipped_targets("eval").values()
        return [k for k in super().unknown_keys(values) if not (is_own and k.startswith("data."))]
