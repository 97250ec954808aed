"""What earlier releases stored still opens, whole. Add fixtures here; never change one."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import mone
import proteus
from common.data.token_cache import CachedShard, document_hash
from common.report.runs import Run, differing_keys
from common.runs import upgrade
from common.runs.folder import RunFolder
from common.runs.results import Results
from mone.cli import main as mone_main
from proteus.cli import main
from tests.helpers import FIXTURES
from tests.sources import source_of

V1 = FIXTURES / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())
V2 = FIXTURES / "v2"
EXPECTED_2 = json.loads((V2 / "expected.json").read_text())
TEXT = "It was the best of times, it was the worst of times."


@pytest.fixture
def copy(tmp_path, monkeypatch):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def copy_2(tmp_path, monkeypatch):
    shutil.copytree(V2, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["proteus_run", "mone_run", "mone_calibrated"])
def test_a_cut_off_run_resumes_from_its_own_config(name, copy_2, run_command):
    program = main if name == "proteus_run" else mone_main
    run_command(program, ["train", "--config", f"{name}/config.yaml", f"out={name}"], 0)
    rows, expected = RunFolder(name).metrics(), EXPECTED_2["runs"][name]
    assert [row["train/loss"] for row in rows] == pytest.approx(expected["losses"], abs=1e-4)
    assert rows[-1]["val/loss"] == pytest.approx(expected["val_loss"], abs=1e-4)


def test_a_run_whose_training_aid_is_gone_opens_and_starts_another(copy_2, mone_command):
    checkpoint = "mone_standardized/checkpoints/step-00000003.ckpt"
    resume = ("train", "--config", "mone_standardized/config.yaml", "out=mone_standardized")
    assert "memory.standardize=True" in mone_command(*resume, status=2).err
    runs = [Run(Path(name), name) for name in ("mone_run", "mone_standardized")]
    assert differing_keys(runs) == ["memory.standardize"]
    theirs = mone.load(checkpoint).model.trained_tensors()
    frozen = ("trainer.max_steps=1", "optimizer.lr=1e-12", "trainer.accelerator=cpu")
    mone_command("train", f"init_from={checkpoint}", *frozen, "out=child")
    torch.testing.assert_close(mone.load("child").model.trained_tensors(), theirs)


@pytest.mark.parametrize("name", EXPECTED_2["variants"])
def test_a_mone_variant_reads_and_writes_its_memory(name):
    reader, expected = mone.load(V2 / "variants" / name), EXPECTED_2["variants"][name]
    stored = reader.load_memory(V2 / "variants" / f"{name}.safetensors")
    torch.testing.assert_close(
        reader.write(EXPECTED_2["text"]).state, stored.state, rtol=0, atol=1e-4
    )
    logits = reader.model_with(stored)(torch.tensor([list(b"top words")])).logits[0, -1, :16]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)
    assert reader.ask(stored, "top words", 4) == expected["answer"]


def test_an_export_of_a_stored_model_reads_its_memory_files(copy_2, mone_command):
    mone_command("export", "run=variants/overlap", "out=export")
    assert mone.load("export").load_memory("variants/overlap.safetensors").segments == 4


@pytest.mark.parametrize("program", EXPECTED_2["evaluations"])
def test_stored_results_are_reported_and_scored_alike_again(program, copy_2, run_command):
    package, run = (proteus if program == "proteus" else mone), f"scored/{program}"
    lines = Path(run, "results.jsonl").read_text().splitlines()
    upgraded = [upgrade.result(json.loads(line)) for line in lines]
    stored = {(row["task"], row["method"], row["metric"]): row["value"] for row in upgraded}

    def require_stored_values():
        rows = package.results(run).query("task != 'validation'")
        assert len(rows) == len(lines)
        for row in rows.itertuples():
            expected = stored[row.task, row.method, row.metric]
            assert row.value == pytest.approx(expected, rel=1e-4)

    require_stored_values()
    for command in EXPECTED_2["evaluations"][program]:
        package.run(*command)
    require_stored_values()


@pytest.mark.parametrize("name", EXPECTED["logits"])
def test_models_give_their_logits(name):
    model = proteus.ProteusForCausalLM.from_pretrained(V1 / "models" / name)
    logits = model(torch.tensor([list(TEXT.encode())]) % 16).logits[0, -1]
    assert logits.tolist() == pytest.approx(EXPECTED["logits"][name], abs=1e-4)


def test_a_learned_schedule_keeps_its_openings():
    model = proteus.ProteusForCausalLM.from_pretrained(V1 / "models/learned")
    logits = model(torch.tensor([list(TEXT.encode())]) % 16).logits[0, ::8, 0]
    expected = [-0.8868, -0.6242, 0.2042, -0.0323, -0.4404, -0.4661, 0.3214]
    assert logits.tolist() == pytest.approx(expected, abs=2e-4)


def test_a_cut_off_hope_run_resumes(copy, proteus_command):
    proteus_command("train", "--config", "proteus_run/config.yaml", "out=proteus_run")
    rows = RunFolder("proteus_run").metrics()
    assert [row["step"] for row in rows] == [2, 4, 6]
    assert rows[-1]["val/loss"] == pytest.approx(EXPECTED["val_loss"], abs=1e-4)


def test_the_refusal_of_an_old_command_says_how_to_resume(copy, proteus_command):
    """That command's `titans` meant the form that is now `titans_v1`."""
    command, val_loss = json.loads((FIXTURES / "v1-titans/expected.json").read_text()).values()
    shutil.copytree(FIXTURES / "v1-titans/run", "run")
    refusal = proteus_command(*command, "out=run", status=2).err
    assert "model.mixer: titans_v1 there, titans here" in refusal
    resume = shlex.split(refusal.rpartition("its own config: proteus ")[2])
    for _ in ("resumes", "is finished"):
        assert "step 6" in proteus_command(*resume).out
    assert RunFolder("run").metrics()[-1]["val/loss"] == pytest.approx(val_loss, abs=1e-4)


