"""`proteus eval`: score a run, an export or any Hugging Face model."""

from dataclasses import replace
from functools import partial

import torch

from common.config.data import Corpus, Data
from common.config.values import Values
from common.data.shards import DATA_VERSION
from common.data.source import Source
from common.device import full_precision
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
from common.plugins import build
from common.run_folder import RunFolder, run_of_checkpoint
from common.tasks.prompts import Prompts
from proteus.loading import load, load_tokenizer
from proteus.schema.evaluation import EvalConfig
from proteus.schema.training import TrainConfig
from proteus.tokenizer import tokenizer_of_run


def command(config: EvalConfig | Values) -> None:
    config = EvalConfig.parse(config)
    evaluation, request = find_evaluation(config.eval)
    results = open_results(config.results_folder)
    require_paths(config, evaluation, config.data.chosen())
    ranks = Ranks(config.device, config.trainer)
    with full_precision(torch.device("cpu")):  # a caller's autocast must not change a score
        model = _open_model(config, ranks.device)
        # A run that was trained on tasks is evaluated with their settings.
        requests, target = {}, config.eval.target
        for name, keys in trained_parts(model.trained_on, target, evaluation).items():
            trained = inherited(keys, config.data, target, evaluation)
            data = config.data.given() | trained | config.data.chosen()
            requests[name] = replace(request, data=data, context=model.context)
        method = build_method(config.method, model, model.method.removeprefix("icl"))
        evaluate(cells_by_part(evaluation, method, requests), results, ranks)


def _open_model(config: EvalConfig, device: torch.device) -> LanguageModel:
    chat = config.hf is not None if config.chat is None else config.chat
    if config.hf is not None:
        opened = LanguageModel.from_hub(config.hf, device, chat)
    else:
        path = str(config.run)
        model, tokenizer = load(path)
        run = run_of_checkpoint(path) or RunFolder(path)
        trained = run.training().data if run.record() else Data.view({})
        chat = trained.task_keys(config.eval.target).uses_chat if config.chat is None else chat
        prompts = Prompts(load_tokenizer(path), chat)
        context = model.config.max_position_embeddings
        # Special tokens that a benchmark's text spells out stay text, as in training.
        tokenizer.split_special_tokens = True
        opened = LanguageModel(model.to(device), tokenizer, prompts, context, exact_cache=True)
        if run.record():
            opened.held_out, opened.trained_on = partial(_corpus, run), trained.source_keys()
    if (horizon := config.schedule.horizon) is not None:
        if not hasattr(opened.model, "stretch_horizon"):
            raise UserError("This model has no schedule.", "Leave out schedule.horizon.")
        opened.model.stretch_horizon(horizon)
        opened.method = f"horizon@{horizon}"
    return opened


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
