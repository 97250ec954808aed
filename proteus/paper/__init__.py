"""`proteus reproduce` and `proteus report`."""

from functools import partial

from common.config.data import RulerSettings
from common.report.writing import Wording
from common.reproduce import commands
from common.reproduce.plan import Paper
from proteus.paper import studies, targets
from proteus.paper.size import answering_flops, training_size
from proteus.schema.verbs import Scale

PAPER = Paper(
    program="proteus",
    scale=Scale,
    targets=targets.TARGETS,
    studies=studies.STUDIES,
    evaluation_keys=("eval.", "device", *(f"data.{key}" for key in RulerSettings.model_fields)),
    training_size=training_size,
    answering_flops=answering_flops,
    wording=Wording("Proteus"),
)

reproduce, report = partial(commands.reproduce, PAPER), partial(commands.report, PAPER)
