"""Rows that named their scoring fixes are reused, kept or replaced by what they say."""

import json

import pytest

from common.eval.evaluation import Cell, Output, evaluate
from common.eval.ranks import Ranks
from common.runs import results as module
from common.runs.results import Results

OURS = {"identity": "a"}


def store(folder, task, method, settings, length=64):
    """Write a row of four examples as it was before there was a `scoring`."""
    (folder / "samples").mkdir()
    samples = ({"format": 1, "id": index, "scores": {"match": 1.0}} for index in range(4))
    (folder / "samples/old.jsonl").write_text("".join(json.dumps(s) + "\n" for s in samples))
    row = {"format": 1, "task": task, "method": method, "length": length, "metric": "match"}
    row |= {"settings": settings, "value": 1.0, "n": 4, "samples": "samples/old.jsonl"}
    (folder / "results.jsonl").write_text(json.dumps(row) + "\n")


def run(folder, task, method, settings, count, length=64):
    """Return the examples that had to be scored, and the sizes of the rows afterwards."""
    scored = []

    def score(indices):
        scored.extend(indices)
        return [[{"scores": {"match": 0.0}}] for _ in indices]

    cell = Cell(task, [Output(method, length)], settings, count, 1, score)
    evaluate([cell], Results(folder), Ranks("cpu"))
    return scored, [row["n"] for row in Results(folder).rows()]


@pytest.mark.parametrize(
    ("task", "was", "now"),
    [
        ("perplexity", ("icl", {"corrections": "byte_counts"}), ("lm", {})),
        (
            "fwe",
            ("mone", {"not_ruler": {"room": 4}}),
            ("mone", {"not_ruler": {"max_new_tokens": 4}}),
        ),
    ],
)
def test_a_row_with_an_identity_is_reused_under_todays_names(task, was, now, tmp_path):
    store(tmp_path, task, was[0], OURS | was[1])
    assert run(tmp_path, task, now[0], OURS | now[1], 2) == ([], [4])
    assert run(tmp_path, task, now[0], OURS | now[1], 5) == ([4], [5])


@pytest.mark.parametrize(
    ("task", "method", "settings", "length", "fix"),
    [
        ("position", "horizon@9", {}, 64, "byte_counts"),
        ("niah_single_1", "icl", {"hf": "llama", "chat": True}, 64, "chat_tokens"),
        ("swde", "icl", {}, 64, "prefix_linear_attention"),
        ("fwe", "rag@1", {}, 64, "chunks"),
        ("qa_paragraph", "mone", {}, None, "any_script"),
    ],
)
@pytest.mark.parametrize("had_it", [True, False])
def test_only_a_row_that_lacked_its_fix_gives_way_to_a_smaller_one(
    task, method, settings, length, fix, had_it, tmp_path
):
    store(tmp_path, task, method, settings | ({"corrections": fix} if had_it else {}), length)
    sizes = [4, 2] if had_it else [2]
    assert run(tmp_path, task, method, OURS | settings, 2, length) == ([0, 1], sizes)


def test_a_new_scoring_replaces_every_row(tmp_path, monkeypatch):
    run(tmp_path, "fwe", "icl", OURS, 4)
    monkeypatch.setattr(module, "SCORING", module.SCORING + 1)
    assert run(tmp_path, "fwe", "icl", OURS, 2) == ([0, 1], [2])
