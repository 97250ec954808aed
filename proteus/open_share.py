"""`proteus eval eval=openings`: the fraction of the memory that is open, by position."""

from functools import partial

import torch
from torch import Tensor

from common.base.schedule import Schedule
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
    where = torch.tensor(positions, device=model.model.device)
    score = partial(_score, mixers, where, model.model.model.schedule)
    return [Cell("openings", outputs, model.settings, len(mixers), 1, score)]


@torch.no_grad()
def _score(
    mixers: list[RecurrentMixer], positions: Tensor, schedule: Schedule, layers: list[int]
) -> list[list[Row]]:
    shares = (mixers[layer].mask(positions, schedule).float().mean(-1) for layer in layers)
    return [[{"scores": {"open": share}} for share in own.tolist()] for own in shares]
