"""The commonsense tasks, through lm-evaluation-harness with its definitions unchanged."""

import io
import logging
from contextlib import redirect_stderr
from functools import partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from common.base.device import has_bfloat16
from common.base.rotary import depends_on_length
from common.errors import UserError, first_line
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.runs.results import Row
from common.tasks.benchmarks import COMMONSENSE, load_rows
from common.tasks.task import Request

if TYPE_CHECKING:  # it takes seconds to import
    from lm_eval.api.task import ConfigurableTask

    from common.eval.harness_model import HarnessModel

# Reading these files directly avoids indexing the harness's thousands of tasks.
DEFINITIONS = {
    "wikitext": "wikitext/wikitext",
    "lambada_openai": "lambada/lambada_openai",
    "piqa": "piqa/piqa",
    "hellaswag": "hellaswag/hellaswag",
    "winogrande": "winogrande/default",
    "arc_easy": "arc/arc_easy",
    "arc_challenge": "arc/arc_challenge",
    "social_iqa": "siqa/siqa",
    "boolq": "super_glue/boolq/default",
}
ROWS_AT_ONCE = 256
NEVER_CUT = 2**30


def commonsense(model: LanguageModel, request: Request) -> list[Cell]:
    """`eval.lengths` sets WikiText's window. Other prompts are cut only at the model's limit."""
    cells = []
    for task in request.chosen(COMMONSENSE):
        rows, settings = load_rows(task, request.data_dir, request.stand_ins)
        for window in request.lengths or [model.context] if task == "wikitext" else [None]:
            model.require_fit(window or 0, "WikiText's window")
            score = partial(_score, model, task, rows, window, request.batch(window or 4096))
            outputs, count = [Output(model.method, window)], request.count(len(rows))
            at_once = 8 if window else ROWS_AT_ONCE
            cells.append(Cell(task, outputs, model.settings | settings, count, at_once, score))
    return cells


def as_harness_model(model: LanguageModel, window: int | None, batch: int) -> "HarnessModel":
    from common.eval.harness_model import HarnessModel

    model.tokenizer.model_max_length = NEVER_CUT  # or it warns of texts that are scored in windows
    # lm_eval sets autocast itself, and would turn off that of `precision=bf16-mixed`.
    is_mixed = has_bfloat16(model.model.device) or torch.is_autocast_enabled("cpu")
    return HarnessModel(
        model.model,
        backend="causal",
        tokenizer=model.tokenizer,
        max_length=window or model.limit or NEVER_CUT,
        batch_size=1 if depends_on_length(model.model.config) else batch,
        mixed_precision_dtype=torch.bfloat16 if is_mixed else None,
        softmax_dtype=torch.float32,
    )


def _score(
    model: LanguageModel,
    task: str,
    rows: list[Row],
    window: int | None,
    batch: int,
    indices: list[int],
) -> list[list[Row]]:
    from lm_eval.evaluator import evaluate

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    with redirect_stderr(io.StringIO()):  # its bars would start again with each of our batches
        wrapped = as_harness_model(model, window, batch)
        try:
            tasks: Any = {"tasks": {task: task_definition(task, [rows[i] for i in indices])}}
            result: Any = evaluate(wrapped, tasks, bootstrap_iters=0)
        except (AssertionError, LookupError, ValueError, TypeError) as error:
            raise UserError(
                f"lm_eval cannot score rows {indices[0] + 1} to {indices[-1] + 1} of {task}: "
                f"{first_line(error)}.",
                "Check them against the Hub's dataset.",
            ) from None
    logged = sorted(result["samples"][task], key=lambda sample: sample["doc_id"])
    return [[_sample(sample, wrapped, is_rolling=bool(window))] for sample in logged]


def task_definition(task: str, rows: list[Row]) -> "ConfigurableTask":
    from datasets import Dataset
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(Path(str(resources.files("lm_eval")), "tasks", f"{DEFINITIONS[task]}.yaml"))
    config |= {"training_split": None, "validation_split": None, "test_split": "rows"}
    config |= {"num_fewshot": 0, "custom_dataset": lambda **_: {"rows": Dataset.from_list(rows)}}
    return ConfigurableTask(config=config)


def _sample(logged: Row, wrapped: "HarnessModel", is_rolling: bool) -> Row:
    scores: Row = {}
    for metric in logged["metrics"]:
        value = logged[metric]
        if is_rolling:  # (log-probability, words or bytes)
            scores[metric] = [-value[0], value[1]]
        else:
            scores[metric] = [-value, 1] if metric == "perplexity" else float(value)
    if is_rolling:
        return {"scores": scores}
    requests = logged["arguments"]
    likelihoods = [likelihood for likelihood, _ in logged["filtered_resps"]]
    longest = max(len(wrapped.tok_encode(context + ending)) for context, ending in requests)
    question, prediction = requests[likelihoods.index(max(likelihoods))]
    sample = {"tokens": longest, "cut": longest > wrapped.max_length + 1, "question": question}
    sample |= {"answers": [logged["target"]], "log_likelihoods": likelihoods, "scores": scores}
    return sample | ({"prediction": prediction} if len(requests) > 1 else {})
