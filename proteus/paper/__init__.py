"""`proteus reproduce`, `report`, `prepare` and `pilot`."""

from functools import partial

from common.config.data import RulerSettings
from common.report.writing import Wording
from common.reproduce import commands
from common.reproduce.pilot import run_pilot
from common.reproduce.plan import Paper
from common.reproduce.prepare import run_prepare
from common.tasks.building import build_source
from proteus.paper import studies, targets
from proteus.paper.needs import check_kernels, model_downloads
from proteus.paper.size import answering_flops, smaller, training_size
from proteus.schema.verbs import Scale
from proteus.tokenizer import tokenizer_of

MODELS = {
    "comba": "Comba",
    "deltanet": "DeltaNet",
    "gated_deltanet": "Gated DeltaNet",
    "hope": "Hope-Attention",
    "kda": "KDA",
    "retnet": "RetNet",
    "swla": "SWLA",
    "titans": "Titans",
    "titans_mag": "Titans (MAG)",
    "transformer": "Transformer++",
}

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
    wording=Wording("Proteus", MODELS),
    by_name_only=("optimizers", "resets"),
    smaller=smaller,
    check_kernels=check_kernels,
)

reproduce, report = partial(commands.reproduce, PAPER), partial(commands.report, PAPER)
prepare, pilot = partial(run_prepare, PAPER), partial(run_pilot, PAPER)
