import shutil

import pytest
import yaml

from common.runs.folder import RunFolder
from tests.helpers import MODELS, snapshot, write_jsonl

AWKWARD = "données (1), ${x} it's \\${y} [a]=b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("schedule.blcks=4", "no key schedule.blcks.\nDid you mean schedule.blocks?"),
        ("model=titan", "no model named titan.\nChoose from: comba"),
        ("+model.chunks=3", "no key model.chunks.\nDid you mean model.chunk?"),
        ("model=comba schedule.blocks=17", "more than the memory's 16 coordinates"),
        ("model=transformer schedule.blocks=16", "no memory for a schedule"),
        ("model=transformer schedule=power", "no memory for a schedule"),
        ("model=hope model.periods=[0]", "model.periods=0"),
        ("model.num_heads=5", "does not split into 5 heads"),
        ("model.hidden_size=65536", "Choose a smaller model"),
        ("schedule.blocks=1,2", "Add -m"),
        ("seed", "`seed` cannot be read"),
        ("seed=[a=1]", "Quote items that hold ="),
        ("seed=abc", "seed=abc is not valid"),
        ("kernel=triton", "kernel=triton is not available"),
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("trainer.max_steps=0", "trainer.max_steps=0"),
        ("trainer.precision=16-mixed", "Use one of"),
        ("trainer.accelerator=abacus", "Lightning rejects"),
        ("trainer.devices=3", "does not split over 3 devices"),
        ("+trainer.accumulate_grad_batches=2", "accumulation is derived from"),
        ("data.batch_size=0", "data.batch_size=0"),
        ("data.path=nowhere", "data.path=nowhere does not exist"),
        ("data.path=empty", "holds no corpus files"),
        ("data.path=blank.jsonl", "The corpus is empty"),
        ("data.path=short.jsonl", "has 6 tokens, and one sequence takes 65"),
        ("data.validation_path=short.jsonl", "data.validation_path has 6 tokens"),
        ("data=stdlib", "takes no data.path"),
        ("tokenizer.name=empty", "tokenizer empty cannot be loaded"),
        ("out=short.jsonl/run", "cannot be written"),
        ("out=taken", "is not a run, but holds config.yaml"),
        ("trainer.strategy=ddp_spawn", "Use trainer=ddp"),
        ("optimizer._target_=torch.optim.SGD", "cannot be used as the optimizer"),
        ("model=hope optimizer._target_=torch.optim.AdamW", "GatedAdamW"),
        ("~trainer.max_steps", "would delete a key"),
        ("data.path=" + "x" * 999, "does not exist"),
        ("--config taken/config.yaml", "lacks the key"),
        ("--bogus", "unrecognized arguments"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(
    arguments, message, micro, tmp_path, monkeypatch, proteus_command
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for name, text in (("blank.jsonl", " "), ("short.jsonl", "short"), ("taken/config.yaml", "")):
        write_jsonl(tmp_path / name, [text])
    before = snapshot(tmp_path), set(tmp_path.iterdir())
    result = proteus_command(*micro, *arguments.split(), status=2)
    assert message in result.err and not result.out
    assert (snapshot(tmp_path), set(tmp_path.iterdir())) == before


def test_help_lists_verbs_and_groups(proteus_command):
    text = proteus_command("--help").out
    assert all(word in text for word in ("train:", "generate:", "export:", ", ".join(MODELS)))
    assert "There is no subcommand" in proteus_command("trian", status=2).err


def test_with_no_overrides_it_needs_no_download(tmp_path, monkeypatch, proteus_command):
    monkeypatch.chdir(tmp_path)
    config = yaml.safe_load(proteus_command("train", "--cfg", "job").out)
    assert (config["size"], config["tokenizer"]["name"]) == ("tiny", "bytes")
    proteus_command("train", "trainer.max_steps=1", "data.validation_samples=1")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_paths_stay_literal_and_a_saved_config_repeats_the_run(
    micro, corpus, tmp_path, proteus_command
):
    data, first, second = tmp_path / f"{AWKWARD}.jsonl", tmp_path / AWKWARD, tmp_path / "second"
    shutil.copy(corpus, data)
    proteus_command(*micro, "model=comba", f"data.path={data}", f"out={first}")
    assert RunFolder(first).config()["data"]["path"] == str(data)
    proteus_command("train", "--config", first / "config.yaml", f"out={second}")
    assert len({(run / "model/model.safetensors").read_bytes() for run in (first, second)}) == 1
    for change, message in (("data.context=32", "horizon"), ("model=swla", "cannot be chosen")):
        again = proteus_command("train", "--config", first / "config.yaml", change, status=2)
        assert message in again.err


def test_a_sweep_gives_each_job_a_folder_and_outlives_a_failing_one(
    micro, tmp_path, proteus_command
):
    sweep = ("-m", "seed=range(3,4)", "schedule.blocks=99,1,4", "trainer.max_steps=2")
    result = proteus_command(*micro, *sweep, f"out={tmp_path / 'a,b'}", status=2)
    assert "Job schedule.blocks=99,seed=3 failed" in result.err
    assert result.out.count("val/loss") == len(list(tmp_path.glob("a,b/*/run.json"))) == 2
    proteus_command("report", tmp_path / "a,b")
    report = (tmp_path / "a,b/report/report.md").read_text()
    assert "| schedule.blocks=99,seed=3 | schedule.blocks=99 is more than the memory's" in report
    assert "](sweep-schedule.blocks.png)" in report
    for blocks in (1, 4):
        config = RunFolder(tmp_path / f"a,b/schedule.blocks={blocks},seed=3").config()
        assert (config["schedule"]["blocks"], config["seed"]) == (blocks, 3)


def test_a_typo_in_the_last_job_stops_a_sweep_before_the_first(micro, tmp_path, proteus_command):
    proteus_command(*micro, "-m", "model=comba,titan", f"out={tmp_path / 'sweep'}", status=2)
    assert not (tmp_path / "sweep").exists()
