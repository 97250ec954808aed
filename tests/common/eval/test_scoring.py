"""What each method is given: contexts, prompts, batches and start tokens."""

import json

import pytest
import torch

from common.errors import UserError
from common.eval import decoding, scoring
from common.eval.harness import commonsense
from common.eval.language_model import LanguageModel
from common.eval.method import OVERFLOWED, Echo
from common.eval.scoring import gives_away, task_cells
from common.tasks.example import Example, Question
from common.tasks.qa import Qa
from common.tasks.task import Request
from mone.methods import FromMemory
from mone.model.reader import Reader
from tests.small_models import save_model, small_tokenizer


class Swapping(Echo):
    swaps = True

    def answer_swapped(self, examples, others, max_new_tokens):
        return ({self.name: other} for other in others)


def save_rows(path, contexts):
    rows = [
        {"context": f"Shed {n} holds rakes.", "question": f"{i}: in shed {n}?", "answers": "rakes"}
        for i, n in enumerate(contexts)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return {"path": str(path)}


def test_swapped_gets_another_context_whatever_the_number_of_examples(reader, tmp_path):
    data, found = save_rows(tmp_path / "rows.jsonl", [0] * 7 + [1, 2]), []
    for samples in (1, 3, 9):
        (cell,) = task_cells(Qa, Swapping(reader, "swapped"), Request(samples=samples, data=data))
        found.append([sample for (sample,) in cell.score(list(range(cell.count)))])
    assert [found[2][:1], found[2][:3]] == found[:2] and len(found[2]) == 9
    assert all(s["question"][-2] != s["prediction"].split()[1] for s in found[2])


@pytest.mark.parametrize(("contexts", "task"), [([0] * 4, "qa_paragraph"), ([0, 1], "qa_document")])
def test_swapped_is_refused_if_every_context_holds_the_answer(contexts, task, reader, tmp_path):
    request = Request(
        tasks=[task], controls=True, data=save_rows(tmp_path / "rows.jsonl", contexts)
    )
    with pytest.raises(UserError, match="no other context"):
        task_cells(Qa, FromMemory(reader, "mone"), request)


def test_a_context_may_hold_the_same_answer_by_chance():
    example = Example("It rains.\n\nShed 1 holds rakes.", (Question("Shed 1?", "", ("rakes",)),))
    assert not gives_away("It rains.\n\nShed 2 holds rakes.", example)
    assert gives_away("Shed 1 holds rakes.\n\nIt snows.", example)


@pytest.mark.parametrize("size", [1, 3])
def test_the_controls_write_each_context_once(size, reader, qa_file, monkeypatch, short_answers):
    written, write = [], Reader.write_many
    monkeypatch.setattr(Reader, "write_many", lambda *a: written.extend(a[1]) or write(*a))
    request = Request(controls=True, data={"path": str(qa_file)})
    (cell,) = task_cells(Qa, FromMemory(reader, "mone"), request)
    for first in range(0, 4, size):
        cell.score(list(range(4))[first : first + size])
    assert len(written) == len(set(written)) == 4


def test_an_overflowed_memory_is_counted_and_scores_nothing(reader, tmp_path, monkeypatch):
    row = {"context": "It overflowed.", "question": "What happened?", "answers": "overflowed"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    method = Echo(reader, "echo")
    monkeypatch.setattr(method, "answer", lambda *_: [{"echo": OVERFLOWED}])
    (cell,) = task_cells(Qa, method, Request(data={"path": str(tmp_path / "a.jsonl")}))
    ((sample,),) = cell.score([0])
    assert sample["overflowed"] and not any(sample["scores"].values())


def test_one_long_prompt_pads_no_short_ones(reader):
    prompts = [[1] * 5] * 8 + [[1] * 8000] + [[1] * 6] * 7
    batches = decoding.batches_of(reader.model.backbone, prompts)
    assert sorted(row for rows in batches for row in rows) == list(range(16))
    assert len(batches) == 2 and len(batches[0]) <= 2 and 8 in batches[0]


@pytest.mark.parametrize(("batch_size", "expected"), [(None, [1, 1, 1, 1]), (4, [4])])
def test_long_examples_are_batched_by_their_tokens(
    batch_size, expected, reader, qa_file, monkeypatch
):
    method, sizes = Echo(reader, "echo"), []
    monkeypatch.setattr(scoring, "MOST_TOKENS", 20)
    monkeypatch.setattr(
        method, "answer", lambda e, _: sizes.append(len(e)) or [{"echo": ""}] * len(e)
    )
    (cell,) = task_cells(Qa, method, Request(batch_size=batch_size, data={"path": str(qa_file)}))
    cell.score([0, 1, 2, 3])
    assert sizes == expected


@pytest.mark.parametrize("task", ["wikitext", "lambada_openai", "piqa"])
def test_the_harness_gives_one_start_token(task, tmp_path):
    save_model(tmp_path, small_tokenizer("byte_level", True))
    model, inputs = LanguageModel.from_hub(str(tmp_path), torch.device("cpu"), False), []
    model.model.register_forward_pre_hook(lambda _, given: inputs.extend(given[0].tolist()))
    (cell,) = commonsense(model, Request(tasks=[task], samples=1, stand_ins="always"))
    cell.score([0])
    assert inputs and all(row[0] == 1 and row.count(1) == 1 for row in inputs)


def test_a_cpu_pads_little(reader):
    prompts = [[1] * length for length in (900, 100, 890, 110, 120, 880)]
    assert decoding.batches_of(reader.model.backbone, prompts) == [[0, 2, 4, 5], [1, 3]]


def test_a_context_is_written_once_for_all_its_questions(
    mone_command, mone_run, tmp_path, monkeypatch
):
    rows = [
        {"context": f"The number is {n}.", "question": question, "answers": str(n)}
        for n in range(6)
        for question in ("Which?", "What?")
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    written, write = [], Reader.write_many
    monkeypatch.setattr(Reader, "write_many", lambda r, t: written.extend(t) or write(r, t))
    keys = (f"data.path={tmp_path / 'a.jsonl'}", "eval.batch_size=2", f"out={tmp_path / 'out'}")
    assert "n=12" in mone_command("eval", f"run={mone_run}", "eval=qa", *keys).out
    assert sorted(written) == sorted({row["context"] for row in rows})
