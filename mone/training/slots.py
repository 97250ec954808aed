"""The loss on which slots train.

The loss is computed on the tokens that a context writes, and not on the sums in its slots. Both
give a start the same weight, but the sums do not tell which occurrence of a token it came from.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.loss import IGNORED, Score
from common.data.batches import NO_TOKEN
from common.data.source import Source
from mone.model.answering import answer_tokens
from mone.model.fast import FastMoNe
from mone.model.slots.answers import prompt_until
from mone.model.slots.memory import Runs
from mone.ops import without_autocast
from mone.training.questions import question_spans
from mone.training.trainable import TrainableMoNe

BALANCE = 0.2  # the weight of `imbalance`, for each answer


class Asked(NamedTuple):
    """One question of an example, with the layer's normed inputs."""

    prompt: Tensor  # [J]
    answer: Tensor  # [A], without its end
    x: Tensor  # [J + A, hidden]


class TrainableSlots(TrainableMoNe):
    def score(
        self,
        input_ids: Tensor,
        targets: Tensor,
        context: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> Score:
        """Only a validation counts the right tokens, by writing and reading as `mone ask` does."""
        assert context is not None
        examples = list(zip(context, input_ids, targets, strict=True))
        loss = torch.stack([example_loss(self.model, *example) for example in examples]).sum()
        right = [0 if self.training else _right_tokens(self.model, *each) for each in examples]
        return Score(loss, loss.new_tensor(sum(right)))

    def controls(self) -> dict[str, Callable[[Source], Source]]:
        """The loss of a start is not defined in a context that lacks the answer."""
        return {}

    def validation_warning(self, metrics: dict[str, float], step: int, steps: int) -> None:
        return None


def example_loss(model: FastMoNe, context: Tensor, tokens: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss of declining, of the answers' starts and of their ends."""
    slots, asked = model.slots, _asked(model, tokens, targets)
    assert slots is not None
    runs = written_runs(model, context[context != NO_TOKEN])
    text, lexicon = runs.tokens.flatten(), slots.lexicon
    prompts = pad_sequence([each.prompt for each in asked], True, NO_TOKEN)
    x = pad_sequence([each.x[: len(each.prompt)] for each in asked], True)
    question, route = slots.route(x, prompts, runs.bits, text.new_tensor(len(runs.bits)))
    starts = start_logits(route.logits, runs)
    is_absent = torch.stack([(each.answer == lexicon.unknown).all() for each in asked])
    absent = route.absent - starts.logsumexp(1)
    loss = F.binary_cross_entropy_with_logits(absent, is_absent.float(), reduction="sum")

    is_echo = slots.is_echo(text[None], prompts)  # [Q, N]
    is_start = torch.stack([_occurrences(text, each.answer) for each in asked])
    if not len(found := (is_start.any(1) & ~is_absent).nonzero()[:, 0]):
        # DDP needs a gradient for every weight.
        return loss + 0 * sum(weight.sum() for weight in slots.stopper.parameters())
    starts = (starts + route.echo[:, None] * is_echo).log_softmax(1)
    right = starts.masked_fill(~is_start, -torch.inf)[found]
    loss = loss - right.logsumexp(1).sum()

    # Of an answer's occurrences, the likeliest is followed.
    firsts = right.argmax(1)
    by_type = route.logits[found, firsts // slots.settings.run]
    by_type = by_type + runs.types.flatten(0, 1)[firsts].log()
    loss = loss + BALANCE * len(found) * imbalance(by_type)
    answered = [asked[number] for number in found]
    lengths = found.new_tensor([len(each.answer) for each in answered])
    steps = torch.cat([torch.arange(1, len(each.answer) + 1) for each in answered]).to(found)
    following = (firsts.repeat_interleave(lengths) + steps).clamp(max=len(text) - 1)
    numbers = found.repeat_interleave(lengths)
    stops = slots.stopper(
        slots.whitened(torch.cat([each.x[len(each.prompt) :] for each in answered])),
        question.summary[numbers],
        runs.endings.flatten(0, 1)[following],
        is_echo[numbers, following],
    )
    is_last = (steps == lengths.repeat_interleave(lengths)).float()
    return loss + F.binary_cross_entropy_with_logits(stops, is_last, reduction="sum")


def imbalance(by_type: Tensor) -> Tensor:
    """Return how unevenly answers use the types, from their logits [N, U]. It is 0 at best.

    Without it one or two types take all answers, and `who` is no longer told from `when`.
    """
    use = by_type.softmax(-1).mean(0)
    return -(len(use) * use + 1e-5).log().mean()


def written_runs(model: FastMoNe, context: Tensor) -> Runs:
    """Return what one context [N] writes, without a batch axis."""
    (index,), slots = model.layers, model.slots
    assert slots is not None
    attachments, parts = model.attachments_for_writing({}), []
    for segment in model.segments(context[None]):
        length = segment.overlap + int(segment.real.sum())  # so that no padding is computed
        window, positions = segment.window[:, :length], segment.window_positions[:, :length]
        streams = model.run_cached(window, positions, attachments, index, writing=True)
        parts.append(
            slots.runs(model.normed(index, segment.without_overlap(streams[index])), window)
        )
    return Runs(*(torch.cat(field, 1)[0] for field in zip(*parts, strict=True)))


def start_logits(by_type: Tensor, runs: Runs) -> Tensor:
    """Return [Q, N], from the route's logits [Q, S, U]: that an answer starts at each token."""
    top = by_type.detach().amax(-1, keepdim=True)
    with without_autocast(by_type):
        weights = torch.einsum("qsu,sru->qsr", (by_type - top).exp(), runs.types)
    logits = weights.clamp(min=torch.finfo().tiny).log() + top
    return logits.flatten(1)


def _asked(model: FastMoNe, tokens: Tensor, targets: Tensor) -> list[Asked]:
    """Each question of the row [T] runs as a text of its own."""
    (index,), is_target, slots = model.layers, targets != IGNORED, model.slots
    assert slots is not None
    spans = [slice(start, end) for _, start, end in question_spans(is_target[None])]
    rows = pad_sequence([tokens[span] for span in spans], True, NO_TOKEN)
    positions = torch.arange(rows.shape[1], device=rows.device)[None]
    streams = model.run_cached(rows, positions, model.attachments(None), index, writing=False)
    asked = []
    for span, x in zip(spans, model.normed(index, streams[index]), strict=True):
        row, stop = tokens[span], int((~is_target[span]).sum()) + 1
        start = prompt_until(slots, row.tolist(), stop).start
        asked.append(Asked(row[start:stop], row[stop:], x[start : len(row)]))
    return asked


def _occurrences(text: Tensor, answer: Tensor) -> Tensor:
    """Return bool [N]: where `answer` begins in `text`."""
    padded = F.pad(text, (0, len(answer) - 1), value=NO_TOKEN)
    return (padded.unfold(0, len(answer), 1) == answer).all(1)


def _right_tokens(model: FastMoNe, context: Tensor, tokens: Tensor, targets: Tensor) -> int:
    state = model.write(model.unwritten(), context[context != NO_TOKEN][None])
    spans = [slice(start, end) for _, start, end in question_spans(targets[None] != IGNORED)]
    rows = pad_sequence([tokens[span] for span in spans], True, NO_TOKEN)
    wanted = pad_sequence([targets[span] for span in spans], True, IGNORED)
    answers = answer_tokens(model, state, {}, rows, rows != NO_TOKEN, rows.shape[1])
    return int((answers == wanted).sum())
