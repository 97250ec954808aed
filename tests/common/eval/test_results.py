"""No evaluation loses what an earlier one stored, and each row carries its caveats."""

import pytest

from common.eval.evaluation import Cell, Output, evaluate
from common.eval.ranks import Ranks
from common.runs.results import SCORING, Results, notes_of

OURS = {"identity": "a"}


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path)


def run(results, count, settings=OURS, stop_at=None, task="task", skipped=0, **facts):
    """Evaluate `count` examples, and return those that had to be scored."""
    scored = []

    def score(indices):
        if stop_at in indices:
            raise KeyboardInterrupt
        scored.extend(indices)
        return [[{"scores": {"match": float(index < 2)}} | facts] for index in indices]

    cell = Cell(task, [Output("icl")], settings, count, 1, score, skipped=skipped)
    evaluate([cell], results, Ranks("cpu"))
    return scored


def sizes(results):
    return [(row["n"], len(results.samples(row))) for row in results.rows()]


def test_a_quick_evaluation_prints_its_score_and_leaves_the_long_one(results, capsys):
    run(results, 8)
    before = results.path.read_bytes()
    capsys.readouterr()
    assert run(results, 2) == [] and "match 1.000" in capsys.readouterr().out
    assert results.path.read_bytes() == before and sizes(results) == [(8, 8)]
    assert run(results, 10) == [8, 9] and sizes(results) == [(10, 10)]


def test_a_quick_evaluation_leaves_the_samples_of_an_interrupted_one(results):
    with pytest.raises(KeyboardInterrupt):
        run(results, 8, stop_at=6)
    assert run(results, 2) == [] and sizes(results) == [(2, 2)]
    assert run(results, 8) == [6, 7] and sizes(results) == [(8, 8)]
    assert len(list((results.folder / "samples").iterdir())) == 1


def test_a_perplexity_over_more_sequences_stays_the_one_that_tables_take(results):
    for count in (4, 8, 2):
        run(results, count, OURS | {"sequences": count})
    assert sorted(sizes(results)) == [(2, 2), (4, 4), (8, 8)] and sizes(results)[-1] == (8, 8)


def test_a_row_without_an_identity_is_not_reused_and_stays_until_one_is_as_large(results):
    run(results, 4, {})
    assert run(results, 2) == [0, 1] and sizes(results) == [(4, 4), (2, 2)]
    run(results, 4)
    assert [row["settings"] for row in results.rows()] == [OURS | {"scoring": SCORING}]
    assert len(list((results.folder / "samples").iterdir())) == 2


def test_a_row_stores_its_counts_and_caveats(results, capsys):
    settings = OURS | {"not_ruler": {"wording": "bare"}}
    run(results, 2, settings, task="fwe", skipped=3, overflowed=True)
    (row,) = results.rows()
    assert (row["skipped"], row["overflowed"]) == (3, 2) and row["notes"] == notes_of(row)
    for note, words in zip(row["notes"], ("wording=bare", "3 rows", "2 examples"), strict=True):
        assert words in note
    assert "[2 of 2 overflowed]  [3 skipped]" in capsys.readouterr().out
