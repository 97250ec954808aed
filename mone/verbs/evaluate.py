"""`mone eval`: score a method of a run on any task, by default with the run's own settings."""

from dataclasses import replace
from typing import Any

from common.eval.command import build_method, cells_of
from common.eval.evaluation import evaluate, open_results
from common.eval.ranks import Ranks
from common.limits import require_limits
from common.plugins import call, find
from common.run_folder import RunFolder
from common.tasks.task import Request, require_read
from mone.model.loading import DESCRIPTION, read_description
from mone.verbs.write_ask import open_reader

PAPERS_NEEDLES = ("niah_single_2", "niah_multikey_1")


def command(config: dict[str, Any]) -> None:
    require_limits(config)
    settings = dict(config["eval"])
    evaluation = find("evaluation", settings.pop("_target_", None), {})
    request = call("eval", Request, settings)
    ranks = Ranks(config["device"], config["trainer"])
    reader = open_reader(config | {"device": ranks.device})
    results = open_results(config["out"] or config["run"])
    trained = read_description(RunFolder(config["run"]).final_model(DESCRIPTION, "mone"))["data"]
    changes = {key: value for key, value in config["data"].items() if value is not None}
    require_read(evaluation, changes.keys() - trained.keys())
    data = trained | changes
    request = replace(
        request, data=data, context=data["context"], preferred=PAPERS_NEEDLES, whole_documents=True
    )
    evaluate(cells_of(evaluation, build_method(config["method"], reader), request), results, ranks)
