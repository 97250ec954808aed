"""A model that was trained on `data=interference`, by where a fact was written and asked."""

from functools import partial

import numpy as np
import torch

from common.data.interference import PARTS, Interference
from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.runs.results import Row
from common.tasks.task import Request

DEFAULT_SAMPLES = 256
TASKS = [f"written_in_{part + 1}" for part in range(PARTS)]


def interference(model: LanguageModel, request: Request) -> list[Cell]:
    """Score recall by quarter of the context.

    A row's task names the quarter that holds the fact. Its length is the position at which the
    quarter that asks for the fact ends.
    """
    keys = dict(model.trained_on)
    if keys.pop("_target_", None) != "interference":
        raise UserError("This model was not trained on the task.", "Train with data=interference.")
    if request.lengths:
        raise UserError("This task runs only at its training length.", "Leave out eval.lengths.")
    source, cells = Interference(**keys), []
    settings = model.settings | {"seed": request.seed, "data": source.fingerprint()}
    for task in request.chosen(TASKS):
        written = TASKS.index(task)
        ends = [source.context * (part + 1) // PARTS for part in range(written, PARTS)]
        score = partial(_score, model, source, request.seed, written)
        count, batch = request.samples or DEFAULT_SAMPLES, request.batch(source.context)
        outputs = [Output(model.method, end) for end in ends]
        cells.append(Cell(task, outputs, settings, count, batch, score))
    return cells


def _score(
    model: LanguageModel, source: Interference, seed: int, written: int, indices: list[int]
) -> list[list[Row]]:
    drawn = [source.draw_with_origins(np.random.default_rng([3, seed, i])) for i in indices]
    guesses = model.guesses(torch.from_numpy(np.stack([sample.input_ids for sample, _ in drawn])))
    scored = []
    for guess, (sample, origins) in zip(guesses.numpy(), drawn, strict=True):
        right = ((guess == sample.targets) & (origins == written)).reshape(PARTS, -1).sum(1)
        shares = right[written:] / source.questions
        scored.append([{"scores": {"accuracy": share}} for share in shares.tolist()])
    return scored
