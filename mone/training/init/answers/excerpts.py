"""Where an example's answers stand in its context, and which of that text the backbone reads.

In a long context an answer stands alone in its segment, far from the instruction and from other
answers. So most answers are read after only a few of the preceding tokens, which also costs less.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.base.loss import IGNORED
from mone.training.answers import AnswerFinder, Places

EXCERPTS = 0.7  # the fraction of the examples
LEADS = (16, 64)  # the fewest and the most tokens before an answer
SHORTEST_WINDOW = 128  # of an excerpt in which an answer recurs


class Texts(NamedTuple):
    spans: tuple[Tensor, ...]  # each has the places of the context that are read together
    sources: Tensor  # [A]: the place at which each of the answers' tokens is taken
    one_per_question: bool = False


def recurs_in(places: Places) -> bool:
    return len(places.columns) > 0 and bool(places.found.sum(1).median() > 1)


def locate(finder: AnswerFinder, context: Tensor, targets: Tensor) -> Places:
    """Locate the targets. The end of a single answer has the place of the token that follows it."""
    places = finder(context[None], targets[None])
    if recurs_in(places):
        return places
    is_target = F.pad(targets != IGNORED, (0, 2))
    after = places.columns + 1
    is_last = is_target[after] & ~is_target[after + 1] & ~torch.isin(after, places.columns)
    following = F.pad(places.found[:, :-1], (1, 0))
    is_last &= following.any(1)
    columns, order = torch.cat([places.columns, after[is_last]]).sort()
    found = torch.cat([places.found, following[is_last]])[order]
    return Places(torch.zeros_like(columns), columns, found)


def texts_to_read(places: Places, by_question: list[Tensor], segment: int) -> Texts:
    """`by_question` has, for each question, which of `places` are its own: bool [A]."""
    whole = Texts(torch.arange(places.found.shape[1]).split(segment), places.middle())
    if torch.rand(()) >= EXCERPTS:
        return whole
    if recurs_in(places):
        return _window(places, segment) or whole
    spans = tuple(_excerpt(whole.sources[ours], segment) for ours in by_question)
    return Texts(spans, whole.sources, one_per_question=True)


def _window(places: Places, longest: int) -> Texts | None:
    """Return a short text that has every token of a recurring answer, if there is one."""
    start = _lead()
    later = places.found & (torch.arange(places.found.shape[1]) >= start + LEADS[0])
    sources = later.byte().argmax(1)
    end = min(max(int(sources.max()) + 1, start + SHORTEST_WINDOW), later.shape[1])
    if not later.any(1).all() or end - start > longest:
        return None
    return Texts((torch.arange(start, end),), sources)


def _excerpt(answer: Tensor, longest: int) -> Tensor:
    """Return the places of an answer and its lead: at most `longest`, if the answer fits."""
    first, end = int(answer.min()), int(answer.max()) + 1
    return torch.arange(min(first, max(0, first - _lead(), end - longest)), end)


def _lead() -> int:
    return int(torch.randint(*LEADS, ()))
