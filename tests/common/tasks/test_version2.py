"""Runs of data version 2 resume on the samples that they began with."""

import hashlib
import json
from contextlib import chdir

import pytest

from common.data.rules import DataRules
from common.data.tokenizer import Tokenizer
from common.tasks.prompts import Prompts
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.task import Request, Split
from tests.helpers import documents, write_jsonl
from tests.sources import source_of

QA = {"_target_": "qa", "tasks": ["qa_sentence", "qa_document"], "path": "qa.jsonl"}
QUOTES = {"_target_": "quotes", "path": "qa.jsonl", "column": "context"}
NEEDLES = {"_target_": "niah_fwe", "tasks": ["niah_single_2"], "chat": False}
PARTS = {
    "qa": QA | {"validation_share": 0.2},
    "leaky": QA | {"validation_path": "qa.jsonl"},
    "quotes": QUOTES | {"validation_share": 0.2},
    "needles": NEEDLES | {"haystack": "text"},
    "corpus": {"_target_": "local", "path": "text"},
}
SOURCES = PARTS | {"mix": {"_target_": "mix", "sources": PARTS}}
# What the last release of that version gave: the fingerprint's start, and a hash of 30 samples.
RELEASED = {
    "qa": ("e4e4b0d559d0", "b2df042c7477"),
    "leaky": ("b1de907f3042", "c1a8115f73ab"),
    "quotes": ("9f4612921a5c", "acfd0a214ff9"),
    "needles": ("92a89cf16f7c", "ee8a6a9350af"),
    "corpus": ("1cf351b2e3ff", "ea24614c0052"),
    "mix": ("5539918ea6a0", "a30c387956f1"),
}


def make_inputs(folder):
    """Files that version 3 reads differently."""
    answers = ['"no"', "3.50", "NaN", '"[0, 1]"', '"老周"', '"absent"'] * 3
    contexts = (f"The north {n} costs 3.50. 老周。住在 [0, 1] is a banana." for n in range(18))
    rows = (
        f'{{"context": {json.dumps(context)}, "question": "住在?", "answers": {answer}}}\n'
        for context, answer in zip(contexts, answers, strict=True)
    )
    (folder / "qa.jsonl").write_text("".join(rows), "utf-8")
    write_jsonl(folder / "text/train.jsonl", documents(20) * 2)
    write_jsonl(folder / "text/test.jsonl", documents(5, seed=1))
    (folder / "text/more.csv").write_text("id;text\n1;More words.\n")


def prepared(name, version):
    keys = SOURCES[name]
    source = source_of(keys["_target_"], version, context=700, validation_samples=2, **keys)
    fingerprint = source.prepare(Tokenizer("bytes"), 30)
    samples = [source.train_sample(0, index).input_ids.tolist() for index in range(30)]
    return fingerprint[:12], hashlib.sha256(repr(samples).encode()).hexdigest()[:12]


@pytest.mark.parametrize("kind", [Qa, Quotes])
def test_a_run_of_version_2_is_not_scored_on_what_it_trained_on(kind, tmp_path):
    rows = [{"context": f"Box {n} is red.", "question": "Q?", "answers": "red"} for n in range(6)]
    for name, some in (("a", rows[:4]), ("b", rows[2:])):
        (tmp_path / f"{name}.json").write_text(json.dumps(some))
    data = {"path": str(tmp_path / "a.json"), "validation_path": str(tmp_path / "b.json")}
    request = Request(data=data | {"column": "context"}, rules=DataRules.of(2))
    task = kind(kind.names[0], Prompts(Tokenizer("bytes"), chat=False), request)
    scored = {task.example(Split("test"), index, 100).context for index in range(9)}
    assert scored == {"Box 4 is red.", "Box 5 is red."}


@pytest.mark.parametrize("name", SOURCES)
def test_version_2_gives_the_released_samples(name, tmp_path):
    make_inputs(tmp_path)
    with chdir(tmp_path):
        assert prepared(name, version=2) == RELEASED[name]
