"""Questions that must be declined, and documents that many questions share."""

import json
import random
import re
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
from torchmetrics.functional.text import squad

from common.base.loss import IGNORED
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.evaluation import evaluate
from common.eval.method import Echo
from common.eval.ranks import Ranks
from common.eval.scoring import task_cells
from common.runs.results import Results
from common.tasks.declining import score_or_decline
from common.tasks.qa import Qa
from common.tasks.qa_pool import Pool
from common.tasks.qa_rows import QaRow
from common.tasks.task import Request, Split
from tests.common.eval.test_scoring import Swapping
from tests.common.tasks.test_qa import PROMPTS, TEXT, towns, write_rows
from tests.sources import source_of, table_of

TEST = Split("test")
NO_MODEL = SimpleNamespace(prompts=PROMPTS, describe=lambda _: {})


def articles(path, count=10, paragraphs=6):
    """A town's number tells its article. One number of wells is that of several towns."""
    rows = []
    for town in range(count * paragraphs):
        wells, about = 500 + town % 7, {"title": f"County {town // paragraphs}"}
        about["context"] = f"Town {town} has {wells} wells. Its mayor is No{town}x."
        rows.append(about | {"question": f"How many wells has town {town}?", "answers": wells})
        rows.append(about | {"question": f"Who leads town {town}?", "answers": f"No{town}x"})
    return str(write_rows(path, rows))


def towns_in(text):
    return [int(number) for number in re.findall(r"[Tt]own (\d+)", text)]


