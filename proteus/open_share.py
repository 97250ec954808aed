"""`proteus eval eval=openings`: the fraction of the memory that is open, by position."""

from functools import partial
from typing import Any

import torch

from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.eval.perplexity import bucket_edges
from common.runs.results import Row
from common.tasks.task import Request
from proteus.layers.recurrent import RecurrentMixer


def open_share(model: LanguageModel, request: Request) -> list[Cell]:
    """A sample is a layer, so `samples/` shows where learned schedules differ."""
    request.chosen(["openings"])
    mixers = [module for module in model.model.modules() if isinstance(module, RecurrentMixer)]
    if not mixers:
        raise UserError("This model opens no blocks by position.", "Choose another eval=.")
    positions = request.lengths or bucket_edges(model.context)[1:]
    outputs = [Output(model.method, position) for position in positions]
    score = partial(_score, model.model, mixers, positions)
    return [Cell("openings", outputs, model.settings, len(mixers), 1, score)]


@torch.no_grad()
def _score(
    model: Any, mixers: list[RecurrentMixer], positions: list[int], layers: list[int]
) -> list[list[Row]]:
    where = torch.tensor(positions, device=model.device)
    shares = (mixers[layer].mask(where, model.model.schedule).float().mean(-1) for layer in layers)
    return [[{"scores": {"open": share}} for share in own.tolist()] for own in shares]
