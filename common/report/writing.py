"""From a folder of runs to its `report/`."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from common.base.atomic import write_text, writing, written_aside
from common.base.staging import contents
from common.config.verbs import ReportConfig
from common.errors import UserError
from common.report import comparisons, scores
from common.report.best import Tuning
from common.report.exhibit import Exhibit
from common.report.formats import as_csv, as_html, as_markdown
from common.report.latex import as_latex, figure_as_latex
from common.report.plots import images
from common.report.runs import Run, compared_by_keys, find_runs, one_per_seed
from common.report.scale import describe_scale
from common.report.selection import Selection
from common.report.words import METHODS

WRITTEN = ".written"  # lists the files that a later report may remove
IN_PAPERS = ("sweep-", "scores", "length")  # a paper's own exhibits replace these
TRIALS = "tuning"  # in a reproduction's runs/: those that only choose a learning rate


@dataclass(frozen=True)
class Wording:
    """A program's display names for its methods and models.

    Args:
        method: the name of the multi-block runs when they are compared with their baseline.
        names: by the name in a result row or a config, the words for it.
    """

    method: str = "method"
    names: dict[str, str] = field(default_factory=dict)


def write_report(
    root: Path,
    papers_exhibits: Callable[[], list[Exhibit]],
    config: ReportConfig,
    wording: Wording,
    remark: str = "",
) -> Path:
    """Return the page. A paper's own exhibits take the place of the general ones.

    Args:
        remark: a sentence for the caption of every table.
    """
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.", "Give the out= of a run or a sweep.")
    (runs, problems), papers = find_runs(root), papers_exhibits()
    if not (runs or problems or papers):
        raise UserError(f"There is no run below {root}.", "Give the out= of a run or a sweep.")
    failed = Exhibit("problems", "Jobs that did not finish", "", ("job",), "fact")
    for job, cause in problems.items():
        failed.add(cause, job=job, fact="cause")
    runs = [run for run in runs if not (papers and run.name.startswith(f"runs/{TRIALS}/"))]
    counted, left_out = one_per_seed([run for run in runs if run.record])
    note = "A seed counts once, so means and comparisons leave these out."
    copies = Exhibit("copies", "Copies and repeated runs", note, ("run",), "fact")
    for name, why in left_out.items():
        copies.add(why, run=name, fact="why")
        print(f"{name} is not counted as another seed. {why}", file=sys.stderr)
    selection = Selection(config)
    selection.require_present(root, runs, papers)
    for run in runs:
        selection.narrow_run(run)
    tuning = None if config.best_over is None else Tuning(counted, config.best_over)
    if tuning and tuning.caveat:
        print(tuning.caveat, file=sys.stderr)
    general = _general(runs, counted, tuning, wording)
    general = [each for each in general if not (papers and each.name.startswith(IN_PAPERS))]
    for exhibit in general:
        selection.narrow_general(exhibit)
    for exhibit in papers:
        selection.narrow_papers(exhibit)
    exhibits = [each for each in (failed, copies, *papers, *general) if each.points]
    for exhibit in exhibits:
        exhibit.names = METHODS | wording.names | exhibit.names
        exhibit.note = f"{exhibit.note} {remark}".strip()
        if exhibit.plot:
            exhibit.plot = exhibit.plot._replace(share_axes=config.share_axes)
    with writing(root / "report", "You can also report on a folder of links to the runs."):
        return _write(root / "report", f"Report of {root.resolve().name}", exhibits)


def _general(
    runs: list[Run], counted: list[Run], tuning: Tuning | None, wording: Wording
) -> list[Exhibit]:
    """Return the exhibits that any folder of runs has, the most telling first."""
    trained, names = [run for run in runs if run.record], METHODS | wording.names
    shown, keys = (tuning.runs, [*tuning.keys, tuning.key]) if tuning else (counted, None)
    untrained = [run for run in runs if not run.record]
    curves = [scores.loss_curves(shown, keys), scores.by_length([*shown, *untrained], keys)]
    compared = counted or compared_by_keys(runs)
    # If the number of blocks is the tuned key, the baseline is one of the candidates.
    if tuning and comparisons.BLOCKS not in tuning.tied:
        paired = comparisons.against_base(shown, wording.method, tuning.tied, names)
        tuned = [paired, *curves]
    else:
        paired = comparisons.against_base(compared, wording.method, names=names)
        tuned = curves
    exhibits = [*comparisons.sweeps(compared, names), paired, *curves, scores.overview(trained)]
    exhibits += [scores.scores(runs), *scores.needle_maps(runs), scores.predictions(runs)]
    for exhibit in exhibits:
        exhibit.scale = f"{describe_scale(runs, names)} {exhibit.caveat}".strip()
    if tuning is None:
        return exhibits
    for exhibit in tuned:
        exhibit.note = f"{tuning.note} {exhibit.note}".strip()
        exhibit.scale = " ".join(
            filter(None, [describe_scale(shown, names), tuning.caveat, exhibit.caveat])
        )
    best = tuning.exhibit(names)
    best.scale = f"{describe_scale(shown, names)} {best.caveat}".strip()
    return [best, *exhibits]


def _write(folder: Path, title: str, exhibits: list[Exhibit]) -> Path:
    if (
        folder.exists()
        and (folder.is_file() or contents(folder))
        and not (folder / WRITTEN).exists()
    ):
        raise UserError(f"{folder} exists, and is not a report that we wrote.", "Move it away.")
    for exhibit in exhibits:
        exhibit.name = re.sub(r"[^A-Za-z0-9_.-]", "_", exhibit.name)
    drawn = {exhibit.name: own for exhibit in exhibits if (own := images(exhibit))}
    plots = {name: own["png"] for name, own in drawn.items()}
    texts = {"index.html": as_html(title, exhibits, plots)}
    texts["report.md"] = as_markdown(title, exhibits, plots)
    for exhibit in exhibits:
        texts[f"{exhibit.name}.csv"] = as_csv(exhibit)
        texts[f"{exhibit.name}.tex"] = as_latex(exhibit, exhibit.name in plots)
        if exhibit.column and exhibit.name in plots:
            texts[f"{exhibit.name}-figure.tex"] = figure_as_latex(exhibit)
    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"{name}.{kind}": own[kind] for name, own in drawn.items() for kind in own}
    folder.mkdir(exist_ok=True)
    (folder / WRITTEN).touch()
    with FileLock(folder / ".lock"):
        earlier, present = {*(folder / WRITTEN).read_text("utf-8").split()}, {*contents(folder)}
        if theirs := (present & files.keys()) - earlier:
            raise UserError(f"{folder / min(theirs)} is not from a report.", "Move it away.")
        for stale in (present & earlier) - files.keys():
            (folder / stale).unlink()
        write_text(folder / WRITTEN, "\n".join(files))
        for name, content in files.items():
            with written_aside(folder / name) as aside:
                aside.write_bytes(content)
    return folder / "index.html"
