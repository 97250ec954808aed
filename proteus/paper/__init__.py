"""`proteus reproduce`, `prepare` and `pilot`, and the report of a reproduction."""

from functools import partial

from common.config.data import RulerSettings
from common.reproduce import commands
from common.reproduce.pilot import run_pilot
from common.reproduce.plan import Paper
from common.reproduce.prepare import run_prepare
from common.tasks.building import build_source
from proteus.paper import studies, targets
from proteus.paper.needs import check_kernels, model_downloads
from proteus.paper.size import answering_flops, smaller, training_size
from proteus.report import WORDING
from proteus.schema.verbs import Scale
from proteus.tokenizer import tokenizer_of

PAPER = Paper(
    program="proteus",
    scale=Scale,
    targets=targets.TARGETS,
    studies=studies.STUDIES,
    evaluation_keys=("eval.", "device", *(f"data.{key}" for key in RulerSettings.model_fields)),
    training_size=training_size,
    answering_flops=answering_flops,
    load_tokenizer=tokenizer_of,
    build_source=build_source,
    model_downloads=model_downloads,
    wording=WORDING,
    by_name_only=("optimizers", "resets"),
    smaller=smaller,
    check_kernels=check_kernels,
)

reproduce, report = partial(commands.reproduce, PAPER), partial(commands.report, PAPER)
prepare, pilot = partial(run_prepare, PAPER), partial(run_pilot, PAPER)
