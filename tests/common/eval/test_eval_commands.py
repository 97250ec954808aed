"""Which models, data and prompts the `eval` commands choose, and what they check first."""

import json
import shutil

import pytest

from common.eval.decoding import Decoder
from common.runs.results import Results
from mone.cli import main
from tests.helpers import ROOT, documents, write_jsonl
from tests.small_models import save_model, small_tokenizer

pytestmark = pytest.mark.usefixtures("short_answers")

SMALL = "trainer.max_steps=1 data.batch_size=2 data.validation_samples=1 trainer.accelerator=cpu"


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory, qa_file):
    """Two QA parts and needles in a file of prose, without the backbone's chat template."""
    folder = tmp_path_factory.mktemp("mixed")
    save_model(folder / "llama", small_tokenizer("byte_level", True))
    (folder / "other.jsonl").write_text(qa_file.read_text().replace("yard", "lane"))
    (folder / "prose.txt").write_text(" ".join(documents(9)))
    keys = [f"backbone.name={folder / 'llama'}", "memory.heads=2", "memory.rank=2", "data=mix"]
    for name, path in (("yards", qa_file), ("lanes", folder / "other.jsonl")):
        keys += [f"+data@data.sources.{name}=qa", f"data.sources.{name}.path={path}"]
    needles = (
        f"haystack={folder / 'prose.txt'} wording=bare max_new_tokens=4 chat=false min_context=200"
    )
    needles += " tasks=[niah_single_2] easy_samples=0"
    keys += ["+data@data.sources.needles=niah_fwe", "data.context=200"]
    keys += [f"++data.sources.needles.{key}" for key in needles.split()]
    assert main(["train", *keys, *SMALL.split(), f"out={folder / 'run'}"]) == 0
    return folder / "run"


def settings(out, key):
    return list(dict.fromkeys(json.dumps(r["settings"].get(key)) for r in Results(out).rows()))


def test_every_part_of_a_mixture_is_scored_and_named(mixed_run, qa_file, tmp_path, mone_command):
    asked = ("eval", f"run={mixed_run}", "eval.samples=1")
    shown = mone_command(*asked, "eval=qa", f"out={tmp_path / 'parts'}").out
    assert "[part yards]" in shown and "[part lanes]" in shown
    assert len(settings(tmp_path / "parts", "data")) == 2
    mone_command(*asked, "eval=qa", f"data.path={qa_file}", f"out={tmp_path / 'given'}")
    assert settings(tmp_path / "given", "part") == ["null"]
    mone_command(*asked, "eval.tasks=niah_single_2", f"out={tmp_path / 'needles'}")
    assert Results(tmp_path / "needles").rows()[0]["settings"]["not_ruler"]["wording"] == "bare"


def test_proteus_scores_each_corpus_of_a_mixture_and_all_of_a_given_file(
    corpus, qa_file, tmp_path, proteus_command
):
    other, run = write_jsonl(tmp_path / "other.jsonl", documents(300, 1)), tmp_path / "run"
    keys = ("data=mix", f"data.paths=[{corpus},{other}]", "data.context=320")
    keys += ("+data@data.sources.qa=qa", f"data.sources.qa.path={qa_file}")
    proteus_command("train", "size=micro", "model=transformer", *keys, *SMALL.split(), f"out={run}")
    proteus_command("eval", f"run={run}", "eval=perplexity", "eval.lengths=32", "eval.samples=2")
    assert settings(run, "part") == ['"corpus"', '"other"']
    for keys, rows in (((), 1), ((f"data.path={qa_file}",), 4)):
        proteus_command("eval", f"run={run}", "eval=qa", *keys)
        assert Results(run).rows()[-1]["n"] == rows


@pytest.mark.parametrize(
    ("keys", "has_template"),
    [("method=icl", True), ("method=rag", True), ("method=icl chat=false", False), ("", False)],
)
def test_the_plain_backbone_gets_its_chat_template(
    keys, has_template, mixed_run, qa_file, encoder, tmp_path, mone_command, monkeypatch
):
    prompts = []
    monkeypatch.setattr(Decoder, "generate", lambda _, rows, __: prompts.extend(rows) or [""])
    keys = [*keys.split(), *[f"method.encoder={encoder}"] * ("rag" in keys), f"data.path={qa_file}"]
    mone_command("eval", f"run={mixed_run}", "eval=qa", "eval.samples=1", *keys, f"out={tmp_path}")
    turn = small_tokenizer("byte_level", True).convert_tokens_to_ids("<|im_start|>")
    assert prompts and all((turn in row) == has_template and row.count(1) == 1 for row in prompts)


