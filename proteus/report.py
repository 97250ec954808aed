"""`proteus report`."""

from functools import partial

from common.report.command import report
from common.report.writing import Wording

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
WORDING = Wording("Proteus", MODELS)

command = partial(report, wording=WORDING, of_reproduction="proteus.paper:report")
