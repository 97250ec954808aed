"""Questions and quotations from a user's files."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torchmetrics.functional.text import squad

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks import qa_rows
from common.tasks.answers import occurrences
from common.tasks.overlap import best_f1, exact_match, squads_words
from common.tasks.prompts import Prompts
from common.tasks.qa import Qa
from common.tasks.qa_rows import QaRow
from common.tasks.quotes import Quotes
from common.tasks.sentences import sentence_spans
from common.tasks.task import Request, Split
from tests.sources import table_of

PROMPTS = Prompts(Tokenizer("bytes"), chat=False)
TEXT = 'Dr. Zoë Marsh left in 1907. Her ship, the "Heron", sank in 1907 off Cádiz.'
ROWS = [
    QaRow(TEXT, "Who left?", ("Zoë Marsh", "Marsh")),
    QaRow(TEXT, "When did her ship sink off Cádiz?", ("1907",)),
]


def read(path, **columns):
    return table_of(path, **columns).usable(needs_spans=True)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def towns(path, count=12):
    rows = [
        QaRow(f"Town {n} has {n + 50} wells. Its mayor is No{n}x.", *asked)._asdict()
        for n in range(count)
        for asked in (("How many wells?", [str(n + 50)]), ("Who is the mayor?", [f"No{n}x"]))
    ]
    return str(write_rows(path, rows))


def test_every_format_gives_the_same_rows(tmp_path, monkeypatch):
    plain = [row._asdict() for row in ROWS]
    as_on_hub = [row | {"answers": {"text": list(row["answers"])}} for row in plain]
    write_rows(tmp_path / "rows.jsonl", plain)
    pq.write_table(pa.Table.from_pylist(as_on_hub), tmp_path / "rows.parquet")
    qas = [{"question": r.question, "answers": [{"text": a} for a in r.answers]} for r in ROWS]
    nested = {"version": "1.1", "data": [{"paragraphs": [{"context": TEXT, "qas": qas}]}]}
    (tmp_path / "nested.json").write_text(json.dumps(nested, indent=1))
    for name, spelled in (("json", json.dumps), ("python", str)):
        with (tmp_path / f"{name}.csv").open("w", encoding="utf-8-sig", newline="") as file:
            lines = [(TEXT, ROWS[0].question, spelled(list(ROWS[0].answers)))]
            lines += [(TEXT, ROWS[1].question, 1907)]
            csv.writer(file).writerows([("Context", "Question", "Answer"), *lines])
    for path in tmp_path.iterdir():
        assert read(path) == ROWS, path.name
    monkeypatch.setattr(qa_rows, "load_split", lambda *_: as_on_hub)
    assert read("someone/questions") == ROWS


def test_rows_that_cannot_be_answered_are_counted(tmp_path, capsys):
    answers = (["Marsh"], [], None, ["Smith"], ["Smith", 'the "HERON"'])
    rows = [{"context": TEXT, "question": "Who?", "answers": each} for each in answers]
    kept = read(write_rows(tmp_path / "rows.jsonl", rows))
    assert [row.answers for row in kept] == [("Marsh",), ('the "HERON"', "Smith")]
    said = capsys.readouterr().err
    assert "2 with no answer" in said and "1 with an answer that is not in the context" in said
    with pytest.raises(UserError, match="no usable rows; 2 with no answer"):
        read(write_rows(tmp_path / "rows.jsonl", rows[1:3]))


def test_an_answer_is_found_across_other_white_space():
    assert occurrences("Zoë Marsh", "Dr. Zoë\xa0Marsh left.") == [(4, 13)]


def test_a_missing_column_is_named_with_its_key(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"body": TEXT, "question": "Who?", "answers": "Zoë"}])
    with pytest.raises(UserError, match="no single column `context`; it has body"):
        read(path)
    assert read(path, context="body") == [QaRow(TEXT, "Who?", ("Zoë",))]


def test_the_metrics_are_squads():
    generator = random.Random(0)
    words = ["The", "a", "an", "ann", "U.S.", "(b)", "B", "é", "-", "1,000", "it's", "\t"]
    for _ in range(500):
        said, *answers = (" ".join(generator.choices(words, k=3)) + " x" for _ in range(3))
        asked = {"id": "0", "answers": {"text": answers}}
        percents = squad({"id": "0", "prediction_text": said}, asked)
        theirs = {metric: float(percent) / 100 for metric, percent in percents.items()}
        assert exact_match(answers, said) | best_f1(answers, said) == pytest.approx(theirs)
        assert best_f1(answers, said, squads_words)["f1"] == pytest.approx(theirs["f1"])


def test_the_sentence_is_the_one_that_the_question_is_about(tmp_path):
    assert [TEXT[a:b] for a, b in sentence_spans(TEXT)] == [TEXT[:27], TEXT[28:]]
    path = write_rows(tmp_path / "rows.jsonl", [row._asdict() for row in ROWS])
    task = Qa("qa_sentence", PROMPTS, Request(data={"path": str(path)}))
    examples = [task.example(Split("test"), index, None) for index in range(task.count)]
    by_answer = {example.question.answers[0]: example for example in examples}
    assert {a: e.context for a, e in by_answer.items()} == {
        "Zoë Marsh": TEXT[:27],
        "1907": TEXT[28:],
    }
    assert task.score(by_answer["Zoë Marsh"], " marsh.\nQuestion:") == {"exact_match": 1, "f1": 1}


def test_a_document_fills_its_length_and_training_never_sees_a_held_out_context(tmp_path):
    data = {"path": towns(tmp_path / "towns.jsonl"), "validation_share": 0.25}
    task = Qa("qa_document", PROMPTS, Request(data=data, questions_per_example=2))
    seen = {}
    for split in ("train", "test"):
        examples = [task.example(Split(split), index, 300) for index in range(9)]
        seen[split] = {part for example in examples for part in example.context.split("\n\n")}
        for example in examples:
            assert 300 - 50 < PROMPTS.count(example) + task.max_new_tokens <= 300
            assert len(example.questions) == 2
            assert example.context.count(f" {example.question.answers[0]} wells") == 1
    assert (len(seen["train"]), len(seen["test"])) == (9, 3) and not seen["train"] & seen["test"]


def test_a_quotation_goes_on_as_its_passage_does(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text(" ".join(f"On day {n} we walked {n + 100} miles north." for n in range(40)))
    task = Quotes("quotes", PROMPTS, Request(data={"path": str(path), "validation_share": 0.2}))
    for split, days in (("train", range(32)), ("test", range(32, 40))):
        for example in (task.example(Split(split), index, 256) for index in range(10)):
            question = example.question
            assert f"{question.prefix} {question.answers[0]}" in example.context
            assert int(question.prefix.split()[2]) in days
            assert PROMPTS.count(example) + task.max_new_tokens <= 256
            assert task.score(example, f"{question.answers[0]} On day")["exact_match"] == 1
            assert task.score(example, "7 miles north.")["exact_match"] == 0