def test_the_bare_backbone_scores_alike_in_both_commands(
    mixed_run, tmp_path, mone_command, proteus_command
):
    asked = ("eval", "eval=commonsense", "eval.tasks=lambada_openai", "eval.samples=2")
    ours = (f"run={mixed_run}", "method=icl", "+eval.stand_ins=always", f"out={tmp_path / 'a'}")
    mone_command(*asked, *ours)
    backbone = mixed_run.parent / "llama"
    proteus_command(*asked, f"hf={backbone}", "eval.stand_ins=always", f"out={tmp_path / 'b'}")
    ours, theirs = ([row["value"] for row in Results(tmp_path / out).rows()] for out in "ab")
    assert ours == pytest.approx(theirs)


def test_an_export_is_scored_without_the_prose_of_its_training(mixed_run, tmp_path, mone_command):
    export = shutil.copytree(mixed_run / "model", tmp_path / "export")
    description = export / "mone.json"
    description.write_text(description.read_text().replace("prose.txt", "gone.txt"))
    assert "manual" in mone_command("eval", f"run={export}", "eval.samples=1").err
    assert "haystack=manual" in Results(export).rows()[0]["notes"][0]


def test_the_shipped_squad_model_is_scored_on_squads_validation_split(
    reader, qa_file, tmp_path, mone_command, monkeypatch
):
    asked, rows = [], list(map(json.loads, qa_file.read_text().splitlines()))
    monkeypatch.setattr("mone.verbs.evaluate.load", lambda *_: reader)
    monkeypatch.setattr("common.tasks.qa_rows.load_split", lambda *a: asked.append(a[:3]) or rows)
    mone_command("eval", f"run={ROOT}/pretrained/smollm2-135m-squad", "eval=qa", f"out={tmp_path}")
    assert asked == [("rajpurkar/squad", None, "validation")]
    assert Results(tmp_path).rows()[0]["n"] == 4


@pytest.mark.parametrize("program", ["proteus", "mone"])
def test_a_folder_is_scored_with_its_exports_whatever_else_it_holds(
    program, finished_run, mone_run, reader, tmp_path, proteus_command, mone_command
):
    command, run = (
        (mone_command, mone_run) if program == "mone" else (proteus_command, finished_run)
    )
    shutil.copytree(run, tmp_path / "all/run")
    command("export", f"run={run}", f"out={tmp_path / 'all/export'}")
    reader.unwritten().save(tmp_path / "all/notes.safetensors")
    shutil.copytree(mone_run / "backbone", tmp_path / "all/backbone")
    asked = ("eval=niah", "eval.tasks=niah_single_1", "eval.lengths=600", "eval.samples=1")
    command("eval", f"run={tmp_path / 'all'}", *asked, f"out={tmp_path / 'out'}")
    scored = {path.parent.name for path in (tmp_path / "out").rglob("results.jsonl")}
    assert scored == {"run", "export"}


@pytest.mark.parametrize(
    ("program", "keys"),
    [
        ("mone", "eval=qa data.path=nope.jsonl"),
        ("mone", "data.haystack=nope"),
        ("mone", "eval=longbench eval.data_dir=nope"),
        ("mone", "eval=commonsense method.context=nope"),
        ("mone", "method=rag method.encoder=./nope"),
        ("proteus", "eval=perplexity data.path=nope"),
        ("proteus", "eval=harness eval.tasks=nope.yaml"),
    ],
)
def test_paths_are_checked_before_a_model_loads(
    program, keys, finished_run, mone_run, tmp_path, proteus_command, mone_command, monkeypatch
):
    for loader in ("mone.verbs.evaluate.load", "proteus.evaluate.load"):
        monkeypatch.setattr(loader, lambda *_: pytest.fail("A model was loaded."))
    command, run = (
        (mone_command, mone_run) if program == "mone" else (proteus_command, finished_run)
    )
    assert "nope" in command("eval", f"run={run}", *keys.split(), f"out={tmp_path}", status=2).err


def test_a_moved_backbone_is_named_with_advice_that_works(mixed_run, tmp_path, mone_command):
    export = shutil.copytree(mixed_run / "model", tmp_path / "export")
    saved = (export / "mone.json").read_text()
    (export / "mone.json").write_text(saved.replace("/llama", "/moved"))
    asked = ("eval", f"run={export}", "eval.samples=1", "eval.tasks=niah_single_2")
    message = mone_command(*asked, status=2).err
    assert f"no folder {mixed_run.parent / 'moved'}" in message and "network" not in message
    assert f"`backbone` in {export / 'mone.json'}" in message
    (export / "mone.json").write_text(saved)
    mone_command(*asked)
