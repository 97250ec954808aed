"""`mone eval`: score a method of a run on any task, by default with the run's own settings."""

from dataclasses import replace

from common.config.data import Data
from common.config.values import Values
from common.eval.command import build_method, cells_of, find_evaluation
from common.eval.evaluation import evaluate, open_results
from common.eval.ranks import Ranks
from common.tasks.task import require_read
from mone.model.loading import load, open_parts
from mone.schema.evaluation import EvalConfig

PAPERS_NEEDLES = ("niah_single_2", "niah_multikey_1")


def command(config: EvalConfig | Values) -> None:
    config = EvalConfig.parse(config)
    evaluation, request = find_evaluation(config.eval)
    ranks = Ranks(config.device, config.trainer)
    reader = load(config.run, ranks.device)
    results = open_results(config.results_folder)
    trained = open_parts(config.run).saved["data"]
    changes = config.data.chosen()
    require_read(evaluation, changes.keys() - trained.keys())
    data = trained | changes
    request = replace(
        request,
        data=data,
        context=Data.view(data, "data.").context,
        preferred=PAPERS_NEEDLES,
        whole_documents=True,
    )
    evaluate(cells_of(evaluation, build_method(config.method, reader), request), results, ranks)
