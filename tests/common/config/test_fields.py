"""The fields are the one account of the keys."""

import os
import re

import pytest

from common.cli.config import Composer
from common.cli.reference import keys_help
from common.cli.sweeps import expand
from common.config.fields import Count, Location
from common.errors import UserError
from mone.cli import PROGRAM as MONE
from proteus.cli import PROGRAM as PROTEUS
from proteus.schema.training import TrainConfig
from tests.helpers import SCHEMAS, compose, composer, python

QUICK = """
import sys, mone.cli, proteus.cli
for main in (proteus.cli.main, mone.cli.main):
    assert main(["--help"]) == main(["train", "--help"]) == main(["train", "--cfg", "job"]) == 0
    for wrong in ("trian", "train sead=1", "train +sead=1", "train seed=a", "train -m seed=0,a",
                  "eval run=a eval.samples=9999999", "reproduce all sead=1", "reproduce inline=2"):
        assert main(wrong.split()) == 2, wrong
assert not {"torch", "transformers", "numpy"} & sys.modules.keys()
"""


def test_help_and_refusals_come_before_torch_is_imported(tmp_path):
    said = python("-c", QUICK, cwd=tmp_path).stderr
    assert said.count("Did you mean seed?") == 6 and not list(tmp_path.iterdir())


def test_every_key_has_a_meaning_in_whole_sentences():
    for schema in SCHEMAS:
        for key in schema.all_keys():
            assert key.section or key.meaning.endswith("."), key.name


@pytest.mark.parametrize(
    "name",
    ["proteus", "proteus eval", "proteus reproduce", "mone", "mone eval", "mone reproduce"],
)
def test_every_option_that_help_lists_is_accepted(name):
    for group, options in composer(name).files.groups.items():
        for option in options:
            arguments = [f"{group}={option}", *["run=a"] * name.endswith("eval")]
            assert composer(name).load(arguments)


@pytest.mark.parametrize(
    ("program", "verb", "option"),
    [
        (MONE, "train", "data=recall"),
        (MONE, "train", "method=rag"),
        (MONE, "cost", "method=lora"),
        (MONE, "eval", "eval=mqar"),
    ],
)
def test_help_leaves_out_what_is_refused(program, verb, option, mone_run, run_command, tmp_path):
    group, _, name = option.partition("=")
    listed = re.search(f"  {group}= (.*)", run_command(program.main, [verb, "--help"], 0).out)
    assert name not in listed[1].split(", ")
    rest = f"run={mone_run}" if verb == "eval" else "recipe=tiny"
    run_command(program.main, [verb, option, rest, f"out={tmp_path}"], 2)


def test_help_has_only_the_keys_of_its_options():
    def listed(program, verb):
        return {line.split(":")[0].strip() for line in keys_help(program.verbs[verb].config)}

    assert {"data.pairs", "model.window"} <= listed(PROTEUS, "train")
    assert "data.haystack" in listed(MONE, "train") and "method.k" in listed(MONE, "eval")
    assert not {"data.pairs", "model.window", "method.k"} & listed(MONE, "train")


def test_a_new_key_takes_one_field():
    class Wider(TrainConfig):
        parent: Location | None = None
        """An earlier run."""
        keep: Count = 2
        """The checkpoints to keep."""
        epochs: Count = 1
        """Passes over the data."""

    wider = Composer(Wider)
    assert wider.compose() == compose() | {"parent": None, "keep": 2, "epochs": 1}
    assert wider.load(["parent=a,b ${c}"]).parent == "a,b ${c}"
    assert wider.load(["seed=${keep}"]).seed == 2
    assert [wider.load(job).keep for job in expand(wider, ["keep=3,4"]).values()] == [3, 4]
    assert "      The checkpoints to keep." in keys_help(Wider)
    with pytest.raises(UserError, match=r"keep=0 is not valid.\nGive a whole number"):
        wider.load(["keep=0"])
    with pytest.raises(UserError, match="Did you mean epochs"):
        wider.load(["epoch=2"])


def test_a_path_need_not_be_utf8():
    out = os.fsdecode(b"runs/caf\xe9")
    assert TrainConfig.parse(compose(f"out={out}")).out == out


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("checkpoint=5", "Give its keys"),
        ("optimizer.betas=[0.9,1.5]", r"optimizer.betas=1.5 is not valid.\nGive a pair"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("trainer.max_steps=true", "trainer.max_steps=True"),
        ("lr=1", "Did you mean optimizer.lr"),
        ("model.window=3", "It is available with model.mixer=swla"),
        ("data.pairs=3", "It is available with data=recall"),
    ],
)
def test_a_refusal_names_the_key_and_the_fix(argument, message):
    with pytest.raises(UserError, match=message):
        TrainConfig.parse(compose(argument))
