"""From a folder of runs to its `report/`."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from common.errors import UserError
from common.files import write_text, writing, written_aside
from common.report import comparisons, scores
from common.report.exhibit import Exhibit
from common.report.formats import as_csv, as_html, as_latex, as_markdown
from common.report.plots import draw
from common.report.runs import Run, find_runs, one_per_seed
from common.staging import contents

WRITTEN = ".written"  # lists the files that a later report may remove


def write_report(root: Path, papers_exhibits: Callable[[], list[Exhibit]] = list) -> Path:
    """Return the page. A paper's own exhibits take the place of the general ones."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.", "Give the out= of a run or a sweep.")
    (runs, problems), papers = find_runs(root), papers_exhibits()
    if not (runs or problems or papers):
        raise UserError(f"There is no run below {root}.", "Give the out= of a run or a sweep.")
    failed = Exhibit("problems", "Jobs that did not finish", "", ("job",), "fact")
    for job, cause in problems.items():
        failed.add(cause, job=job, fact="cause")
    trained = [run for run in runs if run.record]
    counted, left_out = one_per_seed(trained)
    note = "A seed counts once, so means and comparisons leave these out."
    copies = Exhibit("copies", "Copies and repeated runs", note, ("run",), "fact")
    for name, why in left_out.items():
        copies.add(why, run=name, fact="why")
        print(f"{name} is not counted as another seed. {why}", file=sys.stderr)
    general = [scores.overview(trained)]
    if not papers:
        general += [*comparisons.sweeps(counted), scores.scores(runs), scores.by_length(runs)]
    general += [comparisons.against_base(counted), scores.loss_curves(trained)]
    general += [*scores.needle_maps(runs), scores.predictions(runs)]
    for exhibit in general:
        exhibit.scale = describe_scale(trained)
    exhibits = [exhibit for exhibit in (failed, copies, *papers, *general) if exhibit.points]
    with writing(root / "report", "You can also report on a folder of links to the runs."):
        return _write(root / "report", f"Report of {root.resolve().name}", exhibits)


def describe_scale(runs: list[Run]) -> str:
    """Return the size of what was really trained."""
    if not (runs := [run for run in runs if run.record and run.metrics]):
        return ""
    parameters = _span([run.record.get("parameters", 0) for run in runs])
    tokens = _span([run.metrics[-1].get("tokens", 0) for run in runs])
    context = _span([run.keys.get("data.context", 0) for run in runs])
    return (
        f"Our models have {parameters} parameters, trained on {tokens} tokens at context {context}."
    )


def short(number: float, units: str = "KMBT") -> str:
    power = min(len(units), (len(str(int(number))) - 1) // 3) if number >= 10_000 else 0
    return f"{float(f'{number / 1000**power:.3g}'):g}{units[power - 1]}" if power else f"{number:g}"


def _span(numbers: list[int]) -> str:
    return " to ".join(dict.fromkeys(map(short, (min(numbers), max(numbers)))))


def _write(folder: Path, title: str, exhibits: list[Exhibit]) -> Path:
    if (
        folder.exists()
        and (folder.is_file() or contents(folder))
        and not (folder / WRITTEN).exists()
    ):
        raise UserError(f"{folder} holds something that is not our report.", "Move it away.")
    for exhibit in exhibits:
        exhibit.name = re.sub(r"[^A-Za-z0-9_.-]", "_", exhibit.name)
    plots = {exhibit.name: png for exhibit in exhibits if (png := draw(exhibit))}
    texts = {"index.html": as_html(title, exhibits, plots)}
    texts["report.md"] = as_markdown(title, exhibits, plots)
    for exhibit in exhibits:
        texts[f"{exhibit.name}.csv"] = as_csv(exhibit)
        texts[f"{exhibit.name}.tex"] = as_latex(exhibit, exhibit.name in plots)
    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"{name}.png": png for name, png in plots.items()}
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
