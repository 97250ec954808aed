"""The same rows, sentences and scores in any script, and in the layouts of public datasets."""

import csv
import io
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks import qa, qa_rows
from common.tasks.answers import occurrences
from common.tasks.language import Language
from common.tasks.overlap import best_f1, exact_match, words_of
from common.tasks.prompts import Prompts
from common.tasks.qa import Qa
from common.tasks.qa_documents import MOST_MISSES
from common.tasks.qa_rows import Columns, QaRow
from common.tasks.questions import read_questions
from common.tasks.quotes import Quotes
from common.tasks.sentences import sentence_spans
from common.tasks.task import Request, Split
from tests.sources import table_of

PROMPTS = Prompts(Tokenizer("bytes"), chat=False)
# What joins the sentences; a sentence with a name, and one with a number; the name; a full stop.
SCRIPTS = {
    "english": (" ", "Mr. Lee lives in North Bay.", "He has 12 goats!", "North Bay", "."),
    "russian": (" ", "А. Чехов жил в г. ялте у Чёрного моря.", "Там 12 коз.", "Чёрного моря", "»."),
    "chinese": ("", "老周说：“我住在青石桥。”", "他有12只羊！", "青石桥", "。"),
    "japanese": ("", "田中さんはニューヨークにいます。", "ヤギは12頭です。", "ニューヨーク", "。"),
    "korean": (" ", "민수는 서울에 산다.", "염소가 12마리 있다.", "서울", "."),
    "hindi": (" ", "राम नई दिल्ली में रहता है।", "उसके पास 12 बकरियाँ हैं।", "नई दिल्ली", "।"),
    "arabic": (" ", "هل يسكن علي بالقاهرة؟", "عنده 12 عنزة.", "القاهرة", "،"),
    "thai": (" ", "สมชายอยู่ที่เชียงใหม่", "เขามีแพะ12ตัว", "เชียงใหม่", ""),
}


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows, separator=","):
    out = io.StringIO()
    lines = [(c, q, "TRUE" if a is True else a) for c, q, a in rows]
    csv.writer(out, delimiter=separator).writerows([("Context", "Question", "Answer"), *lines])
    return out.getvalue()


def layouts(text, asked):
    """Return files by name. `asked` maps questions to a text, a number or a truth."""
    pairs = asked.items()
    flat = [(text, question, answer) for question, answer in pairs]
    spans = [{"question": q, "answers": [{"text": a, "answer_start": 0}]} for q, a in pairs]
    listed = [{"question": q, "answers": [a]} for q, a in pairs]
    title, _, body = text.partition("\n")

    def each(context, answer, question="question"):
        return as_lines(context | {question: q} | answer(a) for q, a in pairs)

    def bare(answer):
        return {"answer": answer}

    return {
        "squad.json": json.dumps({"data": [{"paragraphs": [{"context": text, "qas": spans}]}]}),
        "hub.jsonl": each({"context": text}, lambda a: {"answers": {"text": [a]}}),
        "mrqa.jsonl": as_lines([{"header": {"split": "dev"}}, {"context": text, "qas": listed}]),
        "boolq.jsonl": each({"passage": text}, bare),
        "longbench.jsonl": each({"context": text}, lambda a: {"answers": [a]}, "input"),
        "drop.jsonl": each({"passage": text}, lambda a: {"answers_spans": {"spans": [a]}}),
        "trivia.jsonl": each({"context": text}, lambda a: bare({"aliases": [a], "value": a})),
        "hotpot.jsonl": each({"context": [[title, [body]]]}, bare),
        "hotpot-hub.jsonl": each({"context": {"title": [title], "sentences": [[body]]}}, bare),
        "musique.jsonl": each({"paragraphs": [{"title": title, "paragraph_text": body}]}, bare),
        "commas.csv": as_csv(flat),
        "semicolons.csv": "Quiz;;\n\n" + as_csv(flat, ";"),
        "tabs.tsv": as_csv(flat, "\t"),
    }


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_and_layout_gives_the_same_rows_sentences_and_scores(tmp_path, script):
    space, first, second, name, stop = SCRIPTS[script]
    text = f"Title\n{first}{space}{second}"
    # The third question has the words of its sentence, as its answer stands nowhere.
    asked = {"Where?": name, "How many?": 12, second: True}
    sentences = {name: f"Title\n{first}", "12": second, "yes": second}
    rows = [QaRow(text, q, (a,)) for q, a in zip(asked, sentences, strict=True)]
    for file, content in layouts(text, asked).items():
        (path := tmp_path / file).write_text(content, "utf-8")
        table = table_of(path)
        assert (table.answered, table.with_spans) == (rows, rows[:2]), file
        assert read_questions(str(path)) == list(asked), file

    task = Qa("qa_sentence", PROMPTS, Request(data={"path": str(path)}))
    examples = [task.example(Split("test"), index, None) for index in range(task.count)]
    assert {each.question.answers[0]: each.context for each in examples} == sentences
    for example in examples:
        (answer,) = example.question.answers
        for said in (answer + stop, f"“{unicodedata.normalize('NFD', answer.upper())}”"):
            assert task.score(example, said) == {"exact_match": 1, "f1": 1}
        assert task.score(example, "no" + stop) == {"exact_match": 0, "f1": 0}


