"""The memories' inputs around the answers of training examples."""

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
from mone.training.init.answers.excerpts import locate, recurs_in, texts_to_read
from mone.training.init.examples import Examples
from mone.training.questions import split_questions

# About so many context tokens are kept: of one example, and of all examples and layers. Write
# rates that are fitted to less filler than a long context has let some of it through.
KEPT_PER_EXAMPLE, KEPT_IN_ALL = 512, 2**22
OCCURRENCES = 2  # that are kept of each token, where the answer recurs
PACKED = 128  # the examples whose answers share their tensors
RARE = 6  # times that a token is kept in any case, since it is rare ones that look like answers


class Answer(NamedTuple):
    """One layer's normed inputs around the answer to one question."""

    written: Tensor  # bfloat16 [M, hidden], at the answer's tokens in the context, and at filler
    asking: Tensor  # [A, hidden], at the tokens that predict the answer's
    tokens: Tensor  # [M]
    counts: Tensor  # [M]: how many of the context's tokens each stands for
    is_answer: Tensor  # bool [M]
    sources: Tensor  # [A]: for each of `asking`, its token's index in `written`
    recurs: bool  # whether the context has the answer several times
    prompt: Tensor  # the question's tokens
    targets: Tensor  # all of the answer's, with those that the context lacks

    def filler(self) -> Tensor:
        """Return the inputs at tokens that are surely not worth writing, [N, hidden]."""
        if not self.recurs:
            return self.written[~self.is_answer]
        # A word that is rarer than the answer's may be of the same kind.
        return self.written[~self.is_answer & (self.counts > self.counts[self.is_answer].median())]

    def only(self, kept: Tensor) -> "Answer":
        """Return it with those written tokens that are `kept`, bool [M]."""
        return self._replace(
            written=self.written[kept],
            tokens=self.tokens[kept],
            counts=self.counts[kept],
            is_answer=self.is_answer[kept],
            sources=(kept.cumsum(0) - 1)[self.sources],
        )


Located = dict[int, list[Answer]]  # by layer, each in the same order


def locate_answers(model: FastMoNe, examples: Examples, total: int, bar: bool) -> Located:
    """Return, by layer, the answers of the first `total` examples."""
    most_kept = min(KEPT_PER_EXAMPLE, max(1, KEPT_IN_ALL // (total * len(model.layers))))
    answers: Located = {index: [] for index in model.layers}
    fresh: Located = {index: [] for index in model.layers}
    met = torch.zeros(model.backbone.model.embed_tokens.num_embeddings)
    for number in progress_bar(
        "Locating answers", iterable=range(total), unit="example", leave=False, disable=not bar
    ):
        for index, answer in _answers_of(model, examples.finder, examples[number], most_kept, met):
            fresh[index].append(answer)
        if (number + 1) % PACKED == 0 or number + 1 == total:
            for index in model.layers:
                answers[index] += _packed(fresh[index])
                fresh[index].clear()
    if sum(len(answer.sources) for answer in answers[model.layers[0]]) < 2:
        raise UserError(
            f"None of {total} training examples has its answer in its context.",
            "This initialization needs such answers. Set init.name=backbone.",
        )
    return answers


def _packed(answers: list[Answer]) -> list[Answer]:
    """Make them views of a few tensors. So many small ones would fragment the heap."""
    fields = [
        torch.cat(each).split([len(x) for x in each]) if isinstance(each[0], Tensor) else each
        for each in zip(*answers, strict=True)
    ]
    return list(map(Answer._make, zip(*fields, strict=True)))


def _answers_of(
    model: FastMoNe,
    finder: AnswerFinder,
    sample: Sample,
    most_kept: int,
    met: Tensor,
) -> Iterator[tuple[int, Answer]]:
    """`met` counts how often each token of the vocabulary has been read, and is updated."""
    tokens, targets, context = map(torch.tensor, sample)
    places = locate(finder, context, targets)
    if not len(places.columns):
        return
    questions = split_questions(tokens, targets != IGNORED)
    lengths = [len(question) for question in questions]
    numbers = torch.bucketize(places.columns, torch.tensor(lengths).cumsum(0), right=True)
    dialogues = list(map(_prompt_and_targets, questions, targets.split(lengths)))
    dialogues = [dialogues[number] for number in numbers.unique()]
    by_question = [numbers == number for number in numbers.unique()]
    recurs = recurs_in(places)
    texts, sources, is_apart = texts_to_read(places, by_question, model.settings.segment)
    written = _inputs(model, [context[text] for text in texts])
    asking = _inputs(model, questions)
    at = torch.cat(texts)
    is_answer = places.in_context(1)[0, at]
    # Excerpts can overlap. An answer is only taken from its own, which has what leads up to it.
    text_numbers = torch.repeat_interleave(torch.tensor([len(text) for text in texts]))
    # A token of no answer goes with any one of them.
    owners = torch.randint(len(by_question), at.shape).where(~is_answer, -1)
    is_rare = met[context[at]] < RARE
    met += context[at].bincount(minlength=len(met))
    for number, ours in enumerate(by_question):
        is_our_text = (text_numbers == number) | (not is_apart)
        is_ours = (places.found[ours].any(0)[at] & is_our_text) | (owners == number)
        is_source = torch.isin(at, sources[ours]) & is_our_text
        if recurs:
            counts = _thinned(context[at], is_source, context) * is_ours
        else:
            is_drawn = is_rare | (torch.rand(len(at)) < most_kept / len(at))
            counts = (is_source | (is_ours & is_drawn)).float()
        kept = counts > 0
        for index in model.layers:
            answer = Answer(
                written=written[index][kept].bfloat16(),
                asking=asking[index][places.columns[ours]],
                tokens=context[at[kept]],
                counts=counts[kept],
                is_answer=is_answer[kept],
                sources=(at[kept] == sources[ours, None]).byte().argmax(1),
                recurs=recurs,
                prompt=dialogues[number][0],
                targets=dialogues[number][1],
            )
            yield index, answer


def _prompt_and_targets(question: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    is_target = targets != IGNORED
    return question[: int(is_target.byte().argmax()) + 1], targets[is_target]


def _thinned(tokens: Tensor, needed: Tensor, context: Tensor) -> Tensor:
    """Keep a few occurrences of each token [N]. Return how many of `context` each stands for."""
    distinct, kind, totals = tokens.unique(return_inverse=True, return_counts=True)
    order = (2 * kind + torch.rand(len(kind)).double()).argsort()  # by token, and then at random
    occurrence = order.argsort() - (totals.cumsum(0) - totals)[kind]
    kept = needed | (occurrence < OCCURRENCES)
    return kept * (context.bincount()[distinct] / kind[kept].bincount())[kind]


def _inputs(model: FastMoNe, texts: Sequence[Tensor]) -> dict[int, Tensor]:
    """Run each text through the bare backbone. Return the memories' inputs, joined: [N, hidden]."""
    tokens = pad_sequence(list(texts), batch_first=True, padding_value=NO_TOKEN)
    positions = torch.arange(tokens.shape[1])[None]
    real = tokens != NO_TOKEN
    streams = model.run_cached(tokens, positions, {}, model.layers[-1], writing=True)
    return {index: model.normed(index, streams[index][real]) for index in model.layers}
