import csv
import itertools
import json
import re
import shutil
from html.parser import HTMLParser

import pytest

import proteus
from common.config.verbs import ReportConfig
from common.errors import UserError
from common.report import comparisons, plots, scores
from common.report.best import Tuning
from common.report.captions import plot_key
from common.report.exhibit import Exhibit
from common.report.panels import Panels
from common.report.runs import Run, compared_by_keys, find_runs
from common.report.scale import describe_scale
from common.report.selection import Selection
from common.reproduce.plan import Plan
from common.runs.folder import RunFolder
from common.runs.results import Results
from proteus.paper import PAPER
from tests.helpers import documents, write_jsonl

HOSTILE = ("<script>alert(1)<", "=1+1", "%_&$x^{$")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def fake_run(folder, blocks, seed, loss, scores=(), prediction="x", **keys):
    config = {"seed": seed, "model": {"name": "comba"}, "schedule": {"blocks": blocks}}
    run = RunFolder(folder)
    folder.mkdir(parents=True)
    sizes = {"context": 64, "batch_size": 1, "micro_batch_size": 1, "validation_samples": 1}
    data = {"_target_": "local"} | sizes | keys.pop("data", {})
    run.begin(config | {"data": data} | keys, 0, parameters=41744, id=folder.name)
    run.log({"step": 1, "tokens": 64, "train/loss": loss, "val/loss": loss})
    run.update_record(status="done")
    for length in (64, 128) if scores else ():
        samples = [
            {
                "id": i,
                "depth": i / len(scores),
                "prediction": prediction,
                "scores": {"match": score},
            }
            for i, score in enumerate(scores)
        ]
        Results(folder).add("needle", "icl", length, samples, {"model": folder.name})


def test_models_that_were_only_scored_pair_within_their_other_swept_keys(tmp_path):
    def scored(name, blocks, score):
        settings = {"hf": "org/model", "schedule.blocks": blocks}
        samples = [{"id": 0, "scores": {"match": score}}]
        Results(tmp_path / name).add("needle", "icl", 64, samples, settings)
        return Run(tmp_path / name, name)

    runs = [
        scored(f"chat={chat},schedule.blocks={blocks}", blocks, float(chat == (blocks == 1)))
        for chat, blocks in itertools.product((False, True), (1, 4))
    ]
    points = comparisons.against_base(compared_by_keys(runs)).points
    gaps = {p.labels["runs"]: p.value.value for p in points if p.labels["figure"] == "difference"}
    assert gaps == {"chat=False": 1, "chat=True": -1}
    assert not compared_by_keys([scored("a", 4, 0.0), scored("b", 4, 1.0)])
    assert not scored("a", 1, 0.0).keys  # it now holds two schedules


def test_names_and_predictions_stay_text(tmp_path, proteus_command):
    for seed, text in enumerate(HOSTILE):
        fake_run(tmp_path / text, 1, seed, 2.0, [1, 0], prediction=text)
    proteus_command("report", tmp_path)
    folder = tmp_path / "report"
    page = Page(folder / "index.html")
    assert "script" not in page.tags and set(HOSTILE) <= set(page.texts)
    assert all(source.startswith(("data:", "#")) for source in page.sources)
    shown = [row for row in table(folder / "predictions.csv") if row["part"] == "prediction"]
    for column in ("run", "value"):
        assert {row[column] for row in shown} == {HOSTILE[0], "'=1+1", HOSTILE[2]}
    latex = (folder / "predictions.tex").read_text()
    assert r"\%\_\&\$x\textasciicircum{}\{\$" in latex and r"\textless{}script" in latex
    assert "<script" not in (folder / "report.md").read_text()
    for name in ("loss", "length", "depth-needle"):
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    depths = {row["depth"]: row["value"] for row in table(folder / "depth-needle.csv")}
    assert (depths["0-20%"], depths["40-60%"], depths["80-100%"]) == ("1.0", "0.0", "missing")


