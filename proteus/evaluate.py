"""`proteus eval`: score a run, an export or any Hugging Face model."""

from dataclasses import replace
from functools import partial

import torch

from common.base.device import full_precision
from common.config.data import Corpus, task_keys
from common.data.source import Source
from common.errors import UserError
from common.eval.command import (
    build_method,
    cells_by_part,
    changes_in,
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
from common.tasks.trained import OTHER_DATA, source_of_run, with_data_read
from proteus.loading import load, load_tokenizer, stretch_horizon
from proteus.open_share import open_share
from proteus.pretrained.attaching import attach
from proteus.pretrained.saving import recorded
from proteus.schema.evaluation import EvalConfig
from proteus.schema.pretrained import Attachment
from proteus.schema.training import TrainConfig
from proteus.tokenizer import tokenizer_of_run


def command(config: EvalConfig) -> None:
    evaluation, request = find_evaluation(config, openings=open_share)
    results = open_results(config.results_folder)
    run = None if config.run is None else run_of_checkpoint(config.run) or RunFolder(config.run)
    trained = run.training().data.source_keys() if run and run.record() else {}
    tokenizer = load_tokenizer(config.run) if config.run else None
    # A run that was trained on tasks is evaluated with their settings.
    requests, target = {}, config.eval.target
    for name, keys in trained_parts(trained, target, evaluation).items():
        data = config.data.model_dump() | inherited(keys, config.data, target, evaluation)
        data |= changes_in(config.data)
        require_paths(config, evaluation, data)
        requests[name] = with_data_read(evaluation, replace(request, data=data), run, tokenizer)
    ranks = Ranks(config.device, config.trainer)
    with full_precision(torch.device("cpu")):  # a caller's autocast must not change a score
        if tokenizer is None:
            model = LanguageModel.from_hub(str(config.hf), ranks.device, config.chat is not False)
        else:
            was_chat = bool(task_keys(trained, target).get("chat"))
            chat = was_chat if config.chat is None else config.chat
            prompts = Prompts(tokenizer, chat, tokenizer.start)
            model = _our_model(str(config.run), prompts, ranks.device)
        if run and run.record():
            model.held_out, model.trained_on = partial(_corpus, run), trained
        _apply_schedule(model, config.schedule)
        requests = {name: replace(own, context=model.context) for name, own in requests.items()}
        method = build_method(config.method, model, model.method.removeprefix("icl"))
        evaluate(cells_by_part(evaluation, method, requests), results, ranks)


def _our_model(path: str, prompts: Prompts, device: torch.device) -> LanguageModel:
    model, tokenizer = load(path)
    # Special tokens that a benchmark's text spells out stay text, as in training.
    tokenizer.split_special_tokens = True
    if attached := recorded(model.config):
        context = attached.get("context") or attached["schedule"]["horizon"]
        return LanguageModel(model.to(device), tokenizer, prompts, context)
    context = model.config.max_position_embeddings
    return LanguageModel(model.to(device), tokenizer, prompts, context, exact_cache=True)


def _apply_schedule(opened: LanguageModel, keys: Attachment) -> None:
    """A schedule is part of a model's config, and so of the identity that stored scores have."""
    if keys.blocks is not None:
        saved = recorded(opened.model.config).get("schedule", {})
        settings = {"horizon": saved.get("horizon", opened.context)} | keys.given()
        attach(opened.model, **settings)
        opened.settings |= {f"schedule.{key}": value for key, value in settings.items()}
    elif keys.horizon is not None:
        stretch_horizon(opened.model, keys.horizon)
        opened.method = f"horizon@{keys.horizon}"


def _corpus(run: RunFolder) -> tuple[Source, str]:
    """Prepare a run's corpus as its training did, which finds the same held-out text."""
    config = TrainConfig.parse(run.config())
    if not isinstance(config.data, Corpus):
        raise UserError(f"{run.path} has no corpus that can be read again.", OTHER_DATA)
    return source_of_run(run, tokenizer_of_run(run, config))
