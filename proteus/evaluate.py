"""`proteus eval`: score a run, an export or any Hugging Face model."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from common.data.packed import PackedText
from common.data.shards import DATA_VERSION
from common.data.source import Source, source_keys
from common.data.tokenizer import Tokenizer
from common.errors import UserError, require_switch
from common.eval.command import build_method, cells_of
from common.eval.evaluation import evaluate, open_results
from common.eval.language_model import LanguageModel
from common.eval.ranks import Ranks
from common.limits import require_limits
from common.plugins import build, call, find
from common.run_folder import RunFolder
from common.tasks.prompts import Prompts
from common.tasks.task import Request
from proteus.loading import load, model_folder


def command(config: dict[str, Any]) -> None:
    require_limits(config)
    if (config["run"] is None) == (config["hf"] is None):
        raise UserError("Name one model.", "Add run=<a run or an export>, or hf=<a Hub id>.")
    if config["hf"] is not None and config["out"] is None:
        raise UserError("A model given with hf= has no folder for its results.", "Add out=runs/b.")
    settings = dict(config["eval"])
    evaluation = find("evaluation", settings.pop("_target_", None), {})
    request = call("eval", Request, settings)
    results = open_results(config["out"] or config["run"])
    ranks = Ranks(config["device"], config["trainer"])
    model = _open_model(config, ranks.device)
    # A run that was trained on tasks is evaluated with their settings.
    trained = model.trained_on if "tasks" in model.trained_on else {}
    data = config["data"] | {k: v for k, v in trained.items() if config["data"].get(k) is None}
    request = replace(request, data=data, context=model.context)
    method = build_method(config["method"], model, model.method.removeprefix("icl"))
    evaluate(cells_of(evaluation, method, request), results, ranks)


def _open_model(config: dict[str, Any], device: torch.device) -> LanguageModel:
    chat = config["hf"] is not None if config["chat"] is None else config["chat"]
    require_switch("chat", chat)
    if config["hf"] is not None:
        opened = LanguageModel.from_hub(config["hf"], device, chat)
    else:
        (model, tokenizer), run = load(config["run"]), RunFolder(config["run"])
        trained_on = source_keys(run.config()["data"]) if run.record() else {}
        chat = trained_on.get("chat", False) if config["chat"] is None else chat
        prompts = Prompts(Tokenizer.saved_in(model_folder(run.path)), chat)
        context = model.config.max_position_embeddings
        # Special tokens that a benchmark's text spells out stay text, as in training.
        tokenizer.split_special_tokens = True
        opened = LanguageModel(model.to(device), tokenizer, prompts, context, exact_cache=True)
        if run.record():
            opened.held_out, opened.trained_on = partial(_corpus, run), trained_on
    if (horizon := config["schedule"]["horizon"]) is not None:
        if not hasattr(opened.model, "stretch_horizon"):
            raise UserError("This model has no schedule.", "Leave out schedule.horizon.")
        opened.model.stretch_horizon(horizon)
        opened.method = f"horizon@{horizon}"
    return opened


def _corpus(run: RunFolder) -> tuple[PackedText, str]:
    """Prepare a run's corpus as its training did, which finds the same held-out text."""
    config, fix = run.config(), "Give the text to score with data.path=."
    data = source_keys(config["data"])
    if not data["_target_"].startswith(("common.data.local.", "common.data.fineweb.")):
        raise UserError(f"{run.path} was not trained on a corpus that we can read again.", fix)
    try:
        source = build("data", data, Source)
        source.use_version(run.data_version(DATA_VERSION))
        samples = config["trainer"]["max_steps"] * config["data"]["batch_size"]
        fingerprint = source.prepare(Tokenizer(str(config["tokenizer"]["name"])), samples)
    except UserError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The corpus of {run.path} cannot be read again: {cause}", fix) from None
    if fingerprint != run.record().get("data_fingerprint"):
        raise UserError(f"The corpus has changed since {run.path} was trained.", fix)
    return source, fingerprint