def test_runs_are_paired_by_seed_and_what_is_lacking_is_missing(tmp_path, proteus_command):
    for seed, (base, gain) in enumerate([(2.0, 0.1), (3.0, 0.2), (4.0, 0.3)]):
        fake_run(tmp_path / f"base{seed}", 1, seed, base, [0, 1])
        fake_run(tmp_path / f"four{2 - seed}", 4, seed, base - gain, [1, 1] if seed else ())
    proteus_command("report", tmp_path)
    rows = {(r["measure"], r["figure"]): r for r in table(tmp_path / "report/paired.csv")}
    change = [float(rows["val/loss", "difference"][key]) for key in ("value", "low", "high")]
    half = 4.302653 * 0.1 / 3**0.5
    assert change == pytest.approx([-0.2, -0.2 - half, -0.2 + half])
    assert [
        rows["needle match at 64", side]["value"] for side in ("base", "Proteus", "difference")
    ] == [
        "0.5",
        "missing",
        "missing",
    ]

    for stale in ("base0", "base2", "four0", "four2"):
        shutil.rmtree(tmp_path / stale)
    (tmp_path / "report/notes.txt").write_text("mine")
    proteus_command("report", tmp_path)
    rows = {(r["measure"], r["figure"]): r for r in table(tmp_path / "report/paired.csv")}
    assert [rows["needle match at 64", key]["value"] for key in ("difference", "p")] == [
        "0.5",
        "1.0",
    ]
    assert (tmp_path / "report/notes.txt").read_text() == "mine"


def test_a_damaged_run_is_named_and_a_users_folder_is_left_alone(tmp_path, proteus_command):
    assert "no run below" in proteus_command("report", tmp_path, status=2).err
    for name in ("good", "bad"):
        fake_run(tmp_path / name, 1, 0, 2.0)
    (tmp_path / "bad/run.json").write_text("{")
    (tmp_path / "report").mkdir()
    (tmp_path / "report/index.html").write_text("mine")
    assert "not a report that we wrote" in proteus_command("report", tmp_path, status=2).err
    (tmp_path / "report/index.html").unlink()
    proteus_command("report", tmp_path)
    assert [row["job"] for row in table(tmp_path / "report/problems.csv")] == ["bad"]
    assert {row["run"] for row in table(tmp_path / "report/runs.csv")} == {"good"}


@pytest.fixture
def report(monkeypatch, proteus_command):
    """Report without the plots, and return a function that reads a table."""
    monkeypatch.setattr("common.report.writing.images", lambda _: {})

    def run(folder, *keys):
        proteus_command("report", folder, *keys)
        return lambda name: table(folder / f"report/{name}.csv")

    return run


def test_a_seed_counts_once_and_copies_are_named(tmp_path, report):
    for seed, blocks, loss in [(0, 1, 2.0), (1, 1, 3.0), (0, 4, 1.9), (1, 4, 2.7)]:
        fake_run(tmp_path / f"own/{blocks}-{seed}", blocks, seed, loss)
    names = ("sweep-schedule.blocks", "paired")
    expected = list(map(report(tmp_path), names))
    shutil.copytree(tmp_path / "own", tmp_path / "backup")
    RunFolder(tmp_path / "backup/1-0").update_record(status="interrupted")
    fake_run(tmp_path / "repeat", 4, 1, 9.0, kernel="torch")
    read = report(tmp_path)
    assert list(map(read, names)) == expected and expected[0][0]["seeds"] == "2"
    assert {row["run"]: row["value"] for row in read("copies")} == {
        "backup/1-0": "It is a copy of own/1-0.",
        **{f"own/{name}": f"It is a copy of backup/{name}." for name in ("1-1", "4-0", "4-1")},
        "repeat": "It has the config and seed of backup/4-1.",
    }


def test_only_runs_that_differ_in_nothing_but_the_seed_are_averaged(tmp_path, report):
    for seed, lr in enumerate([0.1, 0.1, 0.2]):
        for blocks in (1, 4):
            keys = {"optimizer": {"lr": lr}, "backbone": {"seed": seed}}
            keys["data"] = {"path": f"/mount{seed}/corpus"}
            fake_run(run := tmp_path / f"{blocks}-{seed}", blocks, seed, 2.0 + seed, **keys)
            RunFolder(run).update_record(data_fingerprint="the same")
    rows = report(tmp_path)("sweep-schedule.blocks")
    assert {(row["optimizer.lr"], row["seeds"], row["value"]) for row in rows} == {
        ("0.1", "2", "2.5"),
        ("0.2", "1", "4.0"),
    }


