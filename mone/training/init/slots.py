"""What slots take from the tokenizer and the backbone before their first step."""

import re
from itertools import takewhile
from unicodedata import east_asian_width

import torch

from common.errors import UserError
from common.tasks.declining import UNKNOWN
from common.tasks.prompts import Prompts
from mone.model.fast import FastMoNe
from mone.model.slots.lexicon import Lexicon
from mone.model.slots.memory import Slots
from mone.training.init.examples import Examples
from mone.training.init.layers import bare_inputs, typical_text
from mone.training.init.linalg import inverse_root

STEM = 6  # characters
NUMERIC = re.compile(r"[\d,.]+")
RIDGE = 0.05  # of the whitening


@torch.no_grad()
def start_slots(model: FastMoNe, slots: Slots, examples: Examples, answer_prefix: str) -> None:
    """Fill the lexicon, and whiten the layer's input on the examples' text."""
    _fill(slots.lexicon, examples.source.prompts, answer_prefix)
    (x,) = bare_inputs(model, typical_text(model, examples))
    x = x[:, 1:].flatten(0, 1).double()  # without the attention sinks
    deviations = x.std(0).clamp(min=1e-6)
    whitening = inverse_root((x / deviations).T.cov(), RIDGE) / deviations[:, None]
    slots.mean.copy_(x.mean(0))
    slots.whitening.copy_(whitening / ((x - x.mean(0)) @ whitening).std())


def _fill(lexicon: Lexicon, prompts: Prompts, answer_prefix: str) -> None:
    tokenizer = prompts.tokenizer
    if len(unknown := tokenizer.encode_continuation(f" {UNKNOWN}")) != 1:
        raise UserError(
            f"Slots decline a question with one token, and this tokenizer splits `{UNKNOWN}`.",
            "Choose another backbone.",
        )
    one, other = (reversed(prompts.question(text, answer_prefix)) for text in ("A?", "7"))
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    # After another token, since SentencePiece drops the space of a first one.
    lead = len(tokenizer.decode(unknown))
    pieces = [tokenizer.decode([*unknown, token])[lead:] for token in range(len(lexicon.stems))]
    stems: dict[str | int, int] = {}
    lexicon.fill(
        stems=[stems.setdefault(_stem(*each), len(stems)) for each in enumerate(pieces)],
        joins=[(_joins(x[:1]), _joins(x[-1:]), bool(NUMERIC.fullmatch(x))) for x in pieces],
        marker=[token for token, _ in shared][::-1],
        unknown=unknown[0],
        end=tokenizer.end_id,
    )


def _stem(token: int, piece: str) -> str | int:
    """All parts of characters decode alike, so each is its own stem."""
    return token if "\N{REPLACEMENT CHARACTER}" in piece else piece.strip().casefold()[:STEM]


def _joins(character: str) -> bool:
    """In scripts without spaces an answer may begin anywhere, so each character is a word."""
    return character.isalnum() and east_asian_width(character) != "W"
