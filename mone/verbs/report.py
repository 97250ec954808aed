"""`mone report`."""

from functools import partial

from common.report.command import report
from common.report.writing import Wording

WORDING = Wording(names={"mone": "MoNe"})

command = partial(report, wording=WORDING, of_reproduction="mone.paper:report")