def test_a_seed_that_a_reproduction_is_given_twice_counts_once(tmp_path):
    plan = Plan(PAPER, tmp_path, "smoke", PAPER.scale.parse({"seeds": [0, 1, 0]}), [])
    assert [run.name for run in plan.train("a")] == ["runs/a-seed0", "runs/a-seed1"]


def test_linked_runs_are_read_once(tmp_path, report):
    root = tmp_path / "root"
    for seed, name in enumerate(("root/own", "far/run", "far/sweep/job", "unrelated")):
        fake_run(tmp_path / name, 1, seed, 2.0)
    links = {"root/linked": "far/run", "root/sweep": "far/sweep", "root/best": "root/own"}
    links |= {"root/up": ".", "far/sweep/up": "far", "far/sweep/back": "root"}
    for link, target in (links | {"root/gone": "nowhere"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    read = report(root)
    assert [r["run"] for r in read("runs") if r["fact"] == "status"] == [
        "own",
        "linked",
        "sweep/job",
    ]
    assert [(row["run"], row["value"]) for row in read("copies")] == [("best", "It links to own.")]
    assert [row["job"] for row in read("problems")] == ["gone"]


def test_counts_are_numbers_in_the_csv_and_a_users_table_stays(tmp_path, report, proteus_command):
    fake_run(tmp_path / "a", 1, 0, 2.0)
    assert {row["fact"]: row["value"] for row in report(tmp_path)("runs")}["parameters"] == "41744"
    assert "| 41,744 |" in (tmp_path / "report/report.md").read_text()
    (tmp_path / "report/scores.csv").write_text("mine")
    fake_run(tmp_path / "b", 1, 1, 2.0, [1, 0])
    assert "scores.csv is not from a report" in proteus_command("report", tmp_path, status=2).err
    assert (tmp_path / "report/scores.csv").read_text() == "mine"


@pytest.fixture
def rates(tmp_path):
    """One block is best at the middle rate, and four at the highest."""
    losses = {1: {0.1: 2.5, 0.2: 2.0, 0.4: 2.2}, 4: {0.1: 2.6, 0.2: 2.4, 0.4: 1.9}}
    for blocks, by_rate in losses.items():
        for (lr, loss), seed in itertools.product(by_rate.items(), (0, 1)):
            folder = tmp_path / f"{blocks}-{lr}-{seed}"
            fake_run(folder, blocks, seed, loss + seed / 10, optimizer={"lr": lr})
    return tmp_path


def test_each_arm_is_shown_at_its_own_best_rate(rates, proteus_command):
    told = proteus_command("report", rates, "best_over=optimizer.lr").err
    assert "the highest value tried" in told
    rows = table(rates / "report/best.csv")
    best = {(row["schedule.blocks"], row["optimizer.lr"]): float(row["value"]) for row in rows}
    assert best == pytest.approx({("1", "0.2"): 2.05, ("4", "0.4"): 1.95})
    latex = (rates / "report/best.tex").read_text()
    assert r"\label{" in latex and re.findall(r"\\textbf\{([\d.]+)", latex)[0].startswith("1.95")
    assert (rates / "report/best.pdf").read_bytes().startswith(b"%PDF")
    assert "best.pdf" in (rates / "report/best-figure.tex").read_text()


@pytest.mark.parametrize(
    ("key", "message"),
    [("seed", "luckiest"), ("lr", "Choose from"), ("data.context", "same value")],
)
def test_a_key_that_cannot_be_chosen_over_is_refused(key, message, rates, proteus_command):
    assert message in proteus_command("report", rates, f"best_over={key}", status=2).err


def test_children_of_one_recipes_seeds_are_seeds(tmp_path, report):
    for seed, blocks in itertools.product((0, 1), (1, 4)):
        fake_run(run := tmp_path / f"{blocks}-{seed}", blocks, seed, 2.0, init_from=f"a/{seed}")
        RunFolder(run).update_record(parent={"key": "init_from", "recipe": "the same"})
    assert [row["seeds"] for row in report(tmp_path)("sweep-schedule.blocks")] == ["2", "2"]


def figure_of(exhibit):
    return plots._figure(exhibit, Panels.of(exhibit))


@pytest.fixture
def language_models(tmp_path):
    for blocks in (1, 4):
        fake_run(run := tmp_path / f"blocks{blocks}", blocks, 0, 2.0)
        samples = [{"id": i, "scores": {"bits_per_byte": [blocks + i, 8]}} for i in range(3)]
        for task, length in [("perplexity", 64), *(("position", 8 * i) for i in range(1, 17))]:
            Results(run).add(task, "icl", length, samples, {"model": run.name})
    return tmp_path


def test_a_page_of_language_models_names_the_baseline_and_no_method(language_models, report):
    read, folder = report(language_models), language_models / "report"
    text = (folder / "report.md").read_text()
    assert "| 1 (baseline) |" in text and "In context" not in text
    assert read("sweep-schedule.blocks")[0]["schedule.blocks"] == "1"
    assert {row["method"] for row in read("scores")} == {"icl"}
    assert "perplexity bits_per_byte at 64" in {row["measure"] for row in read("paired")}
    paired = comparisons.against_base(find_runs(language_models)[0])
    assert "single seed has no interval" in plot_key(paired)
    for name in ("report.md", "index.html", "runs.tex", "scores.tex"):
        assert (folder / name).read_text().count("Our models have") == 1
    assert "<h2>Runs</h2>" in (folder / "index.html").read_text()


def test_positions_get_a_linear_axis_and_bands_beside_other_tasks(language_models):
    fake_run(language_models / "needles", 2, 0, 2.0, [0, 1])
    exhibit = scores.by_length(find_runs(language_models)[0])
    figure = figure_of(exhibit)
    assert [(a.get_xlabel(), a.get_xscale(), a.collections[0].get_gid()) for a in figure.axes] == [
        ("Position (tokens)", "linear", "bands"),
        ("Context length (tokens)", "log", "bars"),
    ]
    assert figure.legends[0].get_texts()[0].get_text() == "blocks = 1 (baseline)"
    assert "over 3 documents" in exhibit.note and "Bands or bars are 95%" in plot_key(exhibit)


@pytest.mark.parametrize(("first", "is_cut"), [(9.0, True), (2.5, False)])
def test_loss_panels_share_their_steps_and_a_cut_is_told(first, is_cut, tmp_path):
    fake_run(run := tmp_path / "a", 1, 0, first)
    RunFolder(run).log({"step": 50, "train/loss": 3.0})
    RunFolder(run).log({"step": 100, "train/loss": 2.0})
    exhibit = scores.loss_curves([Run(run, "a")])
    training, validation = figure_of(exhibit).axes
    assert training.get_xlim() == validation.get_xlim()
    assert (training.get_ylim()[1] < first) == ("cuts off" in plot_key(exhibit)) == is_cut


@pytest.mark.parametrize(("strict", "panels"), [(1, 1), (0, 2)])
def test_a_backbones_run_keeps_its_method_and_draws_strict_if_it_differs(strict, panels, tmp_path):
    data = {"_target_": "niah_fwe", "tasks": ["niah_single_2"]}
    fake_run(run := tmp_path / "a", 1, 0, 2.0, backbone={"name": "tiny"}, data=data)
    for length in (64, 128):
        samples = [{"id": 0, "scores": {"match": 1, "strict": strict}}]
        Results(run).add("needle", "icl", length, samples, {})
    runs = [Run(run, "a")]
    exhibit = scores.by_length(runs)
    assert len(Panels.of(exhibit).shown) == panels and len(exhibit.points) == 4
    assert "Method" in scores.scores(runs).table().header
    caption = describe_scale(runs, {})
    assert "tasks (niah_single_2). Tokenizer: same as the backbone (tiny)." in caption


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("weights", ([1, 1], [1, 9])),
        ("sources", ({"t": {"path": "a"}}, {"t": {"path": "b"}})),
        ("validation_share", (0.02, 0.1)),
    ],
)
def test_no_best_value_is_chosen_among_losses_on_different_text(key, values, tmp_path):
    for number, value in enumerate(values):
        fake_run(tmp_path / str(number), 1, 0, 2.0 + number, data={key: value})
    with pytest.raises(UserError, match="different validation text"):
        Tuning(find_runs(tmp_path)[0], "data.sources.t.path" if key == "sources" else f"data.{key}")


