"""`resume_from`, `init_from`, milestones, and a checkpoint or a folder as `run`."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import mone
import proteus
from common.base.files import read_json
from common.config.training import Optimizer
from common.data.tokenizer import Tokenizer
from common.runs import upgrade
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.results import Results
from proteus.cli import main
from proteus.config import model_config
from proteus.schema.model import Model
from proteus.schema.training import TrainConfig
from tests.helpers import FIXTURES, ROOT, compose, composer, history, random_ids, snapshot, weights
from tests.small_models import small_tokenizer


def checkpoint(run, step):
    return Checkpoints(run / "checkpoints").path(step)


def same_weights(a, b):
    return all(torch.equal(tensor, weights(b)[key]) for key, tensor in weights(a).items())


@pytest.fixture(scope="module")
def wsd(micro):
    keys = ("optimizer.schedule=wsd", "optimizer.warmup_steps=2", "trainer.log_every_n_steps=1")
    return (*micro, "model=comba", "schedule.blocks=4", *keys)


@pytest.fixture(scope="module")
def parent(tmp_path_factory, wsd):
    out = tmp_path_factory.mktemp("parent") / "run"
    saving = ("checkpoint.every=1", "checkpoint.keep_every=4", "trainer.max_steps=10")
    assert main([*wsd, *saving, f"out={out}"]) == 0
    before = snapshot(out)
    yield out
    assert snapshot(out) == before


def test_wsd_rises_stays_and_falls():
    keys = {"schedule": "wsd", "warmup_steps": 2, "decay": 0.3, "lr": 1.0, "final_lr_share": 0.0}
    optimizer = Optimizer.parse(compose()["optimizer"] | keys)
    rates = [optimizer.learning_rate(step, 10) for step in range(1, 11)]
    assert rates == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    usual = optimizer.replace(warmup_steps=None)
    assert usual.learning_rate(50, 1000) == usual.learning_rate(50, 2000) == 0.5


def test_a_branch_from_a_milestone_ends_as_its_parent(parent, tmp_path, proteus_command):
    assert Checkpoints(parent / "checkpoints").steps() == [4, 8, 9, 10]
    branch = ("train", f"resume_from={checkpoint(parent, 4)}", "trainer.accelerator=cpu")
    proteus_command(*branch, f"out={tmp_path}")
    assert same_weights(parent, tmp_path) and history(parent) == history(tmp_path)
    recorded = RunFolder(tmp_path).record()["parent"]
    assert (recorded["id"], recorded["step"]) == (RunFolder(parent).record()["id"], 4)


def test_a_longer_branch_of_wsd_is_the_run_that_was_planned_so(
    parent, wsd, tmp_path, proteus_command
):
    proteus_command(*wsd, "trainer.max_steps=20", f"out={tmp_path / 'planned'}")
    for step in (8, 9):  # the parent's decay begins with step 9
        start = f"resume_from={checkpoint(parent, step)}"
        proteus_command(*wsd, start, "trainer.max_steps=20", f"out={tmp_path / str(step)}")
    assert same_weights(tmp_path / "planned", tmp_path / "8")
    assert not same_weights(tmp_path / "planned", tmp_path / "9")


def test_a_branch_resumes_once_its_parent_is_gone(parent, tmp_path, proteus_command):
    copy, out = shutil.copytree(parent, tmp_path / "parent"), tmp_path / "branch"
    branch = (
        "train",
        f"resume_from={checkpoint(copy, 4)}",
        "trainer.accelerator=cpu",
        f"out={out}",
    )
    proteus_command(*branch)
    for folder in (copy, out / "model"):
        shutil.rmtree(folder)
    checkpoint(out, 10).unlink()
    proteus_command(*branch, "checkpoint.keep_every=null")
    assert same_weights(parent, out) and checkpoint(out, 8).exists()


def test_a_model_is_extended_from_1024_tokens_to_4096(micro, tmp_path, proteus_command):
    short = ("model=comba", "data.context=1024", "data.batch_size=1", "trainer.log_every_n_steps=1")
    proteus_command(*micro, *short, "trainer.max_steps=40", f"out={tmp_path / 'short'}")
    longer = (f"init_from={tmp_path / 'short'}", "data.context=4096", "trainer.max_steps=1")
    proteus_command("train", *longer, "trainer.accelerator=cpu", f"out={tmp_path / 'long'}")
    (fresh, *_, trained), (first,) = history(tmp_path / "short"), history(tmp_path / "long")
    assert abs(first["train/loss"] - trained["train/loss"]) < 0.2 < fresh["train/loss"] - 4
    assert RunFolder(tmp_path / "long").config()["schedule"]["horizon"] == 4096


def test_a_child_takes_from_its_parent_what_its_command_leaves_out(parent):
    config = compose(f"init_from={parent}", "data=stdlib", "schedule=power", "trainer=ddp")
    ours = RunFolder(parent).config()
    assert (config["model"], config["optimizer"]) == (ours["model"], ours["optimizer"])
    assert "path" not in config["data"] and config["data"]["context"] == 64
    assert (config["schedule"]["name"], config["schedule"]["horizon"]) == ("power", 64)
    assert (config["trainer"]["strategy"], config["trainer"]["max_steps"]) == ("ddp", 10)
    assert config["schedule"]["blocks"] == 4
    for group in ("data=recall", "model=comba"):  # neither brings the default size's keys
        config = compose(f"init_from={parent}", group)
        assert (config["model"], config["optimizer"]) == (ours["model"], ours["optimizer"])


def test_hopes_blocks_open_over_a_childs_steps_and_as_before_in_a_branch(
    micro, tmp_path, proteus_command
):
    proteus_command(
        *micro, "model=hope", "schedule.blocks=4", "trainer.max_steps=40", f"out={tmp_path}"
    )
    commands = {"init_from={} trainer.max_steps=8": 8, "init_from={} schedule=power": 40}
    for command, horizon in (commands | {"resume_from={} trainer.max_steps=80": 40}).items():
        assert compose(*command.format(tmp_path).split())["schedule"]["horizon"] == horizon


@pytest.mark.parametrize("source", ["export", "checkpoint", "released"])
def test_init_from_takes_the_weights(source, parent, wsd, tmp_path, proteus_command):
    start, command = checkpoint(parent, 4), (*wsd, "schedule=learned")
    if source == "export":
        proteus_command("export", f"run={start}", f"out={(start := tmp_path / 'export')}")
    if source == "released":
        start = min((FIXTURES / "v1/proteus_run/checkpoints").glob("*.ckpt"))
        command = ("train", *(key for key in wsd if key.startswith(("data", "trainer.acc"))))
    frozen = ("optimizer.lr=1e-30", "trainer.max_steps=1", f"out={tmp_path / 'child'}")
    proteus_command(*command, f"init_from={start}", *frozen)
    expected, actual = (proteus.load(run)[0].state_dict() for run in (start, tmp_path / "child"))
    torch.testing.assert_close({key: actual[key] for key in expected}, dict(expected))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("init_from={run} model.hidden_size=64", "model.hidden_size: 32 there, 64 here"),
        ("init_from={run} model.num_heads=1", "model.num_heads: 2 there, 1 here"),
        ("init_from={run} size=micro model=swla", "model.mixer: comba there, swla here"),
        ("init_from={run} tokenizer.name={other}", "tokenizer: 257 tokens"),
        ("init_from={run} model.num_heads=1 dry_run=true", "2 there, 1 here"),
        ("resume_from={run}/nothing", "does not exist"),
        ("init_from={run}/nothing", "does not exist"),
        ("init_from={run} out={run}", "would change the parent"),
        ("init_from={run} resume_from={run}", "one parent"),
        ("resume_from={run}", "Raise trainer.max_steps"),
        ("resume_from={run} trainer.max_steps=20 data.context=32", "data.context: 64 there, 32"),
        ("resume_from={run}/model", "give it as init_from="),
        ("resume_from={run}/checkpoints/step-00000005.ckpt", "are: step-00000004.ckpt, step"),
    ],
)
def test_a_parent_that_does_not_fit_is_refused(
    arguments, message, parent, tmp_path, proteus_command
):
    small_tokenizer("byte_level", False).save_pretrained(tmp_path / "other")
    given = arguments.format(run=parent, other=tmp_path / "other").split()
    assert message in proteus_command("train", f"out={tmp_path / 'child'}", *given, status=2).err
    assert not (tmp_path / "child").exists()


def test_a_checkpoint_runs_no_code_and_a_damaged_one_is_named(parent, tmp_path, proteus_command):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    run = shutil.copytree(parent, tmp_path / "run")
    torch.save({"state_dict": Planted(), "global_step": 4}, checkpoint(run, 4))
    checkpoint(run, 8).write_bytes(checkpoint(run, 8).read_bytes()[:5000])
    for step in (4, 8):
        asked = ("generate", f"run={checkpoint(run, step)}", "prompt=a")
        assert "is damaged" in proteus_command(*asked, status=2).err
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("mixer: comba", "mixer: planted.Mixer"))
    for asked in (f"generate prompt=a run={checkpoint(run, 9)}", f"train init_from={run}"):
        assert "would run its code" in proteus_command(*asked.split(), status=2).err
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_is_the_model_of_its_step(parent, tmp_path, proteus_command):
    run, ids = shutil.copytree(parent, tmp_path / "run"), random_ids(1, 20)
    final = proteus.load(run)[0](ids).logits
    shutil.rmtree(run / "model")
    assert torch.equal(proteus.load(checkpoint(run, 10))[0](ids).logits, final)
    proteus_command("eval", f"run={run / 'checkpoints'}", "eval=perplexity", "eval.samples=4")
    scores = [Results(checkpoint(run, s).with_suffix("")).rows()[0]["value"] for s in (4, 10)]
    assert scores[0] > scores[1]
    assert set(proteus.results(run / "checkpoints").query("seed == 0")["step"]) == {4, 8, 9, 10}


def test_a_folder_of_runs_is_evaluated_past_one_that_is_unfinished(
    parent, tmp_path, proteus_command
):
    for name in ("a", "cut", "deep/b"):
        shutil.copytree(parent, tmp_path / "sweep" / name)
    shutil.rmtree(tmp_path / "sweep/cut/model")
    asked = ("eval", f"run={tmp_path / 'sweep'}", "eval=perplexity", "eval.samples=4")
    assert "Job cut failed" in proteus_command(*asked, status=2).err
    assert Results(tmp_path / "sweep/a").rows() == Results(tmp_path / "sweep/deep/b").rows() != []
    shutil.rmtree(tmp_path / "sweep/cut")
    proteus_command(*asked, f"out={tmp_path / 'apart'}")
    assert Results(tmp_path / "apart/deep/b").rows() == Results(tmp_path / "sweep/a").rows()


def test_mone_branches_and_starts_from_a_parent(quick, tmp_path, mone_command):
    run = tmp_path / "run"
    mone_command(*quick, "checkpoint.keep_every=2", f"out={run}")
    on_cpu = ("train", "trainer.accelerator=cpu")
    mone_command(*on_cpu, f"resume_from={checkpoint(run, 2)}", f"out={tmp_path / 'branch'}")
    assert same_weights(run, tmp_path / "branch")
    assert mone.load(checkpoint(run, 6)).fingerprint == mone.load(run).fingerprint

    mone_command("export", f"run={checkpoint(run, 2)}", f"out={tmp_path / 'export'}")
    start = (
        f"init_from={tmp_path / 'export'}",
        "optimizer.lr=1e-30",
        "memory.segment=16",
        "seed=1",
    )
    mone_command(*on_cpu, *start, "trainer.max_steps=1", f"out={tmp_path / 'child'}")
    early = mone.load(checkpoint(run, 2)).model.trained_tensors()
    torch.testing.assert_close(weights(tmp_path / "child"), early)
    described = (json.loads((r / "model/mone.json").read_text()) for r in (run, tmp_path / "child"))
    assert len({each["backbone_fingerprint"] for each in described}) == 1
    refused = mone_command(
        *on_cpu, f"init_from={run}", "memory.rank=8", f"out={tmp_path / 'x'}", status=2
    )
    assert "memory.rank: 64 there, 8 here" in refused.err
    other = (f"init_from={run}", "backbone.steps=5", f"out={tmp_path / 'x'}")
    assert "backbone.steps: 3 there" in mone_command(*on_cpu, *other, status=2).err

    file = run / "backbone/model.safetensors"
    changed = {key: 2 * x for key, x in load_file(file).items()}
    save_file(changed, file, {"format": "pt"})
    other = (f"resume_from={checkpoint(run, 2)}", f"out={tmp_path / 'x'}")
    assert "have changed" in mone_command(*on_cpu, *other, status=2).err


def test_a_dry_run_gives_the_time_at_the_stated_mfu(proteus_command):
    def hours(*keys):
        line = proteus_command(
            "train", "size=micro", "model=comba", "dry_run=true", *keys
        ).out.splitlines()[-1]
        flops, _, _, hours = line.split()[:4]
        return float(flops), float(hours.replace(",", "")), line

    flops, usual, line = hours("trainer.max_steps=1000000000000", "gpu=a100", "mfu=0.5")
    assert usual == pytest.approx(flops / 156e12 / 3600, rel=0.01) and "MFU of 50%" in line
    assert flops == pytest.approx(6 * (2 * 12 * 32**2 + 32 * 257) * 256e12, rel=0.5)


def test_a_child_uses_the_weights_as_its_parent_did(micro, tmp_path, proteus_command):
    run, export = tmp_path / "run", tmp_path / "export"
    hybrid = ("model=comba", "model.pattern=[comba,window]")
    reading = "schedule=power schedule.blocks=2 schedule.axis=values schedule.renormalize=true"
    keys = (*hybrid, *reading.split(), "model.attention_window=8", "trainer.max_steps=1")
    proteus_command(*micro, *keys, f"out={run}")
    proteus_command("export", f"run={run}", f"out={export}")
    theirs = RunFolder(run).config()
    for parent in (run, export):
        for groups in ((), hybrid, ("size=micro", *hybrid)):
            config = compose(f"init_from={parent}", *groups)
            assert config["schedule"] == theirs["schedule"] and config["size"] == "micro"
            config["model"]["intermediate_size"] = None  # an export has the width that null gave
            assert (
                Model.parse(config["model"]).model_dump()
                == Model.parse(theirs["model"]).model_dump()
            )
        chosen = compose(f"init_from={parent}", "schedule=uniform", "model.attention_window=4")
        assert (chosen["schedule"]["name"], chosen["schedule"]["axis"]) == ("uniform", "values")
        assert "exponent" not in chosen["schedule"] and chosen["model"]["attention_window"] == 4
    (file := run / "config.yaml").write_text(file.read_text().replace("window: 8", "window: null"))
    assert compose(f"init_from={run}", "data.context=256")["model"]["attention_window"] == 64 / 4
    frozen = ("optimizer.lr=1e-30", "trainer.max_steps=1", "trainer.accelerator=cpu")
    proteus_command("train", f"init_from={export}", *micro[2:4], *frozen, f"out={tmp_path / 'c'}")
    ours, expected = (proteus.load(p)[0](random_ids(1, 40)).logits for p in (tmp_path / "c", run))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    "name", ["proteus_export", *(f"models/{m}" for m in ("titans", "learned"))]
)
def test_a_stored_export_is_inherited_from(name):
    saved = upgrade.proteus_model(read_json(FIXTURES / "v1" / name / "config.json"))
    config = TrainConfig.parse(compose(f"init_from={FIXTURES / 'v1' / name}"))
    built = model_config(config, Tokenizer("bytes")).to_dict()
    saved["schedule"] |= {"axis": "keys", "renormalize": False}
    for key in ("mixer", "mixer_options", "schedule", "periods", "hidden_size", "num_heads"):
        assert built[key] == saved[key]


def test_a_mone_export_passes_on_its_memory_unless_a_recipe_sets_it():
    export = ROOT / "pretrained/smollm2-135m-squad-aided"
    saved = upgrade.mone_model(read_json(export / "mone.json"))
    config = composer("mone").compose([f"init_from={export}"])
    assert config["memory"] == saved["memory"] and config["backbone"]["name"] == saved["backbone"]
    assert saved["data"].items() <= config["data"].items()
    memory = composer("mone").compose([f"init_from={export}", "recipe=calibrated"])["memory"]
    assert (memory["overlap"], memory["token_values"]) == (32, True)


def test_a_branch_warms_up_from_its_parents_last_rate(micro, tmp_path, proteus_command):
    short = ("model=comba", "trainer.log_every_n_steps=1", "trainer.max_steps=8")
    proteus_command(*micro, *short, f"out={tmp_path / 'short'}")
    longer = ("train", f"resume_from={tmp_path / 'short'}", "trainer.max_steps=40")
    longer += ("checkpoint.keep_every=10", "trainer.accelerator=cpu", f"out={tmp_path / 'long'}")
    proteus_command(*longer)
    rates = [row["learning_rate"] for row in history(tmp_path / "long")]
    cosine = partial(RunFolder(tmp_path / "long").training().optimizer.learning_rate, steps=40)
    assert cosine(9) > 6 * rates[7]  # which would be the jump
    expected = [rates[7] + (cosine(8 + i) - rates[7]) * i / 8 for i in range(1, 9)]
    assert rates[8:] == pytest.approx(expected + [cosine(step) for step in range(17, 41)])

    whole = history(tmp_path / "long")
    shutil.rmtree(tmp_path / "long/model")
    for step in (20, 30, 40):
        checkpoint(tmp_path / "long", step).unlink()
    proteus_command(*longer)  # it resumes within the warm-up
    assert history(tmp_path / "long") == whole
