"""`results.jsonl` and `samples/`: one row per value, and each example's prediction."""

import glob
import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.errors import UserError
from common.eval.intervals import Estimate, estimate
from common.files import require_format, whole_lines, write_text

RESULTS_FORMAT = 1
IDENTITY = ("task", "method", "length", "metric", "settings")
# A setting that names the fixes which changed a score. Samples from before them are not reused,
# and the new row replaces theirs.
CORRECTIONS = "corrections"

Row = dict[str, Any]


def corrections(**applies: object) -> Row:
    """Return the setting for those corrections that apply, or nothing."""
    names = [name for name, does in applies.items() if does]
    return {CORRECTIONS: "+".join(names)} if names else {}


def merged(*settings: Row) -> Row:
    """Return all of the settings, with every one's corrections."""
    names = [name for part in settings for name in part.get(CORRECTIONS, "").split("+") if name]
    together = {key: value for part in settings for key, value in part.items()}
    return together | corrections(**dict.fromkeys(names, True))


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "results.jsonl"

    def rows(self) -> list[Row]:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        try:
            rows = [dict(json.loads(line)) for line in lines if line.strip()]
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is damaged.", "Repair it, or move it away.") from None
        for row in rows:
            require_format(self.path, row.get("format"), RESULTS_FORMAT)
        return rows

    def samples(self, row: Row) -> list[Row]:
        """Return the examples behind a row, or none if their file is gone."""
        return _read_samples(self.folder / "samples" / Path(str(row.get("samples"))).name)

    def saved(self, task: str, method: str, length: int | None, settings: Row) -> dict[int, Row]:
        """Return by id the samples that earlier evaluations scored, interrupted ones included."""
        file = self._file(task, method, length, settings)
        files = [file, *_unfinished(file)]
        return {sample["id"]: sample for path in files for sample in _read_samples(path)}

    def keep(
        self,
        task: str,
        method: str,
        length: int | None,
        samples: list[Row],
        settings: Row,
        rank: int,
    ) -> None:
        """Save samples to a partial file, from which `saved` resumes until `add` has them all."""
        file = self._file(task, method, length, settings)
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_suffix(f".part{rank}").open("a", encoding="utf-8") as part:
            part.write("\n" + _lines(samples))  # a kill may have cut the last line short

    def add(
        self,
        task: str,
        method: str,
        length: int | None,
        samples: list[Row],
        settings: Row,
        others: dict[str, Estimate] | None = None,
    ) -> list[Row]:
        """Store samples with `scores`, and a row for each metric. What is there already stays.

        Args:
            settings: all else that the values depend on. Rows with other settings are kept.
            others: further metrics, which are not means of the samples' scores.
        """
        file, added = self._file(task, method, length, settings), []
        settings = json.loads(json.dumps(settings, sort_keys=True))
        cut = {"cut": sum(s["cut"] for s in samples)} if samples and "cut" in samples[0] else {}
        scores: dict[str, list[Any]] = {}
        for metric, score in (pair for sample in samples for pair in sample["scores"].items()):
            scores.setdefault(metric, []).append(score)
        estimates = {metric: estimate(metric, values) for metric, values in scores.items()}
        for metric, found in (estimates | (others or {})).items():
            row = dict(zip(IDENTITY, (task, method, length, metric, settings), strict=True))
            row |= found._asdict()
            added.append(
                {"format": RESULTS_FORMAT} | row | cut | {"samples": f"samples/{file.name}"}
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".results.lock"):
            rows, text = self.rows(), _lines(samples)
            if not file.exists() or file.read_bytes() != text.encode():
                write_text(file, text)
            # Of rows that differ only in their settings, the paper's tables take the last.
            last = {tuple(_identity(row)[:-1]): row for row in rows}
            if any(last.get(tuple(_identity(row)[:-1])) != row for row in added):
                replaced = list(map(_identity, added))
                kept = [row for row in rows if _identity(row) not in replaced]
                write_text(self.path, _lines(kept + added))
            for part in _unfinished(file):
                part.unlink()
        return added

    def _file(self, task: str, method: str, length: int | None, settings: Row) -> Path:
        code = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        parts = (str(part) for part in (task, method, length, code) if part is not None)
        return self.folder / "samples" / f"{'-'.join(parts)}.jsonl"


def _identity(row: Row) -> list[Any]:
    settings = {k: v for k, v in (row.get("settings") or {}).items() if k != CORRECTIONS}
    return [*(row.get(key) for key in IDENTITY[:-1]), settings]


def _unfinished(file: Path) -> list[Path]:
    found = file.parent.glob(f"{glob.escape(file.stem)}.part*")
    return sorted(p for p in found if p.name.removeprefix(f"{file.stem}.part").isdecimal())


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps({"format": RESULTS_FORMAT} | row) + "\n" for row in rows)


def _read_samples(path: Path) -> list[Row]:
    """A damaged line is left out, so that its example is scored again."""
    samples = [row for row in whole_lines(path) if row.keys() >= {"id", "scores"}]
    for sample in samples:
        require_format(path, sample.get("format"), RESULTS_FORMAT)
    return samples
