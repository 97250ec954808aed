"""`results.jsonl` and `samples/`: one row per figure, and each example's prediction."""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.errors import UserError
from common.eval.intervals import interval
from common.files import require_format, write_text

RESULTS_FORMAT = 1
IDENTITY = ("task", "method", "length", "metric", "settings")

Row = dict[str, Any]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "results.jsonl"

    def rows(self) -> list[Row]:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        try:
            rows = [dict(json.loads(line)) for line in lines if line.strip()]
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is damaged.", "Mend it, or move it away.") from None
        for row in rows:
            require_format(self.path, row.get("format"), RESULTS_FORMAT)
        return rows

    def add(
        self, task: str, method: str, length: int, samples: list[Row], settings: Row
    ) -> list[Row]:
        """Store samples with `scores`, and their means.

        Args:
            settings: all else that the figures depend on. Rows with other settings are kept.
        """
        text = json.dumps(settings, sort_keys=True)
        name = f"{task}-{method}-{length}-{hashlib.sha256(text.encode()).hexdigest()[:8]}.jsonl"
        added = []
        for metric in samples[0]["scores"]:
            scores = [sample["scores"][metric] for sample in samples]
            row = dict(zip(IDENTITY, (task, method, length, metric, json.loads(text)), strict=True))
            row |= {"value": sum(scores) / len(scores), "n": len(scores)}
            row |= dict(zip(("low", "high"), interval(scores), strict=True))
            added.append({"format": RESULTS_FORMAT} | row | {"samples": f"samples/{name}"})
        (self.folder / "samples").mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".results.lock"):
            file = self.folder / "samples" / name
            _write_lines(file, [{"format": RESULTS_FORMAT} | sample for sample in samples])
            replaced = list(map(_identity, added))
            _write_lines(
                self.path, [r for r in self.rows() if _identity(r) not in replaced] + added
            )
        return added


def _identity(row: Row) -> list[Any]:
    return [row.get(key) for key in IDENTITY]


def _write_lines(path: Path, rows: list[Row]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
