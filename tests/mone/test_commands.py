import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import GPT2Config, GPT2LMHeadModel

import mone
from common.errors import RunFailedError
from common.runs.folder import RunFolder
from common.runs.results import Results
from common.tasks.example import Example, Question
from mone.methods import FromMemory
from mone.model.backbone import load_backbone
from mone.schema.model import MemoryKeys, TinyBackbone
from mone.training.trainable import TrainableMoNe
from tests.helpers import FIXTURES, composer, documents, python

TEXT = "\n".join(documents(150))
QUESTION = "Who's that, ${x}?"


def assert_same(a, b, atol=0.0):
    assert (a.tokens, a.segments) == (b.tokens, b.segments)
    torch.testing.assert_close(a.state, b.state, rtol=0, atol=atol)


def test_training_leaves_the_backbone_alone_and_saves_only_the_trained_parts(
    quick, tmp_path, mone_command, monkeypatch
):
    models, save = [], TrainableMoNe.save_pretrained
    monkeypatch.setattr(
        TrainableMoNe, "save_pretrained", lambda *x: models.append(x[0].model) or save(*x)
    )
    mone_command(*quick, "optimizer.weight_decay=0.1", f"out={tmp_path}")
    after = {k.replace(".frozen", ""): v for k, v in models[0].backbone.state_dict().items()}
    torch.testing.assert_close(
        after, load_backbone(tmp_path / "backbone").state_dict(), rtol=0, atol=0
    )
    parts = load_file(tmp_path / "model/model.safetensors")
    checkpoint = torch.load(tmp_path / "checkpoints/step-00000006.ckpt", weights_only=True)
    assert {key.removeprefix("model.model.") for key in checkpoint["state_dict"]} == parts.keys()
    assert {key.partition(".")[0] for key in parts} == {"memories"}


def test_a_stopped_run_resumes_exactly(quick, mone_run, tmp_path, mone_command, monkeypatch):
    begin_step = TrainableMoNe.begin_step

    def stop_at_three(model, step):
        begin_step(model, step)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(TrainableMoNe, "begin_step", stop_at_three)
    mone_command(*quick, f"out={tmp_path}", status=143)
    mone_command(*quick, f"out={tmp_path}")
    assert mone.load(tmp_path).fingerprint == mone.load(mone_run).fingerprint


@pytest.mark.slow
def test_two_processes_give_the_loss_of_one(quick, mone_run, tmp_path):
    python("-m", "mone", *quick, "trainer=ddp", "trainer.devices=2", f"out={tmp_path}")
    ours, expected = (RunFolder(run).metrics()[-1] for run in (tmp_path, mone_run))
    for key in ("train/loss", "val/loss"):
        assert ours[key] == pytest.approx(expected[key], abs=1e-4)


