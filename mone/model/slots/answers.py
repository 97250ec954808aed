"""Reading an answer from slots, token by token.

Slots speak only after the tokens that ended each prompt of their training, such as ` Answer:`, and
until that answer's end. Everywhere else the model is its backbone.
"""

from functools import cached_property

import torch
from torch import Tensor

from mone.model.slots import bits
from mone.model.slots.lexicon import CODE, code_of, previous
from mone.model.slots.memory import Ring, Slots
from mone.ops import without_autocast

LONGEST_QUESTION, LONGEST_ANSWER = 96, 32  # tokens. Of a longer question, the end counts.
LIKELY_SLOTS, TOKENS_PER_SLOT = 8, 2  # that are decoded for an answer's first token
# The logits of the slot in which an answer goes on: for each word or pair of the answer that it
# has, and for each slot that it lies beyond the answer's start.
MATCH, DISTANCE = 4.0, -0.25
FAINT = 0.05  # of a slot's mass: the least that a first token counts for, as decoding is noisy


def prompt_before(slots: Slots, tokens: list[int], place: int) -> slice | None:
    """Return where the prompt stands, if the token after `place` belongs to an answer."""
    marker, end = slots.lexicon.marker(), int(slots.lexicon.end)
    for stop in range(place + 1, max(place - LONGEST_ANSWER, 0), -1):
        if tokens[stop - 1] == end:
            return None
        if tokens[max(0, stop - len(marker)) : stop] == marker:
            starts = range(stop - len(marker), max(0, stop - LONGEST_QUESTION), -1)
            after_end = next((start for start in starts if tokens[start - 1] == end), starts.stop)
            return slice(after_end, stop)
    return None


class Reading:
    """One question to one memory.

    Args:
        ring: a state without its batch axis.
        x: [J, hidden], the layer's normed input at the prompt's `tokens`.
    """

    def __init__(self, slots: Slots, ring: Ring, x: Tensor, tokens: Tensor) -> None:
        self.slots, self.ring, self.tokens = slots, ring, tokens
        self.codes = slots.lexicon.codes
        self.question, self.route = slots.route(x[None], tokens[None], ring.bits, ring.runs)
        self.top = self.route.logits.max()

    def next_token(self, answer: Tensor, x: Tensor) -> int:
        """Return what follows `answer` [A]. x [hidden] is the layer's input at the last token."""
        lexicon = self.slots.lexicon
        with without_autocast(x):
            if not len(answer):
                return int(lexicon.unknown) if self.absent() > 0 else self._first_token()
            if len(answer) == LONGEST_ANSWER or answer[0] == lexicon.unknown:
                return int(lexicon.end)
            token, ending = self._following(answer)
            is_echo = self.slots.is_echo(token[None], self.tokens)
            x, summary = self.slots.whitened(x[None]), self.question.summary.float()
            stops = self.slots.stopper(x, summary, ending[None], is_echo) > 0
        return int(lexicon.end if stops else token)

    def absent(self) -> Tensor:
        """Return the logit that the memory has no answer."""
        return self.route.absent[0] - self.top - self.starts[:, -1].sum().log()

    @cached_property
    def starts(self) -> Tensor:
        """[S, CODE + 1]: the sum of each slot's codes, weighted as first tokens, and its mass."""
        return ((self.route.logits[0] - self.top).exp()[:, None] @ self.ring.starts)[:, 0]

    def _first_token(self) -> int:
        """Matching pursuit: take a slot's strongest token, subtract its code, and repeat."""
        masses = self.starts[:, -1]
        rest = self.starts[masses.topk(min(LIKELY_SLOTS, len(masses))).indices, :-1]
        found = []
        for _ in range(TOKENS_PER_SLOT):
            weight, token = (rest @ self.codes.T).max(-1)
            rest = rest - weight[:, None] * self.codes[token]
            found.append((weight, token))
        weights, tokens = map(torch.cat, zip(*found, strict=True))
        echoes = self.route.echo[0] * self.slots.is_echo(tokens, self.tokens)
        return int(tokens[(weights * echoes.exp()).argmax()])

    def _following(self, answer: Tensor) -> tuple[Tensor, Tensor]:
        """Return the text's next token, and its features that tell whether the answer has ended."""
        words = self.slots.lexicon.words(answer)
        matches = bits.holds(self.ring.bits, words)  # [A, 2, S]
        matches[0, 1] = False  # the first word has no pair
        earlier = (matches | previous(matches))[-self.slots.settings.run : -1].sum((0, 1))
        last_word, last_pair = matches[-1]
        slot = (
            self._near_start(answer[0]) + MATCH * (earlier + 2 * last_word + last_pair)
        ).argmax()
        follows = self.ring.follows[slot]
        read = code_of(words.single[-1], len(follows)) @ follows
        return (self.codes @ read[:CODE]).argmax(), read[CODE:]

    def _near_start(self, first: Tensor) -> Tensor:
        """Return each slot's logit [S] for being at or just after the answer's `first` token."""
        started = (self.starts[:, :-1] @ self.codes[first]).maximum(FAINT * self.starts[:, -1])
        distances = range(1 + LONGEST_ANSWER // self.slots.settings.run)
        shifted = [started.log().roll(distance) + DISTANCE * distance for distance in distances]
        return torch.stack(shifted).amax(0)
