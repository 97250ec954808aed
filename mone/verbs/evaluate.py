"""`mone eval`: score a method of a run on any task, by default with the run's own settings."""

from dataclasses import replace
from typing import Any

import torch

from common.config.data import Data, QaKeys
from common.config.evaluation import Needles
from common.config.values import Values
from common.device import has_bfloat16
from common.errors import UserError
from common.eval.command import build_method, cells_of, find_evaluation
from common.eval.evaluation import evaluate, open_results
from common.eval.ranks import Ranks
from common.tasks.task import require_read
from mone.model.backbone import round_to_bfloat16
from mone.model.loading import load, open_parts
from mone.schema.evaluation import EvalConfig

PAPERS_NEEDLES = ("niah_single_2", "niah_multikey_1")
# The keys that select the rows that a run trained on.
OF_ROWS = {*QaKeys.model_fields, "column", "validation_path", "validation_share", "train_rows"}


def command(config: EvalConfig | Values) -> None:
    config = EvalConfig.parse(config)
    evaluation, request = find_evaluation(config.eval)
    if isinstance(config.eval, Needles) and config.data.path:
        raise UserError(
            "This evaluation generates its examples, and takes no data.path.",
            "To hide their needles in your own text, give it as data.haystack=. For your own "
            "questions, add eval=qa.",
        )
    ranks = Ranks(config.device, config.trainer)
    reader = load(config.run, ranks.device)
    results = open_results(config.results_folder)
    data = _evaluation_data_keys(config, evaluation, open_parts(config.run).saved)
    request = replace(
        request,
        data=data,
        context=Data.view(data, "data.").context,
        preferred=PAPERS_NEEDLES,
        whole_documents=True,
    )
    on_cpu = ranks.device.type == "cpu"
    if is_mixed := config.precision == "bf16-mixed" if on_cpu else has_bfloat16(ranks.device):
        round_to_bfloat16(reader.model.backbone)
    with torch.autocast(ranks.device.type if is_mixed else "cpu", torch.bfloat16, enabled=is_mixed):
        evaluate(cells_of(evaluation, build_method(config.method, reader), request), results, ranks)


def _evaluation_data_keys(config: EvalConfig, evaluation: Any, saved: Values) -> Values:
    """Return the run's `data` keys, or those of its mixture's part, with the command's changes."""
    trained, changes = saved["data"], config.data.chosen()
    source = saved.get("source")
    if trained.get("sources"):
        part = Data.view(trained).task_keys(config.eval.target).given()
        source, trained = part.get("_target_"), {"context": trained["context"]} | part
    is_shipped = Data.kind_named(config.eval.target) is not Data
    if is_shipped and ("path" in changes or source != config.eval.target):
        trained = {key: value for key, value in trained.items() if key not in OF_ROWS}
    elif is_shipped and "split" in changes:  # all of that split, and not a held-out part of it
        trained = {key: value for key, value in trained.items() if "validation_" not in key}
    require_read(evaluation, changes.keys() - (trained.keys() - OF_ROWS))
    return trained | changes
