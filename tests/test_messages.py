"""What the commands print to someone who follows the tutorials."""

import json
import re
import subprocess

import pytest

from common.base.terminal import progress_bar
from common.eval.evaluation import describe
from common.runs.results import Results
from common.tasks.ruler import comparability_note
from tests.helpers import ROOT

CHANGED = {
    "fwe_pool": 32,
    "haystack": "manual",
    "any_offset": True,
    "values": [1, 99],
    "max_new_tokens": 6,
}


@pytest.mark.parametrize(
    ("tasks", "listed"),
    [
        ("fwe", "fwe_pool max_new_tokens"),
        ("niah_single_1", "values max_new_tokens"),
        ("niah_single_2", "haystack any_offset values max_new_tokens"),
        ("niah_single_3", "haystack any_offset max_new_tokens"),
        ("fwe niah_single_1", "fwe_pool max_new_tokens values"),
    ],
)
def test_the_note_on_ruler_lists_the_settings_that_the_tasks_read(tasks, listed):
    rows = [{"task": task, "settings": {"not_ruler": CHANGED}} for task in tasks.split()]
    assert re.findall(r"(\w+)=", comparability_note(rows)) == listed.split()


def test_there_is_no_note_if_no_change_matters():
    settings = {"not_ruler": {"haystack": "words"}}
    assert not comparability_note([{"task": "fwe", "settings": settings}])


@pytest.mark.parametrize(
    ("value", "low", "high", "shown"),
    [
        (1.0, 0.8865, 1.0, "1.000 (0.8865 to 1.000)"),
        (0.0, 0.0, 0.1135, "0.000 (0.000 to 0.1135)"),
        (1 / 15, 0.01848, 0.2132, "0.06667 (0.01848 to 0.2132)"),
        (1.6e9, None, None, "1.600e+09"),
        (1234.0, None, None, "1234"),
        (0.00025, None, None, "0.0002500"),
    ],
)
def test_a_score_has_four_digits_and_a_count(value, low, high, shown):
    row = {"task": "t", "method": "m", "length": None, "metric": "x", "settings": {}, "n": 30}
    assert describe([row | {"value": value, "low": low, "high": high}]).endswith(f"{shown}  n=30")


def test_an_evaluation_explains_its_scores_and_stores_every_setting(
    mone_run, tmp_path, mone_command
):
    asked = ("eval.tasks=niah_single_2", "eval.samples=2", f"out={tmp_path}")
    result = mone_command("eval", f"run={mone_run}", *asked)
    assert result.err.count("95% intervals") == 1
    assert "not comparable with published RULER" in result.out and "fwe" not in result.out
    assert "fwe_pool" in Results(tmp_path).rows()[0]["settings"]["not_ruler"]


def test_a_quotation_is_saved_with_its_first_words(finished_run, tmp_path, proteus_command):
    (tmp_path / "book.txt").write_text("We saw a few small birds there. " * 9)
    asked = ("eval=quotes", f"data.path={tmp_path / 'book.txt'}", "eval.lengths=200")
    proteus_command("eval", f"run={finished_run}", *asked, "eval.samples=1", f"out={tmp_path}")
    (file,) = tmp_path.glob("samples/*.jsonl")
    assert json.loads(file.read_text())["question"].endswith("text: We saw a few small")


def test_the_bars_say_what_is_happening(quick, tmp_path, mone_command):
    keys = ("backbone.steps=1", "backbone.seed=7", "trainer.max_steps=1", f"out={tmp_path}")
    said = mone_command(*quick, *keys).err
    assert "Pretraining the backbone:" in said and "Training (validating):" in said


@pytest.mark.usefixtures("capsys")
def test_a_bar_seldom_writes_to_a_log():
    with progress_bar("Working") as bar:
        assert bar.mininterval >= 10


def test_one_of_a_kind_is_singular(mone_run, tmp_path, mone_command):
    (tmp_path / "a.txt").write_text("meteor")
    keys = (f"context={tmp_path / 'a.txt'}", f"out={tmp_path / 'a.safetensors'}")
    assert mone_command("write", f"run={mone_run}", *keys).out.endswith(" in 1 segment\n")


def test_an_installation_prints_no_shell_code_and_ends_with_the_next_step(tmp_path):
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\n")
    python.chmod(0o755)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    make = ["make", "--no-print-directory", f"--file={ROOT / 'Makefile'}", "PYTHON=true", "install"]
    _, last = subprocess.check_output(make, cwd=tmp_path, text=True).splitlines()
    assert last.endswith("source .venv/bin/activate")
