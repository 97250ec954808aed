"""Every key is used or refused, on the command line and in an edited config.yaml."""

import shutil

import pytest
import yaml

from common.errors import UserError
from common.runs.folder import RunFolder
from mone.cli import PROGRAM as MONE
from proteus.cli import PROGRAM as PROTEUS
from tests.helpers import FIXTURES, composer

VERBS = [(p, name) for p in (PROTEUS, MONE) for name in p.verbs if name != "report"]


@pytest.fixture
def edited(finished_run, tmp_path):
    """Return a copy of a run, with one change to the text of its config."""

    def edit(old, new):
        run = shutil.copytree(finished_run, tmp_path / "run")
        text = (run / "config.yaml").read_text()
        assert text.count(old) == 1
        (run / "config.yaml").write_text(text.replace(old, new))
        return run / "config.yaml"

    return edit


@pytest.mark.parametrize(("program", "verb"), VERBS, ids=[f"{p.name}-{v}" for p, v in VERBS])
def test_every_verb_refuses_a_key_that_it_would_ignore(program, verb, run_command, tmp_path):
    target = ["table2", "scale=smoke", f"out={tmp_path}"] if verb == "reproduce" else []
    result = run_command(program.main, [verb, *target, "+load_from=runs/a"], 2)
    assert "There is no key load_from." in result.err


def test_only_a_training_takes_a_parent(proteus_command):
    assert "takes no parent" in proteus_command("bench", "init_from=runs/a", status=2).err


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("proteus", "+checkpoint.save_top_k=-1"),
        ("proteus", "+logger.project=mine"),
        ("proteus", "+tokenizer.revision=main"),
        ("proteus", "hydra.run.dir=elsewhere"),
        ("proteus bench", "+trainer.strateggy=ddp"),
        ("proteus eval", "+data.context=64"),
        ("proteus eval", "+trainer.precision=bf16-mixed"),
        ("proteus generate", "+schedule.blocks=2"),
        ("mone", "+backbone.steps=3"),
        ("mone", "+method.k=3"),
        ("mone cost", "+data.contxt=3"),
        ("proteus reproduce", "+proteus.seed=3"),
    ],
)
def test_so_does_every_section(name, argument):
    with pytest.raises(UserError, match=argument.lstrip("+").partition("=")[0]):
        composer(name).compose([argument])


@pytest.mark.parametrize(
    "arguments",
    [
        "model=transformer +model.write=false",
        "+model.mask_forward=true",
        "model=comba model.mixer=proteus.layers.rules.CombaMixer +model.dtype=bfloat16",
    ],
)
def test_a_key_of_another_model_is_refused(arguments, micro, tmp_path, proteus_command):
    result = proteus_command(*micro, *arguments.split(), f"out={tmp_path}", status=2)
    assert "has no effect on this model" in result.err


def test_added_keys_that_are_used_stay():
    added = ["+trainer.deterministic=true", "+width=8", "model.num_heads=${width}"]
    added += ["model.mixer=mine.Mixer", "+model.own=1"]
    for name in ("proteus", "proteus bench"):
        config = composer(name).compose(added)
        assert config["trainer"]["deterministic"] and config["model"]["num_heads"] == 8
    own_task = composer("proteus eval").compose(["eval._target_=mine.Task", "+data.own=1"])
    assert own_task["data"]["own"] == 1


def test_an_exponent_is_a_number_and_a_path_stays_text(edited, micro, proteus_command):
    file = edited("lr: 0.01", "lr: 1e-2")
    proteus_command(*micro, "schedule.blocks=4", f"out={file.parent}")  # it is the same run
    file.write_text(file.read_text().replace("validation_path: null", "validation_path: 1e3"))
    config = yaml.safe_load(proteus_command("train", "--config", file, "--cfg", "job").out)
    assert (config["optimizer"]["lr"], config["data"]["validation_path"]) == (0.01, "1e3")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "  every: 500\n",
            "  evry: 500\n",
            "unknown key checkpoint.evry.\nDid you mean checkpoint.every?",
        ),
        ("  batch_size: 4\n", "", "lacks the key data.batch_size"),
        ("seed: 0\n", "seed: 0\nsead: 3\n", "unknown key sead.\nDid you mean seed?"),
        ("seed: 0\n", "seed: 0\nhydra: {searchpath: ['pkg://this']}\n", "unknown key hydra."),
        ("seed: 0\n", "\tseed: 0\n", ": found character '\\t'"),
    ],
)
def test_a_wrong_edit_is_named(old, new, message, edited, proteus_command):
    assert message in proteus_command("train", "--config", edited(old, new), status=2).err


def test_other_verbs_name_a_removed_key_too(edited, proteus_command):
    run = edited("  max_steps: 20\n", "").parent
    assert "lacks the key trainer.max_steps" in proteus_command("eval", f"run={run}", status=2).err


@pytest.mark.parametrize("name", ["proteus", "mone"])
def test_a_released_config_is_valid(name):
    file = FIXTURES / f"v1/{name}_run/config.yaml"
    assert composer(name, saved=str(file)).load().trainer.max_steps


def test_a_fault_in_a_users_yaml_is_named(tmp_path):
    (tmp_path / "recipe").mkdir()
    for text, message in (("sead: 3", "no key sead"), ("\tseed: 3", "line 2 of .*mine.yaml")):
        (tmp_path / "recipe/mine.yaml").write_text(f"# @package _global_\n{text}\n")
        with pytest.raises(UserError, match=message):
            composer("proteus", str(tmp_path)).compose(["recipe=mine"])


def test_mones_advice_on_a_path_works(quick, corpus, tmp_path, mone_command):
    assert "data.haystack=" in mone_command(*quick, f"data.path={corpus}", status=2).err
    longer = ("data.context=400", "data.min_context=400", "trainer.max_steps=1", "backbone.steps=1")
    mone_command(*quick, *longer, f"data.haystack={corpus}", f"out={tmp_path}")
    assert RunFolder(tmp_path).is_finished()


def test_each_program_sees_its_own_recipes_alone():
    assert composer("mone").compose(["recipe=paper"]) == composer("mone").compose()
    assert composer("proteus").compose(["recipe=paper"])["size"] == "760m"
    for name, foreign in (("mone", "needles"), ("proteus", "cpu-ruler")):
        with pytest.raises(UserError, match=f"no recipe named {foreign}.\nChoose from: .*paper"):
            composer(name).compose([f"recipe={foreign}"])
        assert foreign not in composer(name).files.groups["recipe"]


def test_a_users_recipe_builds_on_ours_and_a_group_that_the_command_lacks_is_named(tmp_path):
    (tmp_path / "recipe").mkdir()
    for name, entry in (("mine", "cpu-ruler"), ("wrong", "override /size: tiny")):
        text = f"# @package _global_\ndefaults:\n  - {entry}\n"
        (tmp_path / f"recipe/{name}.yaml").write_text(text)
    mine = composer("mone", str(tmp_path))
    assert mine.compose(["recipe=mine"]) == mine.compose(["recipe=cpu-ruler"])
    with pytest.raises(UserError, match=r"recipe/wrong\.yaml chooses a size"):
        mine.compose(["recipe=wrong"])
