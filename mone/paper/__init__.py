"""`mone reproduce`, `prepare` and `pilot`, and the report of a reproduction."""

from functools import partial

from common.reproduce import commands
from common.reproduce.pilot import run_pilot
from common.reproduce.plan import Paper
from common.reproduce.prepare import run_prepare
from common.tasks.building import build_task_source
from mone.paper import studies, targets
from mone.paper.needs import model_downloads
from mone.paper.questions import questions
from mone.paper.size import answering_flops, training_size
from mone.schema.verbs import Scale
from mone.training.building import load_tokenizer
from mone.verbs.report import WORDING

PAPER = Paper(
    program="mone",
    scale=Scale,
    targets=targets.TARGETS,
    studies=studies.STUDIES | {"questions": questions},
    evaluation_keys=("eval.", "method.", "device"),
    training_size=training_size,
    answering_flops=answering_flops,
    load_tokenizer=load_tokenizer,
    build_source=build_task_source,
    model_downloads=model_downloads,
    wording=WORDING,
    by_name_only=("questions",),
)

reproduce, report = partial(commands.reproduce, PAPER), partial(commands.report, PAPER)
prepare, pilot = partial(run_prepare, PAPER), partial(run_pilot, PAPER)
