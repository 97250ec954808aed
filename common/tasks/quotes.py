"""Completing a quotation from plain text, given the first words of one of its sentences.

The later tokens of any extractive answer are copied in this way, and the task needs no labels.
"""

import random
import sys
from functools import lru_cache

from common.data.shards import documents_in, find_files
from common.errors import UserError
from common.hashing import digest
from common.tasks.example import Example, Question
from common.tasks.overlap import best_f1, exact_match
from common.tasks.prompts import Prompts
from common.tasks.sentences import sentence_spans
from common.tasks.task import Request, Split, Task

QUESTION = "Complete the quotation from the text:"
GIVEN_WORDS, QUOTED_WORDS = 5, 10
LONGEST = 40  # words. A longer sentence counts as several.
MOST_SENTENCES = 1_000_000


class Quotes(Task):
    names = ("quotes",)
    trains = True
    room = 48
    answers_are_spans = True
    data_keys = ("path", "column", "validation_path", "validation_share")

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        data, column = request.data, request.data.get("column") or "text"
        if data.get("path") is None:
            raise UserError("There is no text to quote.", "Give it as data.path=<file or folder>.")
        self.training = self.held_out = _sentences("data.path", data["path"], column)
        if data.get("validation_path"):
            self.held_out = _sentences("data.validation_path", data["validation_path"], column)
        elif share := data.get("validation_share"):
            cut = len(self.training) - max(1, round(share * len(self.training)))
            self.training, self.held_out = self.training[:cut], self.training[cut:]
        self.count, self._count = request.samples or 500, lru_cache(2**16)(self._tokens)
        self.settings = {"data": digest(self.held_out), "seed": request.seed}

    def training_digest(self) -> str:
        return digest(self.training)

    def example(self, split: Split, index: int, length: int | None) -> Example:
        """A passage has at least one sentence, and none twice."""
        assert length is not None
        generator = random.Random(f"{split}/{index}")
        sentences = self.training if split.name == "train" else self.held_out
        first = last = asked = generator.randrange(len(sentences))
        words = sentences[asked].split()
        given = min(GIVEN_WORDS, len(words) - 1)
        start, rest = " ".join(words[:given]), " ".join(words[given : given + QUOTED_WORDS])
        question = Question(QUESTION, start, (rest,))
        room = length - self.room - self.prompts.count(Example(sentences[asked], (question,)))
        depth = generator.random()
        while sides := [i for i in (last + 1, first - 1) if 0 <= i < len(sentences)]:
            added = sides[-(generator.random() < depth)]
            if (room := room - self._count(sentences[added])) < 0:
                break
            first, last = min(first, added), max(last, added)
        passage = " ".join(sentences[first : last + 1])
        depth = (asked - first) / (last + 1 - first)
        return Example(passage, (question,), depth=depth, shown=f"{QUESTION} {start}")

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        """Only as many words count as the answer has."""
        (answer,) = example.question.answers
        said = " ".join(prediction.split()[: len(answer.split())])
        return exact_match([answer], said) | best_f1([answer], said)

    def _tokens(self, sentence: str) -> int:
        return len(self.prompts.tokenizer.encode(f" {sentence}"))


def _sentences(key: str, location: str, column: str) -> list[str]:
    found: list[str] = []
    for text in documents_in(find_files(key, location, column), column):
        for start, end in sentence_spans(text):
            words = text[start:end].split()
            pieces = (words[at : at + LONGEST] for at in range(0, len(words), LONGEST))
            found += [" ".join(piece) for piece in pieces if len(piece) > 1]
        if len(found) >= MOST_SENTENCES:
            print(f"{key}: only the first {MOST_SENTENCES:,} sentences are used", file=sys.stderr)
            break
    if len(found) < 2:
        raise UserError(f"{key}={location} has fewer than two sentences.", "Give more prose.")
    return found[:MOST_SENTENCES]