@pytest.mark.parametrize("script", SCRIPTS)
def test_quotations_need_no_spaces(tmp_path, script):
    space, first, second, *_ = SCRIPTS[script]
    (tmp_path / "a.txt").write_text(first + space + second, "utf-8")
    task = Quotes("quotes", PROMPTS, Request(data={"path": str(tmp_path)}))
    assert task.held_out == [first, second]
    for example in (task.example(Split("test"), index, 400) for index in range(4)):
        question = example.question
        assert question.prefix and question.prefix + question.target in example.context
        assert task.score(example, f"{question.target} 然后 more")["exact_match"] == 1


def test_a_character_is_a_word_where_there_are_no_spaces():
    assert best_f1(["白鹭湾码头"], "白鹭湾码")["f1"] == pytest.approx(8 / 9)
    assert words_of("The 2008年，Beijing。") == ["2008", "年", "beijing"]
    assert exact_match(["A"], "")["exact_match"] == 0 < best_f1(["A"], "a.")["f1"]


@pytest.mark.parametrize(
    ("context", "typed", "answers", "is_span"),
    [
        ("The north gate.", '"no"', ("no",), False),
        ("The north gate? No.", "false", ("no",), True),
        ("Agent 007 left.", "7", ("7",), False),
        ("It is 3.50 or 1,300.", '["3", "50", "300"]', ("3", "50", "300"), False),
        ("It costs 3.50 euros.", "3.50", ("3.50",), True),
        ("Version 2.10 followed 2.1.", "2.10", ("2.10",), True),
        ("Version 2.0 came.", "2.0", ("2.0",), True),
        ("It has 7 legs.", "7.0", ("7",), True),
        ("It lies in [0, 1].", '"[0, 1]"', ("[0, 1]",), True),
        ("It is a probability.", '"[0, 1]"', ("[0, 1]",), False),
        ("Cafe\u0301 Roma.", '["Cafe", "Café"]', ("Café", "Cafe"), True),
        ("At Zoë’s, 1914–18.", '"Zoë\'s, 1914-18"', ("Zoë's, 1914-18",), True),
        ("", '"Tom"', None, False),
        ("A banana farm.", "NaN", None, False),
    ],
)
def test_an_answer_stays_as_typed_and_is_no_part_of_a_word(
    tmp_path, context, typed, answers, is_span
):
    row = f'{{"context": {json.dumps(context)}, "question": "Q?", "answers": {typed}}}'
    (path := tmp_path / "a.jsonl").write_text(row, "utf-8")
    table = table_of(path)
    assert [row.answers for row in table.answered] == [answers] * bool(answers)
    assert len(table.with_spans) == is_span


def test_typed_columns_give_the_answers_that_text_does(tmp_path):
    for values, expected in (([True, None], "yes"), ([7.0, float("nan")], "7"), ([7, None], "7")):
        table = pa.table({"context": ["7, yes."] * 2, "question": ["Q?"] * 2, "answer": values})
        pq.write_table(table, path := tmp_path / "a.parquet")
        task = Qa("qa_paragraph", PROMPTS, Request(data={"path": str(path)}))
        assert ([row.answers for row in task.held_out], task.skipped) == ([(expected,)], 1)


@pytest.mark.parametrize("role", Columns._fields)
def test_a_field_past_its_limit_is_refused(tmp_path, role):
    row = {"context": "By Tom.", "question": "Who?", "answers": "Tom"}
    limit = qa_rows.LONGEST[role]
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row | {role: "x" * (limit + 1)}))
    with pytest.raises(UserError, match=f"line 1 .* in its {role}; the limit is {limit:,}"):
        table_of(path)


def test_an_example_reads_only_the_contexts_that_it_uses(tmp_path):
    rows = [{"context": f"Box {n} is red.", "question": "Q?", "answer": "red"} for n in range(999)]
    (path := tmp_path / "a.jsonl").write_text(as_lines(rows))
    task = Qa("qa_document", PROMPTS, Request(data={"path": str(path)}))

    class Watched(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

        __iter__ = None

    pool = task._pool(False)
    pool.contexts = watched = Watched(pool.contexts)
    parts = task.example(Split("test"), 0, 200).context.split("\n\n")
    assert len(set(parts)) == len(parts) > 5
    assert watched.reads <= len(parts) + MOST_MISSES


def test_each_sentence_is_compared_with_the_question_once():
    text = "Tom " * 300 + "left. Tom went home. " * 300
    compared = []
    language = Language(plain_words=lambda text: compared.append(text) or words_of(text))
    span, sentence = qa._answer_and_sentence(QaRow(text, "Who went home?", ("Tom",)), language)
    assert span in occurrences("Tom", text) and sentence in sentence_spans(text)
    assert "went home" in text[slice(*sentence)] and sum(map(len, compared)) < len(text) + 20