def test_a_streamed_file_gives_the_memory_of_its_whole_text(reader, tmp_path):
    whole = reader.write_tokens([reader.tokenizer.encode(TEXT)])
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")):
        (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
        assert_same(reader.write_file(tmp_path / "a.txt"), whole)


def test_two_writes_cut_at_a_segments_end_equal_one(reader):
    words = ["find", "top", "words", "1234", "1999"] * 30
    first, second = " ".join(words[:64]), " " + " ".join(words[64:])
    assert_same(reader.write(second, reader.write(first)), reader.write(first + second), atol=1e-5)


def test_a_string_is_cleaned_as_a_file_is(reader):
    assert_same(reader.write("\ufeffone\r\ntwo"), reader.write("one\ntwo"))


def test_a_memory_that_overflows_is_not_kept(mone_run):
    reader = mone.load(mone_run)
    reader.model.memories[1].settings = reader.model.settings.model_copy(
        update={"renormalize": False}
    )
    torch.nn.init.zeros_(reader.model.memories[1].rate.bias)  # so that all three matrices move
    with pytest.raises(RunFailedError, match="overflowed"):
        reader.write(TEXT)
    question = Question("find", "", ("1",))
    examples = [Example(context, (question,), "1") for context in (TEXT, "find")]
    with pytest.warns(UserWarning, match="count as wrong"):
        long, short = FromMemory(reader, "mone").answer(examples, 2)
    assert long["mone"] == "(overflowed)" != short["mone"]


def test_blocks_go_on_opening_across_writes_and_files(quick, tmp_path, mone_command):
    mone_command(*quick, "memory.blocks=2", "init.name=random", f"out={tmp_path}")
    reader, segment = mone.load(tmp_path), " find" * 32
    memory, units = None, []
    for _ in range(4):
        reader.write(segment, memory).save(tmp_path / "memory")
        memory = reader.load_memory(tmp_path / "memory")
        units.append(int(memory.state[1].weights[0, 0, 0].any(1).sum()))
    assert units == [8, 8, 16, 16]  # training has four segments
    assert_same(memory, reader.write(segment * 4), atol=1e-5)


def test_the_first_block_of_the_start_values_can_be_written(quick, tmp_path, mone_command):
    mone_command(*quick, "memory.blocks=2", "init.name=backbone", f"out={tmp_path}")
    reader = mone.load(tmp_path)
    memories = reader.unwritten(), reader.write("find")
    before, after = (memory.state[1].weights[0, :, 2] for memory in memories)
    assert (after - before).abs().amax((1, 2)).min() > 1e-3


def test_training_in_mixed_precision_follows_float32(quick, tmp_path, mone_command):
    runs = [tmp_path / "bf16-mixed", tmp_path / "32"]
    for run in runs:  # a fit to eight examples would turn rounding into another model
        mone_command(*quick, "init.name=backbone", f"trainer.precision={run.name}", f"out={run}")
    ours, expected = (RunFolder(run).metrics()[-1]["val/loss"] for run in runs)
    assert ours == pytest.approx(expected, rel=0.05) and ours != expected


def test_special_token_strings_stay_text(reader):
    tokens = reader.tokenizer.encode(f"a{reader.tokenizer.end_token}b")
    assert reader.tokenizer.end_id not in tokens
    assert reader.write(f"a{reader.tokenizer.end_token}b").tokens == len(tokens) > 10


def test_asking_changes_nothing_and_its_work_does_not_depend_on_what_was_written(reader):
    flops = []
    for memory in (reader.write(TEXT[:99]), reader.write(TEXT)):
        before = [x.clone() for fast in memory.state.values() for x in fast]
        with FlopCounterMode(display=False) as counter:
            reader.ask(memory, QUESTION, max_new_tokens=1)
        flops.append(counter.get_total_flops())
        assert all(map(torch.equal, before, (x for fast in memory.state.values() for x in fast)))
    assert flops[0] == flops[1] > 0


PEAKS = """
import resource, sys, mone
reader = mone.load(sys.argv[1])
for file in sys.argv[2:]:
    print(reader.write_file(file).tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_text(mone_run, tmp_path):
    files = [tmp_path / "4096", tmp_path / "131072"]
    for file in files:
        file.write_text(" ".join(["find"] * int(file.name)))
    short, short_peak, long, long_peak = map(
        int, python("-c", PEAKS, mone_run, *files).stdout.split()
    )
    assert (short, long) == (4096, 131072)
    assert long_peak < 1.1 * short_peak


def test_a_batch_of_questions_gets_the_answers_of_each_alone(reader):
    memories, questions = (
        [reader.write(text) for text in documents(3)],
        ["a", QUESTION, "top words"],
    )
    alone = [reader.ask(*pair, 8) for pair in zip(memories, questions, strict=True)]
    assert reader.ask_many(memories, questions, 8) == alone


def test_write_on_export_and_ask_in_a_new_process(reader, mone_run, tmp_path, mone_command):
    (tmp_path / "a (1).txt").write_text(TEXT[:500])
    run, file = shutil.copytree(mone_run, tmp_path / "run"), tmp_path / "memory.safetensors"
    write = ("write", f"run={run}", f"context={tmp_path / 'a (1).txt'}", f"out={file}")
    mone_command(*write)
    mone_command(*write, f"memory_file={file}")
    expected = reader.write(TEXT[:500], reader.write(TEXT[:500]))
    assert_same(reader.load_memory(file), expected)
    mone_command("export", f"run={run}", f"out={tmp_path / 'export'}")
    shutil.rmtree(run)
    ask = ("ask", f"run={tmp_path / 'export'}", f"memory_file={file}", f"question={QUESTION}")
    assert python("-m", "mone", *ask).stdout == reader.ask(expected, QUESTION) + "\n"


def test_an_evaluation_replaces_only_its_own_rows(mone_run, tmp_path, mone_command):
    evaluate = ("eval", f"run={mone_run}", f"out={tmp_path}")
    mone_command(*evaluate, "eval.samples=2", "eval.controls=true")
    mone_command(*evaluate, "eval.samples=2", "eval=fwe", "method=icl", "eval.lengths=[64,128]")
    (swapped,) = tmp_path.glob("samples/niah_single_2-swapped-136-*.jsonl")
    together = swapped.read_text()
    mone_command(*evaluate, "eval.samples=2", "method=swapped")
    assert swapped.read_text() == together
    mone_command(*evaluate, "eval.samples=3", "eval.seed=1")
    mone_command(*evaluate, "eval.samples=3")
    rows = Results(tmp_path).rows()
    assert len(rows) == 2 * (2 * 3 + 2 + 2)
    assert all(row["n"] == (3 if row["method"] == "mone" else 2) for row in rows)
    assert all(
        row["low"] <= row["value"] <= row["high"] and row["settings"]["not_ruler"] for row in rows
    )
    assert json.loads(together.splitlines()[0]).keys() >= {"prediction", "answers", "tokens"}


def test_bad_input_exits_2(quick, reader, mone_run, tmp_path, mone_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mone_command(*quick, "optimizer.lr=1e-4", "out=other")
    mone.load("other").write("text").save("others")
    reader.write("text").save("ours")
    saved = (tmp_path / "ours").read_bytes()
    files = {
        "cut": saved[:-9],
        "flipped": saved[:-1] + bytes([saved[-1] ^ 1]),
        "empty": b"\xef\xbb\xbf\n",
    }
    for name, content in (files | {"binary": b"\x89PNG\r\n\x1a\n\0", "text": b"text"}).items():
        (tmp_path / name).write_bytes(content)
    weights = shutil.copytree(mone_run, tmp_path / "zeroed") / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99] + bytes(99))
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1)).save_pretrained("gpt2")
    ask, write = ("ask", f"run={mone_run}", "question=a"), ("write", f"run={mone_run}", "out=new")
    for arguments, message in [
        ((*ask, "memory_file=others"), "written by another model"),
        ((*ask, "memory_file=cut"), "missing or damaged"),
        ((*ask, "memory_file=flipped"), "checksum"),
        ((*ask, "memory_file=other/model/model.safetensors"), "not a memory file"),
        ((*ask, "memory_file=ours", "question=" + "x" * 9000), "the backbone's window is 8,192"),
        ((*ask, "memory_file=ours", "question="), "question is empty"),
        ((*ask, "memory_file=ours", "run=zeroed"), "fingerprint does not match"),
        ((*write, "context=empty"), "is empty"),
        ((*write, "context=binary"), "not UTF-8 text"),
        ((*write, "context=nowhere"), "cannot be read"),
        ((*write, "context=text", "out=text"), "is not a memory file"),
        ((*write, "context=text", "run=gpt2"), "neither a run nor an export"),
        (("train", "backbone.name=gpt2", "out=new"), "gpt2 is not supported"),
        (("train", "backbone=tiny", "out=new"), "recipe=tiny"),
        ((*quick, "memory.start_rate=0.1", "out=new"), "init.rate"),
        ((*quick, "calibration.lookback=true", "out=new"), "needs init.name=calibrated"),
        ((*quick, "memory.heads=16", "out=new"), "leaves a head 2 channels"),
        ((*quick, "memory.heads=5", "out=new"), "does not divide"),
        ((*quick, "memory.layers=9", "out=new"), "memory.layers=9"),
        ((*quick, "memory.blocks=17", "memory.horizon=17", "out=new"), "16 hidden units"),
        ((*quick, "memory.blocks=5", "out=new"), "a training context has 4"),
        (("eval", f"run={mone_run}", "eval=serving", "eval.controls=true"), "no controls"),
        (("reproduce", "capacity", "mone.facts=[3]", "out=new"), "powers of two"),
        (("reproduce", "capacity", "mone.facts_length=null", "out=new"), "facts_length=None"),
        (("reproduce", "fairness", 'mone.switches=[""]', "out=new"), "key=value"),
        (("eval", f"run={mone_run}", "eval=serving", "eval.questions=0", "out=new"), "questions=0"),
        (("eval", f"run={mone_run}", "eval=serving", "method=echo", "out=new"), "cannot serve"),
        ((*quick, "data.context=8", "out=new"), "too short"),
        ((*quick, "method=rag", "out=new"), "nothing to train"),
        (("eval", f"run={mone_run}", "method=lora", "out=new"), "mone train method=lora"),
        (("eval", f"run={mone_run}", "eval.lengths=[136,5]", "out=new"), "too short"),
    ]:
        assert message in mone_command(*arguments, status=2).err
    assert not (tmp_path / "new").exists() and (tmp_path / "text").read_text() == "text"


@pytest.mark.slow
def test_a_sweep_of_segments_is_reported(quick, tmp_path, mone_command):
    refused = mone_command(*quick, "-m", "memory.segment=16,0,32", f"out={tmp_path}", status=2)
    assert "memory.segment=0 is not valid" in refused.err and not list(tmp_path.iterdir())
    (tmp_path / "memory.segment=24").touch()  # so that this job fails only once it has started
    result = mone_command(*quick, "-m", "memory.segment=16,24,32", f"out={tmp_path}", status=2)
    assert result.out.count("val/loss") == 2
    mone_command("report", tmp_path)
    report = (tmp_path / "report/report.md").read_text()
    assert "](sweep-memory.segment.png)" in report and "is a file, or read-only" in report


def test_another_backbone_can_take_the_tiny_ones_recipe():
    config = composer("mone").load(["recipe=demo", "backbone.name=other"])
    assert not config.backbone.is_tiny and config.memory.segment == 32


def test_a_stored_cost_has_the_keys_that_its_command_now_gives():
    settings = Results(FIXTURES / "v1/reproduction/cost/measured").rows()[0]["settings"]
    assert settings["memory"].keys() == MemoryKeys.model_fields.keys()
    assert settings["backbone"].keys() == TinyBackbone.model_fields.keys()


def test_a_dry_run_of_the_papers_recipe_needs_no_download(tmp_path, monkeypatch, mone_command):
    monkeypatch.setattr(
        "common.base.pretrained._load", lambda *_, **__: pytest.fail("It asked the Hub.")
    )
    shape = ("memory.layers=1", "data.context=1024")
    said = mone_command("train", "dry_run=true", *shape, f"out={tmp_path / 'run'}").out
    assert "13,125 steps of 16 x 1,024 tokens" in said and not list(tmp_path.iterdir())
