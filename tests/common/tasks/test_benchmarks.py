import json
import re

import pytest

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.benchmarks import load_rows
from common.tasks.longbench import LongBench
from common.tasks.overlap import best_f1
from common.tasks.prompts import Prompts
from common.tasks.recall_qa import RecallQa, contains, split_cue
from common.tasks.task import Request

BYTES = Prompts(Tokenizer("bytes"), chat=False)


def prompt(task, length):
    return bytes(BYTES.of(task.example(task.test_split, 0, length)))


def saved(folder, task, split, rows):
    file = folder / task / f"{split}.jsonl"
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def test_recall_qa_keeps_the_answer_in_the_middle_and_the_cue_whole(tmp_path):
    text = "a" * 500 + "Bergman" + "b" * 500 + ".\n\ndirector:"
    saved(tmp_path, "swde", "validation", [{"text": f" {text}\n", "value": " bergman "}])
    task = RecallQa("swde", BYTES, Request(data_dir=str(tmp_path)))
    assert prompt(task, 150).decode() == "a" * 50 + "Bergman" + "b" * 43 + "\n\ndirector:"
    assert prompt(task, None).decode() == prompt(task, 2000).decode() == text
    short, long = (task.example(task.test_split, 0, length) for length in (150, 2000))
    assert (short.facts()["cut"], long.facts()["cut"]) == (True, False)
    assert task.score(short, " Ingmar BERGMAN") == {"contains": 1}
    assert task.score(short, "?\nBergman") == contains("", "anything") == {"contains": 0}
    assert split_cue("It rained. Then it stopped. It was") == (
        "It rained. Then it stopped.",
        " It was",
    )


def test_longbench_cuts_the_middle_and_leaves_braces_alone(tmp_path):
    row = {"context": "{{question}}" + "x" * 999, "input": "Who?", "answers": ["Ann"]}
    saved(tmp_path, "hotpotqa", "test", [row])
    task = LongBench("hotpotqa", BYTES, Request(data_dir=str(tmp_path)))
    whole, cut = prompt(task, 9999), prompt(task, 401)
    assert re.search(r"\{\{question\}\}x+\n.*Question: Who\?\nAnswer:$", whole.decode(), re.S)
    assert cut == whole[:200] + whole[-200:]
    cuts = [task.example(task.test_split, 0, length).facts()["cut"] for length in (9999, 401)]
    assert (task.max_new_tokens, cuts) == (32, [False, True])


@pytest.mark.parametrize("task", LongBench.names)
def test_longbench_rows_that_hold_the_instructions_give_the_same_prompt(task, tmp_path):
    row = {"context": "Mara built the mill.", "question": "Who?", "answers": ["Mara"]}
    saved(tmp_path, task, "test", [row | {"answer_prefix": None}])
    raw = LongBench(task, BYTES, Request(data_dir=str(tmp_path)))
    context, question = prompt(raw, 9999).decode().removesuffix("Answer:").split("Question: ")
    filled = {"context": context, "question": f"Question: {question}", "answer_prefix": "Answer:"}
    saved(tmp_path, task, "test", [row | filled])
    hubs = LongBench(task, BYTES, Request(data_dir=str(tmp_path)))
    ours, expected = (each.example(raw.test_split, 0, 9999) for each in (hubs, raw))
    assert (prompt(hubs, 9999), ours.facts()) == (prompt(raw, 9999), expected.facts())
    assert ours.body.startswith("Mara built")


PAGE = "a" * 500 + "Bergman" + "b" * 500
SWDE = f"{PAGE}. \n\nSummary of information above...\nyear: 1957\ndirector:"


@pytest.mark.parametrize(
    ("task", "row", "cue"),
    [
        ("swde", {"text": SWDE, "key": "director"}, ". Director:"),
        ("swde", {"text": SWDE}, ". Director:"),
        ("fda", {"text": f"{PAGE}.\n Reg. no:", "key": "reg. no"}, ". Reg. no:"),
        (
            "squad_completion",
            {"text": f"{PAGE} Dr. Borg is by", "context": PAGE},
            " Dr. Borg is by",
        ),
    ],
)
def test_recall_qa_has_one_cue_at_every_length(task, row, cue, tmp_path):
    saved(tmp_path, task, "validation", [row | {"value": "Bergman"}])
    rows = RecallQa(task, BYTES, Request(lengths=[150, 2000], data_dir=str(tmp_path)))
    short, long, whole = (prompt(rows, n).decode() for n in (150, 2000, None))
    assert (short, long) == ("a" * 50 + "Bergman" + "b" * 43 + cue, PAGE + cue)
    assert whole == row["text"]  # lm_eval's


def test_f1():
    assert best_f1(["no", "The cat, the hat"], "a CAT sat")["f1"] == pytest.approx(0.5)
    assert best_f1(["b b c"], "b")["f1"] == pytest.approx(0.5)
    assert best_f1(["the"], "")["f1"] == 0


def test_rows_as_people_save_them(tmp_path):
    rows = [{"goal": f"café {i}", "sol1": "a", "sol2": "b", "label": i} for i in (0, 1)]
    file = saved(tmp_path, "piqa", "validation", rows)
    clean = load_rows("piqa", str(tmp_path))
    lines = [json.dumps({k.title(): str(v) for k, v in row.items()} | {"id": 7}) for row in rows]
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_bytes("\r\n\r\n".join(lines).encode(encoding))
        assert load_rows("piqa", str(tmp_path)) == clean
    assert clean.rows == rows and "stand_in" not in clean.settings
    assert load_rows("boolq", str(tmp_path), "missing").settings["stand_in"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "validation.jsonl does not exist"),
        ([], "has no rows"),
        ([{"passage": "a", "label": 0}], "line 1 has no column `question`"),
        ([{"passage": "a", "question": None, "label": 0}], "`question` is not text"),
        ([{"passage": "a", "question": "b", "label": -1}], "`label` is not one of 0, 1"),
    ],
)
def test_a_bad_file_is_named(tmp_path, rows, message):
    if rows is not None:
        saved(tmp_path, "boolq", "validation", rows)
    with pytest.raises(UserError, match=message):
        load_rows("boolq", str(tmp_path))
