"""The trained parts of slots. They work on the whitened input of the memory's layer.

Q is the questions, J their tokens, S the slots, U the answer types and W the networks' width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mone.model.slots.lexicon import previous

ENDING = 16  # the features of a token that tell whether an answer stops before it
DROPOUT = 0.1
POOLS = 4  # attention heads that sum up a question
WEIGHTINGS = 3  # of a question's words
REACHES = (
    1,
    1,
    2,
    4,
    8,
    16,
)  # by which each window of slots is wider than the last, on either side
ROUTING = 48  # the router's hidden width
FIRST_GAIN = 12.0  # logits for a slot whose windows have all of a question's words


class Encoder(nn.Module):
    """Convolutions, through which each token sees its neighbours on both sides."""

    def __init__(self, hidden: int, width: int, dilations: tuple[int, ...]) -> None:
        super().__init__()
        self.narrow = nn.Linear(hidden, width)
        self.dilations = dilations
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(len(dilations) + 1))
        self.mixers = nn.ModuleList(nn.Linear(3 * width, 2 * width) for _ in dilations)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        """x [B, T, hidden] -> [B, T, W]. No token sees one that is not `real` [B, T]."""
        h = self.narrow(self.dropout(x))
        for dilation, norm, mixer in zip(self.dilations, self.norms, self.mixers, strict=False):
            seen = F.pad(norm(h) * real[..., None], (0, 0, dilation, dilation))
            near = [seen[:, step * dilation :][:, : h.shape[1]] for step in range(3)]
            h = h + self.dropout(F.glu(mixer(torch.cat(near, -1))))
        return self.norms[-1](h)


class Question(NamedTuple):
    summary: Tensor  # [Q, W]
    weights: Tensor  # [Q, J, 2, WEIGHTINGS]: of each word, and of its pair; 0 on padding


class QuestionNetwork(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.encoder = Encoder(hidden, width, dilations=(1, 2))
        self.pools = nn.Linear(width, POOLS)
        self.summary = nn.Sequential(nn.Linear(POOLS * width, width), nn.GELU())
        self.weights = nn.Linear(width, 2 * WEIGHTINGS)

    def forward(self, x: Tensor, real: Tensor) -> Question:
        h = self.encoder(x, real)
        shares = self.pools(h).masked_fill(~real[..., None], -torch.inf).softmax(1)
        weights = F.softplus(self.weights(h)) * real[..., None]
        return Question(self.summary((shares.mT @ h).flatten(1)), weights.unflatten(-1, (2, -1)))


class Route(NamedTuple):
    logits: Tensor  # [Q, S, U]: that the answer starts in a slot, at a token of a type
    absent: Tensor  # [Q]: the logit that it starts nowhere
    echo: Tensor  # [Q]: what a token's logit gains for being in the question too


class Router(nn.Module):
    """Scores each slot by how much of a question's words it and its neighbours have."""

    def __init__(self, width: int, types: int) -> None:
        super().__init__()
        self.types = types
        channels = (len(REACHES) + 1) * 2 * WEIGHTINGS
        self.near = nn.Conv1d(channels, ROUTING, kernel_size=5, padding=2)
        self.of_question = nn.Linear(width, ROUTING + types + 2)
        self.by_type = nn.Linear(ROUTING, types)
        self.gains = nn.Parameter(torch.ones(channels))

    def forward(self, question: Question, matches: Tensor, filled: Tensor) -> Route:
        """`matches` is bool [Q, J, 2, S], and `filled` the number of slots that hold any text."""
        covered = _coverage(question.weights, matches, filled)
        bias, types, absent, echo = self.of_question(question.summary).split(
            [ROUTING, self.types, 1, 1], -1
        )
        hidden = F.gelu(self.near(FIRST_GAIN * covered).mT + bias[:, None])
        overall = FIRST_GAIN * (covered * self.gains[:, None]).mean(1)
        logits = self.by_type(hidden) + overall[..., None] + types[:, None]
        return Route(logits.float(), absent[:, 0].float() + FIRST_GAIN / 2, echo[:, 0].float() - 2)


def _coverage(weights: Tensor, matches: Tensor, filled: Tensor) -> Tensor:
    """Return [Q, channels, S]: the weighted fraction of the words in each window around a slot."""
    rarity = ((filled + 1) / (matches.sum(-1) + 0.5)).log() / (2 * filled + 2).log()
    weights = weights * rarity[..., None]
    weights = (weights / (weights.sum(1, keepdim=True) + 1e-3)).permute(0, 2, 3, 1)
    windows = [matches.transpose(1, 2)]
    for reach in REACHES:
        last = windows[-1]
        windows.append(last | previous(last, reach) | previous(last.flip(-1), reach).flip(-1))
    covered = torch.cat([weights @ window.to(weights.dtype) for window in windows], 2)
    # Training has no empty slots, so a text's last slots must not see windows that reach into them.
    is_filled = torch.arange(matches.shape[-1], device=matches.device) < filled
    return covered.flatten(1, 2) * is_filled


class Stopper(nn.Module):
    """Decides whether an answer ends before the token that follows it in the text."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.of_answer = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(hidden, width))
        self.of_question = nn.Linear(width, width)
        self.of_next = nn.Linear(ENDING + 1, width)
        self.logit = nn.Sequential(nn.GELU(), nn.Linear(width, 1))

    def forward(self, x: Tensor, summary: Tensor, ending: Tensor, is_echo: Tensor) -> Tensor:
        """x [N, hidden] is at the answer's last token so far. `is_echo` [N] is of the next."""
        following = self.of_next(torch.cat([ending, is_echo[:, None].to(ending)], -1))
        return self.logit(self.of_answer(x) + self.of_question(summary) + following)[:, 0].float()
