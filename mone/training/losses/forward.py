"""A batch's pass through the model: its contexts are written, and its questions asked."""

from typing import NamedTuple

from torch import Tensor

from common.base.loss import IGNORED
from mone.model.fast import Trace
from mone.training.questions import Asked


class ForwardPass(NamedTuple):
    context: Tensor  # [B, N], padded with `NO_TOKEN`
    tokens: Tensor  # [B, T]: the questions and their answers
    targets: Tensor  # [B, T]
    traces: list[Trace]  # of writing the contexts
    asked: Asked  # what the model made of `tokens`

    @property
    def is_target(self) -> Tensor:
        return self.targets != IGNORED
