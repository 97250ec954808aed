"""`mone reproduce` and `mone report`."""

from functools import partial

from common.report.writing import Wording
from common.reproduce import commands
from common.reproduce.plan import Paper
from mone.paper import studies, targets
from mone.paper.questions import questions
from mone.paper.size import answering_flops, training_size
from mone.schema.verbs import Scale

PAPER = Paper(
    program="mone",
    scale=Scale,
    targets=targets.TARGETS,
    studies=studies.STUDIES | {"questions": questions},
    evaluation_keys=("eval.", "method.", "device"),
    training_size=training_size,
    answering_flops=answering_flops,
    wording=Wording(names={"mone": "MoNe"}),
    by_name_only=("questions",),
)

reproduce, report = partial(commands.reproduce, PAPER), partial(commands.report, PAPER)
