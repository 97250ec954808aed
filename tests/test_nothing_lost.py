"""The commands that write: on a user's files, pipes, a full disk, and under a umask."""

import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import mone
import proteus
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.results import Results
from mone.model.state import Memory
from tests.helpers import FIXTURES, snapshot

OLD_MONE, OLD_EXPORT = FIXTURES / "v1/mone_run", FIXTURES / "v1/proteus_export"
TEXT = "The road ran north along the river. " * 150


@contextmanager
def pipe_of(content):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as end:
        end.write(content)
    with os.fdopen(reading, "rb"):
        yield f"/dev/fd/{reading}"


@contextmanager
def room_for(size):
    """As on a full disk, a write past `size` bytes of a file fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_users_backbone_folder_stays(quick, mone_run, tmp_path, mone_command):
    (tmp_path / "backbone").mkdir()
    (tmp_path / "backbone/a.py").write_text("mine")
    before = snapshot(tmp_path)
    assert "holds backbone" in mone_command(*quick, f"out={tmp_path}", status=2).err
    assert snapshot(tmp_path) == before


def test_a_run_that_was_killed_with_its_backbone_alone_goes_on(
    quick, mone_run, tmp_path, mone_command
):
    shutil.copytree(mone_run / "backbone", tmp_path / "backbone")
    mone_command(*quick, f"out={tmp_path}")
    assert mone.load(tmp_path).fingerprint == mone.load(mone_run).fingerprint


def test_a_users_files_in_a_resumed_run_stay(finished_run, micro, tmp_path, proteus_command):
    run = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    run.update_record(status="running")
    theirs = [run.model / "notes.txt", run.checkpoints / ".best.partial"]
    theirs.append(run.checkpoints / "step-1.ckpt")
    for file in theirs:
        file.write_text("mine")
    proteus_command(*micro, "schedule.blocks=4", f"out={run.path}")
    Checkpoints(run.checkpoints).prune(20)
    assert run.is_finished() and [file.read_text() for file in theirs] == ["mine"] * 3


def test_a_pipe_gives_the_memory_of_its_file(reader, mone_run, tmp_path, mone_command):
    expected, out = tmp_path / "expected", tmp_path / "out"
    reader.write(TEXT).save(expected)
    reader.write("earlier").save(out)
    write = ("write", f"run={mone_run}", f"out={out}")

    def is_expected():
        ours, theirs = Memory.open(out), Memory.open(expected)
        same = (fast.weights.equal(theirs.state[i].weights) for i, fast in ours.state.items())
        return ours.tokens == theirs.tokens > 0 and all(same)

    with pipe_of(TEXT.encode()) as pipe:
        mone_command(*write, f"context={pipe}")
    assert is_expected()
    for content, cause in ((b"\n", "{} is empty"), (b"text\n\xff", "{}, line 2")):
        with pipe_of(content) as pipe:
            assert cause.format(pipe) in mone_command(*write, f"context={pipe}", status=2).err
        assert is_expected()


def test_a_memory_is_read_from_a_pipe():
    file = FIXTURES / "v1/memory.safetensors"
    with pipe_of(file.read_bytes()) as pipe:
        assert Memory.open(pipe).tokens == Memory.open(file).tokens > 0


def test_each_job_of_a_sweep_gets_the_config_from_a_pipe(finished_run, proteus_command):
    with pipe_of((finished_run / "config.yaml").read_bytes()) as pipe:
        said = proteus_command("train", "-m", "seed=3,4", "--config", pipe, "--cfg", "job").out
    assert [config["seed"] for config in yaml.safe_load_all(said)] == [3, 4]


def test_a_users_copy_of_unfinished_samples_stays(tmp_path):
    cell = "task", "icl", 64, [{"id": 0, "scores": {"match": 1}}], {}
    Results(tmp_path).keep(*cell, rank=0)
    (part,) = tmp_path.glob("samples/*")
    copy = shutil.copy(part, part.with_name(f"{part.name}.bak"))
    Results(tmp_path).add(*cell)
    assert copy.exists() and not part.exists()


def test_a_memory_replaces_no_other_file(reader, tmp_path):
    memory = reader.write("text")
    (tmp_path / "book").write_text("mine")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in ("book", "folder", "pipe"):
        with pytest.raises(ValueError, match="is not a memory file"):
            memory.save(tmp_path / name)
    assert (tmp_path / "book").read_text() == "mine" and (tmp_path / "pipe").is_fifo()
    (tmp_path / "empty").touch()
    memory.save(tmp_path / "empty")
    assert reader.load_memory(tmp_path / "empty").tokens == memory.tokens


def test_an_export_fills_the_current_directory(
    tmp_path, monkeypatch, proteus_command, mone_command
):
    for command, run, load in (
        (proteus_command, OLD_EXPORT, proteus.load),
        (mone_command, OLD_MONE, mone.load),
    ):
        (tmp_path / run.name).mkdir()
        monkeypatch.chdir(tmp_path / run.name)
        command("export", f"run={run}", "out=.")
        assert Path("README.md").exists() and not list(Path().glob(".*"))
        load(".")


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_the_umask_sets_every_mode(umask, quick, tmp_path, proteus_command, mone_command):
    before, run = os.umask(umask), tmp_path / "run"
    try:
        mone_command(*quick, f"out={run}")
        mone_command("export", f"run={run}", f"out={tmp_path / 'mone'}")
        proteus_command("export", f"run={OLD_EXPORT}", f"out={tmp_path / 'proteus'}")
        mone.load(run).write("text").save(tmp_path / "memory.safetensors")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("[!.]*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_full_disk_is_named_and_nothing_is_lost(tmp_path, proteus_command, mone_command):
    run, memory = shutil.copytree(OLD_MONE, tmp_path / "run"), tmp_path / "memory"
    shutil.copy(FIXTURES / "v1/memory.safetensors", memory)
    (tmp_path / "text").write_text("some text")
    mone_command("report", run)
    before = {path: content for path, (content, _) in snapshot(tmp_path).items()}
    for command, *arguments in (
        (proteus_command, "export", f"run={OLD_EXPORT}", f"out={tmp_path / 'export'}"),
        (mone_command, "export", f"run={run}", f"out={tmp_path / 'export'}"),
        (mone_command, "write", f"run={run}", f"context={tmp_path / 'text'}", f"out={memory}"),
        (mone_command, "report", run),
    ):
        with room_for(600):
            said = command(*arguments, status=2).err
        assert "File too large.\nFree some space" in said
        assert {path: content for path, (content, _) in snapshot(tmp_path).items()} == before


def test_any_other_write_to_a_full_disk_gives_no_traceback(monkeypatch, proteus_command):
    def full(*_):
        raise OSError(28, "No space left on device", "cache/file")

    monkeypatch.setattr("proteus.export.export", full)
    said = proteus_command("export", "run=a", "out=b", status=2).err
    assert "cache/file cannot be written: No space left on device.\nFree some space" in said


def card(command, run, out):
    command("export", f"run={run}", f"out={out}")
    return (out / "README.md").read_text()


def with_data(run, copy, **changes):
    """A copy of a run, as if it had been trained on other data."""
    copy = RunFolder(shutil.copytree(run, copy))
    config = copy.config()
    (copy.path / "config.yaml").write_text(json.dumps(config | {"data": config["data"] | changes}))
    return copy.path


def test_mones_card_tells_what_it_was_trained_on(quick, tmp_path, monkeypatch, mone_command):
    (tmp_path / "own_questions.py").write_text(
        "from common.tasks.niah_fwe import NiahFwe\nclass Questions(NiahFwe): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    target = "own_questions.Questions"
    backbone = (f"backbone.name={OLD_MONE / 'backbone'}", "data.min_context=136")
    mone_command(*quick, *backbone, f"data._target_={target}", f"out={tmp_path / 'new'}")
    moved = shutil.copytree(tmp_path / "new", tmp_path / "moved", ignore=lambda *_: ["run.json"])
    for run in (moved, with_data(OLD_MONE, tmp_path / "old", _target_=target)):
        text = card(mone_command, run, first := run.with_suffix(".1"))
        assert f"custom data, from {target}" in text and "generated tasks" not in text
        assert card(mone_command, first, run.with_suffix(".2")) == text
    usual = card(mone_command, OLD_MONE, tmp_path / "usual")
    assert "trained on generated tasks (niah_single_2, niah_multikey_1, fwe)" in usual


def test_mones_card_has_this_models_scores_also_in_an_export_of_an_export(tmp_path, mone_command):
    run = shutil.copytree(OLD_MONE, tmp_path / "run")
    own = Results(run).rows()[0]["settings"]
    changed = own | {"not_ruler": own["not_ruler"] | {"wording": "short"}}
    right = [{"id": 0, "scores": {"match": 1}}]
    Results(run).add("fwe", "mone", 136, right, own | {"model": "another"})
    Results(run).add("fwe", "mone", 136, right, changed)
    text = card(mone_command, run, first := tmp_path / "first")
    rows = (
        "---|\n| fwe | 136 | mone | 0.00 | 2 |\n| fwe (wording=short) | 136 | mone | 1.00 | 1 |\n"
    )
    assert rows + "\n" in text
    assert card(mone_command, run / "model", tmp_path / "of-model") == text
    Results(first).add("fwe", "icl", 64, right, own)
    again = card(mone_command, first, first / "inside")
    assert rows + "| fwe | 64 | icl | 1.00 | 1 |\n\n" in again
    assert mone.load(first / "inside").fingerprint == own["model"]


@pytest.mark.parametrize(
    ("data", "said", "unsaid"),
    [
        ({"_target_": "common.data.recall.Recall"}, "random key-value pairs", "continues text"),
        ({"_target_": "own.FineWeb"}, "A custom source, own.FineWeb", "continues text"),
        ({"_target_": "common.data.fineweb.FineWeb"}, "FineWeb's layout", "| FineWeb |"),
    ],
)
def test_proteuss_card_tells_what_it_was_trained_on(
    data, said, unsaid, finished_run, tmp_path, proteus_command
):
    run = with_data(finished_run, tmp_path / "run", **data)
    text = card(proteus_command, run, tmp_path / "first")
    assert said in text and unsaid not in text
    assert card(proteus_command, tmp_path / "first", tmp_path / "second") == text


def test_an_export_inside_another_run_keeps_its_own_facts(finished_run, tmp_path, proteus_command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    text = card(proteus_command, shutil.copytree(OLD_EXPORT, run / "other"), tmp_path / "again")
    assert "| Trained on | 384 tokens |\n| Validation loss | 5.3019 nats per token |" in text


def test_an_export_holds_the_model_and_its_card_alone(tmp_path, mone_command):
    card(mone_command, OLD_MONE, first := tmp_path / "first")
    clean = {path.relative_to(first) for path in first.rglob("*")}
    private = [{"id": 0, "question": "What does Jane have?", "scores": {"f1": 1}}]
    for folder in (first, first / "backbone"):
        Results(folder).add("qa_paragraph", "mone", None, private, {})
        (folder / "notes.txt").write_text("Jane")
    (first / "LICENSE").write_text("Share alike.")
    card(mone_command, first, second := tmp_path / "second")
    assert {path.relative_to(second) for path in second.rglob("*")} == clean | {Path("LICENSE")}
    assert not any(b"Jane" in content for content, _ in snapshot(second).values())


def test_a_card_has_every_ancestors_training_and_licence(finished_run, tmp_path, proteus_command):
    parent, child = tmp_path / "parent", tmp_path / "child"
    text = card(proteus_command, finished_run, parent)
    (parent / "README.md").write_text(text.replace("---\n", "---\nlicense: cc-by-sa-4.0\n", 1))
    keys = ("data=recall", "data.pairs=4", "data.gap=0", "data.batch_size=1", "trainer.max_steps=2")
    keys += ("trainer.accelerator=cpu",)
    proteus_command("train", f"init_from={parent}", *keys, f"out={child}")
    shutil.rmtree(parent)
    branch = (f"resume_from={child}", "trainer.max_steps=3", "trainer.accelerator=cpu")
    proteus_command("train", *branch, f"out={tmp_path / 'branch'}")
    text = card(proteus_command, tmp_path / "branch", tmp_path / "first")
    own = RunFolder(tmp_path / "branch").metrics()[-1]["tokens"]
    assert f"| Trained on | {5120 + own:,} tokens in all |" in text and "seen no text" not in text
    assert "| Earlier training | Local, for 5,120 tokens |" in text
    assert "\nlicense: cc-by-sa-4.0\n" in text and str(tmp_path) not in text
    assert card(proteus_command, tmp_path / "first", tmp_path / "second") == text


def test_mones_card_has_its_parent_and_keeps_names_as_text(tmp_path, mone_command):
    run = RunFolder(shutil.copytree(OLD_MONE, tmp_path / "run"))
    origin = {"license": "cc-by-sa-4.0", "trainings": [{"data": "Questions and answers"}]}
    run.update_record(parent={"key": "init_from", "origin": origin})
    moved = run.backbone.rename(tmp_path / "<img src=x>")
    saved = json.loads((run.model / "mone.json").read_text())
    (run.model / "mone.json").write_text(json.dumps(saved | {"backbone": str(moved)}))
    text = card(mone_command, run.path, tmp_path / "first")
    assert "earlier training: Questions and answers." in text and "no other kind" not in text
    assert "# MoNe on &lt;img src=x>" in text and "\nlicense: cc-by-sa-4.0\n" in text
    assert card(mone_command, tmp_path / "first", tmp_path / "second") == text


def test_wrong_paths_are_refused_before_a_model_is_loaded(
    tmp_path, monkeypatch, proteus_command, mone_command
):
    for name in (
        "proteus.export.load",
        "mone.verbs.export.load",
        "mone.verbs.inspection.open_reader",
    ):
        monkeypatch.setattr(name, lambda *_: pytest.fail("The model was loaded."))
    (tmp_path / "mine").touch()
    for command, run in ((proteus_command, OLD_EXPORT), (mone_command, OLD_MONE)):
        assert "not an empty" in command("export", f"run={run}", f"out={tmp_path}", status=2).err
    asked = ("inspect", f"run={OLD_MONE}", "context=nope.txt", f"out={tmp_path / 'a.html'}")
    assert "nope.txt" in mone_command(*asked, status=2).err
