"""How a study chooses its learning rates, and what the scales compose."""

import csv
import json
import math

import pytest

from common.errors import UserError
from common.eval.intervals import Estimate
from common.report.runs import Run
from common.reproduce.plan import Plan
from common.reproduce.tuning import Search
from common.runs.folder import RunFolder
from proteus.paper import PAPER, ablations
from proteus.paper.arms import verdict
from tests.helpers import ROOT, compose, composer, documents, python, write_jsonl


def planned(out, scale="smoke", *overrides):
    settings = composer("proteus reproduce").load([f"scale={scale}"]).proteus
    return Plan(PAPER, out, scale, settings, list(overrides))


@pytest.mark.parametrize(
    ("lowest_at", "stable_below", "chosen", "tried"),
    [
        (2, 99, 2, [1, 2, 4]),
        (8, 99, 8, [1, 2, 4, 8, 16]),
        (0.01, 99, 0.25, [0.25, 0.5, 1, 2, 4]),
        (8, 3, 2, [1, 2, 4]),
        (8, 1, 0.5, [0.25, 0.5, 1, 2, 4]),
        (8, 0, None, [0.25, 0.5, 1, 2, 4]),
    ],
)
def test_the_reported_seeds_wait_for_the_best_rate(
    lowest_at, stable_below, chosen, tried, tmp_path
):
    search, started = Search([4, 1, 2], 2, tuning_seeds=[7, 8], seeds=[0]), {}
    while True:
        arm = search.train(plan := Plan(PAPER, tmp_path, "smoke", PAPER.scale(), []), "arm")
        if not (jobs := [job for job in plan.ready() if job.name not in started]):
            break
        keys = dict(argument.split("=", 1) for argument in jobs[0].arguments)  # one at a time
        rate, seed = started[jobs[0].name] = float(keys["optimizer.lr"]), int(keys["seed"])
        (run := RunFolder(keys["out"])).path.mkdir(parents=True)
        run.begin({}, 0)
        # Each seed alone would choose another rate.
        run.log({"val/loss": (math.log2(rate / lowest_at) + (-1) ** seed) ** 2})
        run.update_record(status="done" if rate < stable_below else "failed", diverged=True)
    reported = [(chosen, 0)] if chosen else []
    assert (arm.rate, list(arm.losses)) == (chosen, tried)
    assert [run for run in started.values() if run[1] == 0] == reported
    assert not reported or list(started.values())[-1:] == reported
    assert ("lowest" in arm.doubt) == (chosen == 0.25)


def test_a_verdict_needs_an_interval_that_excludes_zero():
    gaps = Estimate(-2, -3, -1), Estimate(2, 1, 3), Estimate(-2, -5, 1), Estimate(-2), None
    assert [verdict(gap, -1) for gap in gaps] == ["better", "worse", "unclear", "unclear", None]
    assert verdict(gaps[1], 1) == "better"


def test_layouts_from_nothing_to_its_table_past_a_rate_that_diverges(
    micro, tmp_path, proteus_command
):
    keys = "proteus.layouts=[values]", "proteus.study_seeds=[0]", "proteus.rates=[1e-4,1e-2,1e30]"
    proteus_command("reproduce", "layouts", "scale=smoke", *micro[2:], *keys, f"out={tmp_path}")
    assert Run(tmp_path / "runs/tuning/micro-comba-base-lr1e+30-seed100", "").has_diverged
    base, ours = (
        Run(tmp_path / f"runs/micro-comba-{arm}-lr0.01-seed0", "") for arm in ("base", "values")
    )
    assert (base.keys["schedule.blocks"], ours.keys["schedule.axis"]) == (1, "values")
    for name, length in (("layouts", 64), ("layouts-longer", 128)):
        with (tmp_path / f"report/{name}.csv").open() as file:
            (gap,) = (row["value"] for row in csv.DictReader(file) if row["figure"] == "difference")
        a, b = (run.row("perplexity", "perplexity", length=length)["value"] for run in (base, ours))
        assert float(gap) == pytest.approx(math.log(b / a), abs=1e-5)
    assert "seed100" not in (tmp_path / "report/runs.csv").read_text()