def is_absent(question, context):
    """By the way that `articles` makes its rows."""
    (asked,), there = towns_in(question), towns_in(context)
    has_answer = "wells" in question and any(town % 7 == asked % 7 for town in there)
    return not has_answer and all(town // 6 != asked // 6 for town in there)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return {"path": articles(tmp_path_factory.mktemp("articles") / "rows.jsonl")}


def examples_of(name, data, length, shared=1, count=24):
    task = Qa(name, PROMPTS, Request(data=data, questions_per_document=shared))
    return [task.example(TEST, index, length) for index in range(count)]


def test_the_scores_are_those_of_squad_v2():
    generator = random.Random(0)
    words = ["the", "Unknown", "unknown.", "cause", "x", "U.S."]
    for _ in range(500):
        said = " ".join(generator.choices(words, k=generator.randrange(3)))
        answers = [f"{generator.choice(words)} cause" for _ in range(generator.randrange(3))]
        if said.split() and set(said.split()) == {"the"}:
            continue  # which we take for an answer, as in "Who? The The."
        theirs = "" if re.fullmatch(r"(the )?unknown\.?( the)?", said.lower()) else said
        asked = {"id": "0", "answers": {"text": answers or [""]}}
        percents = squad({"id": "0", "prediction_text": theirs}, asked)
        expected = {metric: float(percent) / 100 for metric, percent in percents.items()}
        assert score_or_decline(answers, said) == pytest.approx(expected)
    assert score_or_decline(["unknown"], "Unknown.") == {"exact_match": 1, "f1": 1}


def test_only_a_marked_row_is_unanswerable_and_training_skips_it(tmp_path, capsys):
    qas = [
        {"question": "Who left?", "answers": [{"text": "Marsh"}], "is_impossible": False},
        {"question": "Who came?", "answers": [], "is_impossible": True},
        {"question": "Who stayed?", "answers": {"text": [], "answer_start": []}},
        {"question": "Who knows?", "answers": []},
    ]
    nested = {"data": [{"title": "Ships", "paragraphs": [{"context": TEXT, "qas": qas}]}]}
    (tmp_path / "v2.json").write_text(json.dumps(nested))
    (tmp_path / "v2.csv").write_text(
        "Title,Context,Question,Answer,Is Impossible\n"
        + "".join(
            f'Ships,"{TEXT.replace(chr(34), 2 * chr(34))}",{cells}\n'
            for cells in (
                "Who left?,Marsh,FALSE",
                "Who came?,,TRUE",
                "Who stayed?,{'text': []},",
                "Who knows?,,",
            )
        )
    )
    for table in map(table_of, tmp_path.iterdir()):
        assert [row.answers for row in table.usable(needs_spans=False)] == [("Marsh",), (), ()]
        assert len(table.usable(needs_spans=True)) == 1 and table.titles == {TEXT: "ships"}
        assert "2 with a question that is marked as unanswerable" in capsys.readouterr().err


def test_both_kinds_of_question_are_scored_together_and_apart(tmp_path):
    said = {"A?": "1907", "B?": " Unknown.\nQuestion:", "C?": "unknown", "D?": "", "E?": "Marsh"}
    answers = {"A?": ["1907"], "B?": ["an unknown year"]}
    rows = [{"context": TEXT, "question": q, "answers": {"text": answers.get(q, [])}} for q in said]
    request = Request(data={"path": str(write_rows(tmp_path / "rows.jsonl", rows))})
    method = Echo(NO_MODEL, "echo")
    method.answer = lambda examples, _: [{"echo": said[e.asked[-2:]]} for e in examples]
    for _ in range(2):  # the second time from the stored samples
        evaluate(task_cells(Qa, method, request), Results(tmp_path), Ranks("cpu"))
        stored = Results(tmp_path).rows()
        assert {row["metric"]: (row["value"], row["n"]) for row in stored} == {
            "exact_match": (3 / 5, 5),
            "f1": (3 / 5, 5),
            "declined": (2 / 3, 3),
            "wrongly_declined": (1 / 2, 2),
            "answerable_exact_match": (1 / 2, 2),
            "answerable_f1": (1 / 2, 2),
        }
        method.answer = None
    assert "declined_scores" in stored[0]["settings"]  # or B's earlier F1 of 2/3 would be reused


def test_ordinary_rows_have_the_settings_of_their_stored_scores(data):
    task = Qa("qa_document", PROMPTS, Request(data=data | {"absent_share": 0.5}))
    assert task.settings.keys() == {"data", "seed", "prefixes"}
    assert all(task.example(TEST, index, 300).question.answers for index in range(20))


@pytest.mark.parametrize(
    ("context", "answer", "is_there"),
    [
        ("A Paris-based firm.", "paris", True),
        ("It hangs in Louvre's hall.", "the Louvre", True),
        ("The US has 1000 of them.", "1,000", True),
        ("The US has 1000 of them.", "U.S.", True),
        ("他住在北京。", "北京", True),
        ("A comparison of 1907.", "Paris", False),
        ("A comparison of 1907.", "190", False),
    ],
)
def test_an_answer_is_found_however_it_is_spelled(context, answer, is_there):
    row = QaRow("Another text.", "Which?", ("none of these", answer))
    assert Pool([row], 1, {}).may_answer(context, row) == is_there


@pytest.mark.parametrize("shared", [1, 5])
def test_a_document_of_other_articles_never_holds_the_answer(shared, data):
    absent = examples_of("qa_absent", data, 400, shared)
    assert [e.asked for e in absent] == [e.asked for e in examples_of("qa_paragraph", data, None)]
    for example in absent:
        assert not example.question.answers and is_absent(example.asked, example.context)
        assert 400 - 70 < PROMPTS.count(example) + Qa.max_new_tokens <= 400
    assert len({example.context for example in absent}) == -(-24 // shared)


def test_a_question_that_every_context_answers_is_never_absent(tmp_path):
    path = towns(tmp_path / "towns.jsonl")
    with pytest.raises(UserError, match="qa_absent has no context"):
        examples_of("qa_absent", {"path": path}, 400)
    with pytest.raises(UserError, match="absent_share needs a question"):
        source_of("qa", context=300, path=path, absent_share=0.5).prepare(Tokenizer("bytes"), 1)


@pytest.mark.parametrize("task", ["qa_paragraph", "qa_document"])
def test_training_declines_its_share_and_sees_no_held_out_text(task, data):
    keys = data | {"context": 400, "tasks": [task], "questions": 2, "validation_share": 0.2}
    tokenizer = Tokenizer("bytes")
    plain, source = (source_of("qa", in_context=False, absent_share=x, **keys) for x in (0, 0.3))
    assert plain.prepare(tokenizer, 1) != source.prepare(tokenizer, 1)
    held = set(towns_in(" ".join(source.open_task(task).held_out_texts())))
    declined = []
    for index in range(200):
        sample = source.train_sample(0, index)
        context, text = (tokenizer.decode(x.tolist()) for x in (sample.context, sample.input_ids))
        assert len(held) == 12 and held.isdisjoint(towns_in(context + text))
        for question, answer in re.findall(r"Question: (.*?) Answer: (unknown|\d+|No\d+x)", text):
            declined.append(answer == "unknown")
            assert is_absent(question, context) if declined[-1] else answer in context
        targets = tokenizer.decode(sample.targets[sample.targets != IGNORED].tolist())
        assert targets.count(" unknown") == sum(declined[-2:])
    assert len(declined) == 400 and 0.24 < sum(declined) / 400 < 0.36


@pytest.mark.parametrize(("length", "sizes"), [(1000, {6}), (220, {2, 3, 4})])
def test_questions_share_a_document_as_far_as_their_paragraphs_fit(length, sizes, data):
    task = Qa("qa_document", PROMPTS, Request(data=data, questions_per_document=6))
    examples = [task.example(TEST, index, length) for index in reversed(range(24))][::-1]
    assert examples == examples_of("qa_document", data, length, 6)
    alone = examples_of("qa_paragraph", data, None)
    for example, own in zip(examples, alone, strict=True):
        parts = example.context.split("\n\n")
        assert example.questions == own.questions and len(parts) == len(set(parts))
        assert parts[int(example.depth * len(parts))] == own.context
        assert length - 60 < PROMPTS.count(example) + task.max_new_tokens <= length
    runs = [len(list(run)) for _, run in groupby(examples, lambda example: example.context)]
    assert set(runs[:-1]) <= sizes
    assert task.settings["questions_per_document"] == 6


@pytest.mark.parametrize("shared", [1, 6])
def test_swapped_gets_a_document_without_the_paragraph_however_common_the_answer(shared, tmp_path):
    rows = [
        {"context": f"Town {n} has two wells.", "question": f"In town {n}?", "answers": "two"}
        for n in range(70)
    ]
    data = {"path": str(write_rows(tmp_path / "rows.jsonl", rows))}
    method = Swapping(NO_MODEL, "swapped")
    request = Request(tasks=["qa_document"], lengths=[900], samples=14, data=data)
    (cell,) = task_cells(Qa, method, replace(request, questions_per_document=shared))
    for (sample,) in cell.score(list(range(14))):
        there = towns_in(sample["prediction"])
        assert len(there) > 30 and towns_in(sample["question"])[0] not in there


def test_an_unanswerable_question_gets_no_other_paragraph_of_its_article(data, tmp_path):
    with open(data["path"]) as file:  # noqa: PTH123
        rows = list(map(json.loads, file))
    rows = [row | {"answers": {"text": []}} if "Who" in row["question"] else row for row in rows]
    marked = {"path": str(write_rows(tmp_path / "v2.jsonl", rows))}
    examples = [e for e in examples_of("qa_document", marked, 600, 4) if not e.question.answers]
    assert len(examples) > 5
    for example in examples:
        (asked,) = towns_in(example.asked)
        assert [t for t in towns_in(example.context) if t // 6 == asked // 6] == [asked]


@pytest.mark.parametrize("shared", [1, 3])
def test_a_second_text_follows_the_same_document_and_lacks_the_answer(shared, data):
    pairs = (examples_of(name, data, 400, shared) for name in ("qa_document", "qa_followed"))
    for alone, followed in zip(*pairs, strict=True):
        first, second = followed.texts
        assert (first, followed.questions) == (alone.context, alone.questions)
        assert followed.context == f"{first}\n\n{second}" and 350 < len(second) <= 400
        assert alone.question.answers[0] not in second
        assert set(towns_in(first)).isdisjoint(towns_in(second))


def test_only_a_document_can_be_shared(data):
    with pytest.raises(UserError, match=r"Leave out eval\.questions_per_document"):
        examples_of("qa_paragraph", data, None, shared=2)


def test_joined_contexts_take_every_row_in_turn_and_answer_no_absent_question(data):
    keys = data | {"contexts": [1, 5], "absent_share": 0.3, "validation_share": 0.05}
    task = Qa.open(
        "qa_paragraph", PROMPTS, Request(data=keys, questions_per_example=16, for_training=True)
    )
    examples = [task.example(Split("train"), index, None) for index in range(18)]
    towns = [towns_in(example.context) for example in examples]
    assert [len(each) for each in towns] == [1, 5] * 9
    assert len({town for each in towns for town in each}) == 54
    asked = [(q, example.context) for example in examples for q in example.questions]
    assert 5 < sum(not question.answers for question, _ in asked) < len(asked) / 2
    for question, context in asked:
        assert (
            question.answers[0] in context
            if question.answers
            else is_absent(question.text, context)
        )