def test_a_corpus_that_was_edited_between_runs_is_other_text(tmp_path, proteus_command):
    def train(name, seed, *keys):
        corpus = write_jsonl(tmp_path / "corpus.jsonl", documents(100, seed))
        own = ("model=comba", "data=local", f"data.path={corpus}", "trainer.accelerator=cpu")
        proteus_command("train", "size=micro", *own, *keys, f"out={tmp_path / name}")
        return Run(tmp_path / name, name)

    base = train("base", 0, "trainer.max_steps=1", "schedule.blocks=1")
    longer = train("longer", 0, "trainer.max_steps=2", "schedule.blocks=1")
    edited = train("edited", 1, "trainer.max_steps=1", "schedule.blocks=2")
    assert Tuning([base, longer], "trainer.max_steps").runs == [longer]
    with pytest.raises(UserError, match="different validation text"):
        Tuning([longer, edited], "trainer.max_steps")
    shown = {p.labels["figure"]: p.value for p in comparisons.against_base([base, edited]).points}
    assert shown["difference"] == "not comparable"
    assert "files changed" in describe_scale([base, edited], {})
    assert "files changed" not in describe_scale([base, longer], {})
    for run in (base, edited):  # as an earlier release recorded them
        del run.record["validation_fingerprint"]
    with pytest.raises(UserError, match="different validation text"):
        Tuning([base, edited], "schedule.blocks")


