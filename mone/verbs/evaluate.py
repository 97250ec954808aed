"""`mone eval`: score a method of a run on any task, by default with the run's own settings."""

import sys
from dataclasses import replace

import torch

from common.base.device import has_bfloat16
from common.config.evaluation import Needles
from common.config.values import Values
from common.data.shards import find_files
from common.errors import UserError
from common.eval.command import (
    OF_ROWS,
    Evaluation,
    cells_by_part,
    changes_in,
    find_evaluation,
    inherited,
    is_needles,
    require_path,
    require_paths,
    trained_parts,
)
from common.eval.evaluation import evaluate, open_results
from common.eval.ranks import Ranks
from common.runs.folder import RunFolder
from common.tasks.haystack import HAYSTACKS
from common.tasks.qa import Qa
from common.tasks.qa_rows import is_on_hub
from common.tasks.task import require_read
from common.tasks.trained import with_data_read
from mone.methods import open_method
from mone.model.backbone import round_to_bfloat16
from mone.model.loading import load, open_parts
from mone.schema import methods
from mone.schema.evaluation import EvalConfig
from mone.verbs.serving import Serving

PAPERS_NEEDLES = ("niah_single_2", "niah_multikey_1")


def command(config: EvalConfig) -> None:
    evaluation, request = find_evaluation(config, serving=Serving)
    if isinstance(config.eval, Needles) and config.data.path:
        raise UserError(
            "This evaluation generates its examples, and takes no data.path.",
            "To hide their needles in your own text, give it as data.haystack=. For your own "
            "questions, add eval=qa.",
        )
    results, parts = open_results(config.results_folder), open_parts(config.run)
    run = RunFolder(parts.folder.parent)
    is_export = run.model != parts.folder or not run.record()
    request = replace(request, preferred=PAPERS_NEEDLES, whole_documents=True)
    requests = {}
    for name, data in _data_by_part(config, evaluation, parts.saved, is_export).items():
        require_paths(config, evaluation, data)
        own = replace(request, data=data, context=data["context"])
        requests[name] = with_data_read(
            evaluation, own, None if is_export else run, parts.tokenizer
        )
    if isinstance(config.method, methods.FromMemory):
        require_path("method.context", config.method.context)
    ranks = Ranks(config.device, config.trainer)
    reader = load(config.run, ranks.device)
    on_cpu = ranks.device.type == "cpu"
    is_mixed = config.precision == "bf16-mixed" if on_cpu else has_bfloat16(ranks.device)
    if is_mixed:
        round_to_bfloat16(reader.model.backbone)
    with torch.autocast(ranks.device.type if is_mixed else "cpu", torch.bfloat16, enabled=is_mixed):
        method = open_method(config, reader)
        evaluate(cells_by_part(evaluation, method, requests), results, ranks)


def _data_by_part(
    config: EvalConfig, evaluation: Evaluation, saved: Values, is_export: bool
) -> dict[str, Values]:
    """Return the run's `data` keys, or those of its mixture's parts, with the command's changes."""
    whole, target = saved["data"], config.eval.target
    by_part = {"": whole | {"_target_": saved.get("source")}}
    if whole.get("sources"):
        by_part = trained_parts(whole, target, evaluation)
    changes = changes_in(config.data)
    for name, keys in by_part.items():
        trained = {"context": whole["context"]} | inherited(keys, config.data, target, evaluation)
        require_read(evaluation, changes.keys() - (trained.keys() - OF_ROWS))
        if is_export and is_needles(evaluation) and "haystack" not in changes:
            trained |= _haystack_at_hand(trained.get("haystack"))
        if is_export and evaluation is Qa and _is_a_hubs_train_split(trained):
            trained |= {"split": None, "validation_share": None}  # so its validation split
        by_part[name] = trained | changes
    return by_part


def _is_a_hubs_train_split(trained: Values) -> bool:
    is_whole = trained.get("split") in (None, "train") and not trained.get("validation_path")
    return is_whole and is_on_hub(trained.get("path") or "")


def _haystack_at_hand(trained: str | None) -> Values:
    """An export travels without the prose that it was trained on."""
    try:
        if trained not in (None, *HAYSTACKS):
            find_files("data.haystack", str(trained))
    except UserError:
        print(
            "The prose that this model was trained on is not here, so the needles are hidden in "
            "Python's manual. data.haystack= chooses other prose.",
            file=sys.stderr,
        )
        return {"haystack": "manual"}
    return {}
