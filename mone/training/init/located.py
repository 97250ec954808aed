"""The memories' inputs around the answers of training examples, for `init.name=answers`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.loss import IGNORED
from common.base.terminal import progress_bar
from common.data.batches import NO_TOKEN
from common.data.source import Sample
from common.errors import UserError
from mone.model.fast import FastMoNe
from mone.training.answers import AnswerFinder
from mone.training.init.examples import Examples
from mone.training.questions import split_questions

# About so many context tokens are kept: of one example, and of all examples and layers.
KEPT_PER_EXAMPLE, KEPT_IN_ALL = 512, 2**20
# In a long context an answer stands alone in its segment, far from the instruction and from other
# answers. So in this fraction of the examples, it is read after only a few of the preceding tokens.
EXCERPTS, LEADS = 0.6, (16, 64)


class Answer(NamedTuple):
    """One layer's normed inputs around the answer to one question."""

    written: Tensor  # [M, hidden], at the answer's tokens in the context, and at some filler
    asking: Tensor  # [A, hidden], at the tokens that predict the answer's
    tokens: Tensor  # [M]
    is_answer: Tensor  # bool [M]
    sources: Tensor  # [A]: for each of `asking`, its token's index in `written`
    recurs: bool  # whether the context has the answer several times

    def only(self, kept: Tensor) -> "Answer":
        """Return it with those written tokens that are `kept`, bool [M]."""
        return self._replace(
            written=self.written[kept],
            tokens=self.tokens[kept],
            is_answer=self.is_answer[kept],
            sources=(kept.cumsum(0) - 1)[self.sources],
        )


def locate_answers(
    model: FastMoNe, examples: Examples, total: int, bar: bool
) -> dict[int, list[Answer]]:
    """Return, by layer, the answers of the first `total` examples."""
    most_kept = min(KEPT_PER_EXAMPLE, max(1, KEPT_IN_ALL // (total * len(model.layers))))
    answers: dict[int, list[Answer]] = {index: [] for index in model.layers}
    for number in progress_bar(
        "Locating answers", iterable=range(total), unit="example", leave=False, disable=not bar
    ):
        for index, answer in _answers_of(model, examples.finder, examples[number], most_kept):
            answers[index].append(answer)
    if sum(len(answer.sources) for answer in answers[model.layers[0]]) < 2:
        raise UserError(
            f"None of {total} training examples has its answer in its context.",
            "init.name=answers needs such answers. Set init.name=backbone.",
        )
    return answers


def _answers_of(
    model: FastMoNe, finder: AnswerFinder, sample: Sample, most_kept: int
) -> Iterator[tuple[int, Answer]]:
    tokens, targets, context = map(torch.tensor, sample)
    places = finder(context[None], targets[None])
    if not len(places.columns):
        return
    questions = split_questions(tokens, targets != IGNORED)
    ends = torch.tensor([len(question) for question in questions]).cumsum(0)
    numbers = torch.bucketize(places.columns, ends, right=True)
    by_question = [numbers == number for number in numbers.unique()]
    sources = places.middle()
    recurs = bool(places.found.sum(1).median() > 1)
    texts = _texts(len(context), [sources[ours] for ours in by_question], recurs, model)
    written = _inputs(model, [context[text] for text in texts])
    asking = _inputs(model, questions)
    at = torch.cat(texts)
    is_answer = places.in_context(1)[0, at]
    # A token of no answer goes with any one of them.
    owners = torch.randint(len(by_question), at.shape).where(~is_answer, -1)
    for number, ours in enumerate(by_question):
        is_ours = places.found[ours].any(0)[at] | (owners == number)
        is_drawn = torch.rand(len(at)) < most_kept / len(at)
        kept = torch.isin(at, sources[ours]) | (is_ours & is_drawn)
        for index in model.layers:
            answer = Answer(
                written=written[index][kept],
                asking=asking[index][places.columns[ours]],
                tokens=context[at[kept]],
                is_answer=is_answer[kept],
                sources=(at[kept] == sources[ours, None]).byte().argmax(1),
                recurs=recurs,
            )
            yield index, answer


def _texts(length: int, answers: list[Tensor], recurs: bool, model: FastMoNe) -> list[Tensor]:
    """Return the places of the context that run through the backbone together."""
    segments = list(torch.arange(length).split(model.settings.segment))
    if torch.rand(()) >= EXCERPTS:
        return segments
    if recurs:  # all of its occurrences count, so the text only loses its opening
        skipped = min(_lead(), int(answers[0].min()), len(segments[0]) - 1)
        return [segments[0][skipped:], *segments[1:]]
    # An excerpt stays within a segment's length, if its answer does.
    spans = [(int(answer.min()), int(answer.max()) + 1) for answer in answers]
    return [
        torch.arange(min(first, max(0, first - _lead(), end - model.settings.segment)), end)
        for first, end in spans
    ]


def _lead() -> int:
    return int(torch.randint(*LEADS, ()))


def _inputs(model: FastMoNe, texts: Sequence[Tensor]) -> dict[int, Tensor]:
    """Run each text through the bare backbone. Return the memories' inputs, joined: [N, hidden]."""
    tokens = pad_sequence(list(texts), batch_first=True, padding_value=NO_TOKEN)
    positions = torch.arange(tokens.shape[1])[None]
    real = tokens != NO_TOKEN
    streams = model.run_cached(tokens, positions, {}, model.layers[-1], writing=True)
    return {index: model.normed(index, streams[index][real]) for index in model.layers}