def test_scores_on_different_test_sets_are_not_ranked(tmp_path):
    for blocks, score in ((1, 0), (2, 1)):
        fake_run(tmp_path / str(blocks), blocks, 0, 2.0)
        samples = [{"id": 0, "scores": {"f1": score}}]
        Results(tmp_path / str(blocks)).add("qa", "icl", None, samples, {"data": f"set {blocks}"})
    (sweep,) = comparisons.sweeps(find_runs(tmp_path)[0])
    assert not sweep.table().best and "different examples" in sweep.caveat


def test_each_caveat_and_count_travels_with_its_score(tmp_path, proteus_command, monkeypatch):
    monkeypatch.setattr("common.report.writing.images", lambda _: {})
    for blocks in (1, 2):
        fake_run(run := tmp_path / str(blocks), blocks, 0, 2.0)
        samples = [{"id": 0, "depth": 0.5, "cut": True, "scores": {"match": 1}}]
        for length in (64, 128):
            Results(run).add(
                "niah_single_2", "icl", length, samples, {"not_ruler": {"max_new_tokens": 4}}
            )
        rows = [row | {"skipped": 7} for row in Results(run).rows()]
        Results(run).path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    proteus_command("report", tmp_path)
    names = ("scores", "length", "paired", "sweep-schedule.blocks", "depth-niah_single_2")
    files = ["index.html", "report.md", *(f"{n}.{kind}" for n in names for kind in ("csv", "tex"))]
    texts = [(tmp_path / "report" / file).read_text() for file in files]
    for text in (*texts, proteus.results(tmp_path)["notes"][0]):
        assert "not comparable with published RULER" in text and "S-NIAH" not in text
        assert "7 rows of the data" in text and "1 of 1 prompts were truncated" in text
    assert {row["skipped"] for row in table(tmp_path / "report/scores.csv")} == {"7"}


def test_a_caveat_names_the_scores_that_it_applies_to(tmp_path):
    fake_run(tmp_path / "run", 1, 0, 2.0, [1, 0])
    samples = [{"id": 0, "scores": {"match": 1}}]
    Results(tmp_path / "run").add("piqa", "icl", None, samples, {"stand_in": True})
    assert scores.scores(find_runs(tmp_path)[0]).caveat.startswith("For piqa: The examples are")