def test_optimizers_reports_each_paired_difference(tmp_path, monkeypatch):
    """The loss is 1 + seed, and Proteus, Muon and both together each add their own amount."""

    def nats(runs):
        names = [run.name for run in runs]
        added = [1 * ("-keys" in n) + 2 * ("-muon" in n) + 4 * ("-muon-keys" in n) for n in names]
        return [Estimate(1 + seed + amount) for seed, amount in enumerate(added)]

    monkeypatch.setattr(ablations, "nats", nats)
    losses, effects, _ = ablations.optimizers(plan := planned(tmp_path))

    def differences(exhibit):
        return [p.value.value for p in exhibit.points if p.labels["figure"] == "difference"]

    assert (differences(losses), differences(effects)) == ([1, 5], [2, 6, 4])
    for arm, name, blocks in (("base", "adamw", 1), ("muon-keys", "muon", 16)):
        keys = compose(*plan.jobs[f"runs/tuning/micro-comba-{arm}-lr0.01-seed100"].arguments)
        assert (keys["optimizer"]["name"], keys["schedule"]["blocks"]) == (name, blocks)
    with pytest.raises(UserError, match="itself"):
        ablations.optimizers(planned(tmp_path, "smoke", "optimizer.name=muon"))


@pytest.mark.slow
def test_resets_from_a_corpus_of_books_to_its_tables(tmp_path, proteus_command):
    lines = [" ".join(text.split()) for text in documents(400, words=4)]
    write_jsonl(books := tmp_path / "books.jsonl", ["\n".join(lines[:200]), "\n".join(lines[200:])])
    short = tmp_path / "short.jsonl"
    python(ROOT / "scripts/short_documents.py", books, short, "--characters", "30")
    pieces = [json.loads(row)["text"] for row in short.read_text().splitlines()]
    rejoined = "\n".join(pieces).splitlines()
    assert sorted(rejoined) == sorted(lines) and rejoined != lines and len(pieces) > 100

    keys = "data=local", f"data.path={short}", "proteus.study_seeds=[0]", "trainer.accelerator=cpu"
    proteus_command("reproduce", "resets", "scale=smoke", *keys, f"out={tmp_path / 'out'}")
    runs = [Run(path, "") for path in (tmp_path / "out/runs").glob("*-seed0")]
    loss = {
        (run.keys["data.reset_documents"], run.keys["schedule.blocks"]): math.log(
            run.row("perplexity", "perplexity")["value"]
        )
        for run in runs
    }
    base, ours = (loss[True, blocks] - loss[False, blocks] for blocks in (1, 16))
    with (tmp_path / "out/report/resets-effect.csv").open() as file:
        found = [float(row["number"]) for row in csv.DictReader(file) if row["number"]]
    assert base and found == pytest.approx([base, ours, ours - base], abs=1e-9)


def test_table_2_mixes_needles_with_the_users_corpus_and_says_so(tmp_path):
    path = "my books/it's, ${odd}=[1]*.txt"
    plan = planned(tmp_path, "laptop", "data=local", f"data.path={path}", "data.context=512")
    (table,) = PAPER.targets["table2"](plan)
    data = compose(*plan.jobs["runs/small-needles-comba-blocks1-seed0"].arguments)["data"]
    assert (data["sources"]["text"]["path"], data["context"]) == (path, 512)
    assert "niah_single_2" in data["sources"]["needles"]["tasks"]
    assert "mixed into their training" in table.caveat


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["laptop", "gpu"])
def test_every_job_of_a_scale_composes(scale, tmp_path, proteus_command):
    keys = f"scale={scale}", "dry_run=true", "proteus.study_seeds=[0]", f"out={tmp_path}"
    listing = proteus_command("reproduce", "all", "studies", *keys).out
    assert "-needles-" in listing and "lrTBD" in listing
