"""`eval=harness`: any task of lm-evaluation-harness, scored in our batches so that it resumes.

The harness builds the prompts, asks the model, filters the answers and scores each row.
"""

import json
import re
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import torch

from common.base.hashing import digest
from common.errors import UserError
from common.eval.evaluation import Cell, Output, Summary
from common.eval.harness import ROWS_AT_ONCE, as_harness_model
from common.eval.harness_loading import HARNESS_SEED, calling_the_harness, load_tasks
from common.eval.intervals import Estimate, ExampleScore, mean_of
from common.eval.language_model import LanguageModel
from common.runs.results import Row
from common.tasks.task import Request

if TYPE_CHECKING:  # it takes seconds to import
    from lm_eval.api.instance import Instance

    from common.eval.harness_model import HarnessModel

USUAL_TOKENS = 4096  # of a request


def harness(model: LanguageModel, request: Request) -> list[Cell | Summary]:
    """`eval.lengths` sets a rolling perplexity's window, and does not affect other tasks."""
    if request.stand_ins != "never":
        raise UserError("eval=harness has no stand-ins.", "Leave out eval.stand_ins.")
    tasks, groups = load_tasks(request, model.tokenizer.name_or_path)
    rolling = {name for name, task in tasks.items() if task.OUTPUT_TYPE == "loglikelihood_rolling"}
    if request.lengths and not rolling:
        raise UserError(
            "These tasks have the lengths of their rows, which cannot be changed.",
            "Leave out eval.lengths.",
        )
    scorers = {name: _Scorer(name, task, model, request) for name, task in tasks.items()}
    cells: list[Cell | Summary] = []
    for name, scorer in scorers.items():
        for window in request.lengths or [model.context] if name in rolling else [None]:
            model.require_fit(window or 0, f"The window of {name}")
            outputs, score = [Output(model.method, window)], partial(scorer.score, window)
            cells.append(
                Cell(
                    task=name,
                    outputs=outputs,
                    settings=scorer.settings,
                    count=scorer.count,
                    batch=8 if window else ROWS_AT_ONCE,
                    score=score,
                    summarize=scorer.summarize,
                )
            )
    for name, group in groups.items():
        members = [task.task_name for task in group.get_all_tasks()]
        data = digest([[member, scorers[member].description] for member in members])
        settings = model.settings | {"data": data}
        cells.append(Summary(name, model.method, settings, partial(_of_group, group, members)))
    return cells


class _Scorer:
    def __init__(self, name: str, task: Any, model: LanguageModel, request: Request) -> None:
        self.name, self.task, self.model, self.request = name, task, model, request
        shots = task.config.num_fewshot
        with self._calling("read"):
            rows = list(task.eval_docs)
            definition = {k: v for k, v in task.dump_config().items() if k != "metadata"}
            inputs = [definition, rows, list(task.fewshot_docs()) if shots else []]
        self.count = request.count(len(rows))
        # A function whose source cannot be read is shown with its address.
        text = re.sub(r" at 0x[0-9a-f]+>", ">", json.dumps(inputs, default=str))
        self.description = {"data": digest(text), "shots": shots, "seed": request.seed}
        self.settings = model.settings | self.description | {"lm_eval": version("lm_eval")}

    @cached_property
    def _instances(self) -> dict[int, list["Instance"]]:
        """Each row's requests. All are built at once, as the shots come from one random stream."""
        self.task.set_fewshot_seed(HARNESS_SEED + self.request.seed)
        with self._calling("make prompts of"):
            self.task.build_all_requests(limit=self.count)
        by_row = defaultdict(list)
        for instance in self.task.instances:
            by_row[instance.doc_id].append(instance)
        return by_row

    def score(self, window: int | None, indices: list[int]) -> list[list[Row]]:
        instances = [instance for index in indices for instance in self._instances[index]]
        generates = any(instance.request_type == "generate_until" for instance in instances)
        alone = generates and not self.model.takes_batches
        batch = 1 if alone else self.request.batch(window or self._longest(instances))
        with self._calling("score"), torch.random.fork_rng():
            wrapped = as_harness_model(self.model, window, batch)
            # A row that samples its answer runs alone, with a seed of its own.
            for rows in [[i] for i in indices] if any(map(_samples, instances)) else [indices]:
                torch.manual_seed(HARNESS_SEED + self.request.seed + rows[0])
                _respond(wrapped, [each for index in rows for each in self._instances[index]])
            self.task._instances = instances
            self.task.apply_filters()
            return [[self._sample(self._instances[index], wrapped)] for index in indices]

    def summarize(self, samples: list[Row]) -> dict[str, Estimate]:
        """Return the metrics of all rows together, such as BLEU. They have no interval."""
        values = defaultdict(list)
        for sample in samples:
            for name, value in sample.get("unaggregated", {}).items():
                values[name].append(value)
        with self._calling("aggregate"):
            functions = self.task.aggregation()
            return {
                name: Estimate(float(functions[name.partition(",")[0]](items)), n=len(items))
                for name, items in values.items()
            }

    def _sample(self, instances: list["Instance"], wrapped: "HarnessModel") -> Row:
        row, scores, others = instances[0].doc, {}, {}
        for filtered in instances[0].filtered_resps:
            responses = [instance.filtered_resps[filtered] for instance in instances]
            for metric, value in _plain(self.task.process_results(row, responses)).items():
                name = _metric_name(metric, filtered)
                score = _as_score(metric, self.task.aggregation().get(metric), value)
                if score is None:
                    others[name] = value
                else:
                    scores[name] = score
        sample = {"scores": scores} | ({"unaggregated": others} if others else {})
        if instances[0].request_type == "loglikelihood_rolling":
            return sample
        answers = _plain(self.task.doc_to_target(row))
        answers = answers if isinstance(answers, list) else [answers]
        return _facts(instances, wrapped) | {"answers": answers} | sample

    def _longest(self, instances: list["Instance"]) -> int:
        """Return the tokens to size a batch by. Only long texts are tokenized."""
        texts = ("".join(x for x in each.args if isinstance(x, str)) for each in instances)
        encode = self.model.prompts.tokenizer.encode
        return max([USUAL_TOKENS, *(len(encode(t)) for t in texts if len(t) > USUAL_TOKENS)])

    def _calling(self, what: str) -> AbstractContextManager[None]:
        return calling_the_harness(
            f"lm_eval cannot {what} the rows of {self.name}",
            "Check them against the task's YAML file.",
        )


