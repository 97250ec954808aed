"""A model that was trained on `data=mqar`, by load, by length and by where a fact was written."""

from functools import partial

import numpy as np
import torch

from common.data.mqar import PARTS, Mqar
from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.runs.results import Row
from common.tasks.task import Request

DEFAULT_SAMPLES = 256
LONGER = 4  # times the training length
BY_QUARTER = [f"accuracy_quarter_{part + 1}" for part in range(PARTS)]


def mqar(model: LanguageModel, request: Request) -> list[Cell]:
    keys = dict(model.trained_on)
    if keys.pop("_target_", None) != "mqar":
        raise UserError("This model was not trained on the task.", "Train with data=mqar.")
    trained, cells = Mqar(**keys), []
    lengths = request.lengths or [trained.context, LONGER * trained.context]
    tasks = {(f"pairs_{n}", length): n for length in lengths for n in _loads_at(trained, length)}
    chosen = request.chosen(dict.fromkeys(task for task, _ in tasks))
    for (task, length), load in tasks.items():
        if task in chosen:
            keys.update(context=length, loads=[load])
            source = Mqar(**keys)
            settings = model.settings | {"seed": request.seed, "data": source.fingerprint()}
            count, score = request.samples or DEFAULT_SAMPLES, partial(_score, model, source)
            output, batch = Output(model.method, length), request.batch(length)
            cells.append(Cell(task, [output], settings, count, batch, partial(score, request.seed)))
    return cells


def _loads_at(trained: Mqar, length: int) -> list[int]:
    """Return the trained pair counts, and the largest one scaled to `length` (at most `keys`)."""
    grown = min(max(trained.loads) * (length // trained.context), trained.keys // PARTS * PARTS)
    return sorted({*trained.loads, grown} - {0})


def _score(model: LanguageModel, source: Mqar, seed: int, indices: list[int]) -> list[list[Row]]:
    drawn = [source.draw_with_origins(np.random.default_rng([3, seed, i])) for i in indices]
    guesses = model.guesses(torch.from_numpy(np.stack([sample.input_ids for sample, _ in drawn])))
    scored = []
    for guess, (sample, origins) in zip(guesses.numpy(), drawn, strict=True):
        right = guess == sample.targets
        parts = {name: float(right[origins == i].mean()) for i, name in enumerate(BY_QUARTER)}
        scored.append([{"scores": {"accuracy": float(right[origins >= 0].mean()), **parts}}])
    return scored
