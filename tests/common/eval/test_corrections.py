"""Where a stored score was wrong, a new evaluation replaces it and reuses none of its samples."""

import json

import pytest

from common.runs.results import Results
from tests.helpers import write_jsonl
from tests.small_models import save_model, small_tokenizer

NEEDLES = "eval=niah eval.tasks=niah_single_1 eval.lengths=400 data.room=2"
HUB_ROW = {"context": "A mill.", "question": "Who?", "answer_prefix": "A:", "answers": ["Mara"]}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tokenizer = small_tokenizer("sentencepiece", True)
    save_model(folder / "llama", tokenizer)
    save_model(folder / "mamba", tokenizer, "mamba", state_size=4)
    write_jsonl(folder / "text.jsonl", ["The mill stood by a slow river. " * 4])
    rows = {"hotpotqa/test": HUB_ROW, "swde/validation": {"text": "A page.\nyear:", "value": "1"}}
    for name, row in rows.items():
        (folder / name).parent.mkdir()
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
    return folder


def is_scored_anew(evaluate, out):
    """Put wrong samples where the first release kept them, and see whether they are taken."""
    evaluate(f"out={out / 'new'}")
    new, old = Results(out / "new"), Results(out / "old")
    row = new.rows()[0]
    settings = {key: value for key, value in row["settings"].items() if key != "corrections"}
    wrong = [sample | {"stale": True} for sample in new.samples(row)]
    old.add(row["task"], row["method"], row["length"], wrong, settings)
    evaluate(f"out={out / 'old'}")
    assert old.rows() == new.rows()  # one row for each score, and not the old beside the new
    return "stale" not in old.samples(old.rows()[0])[0]


@pytest.mark.parametrize(
    ("arguments", "was_wrong"),
    [
        (f"hf=llama {NEEDLES}", True),
        (f"hf=llama {NEEDLES} chat=false", False),
        (f"hf=mamba {NEEDLES} chat=false", True),
        ("hf=mamba eval=perplexity data.path=text.jsonl eval.lengths=16", True),
        ("hf=llama eval=longbench eval.tasks=hotpotqa eval.data_dir=. chat=false", True),
        (
            "hf=llama eval=recall_qa eval.tasks=swde eval.data_dir=. eval.lengths=99 chat=false",
            True,
        ),
        ("hf=llama eval=recall_qa eval.tasks=swde eval.data_dir=. chat=false", False),
    ],
)
def test_proteus_eval(arguments, was_wrong, inputs, tmp_path, monkeypatch, proteus_command):
    monkeypatch.chdir(inputs)

    def evaluate(out):
        proteus_command("eval", *arguments.split(), "eval.samples=1", out)

    assert is_scored_anew(evaluate, tmp_path) == was_wrong


@pytest.mark.parametrize(("method", "was_wrong"), [("mone", False), ("icl", False), ("rag", True)])
def test_mone_eval(method, was_wrong, mone_run, tmp_path, mone_command):
    encoder = [f"method.encoder={mone_run / 'backbone'}", "method.k=1"] * (method == "rag")
    command = ("eval", f"run={mone_run}", f"method={method}", *encoder, "eval=fwe")

    def evaluate(out):
        mone_command(*command, "eval.samples=1", out)

    assert is_scored_anew(evaluate, tmp_path) == was_wrong