@pytest.fixture
def with_controls(tmp_path):
    """Two seeds. Task `hard` has lower scores than `easy`, and a length fewer."""
    keys = {"backbone": {"name": "org/lm"}, "method": {"name": "lora"}}
    for seed in (0, 1):
        fake_run(run := tmp_path / f"{seed}", 1, seed, 2.0, **keys)
        cells = [("easy", 64), ("easy", 128), ("easy", 256), ("hard", 64), ("hard", 128)]
        for method, (task, length) in itertools.product(("swapped", "icl", "rag@4"), cells):
            score = (method != "swapped") * (1 if task == "easy" else 0.2)
            samples = [{"id": 0, "scores": {"f1": score, "seconds": 1 + score}}]
            Results(run).add(task, method, length, samples, {})
    return tmp_path


def test_a_report_shows_only_what_is_chosen(with_controls, report, proteus_command):
    read = report(with_controls, "metrics=f1", "methods=[icl,rag]", "tasks=hard")
    shown = {(row["task"], row["metric"], row["method"]) for row in read("scores")}
    assert shown == {("hard", "f1", "icl"), ("hard", "f1", "rag@4")}
    assert {row["measure"] for row in read("length")} == {"hard f1"}
    assert {row["measure"].partition(" at ")[0] for row in read("sweep-seed")} == {"hard f1"}
    assert read("scores")[0]["scale"].startswith("Model: LoRA on org/lm, which is frozen. ")
    for keys, message in (
        (["metrics=f2"], "Choose from: f1, seconds, loss."),
        (["metrics=loss", "tasks=easy"], "fits the chosen tasks and metrics"),
    ):
        assert message in proteus_command("report", with_controls, *keys, status=2).err
    assert {row["measure"] for row in report(with_controls, "metrics=loss")("sweep-seed")} == {
        "val/loss"
    }


def test_a_choice_applies_to_a_papers_table_where_it_names_something():
    exhibit = Exhibit("table", "")
    for method in ("icl", "rag"):
        exhibit.add(1, method=method, metric="mk_niah")
    Selection(ReportConfig(methods=["rag"], metrics=["match"])).narrow_papers(exhibit)
    assert [point.labels["method"] for point in exhibit.points] == ["rag"]


def test_panels_of_one_quantity_share_their_axes_and_controls_are_faint(with_controls):
    exhibit = scores.by_length(find_runs(with_controls)[0])
    figure = figure_of(exhibit)
    axes = dict(zip(Panels.of(exhibit).shown, figure.axes, strict=True))
    assert axes["easy f1"].get_ylim() == axes["hard f1"].get_ylim()
    assert axes["easy seconds"].get_ylim() != axes["hard seconds"].get_ylim()
    assert list(axes["hard f1"].get_xticks()) == [64, 128, 256]
    legend = figure.legends[0]
    assert [text.get_text() for text in legend.get_texts()] == ["icl", "rag@4", "swapped (control)"]
    assert [line.get_alpha() < 1 for line in legend.get_lines()] == [False, False, True]
    assert "Controls are drawn faintly." in plot_key(exhibit)

    exhibit.plot = exhibit.plot._replace(share_axes=False)
    apart = dict(zip(axes, figure_of(exhibit).axes, strict=True))
    assert apart["hard f1"].get_ylim()[1] < 0.5 and len(apart["hard f1"].get_xticks()) == 2


def test_a_caption_names_trained_and_pretrained_models(tmp_path, report):
    fake_run(tmp_path / "ours", 1, 0, 2.0, [0, 1])
    (tmp_path / "theirs").mkdir()
    samples = [{"id": 0, "scores": {"match": 1}}]
    Results(tmp_path / "theirs").add("needle", "icl", 64, samples, {"hf": "/home/me/lm"})
    caption = report(tmp_path)("scores")[0]["scale"]
    assert caption.startswith("Models: Comba; lm, not trained here. Our models have")
