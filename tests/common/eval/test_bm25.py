"""BM25 against its formula."""

import math

import pytest

from common.eval.bm25 import Bm25
from common.tasks.example import Example, Question

CHUNKS = [
    "The keeper built lighthouses. ",
    "A question of 7 ships, and of ships again. ",
    "灯塔在北京。",
    "Ships pass the lighthouse-keeper's house at noon. ",
]
TEXT = "".join(CHUNKS)


@pytest.fixture
def bm25(reader, monkeypatch):
    method = Bm25(reader, "bm25", chunk=8, k=[1])
    monkeypatch.setattr(
        method, "_chunks", lambda context: CHUNKS if len(context) > 9 else [context]
    )
    return method


def retrieved(method, question, context=TEXT):
    return [
        number for number, _ in method.retrieve(Example(context, (Question(question, "", ()),)))
    ]


def test_the_scores_are_lucenes(bm25):
    chunks, query = list(map(bm25.terms, CHUNKS)), "Which ships pass the keeper?"
    mean = sum(map(len, chunks)) / len(chunks)

    def weight(term, chunk):
        having, count = sum(term in other for other in chunks), chunk.count(term)
        rarity = math.log(1 + (len(chunks) - having + 0.5) / (having + 0.5))
        return rarity * count / (count + 1.5 * (0.25 + 0.75 * len(chunk) / mean))

    expected = [sum(weight(term, chunk) for term in ("ship", "pass", "keeper")) for chunk in chunks]
    assert bm25._index(TEXT).nearness(query) == pytest.approx(expected, rel=1e-5)
    assert retrieved(bm25, query) == sorted(range(4), key=lambda number: -expected[number])


@pytest.mark.parametrize(
    ("question", "first"), [("Why 7?", 1), ("北京有什么", 2), ("Question: Who is passing?", 3)]
)
def test_digits_characters_and_stems_are_terms_and_the_label_is_none(question, first, bm25):
    assert retrieved(bm25, question)[0] == first
    assert sum(bm25._index(TEXT).nearness(question) > 0) == 1


def test_without_a_shared_term_the_text_keeps_its_order(bm25):
    assert retrieved(bm25, "Zebras?") == retrieved(bm25, "") == [0, 1, 2, 3]
    assert retrieved(bm25, "Zebras?", context="... the") == [0]
