"""`proteus eval eval=openings`: the fraction of the memory that is open, by position."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.eval.perplexity import bucket_edges
from common.runs.results import Row
from common.tasks.task import Request
from proteus.layers.recurrent import RecurrentMixer
from proteus.pretrained.attaching import masking_of

Mask = Callable[[Tensor], Tensor]  # position [T] -> bool [T, width]


def open_share(model: LanguageModel, request: Request) -> list[Cell]:
    """A sample is a layer, so `samples/` shows where learned schedules differ."""
    request.chosen(["openings"])
    if not (masks := _masks(model.model)):
        raise UserError("This model opens no blocks by position.", "Choose another eval=.")
    positions = request.lengths or bucket_edges(model.context)[1:]
    outputs = [Output(model.method, position) for position in positions]
    where = torch.tensor(positions, device=model.model.device)
    score = partial(_score, masks, where)
    return [Cell("openings", outputs, model.settings, len(masks), 1, score)]


def _masks(model: Any) -> list[Mask]:
    """Return each recurrent layer's mask. Those of an attached model are all the same."""
    if masking := masking_of(model):
        layers = model.config.layer_types.count("linear_attention")
        return layers * [partial(masking.schedule.mask, dim=masking.width)]
    mixers = [module for module in model.modules() if isinstance(module, RecurrentMixer)]
    return [partial(mixer.mask, schedule=model.model.schedule) for mixer in mixers]


@torch.no_grad()
def _score(masks: list[Mask], positions: Tensor, layers: list[int]) -> list[list[Row]]:
    shares = (masks[layer](positions).float().mean(-1) for layer in layers)
    return [[{"scores": {"open": share}} for share in own.tolist()] for own in shares]
