"""`proteus eval`: score a run, an export or any Hugging Face model."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from common.base.device import full_precision
from common.base.plugins import build
from common.config.data import Corpus, Data
from common.config.values import Values
from common.data.shards import DATA_VERSION
from common.data.source import Source
from common.errors import UserError
from common.eval.command import (
    build_method,
    cells_by_part,
    find_evaluation,
    inherited,
    require_paths,
    trained_parts,
)
from common.eval.evaluation import evaluate, open_results
from common.eval.language_model import LanguageModel
from common.eval.ranks import Ranks
from common.runs.folder import RunFolder, run_of_checkpoint
from common.tasks.prompts import Prompts
from common.tasks.trained import with_data_read
from proteus.loading import load, load_tokenizer
from proteus.schema.evaluation import EvalConfig
from proteus.schema.training import TrainConfig
from proteus.tokenizer import tokenizer_of_run


def command(config: EvalConfig | Values) -> None:
    config = EvalConfig.parse(config)
    evaluation, request = find_evaluation(config.eval)
    results = open_results(config.results_folder)
    run = None if config.run is None else run_of_checkpoint(config.run) or RunFolder(config.run)
    trained = run.training().data if run and run.record() else Data.view({})
    tokenizer: Any = run and load_tokenizer(str(config.run))
    # A run that was trained on tasks is evaluated with their settings.
    requests, target = {}, config.eval.target
    for name, keys in trained_parts(trained.source_keys(), target, evaluation).items():
        data = config.data.given() | inherited(keys, config.data, target, evaluation)
        data |= config.data.chosen()
        require_paths(config, evaluation, data)
        requests[name] = with_data_read(evaluation, replace(request, data=data), run, tokenizer)
    ranks = Ranks(config.device, config.trainer)
    with full_precision(torch.device("cpu")):  # a caller's autocast must not change a score
        if run is None:
            model = LanguageModel.from_hub(str(config.hf), ranks.device, config.chat is not False)
        else:
            chat = trained.task_keys(target).uses_chat if config.chat is None else config.chat
            model = _our_model(str(config.run), Prompts(tokenizer, chat), ranks.device)
        if run and run.record():
            model.held_out, model.trained_on = partial(_corpus, run), trained.source_keys()
        _stretch(model, config.schedule.horizon)
        requests = {name: replace(own, context=model.context) for name, own in requests.items()}
        method = build_method(config.method, model, model.method.removeprefix("icl"))
        evaluate(cells_by_part(evaluation, method, requests), results, ranks)


def _our_model(path: str, prompts: Prompts, device: torch.device) -> LanguageModel:
    model, tokenizer = load(path)
    # Special tokens that a benchmark's text spells out stay text, as in training.
    tokenizer.split_special_tokens = True
    context = model.config.max_position_embeddings
    return LanguageModel(model.to(device), tokenizer, prompts, context, exact_cache=True)


def _stretch(opened: LanguageModel, horizon: int | None) -> None:
    if horizon is None:
        return
    if not hasattr(opened.model, "stretch_horizon"):
        raise UserError("This model has no schedule.", "Leave out schedule.horizon.")
    opened.model.stretch_horizon(horizon)
    opened.method = f"horizon@{horizon}"


def _corpus(run: RunFolder) -> tuple[Source, str]:
    """Prepare a run's corpus as its training did, which finds the same held-out text."""
    config, fix = TrainConfig.view(run.config()), "Give the text to score with data.path=."
    if not isinstance(config.data, Corpus):
        raise UserError(f"{run.path} was not trained on a corpus that can be read again.", fix)
    try:
        source = build("data", config.data.source_keys(), Source)
        source.use_version(run.data_version(DATA_VERSION))
        fingerprint = source.prepare(tokenizer_of_run(run, config), config.samples)
    except UserError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The corpus of {run.path} cannot be read again: {cause}", fix) from None
    if fingerprint != run.record().get("data_fingerprint"):
        raise UserError(f"The corpus has changed since {run.path} was trained.", fix)
    return source, fingerprint