def test_the_stable_titans_gives_its_logits():
    model = proteus.ProteusForCausalLM.from_pretrained(FIXTURES / "stable-titans")
    logits = model(torch.tensor([list(TEXT.encode())]) % 16).logits[0, -1]
    expected = json.loads((FIXTURES / "stable-titans/expected.json").read_text())
    assert logits.tolist() == pytest.approx(expected, abs=1e-4)


def test_an_export_generates(proteus_command):
    result = proteus_command(
        "generate", f"run={V1 / 'proteus_export'}", "prompt=It", "max_new_tokens=5"
    )
    assert result.out == EXPECTED["generated"]


def test_a_cached_shard_opens():
    shard = CachedShard.open(V1 / "shard")
    assert np.concatenate([shard.kept, shard.held]).tolist() == [*TEXT.encode(), 256]
    assert shard.hashes() == [document_hash(TEXT)]


def test_a_mone_run_with_its_memory_and_results(copy, run_command):
    refusal = run_command(mone_main, EXPECTED["mone_command"], 2).err
    resume = shlex.split(refusal.rpartition("its own config: mone ")[2])
    assert "step 2" in run_command(mone_main, resume, 0).out
    reader = mone.load("mone_run")
    memory, again = reader.load_memory("memory.safetensors"), reader.write(TEXT)
    assert (memory.tokens, memory.segments) == (again.tokens, again.segments)
    torch.testing.assert_close(memory.state, again.state, rtol=0, atol=1e-4)
    assert reader.ask(memory, "top words", 4) == EXPECTED["answer"]
    assert [row["metric"] for row in Results(V1 / "mone_run").rows()] == ["match", "strict"]


def test_a_branch_of_a_stored_mone_run_takes_no_default_that_its_parent_lacked(copy, mone_command):
    branch = ("resume_from=mone_run", "trainer.max_steps=3", "trainer.accelerator=cpu")
    assert "step 3" in mone_command("train", *branch, "out=branch").out
    assert RunFolder("branch").config()["same_final_lr"] is False


def test_a_cut_off_mone_run_keeps_the_tokens_that_it_began_with(copy, mone_command, monkeypatch):
    """Its backbone has SentencePiece, a start token and a chat template."""
    monkeypatch.chdir("mone_chat")
    mone_command("train", "--config", "run/config.yaml", "out=run")
    assert RunFolder("run").metrics()[-1]["val/loss"] == pytest.approx(6.386574, abs=1e-4)

    mone_command("export", "run=run", "out=export")
    evaluate = ("eval", "run=export", "eval.tasks=[niah_single_1]", "eval.samples=2")
    mone_command(*evaluate)
    results = Results(Path("export"))
    row = results.rows()[0]
    assert [sample["tokens"] for sample in results.samples(row)] == [361, 364]
    assert results.samples(row)[1]["prediction"] == "+" * 9

    # The baseline was not trained on those tokens, and gets the backbone's own.
    mone_command(*evaluate, "method=icl")
    assert [sample["tokens"] for sample in results.samples(results.rows()[-1])] != [361, 364]


def test_an_older_export_reads_special_tokens_once_exported_again(tmp_path, proteus_command):
    proteus_command("export", f"run={V1 / 'proteus_export'}", f"out={tmp_path}")
    assert AutoTokenizer.from_pretrained(tmp_path)("a<|endoftext|>").input_ids == [97, 256]


def test_a_reproduction_is_reported_with_its_results_and_its_failure(copy, run_command):
    run_command(mone_main, ["report", "reproduction"], 0)
    assert "Exit status 1." in Path("reproduction/report/problems.csv").read_text()
    assert "missing" in Path("reproduction/report/table2.csv").read_text()
    measured = Path("reproduction/report/table2-measured.csv").read_text()
    assert measured.count("Scale: smoke") == 12 and "missing" not in measured


def test_the_results_of_a_run_are_reported(copy, run_command):
    run_command(mone_main, ["report", "mone_run"], 0)
    assert (
        "mone_run,question,fwe,mone,136,top words"
        in Path("mone_run/report/predictions.csv").read_text()
    )


def test_a_kept_listing_spares_the_hub(tmp_path):
    kept = tmp_path / "hub/a/b" / ("0" * 40) / "sample/100BT.json"
    kept.parent.mkdir(parents=True)
    shutil.copy(V1 / "listing.json", kept)
    source = source_of("fineweb", path="a/b", revision="0" * 40, context=8, cache_dir=tmp_path)
    assert [shard.identity for shard in source.shards()] == [["text", "0123abcd"]]


def test_an_older_config_repeats_its_run(copy, proteus_command):
    proteus_command("train", "--config", "proteus_run/config.yaml", "out=again")
    last = RunFolder("again").metrics()[-1]
    assert last["val/loss"] == pytest.approx(EXPECTED["val_loss"], abs=1e-4)


def test_an_older_mone_config_repeats_its_run(copy, run_command):
    run_command(mone_main, ["train", "--config", "mone_run/config.yaml", "out=again"], 0)
    ours, expected = (RunFolder(run).metrics()[-1]["val/loss"] for run in ("again", "mone_run"))
    assert ours == pytest.approx(expected, abs=1e-3)
