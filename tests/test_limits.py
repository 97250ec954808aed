"""A size that is too large is refused at once, and a length too short gets one that fits."""

import re

import pytest

from common.config.catalog import CONFIGS
from common.config.values import dotted
from common.errors import UserError
from mone.cli import main as mone_main
from proteus.cli import main as proteus_main
from tests.helpers import SCHEMAS, composer

LIMITS = {k.name: k.limit for s in SCHEMAS for k in s.all_keys() if k.limit}

# With `run=absent`, any other refusal shows that the command went on to load something.
COMMANDS = [
    (proteus_main, "proteus", "train model=titans"),
    (proteus_main, "proteus", "train model=swla"),
    (proteus_main, "proteus", "train model.head_dim=8 model.value_expansion=1"),
    (proteus_main, "proteus", "train model=titans_mag model.attention_window=8 tokenizer=bpe"),
    (proteus_main, "proteus bench", "bench"),
    (proteus_main, "proteus eval", "eval run=absent"),
    (proteus_main, "proteus eval", "eval run=absent eval=harness eval.shots=0"),
    (proteus_main, "proteus prepare", "prepare workers=1"),
    (proteus_main, "proteus generate", "generate run=absent"),
    (mone_main, "mone", "train recipe=tiny"),
    (mone_main, "mone", "train recipe=squad"),
    (mone_main, "mone bench", "bench recipe=tiny"),
    (mone_main, "mone cost", "cost recipe=tiny"),
    (mone_main, "mone eval", "eval run=absent eval=serving"),
    (mone_main, "mone eval", "eval run=absent eval=qa method=keydiff"),
    (mone_main, "mone ask", "ask run=absent"),
]


def test_every_limit_is_enforced_by_a_command_and_every_command_has_them(
    run_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    untried = set(LIMITS)
    for program, name, command in COMMANDS:
        keys = dotted(composer(name).compose(command.split()[1:])).keys() & LIMITS.keys()
        for key in sorted(keys & untried) or [min(keys)]:
            refusal = run_command(program, [*command.split(), f"{key}={10**12}"], 2).err
            assert f" {key}={10**12} is too large.\nGive at most {LIMITS[key]:,}." in refusal
        untried -= keys
    assert not untried and not list(tmp_path.iterdir())


def test_a_reproduction_is_refused_before_its_training(tmp_path, proteus_command):
    command = ("reproduce", "table2", "scale=smoke", f"proteus.needle_lengths=[{10**12}]")
    assert "is too large" in proteus_command(*command, f"out={tmp_path}", status=2).err
    assert not list(tmp_path.iterdir())


def test_a_limit_is_accepted_and_holds_for_each_item_of_a_list():
    def parse(length):
        arguments = ["run=a", f"eval.lengths=[8,{length}]"]
        return composer("proteus eval").load(arguments)

    assert parse(2**24).eval.lengths == [8, 2**24]
    with pytest.raises(UserError, match=r"eval\.lengths=16777217 is too large"):
        parse(2**24 + 1)


def test_the_largest_recipes_stay_far_below_the_limits():
    sizes = [("proteus", f"size={file.stem}") for file in CONFIGS.glob("proteus/size/*.yaml")]
    for name, choice in [*sizes, ("mone cost", "backbone=qwen2.5-0.5b")]:
        for key, value in dotted(composer(name).compose([choice])).items():
            if key in LIMITS and value not in (None, [], "auto"):
                assert 16 * max(value if isinstance(value, list) else [value]) <= LIMITS[key], key


def advised(refusal):
    return int(re.search(r"shortest that fits is (\d+)", refusal.err)[1])


@pytest.mark.parametrize(
    "tasks", ["eval=fwe", "eval=niah eval.tasks=[niah_single_1,niah_single_3]"]
)
def test_the_shortest_length_of_an_evaluation_fits(tasks, finished_run, tmp_path, proteus_command):
    command = ["eval", f"run={finished_run}", f"out={tmp_path}", *tasks.split()]
    command += ["eval.samples=8", "data.max_new_tokens=2", "data.haystack=words"]
    shortest = advised(proteus_command(*command, "eval.lengths=16", status=2))
    proteus_command(*command, f"eval.lengths={shortest - 1}", status=2)
    proteus_command(*command, f"eval.lengths={shortest}")


def test_the_shortest_lengths_of_mone_fit(quick, mone_run, tmp_path, mone_command):
    command = ("eval", f"run={mone_run}", f"out={tmp_path}", "eval.samples=3", "eval.controls=true")
    shortest = advised(mone_command(*command, "eval.lengths=5", status=2))
    mone_command(*command, f"eval.lengths={shortest}")

    command = (*quick, "backbone.steps=1", "trainer.max_steps=1", f"out={tmp_path / 'run'}")
    shortest = advised(mone_command(*command, "data.context=8", "data.min_context=8", status=2))
    mone_command(*command, f"data.context={shortest}", f"data.min_context={shortest}")
