"""Both papers, from nothing to their tables."""

import csv
import json
import re
import shlex
import shutil
import socket

import pytest
import torch
from scipy.stats import ttest_1samp

from common.base.measure import multiply_adds, peak_bytes
from common.report.runs import Run
from mone.cli import main as mone
from mone.paper import PAPER as MONE
from mone.training.building import untrained_model
from mone.verbs.cost import Counter
from proteus.cli import main as proteus
from proteus.paper import PAPER as PROTEUS
from tests.helpers import composer, snapshot

SMOKE = ("scale=smoke", "trainer.accelerator=cpu")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*_):
        pytest.fail("This must download nothing.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def points(folder, name, **wanted):
    with (folder / "report" / f"{name}.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def require_whole(folder, names):
    for name in names:
        rows = points(folder, name)
        assert all(
            row["scale"].startswith("Scale: ") for row in rows if row["published"] == "False"
        )
        assert rows and all(row["value"] != "missing" for row in rows), name


def test_proteus_at_smoke_scale(tmp_path, run_command):
    run_command(proteus, ["reproduce", "all", *SMOKE, f"out={tmp_path}"], 0)
    require_whole(tmp_path, PROTEUS.targets)
    assert len(list((tmp_path / "runs").iterdir())) == 11 + 4  # the targets share their runs
    text = (tmp_path / "report/report.md").read_text()
    # In Tables 1 and 3, Figure 2, and the comparison with the baseline.
    assert text.count("The examples are generated stand-ins") == 4
    assert "stand-ins" in points(tmp_path, "table1")[0]["scale"]
    titans = {"model": "titans", "blocks": "16"}
    (theirs,) = points(tmp_path, "table1", **titans, measure="average", source="published, 1.3b")
    assert (float(theirs["value"]), theirs["published"]) == (pytest.approx(0.58), "True")
    *ours, average = (
        float(r["value"]) for r in points(tmp_path, "table1", **titans, published="False")
    )
    assert average == pytest.approx(sum(ours[2:]) / 8)

    results = tmp_path / "runs/micro-titans-blocks16-seed0/results.jsonl"
    lines = results.read_text().splitlines(keepends=True)
    results.write_text("".join(line for line in lines if json.loads(line)["task"] != "piqa"))
    shutil.rmtree(tmp_path / "runs/micro-titans-blocks2-seed0")
    untouched = snapshot(tmp_path / "runs/micro-titans-blocks4-seed0")
    run_command(proteus, ["reproduce", "figure3", *SMOKE, f"out={tmp_path}"], 0)
    require_whole(tmp_path, ["figure3"])
    after = snapshot(tmp_path / "runs/micro-titans-blocks4-seed0")
    assert all(after[path] == was for path, was in untouched.items() if path.suffix != ".lock")
    missing = points(tmp_path, "table1", value="missing")
    assert [row["measure"] for row in missing] == ["piqa", "average"]


def test_mone_at_smoke_scale(tmp_path, run_command):
    run_command(mone, ["reproduce", "all", *SMOKE, f"out={tmp_path}"], 0)
    require_whole(tmp_path, [*MONE.targets, "table2-measured", "figure2-measured"])
    for length in ("32768", "131072"):
        ours, theirs = points(tmp_path, "table2", length=length, method="icl", metric="tflops")
        assert float(ours["value"]) == pytest.approx(float(theirs["value"]), rel=0.02)
    other = run_command(mone, ["reproduce", "table2", "scale=laptop", f"out={tmp_path}"], 2)
    assert "at scale=smoke" in other.err
    assert "Run `mone report`" in run_command(proteus, ["report", tmp_path], 2).err


@pytest.mark.slow
def test_proteus_studies_at_smoke_scale(tmp_path, run_command, corpus):
    text = ("data=local", f"data.path={corpus}")  # which the runs on generated facts must ignore
    run_command(proteus, ["reproduce", "studies", *SMOKE, *text, f"out={tmp_path}"], 0)
    parts = ("seeds-position", "mechanism-interference", "schedules-openings", "schedules-stretch")
    parts += ("layouts-longer", "capacity-written", "capacity-rates", "scaling-rates")
    parts += ("scaling-width", "scaling-context", "scaling-tokens")
    require_whole(tmp_path, [*PROTEUS.studies.keys() - {"scaling", *PROTEUS.by_name_only}, *parts])
    for name, label, values in (
        ("scaling-width", "width", {1, 2}),
        ("scaling-context", "context", {32, 64}),
        ("scaling-tokens", "tokens", {512, 768}),
        # Two heads, each with a matrix and three tokens of q, k and v for the convolution.
        ("capacity", "state", {4 * 2 * (width**2 + 9 * width) for width in (16, 32)}),
    ):
        assert {int(row[label]) for row in points(tmp_path, name)} == values
    assert len(points(tmp_path, "mechanism-interference", figure="recall")) == 4 * 10

    def bits(blocks, seed):
        run = Run(tmp_path / f"runs/micro-titans-blocks{blocks}-seed{seed}", "")
        return run.row("perplexity", "bits_per_byte")["value"]

    gaps = [bits(16, seed) - bits(1, seed) for seed in (0, 1)]
    longer = ("eval", f"run={tmp_path}/runs/micro-titans-blocks1-seed0", "eval.lengths=99")
    run_command(proteus, [*longer, "eval.samples=1"], 0)  # which the study must not take up
    run_command(proteus, ["report", tmp_path], 0)
    (mean,) = points(tmp_path, "seeds", seed="mean", figure="difference")
    ours = [float(mean[key]) for key in ("value", "low", "high")]
    expected = [sum(gaps) / 2, *ttest_1samp(gaps, 0).confidence_interval()]
    assert ours == pytest.approx(expected, abs=1e-5)
    (both,) = points(tmp_path, "mechanism", variant="both", figure="difference")
    (base,) = points(tmp_path, "schedules", variant="base", figure="difference")
    assert float(both["value"]) == ours[0] == -float(base["value"])
    assert all(float(row["value"]) for row in points(tmp_path, "schedules-stretch", position="64"))


@pytest.mark.filterwarnings("ignore:A memory overflowed")
@pytest.mark.slow
def test_mone_studies_at_smoke_scale(tmp_path, run_command):
    run_command(mone, ["reproduce", "studies", *SMOKE, f"out={tmp_path}"], 0)
    parts = ("capacity-retention", "capacity-correction", "fairness-switches", "serving-break-even")
    require_whole(tmp_path, [*MONE.studies.keys() - MONE.by_name_only, *parts])
    base = Run(tmp_path / "runs/layers2-segment32-seed0", "").keys
    changed = [
        {key for key, value in Run(folder, "").keys.items() if base.get(key) != value}
        for folder in (tmp_path / "runs").iterdir()
    ]
    switches = "read_while_writing momentum renormalize local_positions blocks"
    for key in ("method.name", "loss.sparsity", *(f"memory.{name}" for name in switches.split())):
        assert sum(key in own for own in changed) == 1, key


@pytest.mark.parametrize(("program", "trainings"), [(proteus, 11 + 4 * (14 + 16 + 12)), (mone, 10)])
@pytest.mark.slow
def test_the_studies_compose_at_the_papers_scale(program, trainings, run_command):
    one_seed = f"{program.__self__.name}.study_seeds=[0]"
    arguments = ["reproduce", "studies", "scale=paper", "dry_run=true", one_seed]
    assert run_command(program, arguments, 0).out.count(" train ") == trainings


def recipes(listing, name):
    commands = [shlex.split(line) for line in listing.splitlines() if line.startswith("    ")]
    trainings = [command[2:] for command in commands if command[1] == "train"]
    return len(trainings), composer(name).compose(trainings[0])


@pytest.mark.slow
def test_the_papers_scale_composes_the_papers_recipes(tmp_path, run_command):
    arguments = ["reproduce", "all", "scale=paper", "dry_run=true", f"out={tmp_path / 'out'}"]
    listing = run_command(proteus, arguments, 0).out
    count, config = recipes(listing, "proteus")
    assert count == 2 * 11 + 4 and " 50B " in listing and " 100B " in listing
    evaluations = [line.split() for line in listing.splitlines() if re.match(r"runs/\S+: ", line)]
    assert all(float(line[-1]) > 0 for line in evaluations) and "MFU of 20%" in listing
    assert (config["data"]["context"], config["data"]["batch_size"]) == (8192, 64)
    assert (config["optimizer"]["lr"], config["data"]["path"]) == (4e-4, "HuggingFaceFW/fineweb")

    count, config = recipes(run_command(mone, arguments, 0).out, "mone")
    assert count == 5 and config["backbone"]["name"] == "Qwen/Qwen2.5-0.5B-Instruct"
    assert config["trainer"]["max_steps"] * config["data"]["batch_size"] == 7 * 30_000
    assert not (tmp_path / "out").exists()


def test_a_failed_training_is_named_and_its_figures_are_missing(tmp_path, run_command):
    narrow = ("model.hidden_size=8", "model.hidden_ratio=1")  # four units, so at most four blocks
    result = run_command(proteus, ["reproduce", "figure3", *SMOKE, *narrow, f"out={tmp_path}"], 2)
    assert "Job runs/micro-titans-blocks8-seed0 failed" in result.err
    lacking = {row["blocks"] for row in points(tmp_path, "figure3", value="missing")}
    assert lacking == {"8", "16", "32"} and len(points(tmp_path, "problems")) == 6
    assert "Run with: model.hidden_size=8" in (tmp_path / "report/report.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "No target is given"),
        ("table9", "no target named table9"),
        ("table1 scale=huge", "no scale named huge"),
        ("figure3 scale=smoke schedule.blocks=2", "related keys: proteus.figure3_blocks"),
        ("figure3 scale=smoke trainer.max_step=2", "no key trainer.max_step"),
        ("figure3 scale=smoke proteus.seeds=[a]", "proteus.seeds=a"),
        ("schedules scale=smoke proteus.horizons=256", "at most 128"),
        ("layouts scale=smoke proteus.study_seeds=[0,100]", "Seed 100 would both choose"),
        ("scaling scale=smoke proteus.rates=[0.1,0.2]", "too few to choose from"),
        ("capacity scale=smoke optimizer.lr=0.1", "sets optimizer.lr itself"),
        ("table3 eval.data_dir=. eval.stand_ins=never", "narrativeqa/test.jsonl does not exist"),
    ],
)
def test_bad_input_is_refused_before_any_training(
    arguments, message, tmp_path, monkeypatch, run_command
):
    monkeypatch.chdir(tmp_path)
    assert message in run_command(proteus, ["reproduce", *arguments.split()], 2).err
    assert not list(tmp_path.iterdir())


@torch.no_grad()
def test_one_segments_count_stands_for_all():
    reading = ("memory.read_while_writing=true", "memory.adapt_while_writing=true")
    config = composer("mone").load(["recipe=tiny", "memory.layers=2", *reading])
    model = untrained_model(config)
    with torch.device("meta"):
        shape = untrained_model(config)
    whole = multiply_adds(lambda: model.write(model.unwritten(), torch.ones(1, 150).long()))
    assert Counter(shape, 1, 1).count("write", "mone", 150) == whole


def test_peak_memory_is_what_lives_at_once():
    weights = torch.ones(1000)

    def work():
        for _ in range(5):
            (weights.view(10, 100) * 2 + 1).sum()

    assert peak_bytes(work, torch.device("cpu")) == 8000


def test_figure_3_takes_its_block_counts_from_a_key(run_command):
    asked = ["reproduce", "figure3", "scale=smoke", "proteus.figure3_blocks=[1,16]"]
    listing = run_command(proteus, [*asked, "dry_run=true"], 0).out
    assert set(re.findall(r"titans-blocks(\d+)", listing)) == {"1", "16"}
    assert "figure3_blocks" in run_command(proteus, [*asked[:3], "--cfg", "job"], 0).out