def _samples(instance: "Instance") -> bool:
    options = instance.args[1] if instance.request_type == "generate_until" else {}
    return bool(options.get("do_sample") or options.get("temperature"))


def _respond(wrapped: "HarnessModel", instances: list["Instance"]) -> None:
    by_kind: dict[str, list[Instance]] = defaultdict(list)
    for instance in instances:
        instance.resps = []
        by_kind[instance.request_type] += [instance] * instance.repeats
    for kind, asked in by_kind.items():
        for instance, response in zip(asked, getattr(wrapped, kind)(asked), strict=True):
            instance.resps.append(response)


def _facts(instances: list["Instance"], wrapped: "HarnessModel") -> Row:
    first = instances[0]
    if first.request_type == "generate_until":
        question, options = first.args
        tokens = len(wrapped.tok_encode(question))
        cut = tokens + options.get("max_gen_toks", wrapped.max_gen_toks) > wrapped.max_length
        return {"tokens": tokens, "cut": cut, "question": question, "prediction": first.resps[0]}
    choices = [instance for instance in instances if instance.request_type == "loglikelihood"]
    likelihoods = [choice.resps[0][0] for choice in choices]
    tokens = max(len(wrapped.tok_encode("".join(choice.args))) for choice in choices)
    question, prediction = choices[likelihoods.index(max(likelihoods))].args
    facts = {"tokens": tokens, "cut": tokens > wrapped.max_length + 1, "question": question}
    facts |= {"log_likelihoods": likelihoods}
    return facts | ({"prediction": prediction} if len(choices) > 1 else {})


def _as_score(metric: str, aggregation: object, value: Any) -> ExampleScore | None:
    """Return a row's value as an `ExampleScore`, or None if its aggregation has no interval."""
    from lm_eval.api import metrics

    # `estimate` also uses the name to tell bits from perplexity.
    in_bits = metric.startswith("bits")
    if aggregation in (None, metrics.mean):
        return float(value)
    if aggregation is metrics.perplexity and not in_bits:
        return [-value, 1]
    if aggregation is (metrics.bits_per_byte if in_bits else metrics.weighted_perplexity):
        return [-value[0], value[1]]
    return None


def _of_group(group: Any, members: list[str], rows: list[Row]) -> dict[str, Estimate]:
    """Return the means that a group defines over its tasks. Of several windows, the last counts."""
    found: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for row in (row for row in rows if row["task"] in members):
        found[row["metric"]][row["task"]] = Estimate(*(row[key] for key in Estimate._fields))
    means = {}
    for wanted in group.aggregate_metric_list or ():
        names = [_metric_name(wanted.metric, filtered) for filtered in wanted.filter_list or ()]
        for name in names or [name for name in found if name.partition(",")[0] == wanted.metric]:
            if parts := list(found[name].values()):
                means[name] = mean_of(parts, [p.n if wanted.weight_by_size else 1 for p in parts])
    return means


def _metric_name(metric: str, filtered: str) -> str:
    return metric if filtered == "none" else f"{metric},{filtered}"


def _plain(value: object) -> Any:
    """Return `value` as it will come back from a file of samples."""
    return json.loads(json.dumps(value, default=lambda v: getattr(v, "tolist", v.__str__)()))
