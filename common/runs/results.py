"""`results.jsonl` and `samples/`: one row per value, and each example's prediction."""

import glob
import hashlib
import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from filelock import FileLock

from common.base.atomic import write_text
from common.base.files import require_format, whole_lines
from common.base.terminal import quantity
from common.errors import UserError
from common.eval.intervals import Estimate, estimate
from common.runs import upgrade
from common.tasks.ruler import comparability_note

RESULTS_FORMAT = 1
IDENTITY = ("task", "method", "length", "metric", "settings")
# The setting `scoring`. Raise it with any fix that changes scores: samples with another number are
# not reused, and the new row replaces theirs.
SCORING = 1
MODEL_IDENTITY = "identity"  # a setting: see `Method.identity`
SEQUENCES = "sequences"  # a setting: perplexity spreads so many over the text
COUNTED = ("cut", "encoder_cut", "overflowed")  # facts of a sample, which its row sums
STATE_BYTES = "state_bytes"  # a fact of a sample, of which its row has the largest

Row = dict[str, Any]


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
        return list(map(upgrade.result, rows))

    def samples(self, row: Row) -> list[Row]:
        """Return the examples behind a row, or none if their file is gone."""
        return _read_samples(self._file_of(row))

    def saved(self, task: str, method: str, length: int | None, settings: Row) -> dict[int, Row]:
        """Return by id the samples that earlier evaluations scored, interrupted ones included."""
        file = self._file(task, method, length, settings)
        # The file of an upgraded row is named after the settings that it was stored with.
        wanted = task, method, length, _as_stored(settings)
        named = {
            self._file_of(r) for r in self.rows() if (*_measure(r)[:3], r["settings"]) == wanted
        }
        files = [*sorted(named - {file}), file, *_unfinished(file)]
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
        skipped: int = 0,
    ) -> list[Row]:
        """Store samples with `scores`, and return a row for each metric.

        No stored sample is dropped, and no row gives way to one over fewer examples.

        Args:
            settings: all else that the values depend on. Rows with other settings are kept.
            others: further metrics, which are not means of the samples' scores.
            skipped: how many rows of the task's data could not be used.
        """
        file, added = self._file(task, method, length, settings), []
        settings = _as_stored(settings)
        counts = {
            fact: sum(sample.get(fact, 0) for sample in samples)
            for fact in COUNTED
            if any(fact in sample for sample in samples)
        } | ({"skipped": skipped} if skipped else {})
        if samples and all(STATE_BYTES in sample for sample in samples):
            counts[STATE_BYTES] = max(sample[STATE_BYTES] for sample in samples)
        scores: dict[str, list[Any]] = {}
        for metric, score in (pair for sample in samples for pair in sample["scores"].items()):
            scores.setdefault(metric, []).append(score)
        estimates = {metric: estimate(metric, values) for metric, values in scores.items()}
        for metric, found in (estimates | (others or {})).items():
            row: Row = dict(zip(IDENTITY, (task, method, length, metric, settings), strict=True))
            row |= found._asdict() | counts
            row |= {"notes": notes} if (notes := notes_of(row)) else {}
            added.append({"format": RESULTS_FORMAT} | row | {"samples": f"samples/{file.name}"})
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".results.lock"):
            stored = self.rows()
            _store_samples(file, samples)
            # Of rows that differ only in their settings, the paper's tables take the last.
            rows = _with_rows(stored, added)
            if _by_measure(rows) != _by_measure(stored):
                write_text(self.path, _lines(rows))
        return added

    def _file(self, task: str, method: str, length: int | None, settings: Row) -> Path:
        code = hashlib.sha256(json.dumps(_as_stored(settings)).encode()).hexdigest()[:8]
        parts = (str(part) for part in (task, method, length, code) if part is not None)
        return self.folder / "samples" / f"{'-'.join(parts)}.jsonl"

    def _file_of(self, row: Row) -> Path:
        return self.folder / "samples" / Path(str(row.get("samples"))).name


def _as_stored(settings: Row) -> Row:
    return json.loads(json.dumps({"scoring": SCORING} | settings, sort_keys=True))


def notes_of(row: Row) -> list[str]:
    """Return the caveats that belong with a row's value, as sentences."""
    settings = row.get("settings") or {}
    notes = [comparability_note([row | {"settings": settings}])]
    if settings.get("stand_in"):
        notes.append("The examples are generated stand-ins, and say nothing about the benchmark.")
    if skipped := row.get("skipped"):
        notes.append(f"{quantity(skipped, 'row')} of the data could not be used.")
    if cut := row.get("encoder_cut"):
        examples = quantity(cut, "example")
        notes.append(f"In {examples}, a chunk or the question was too long for the encoder.")
    if overflowed := row.get("overflowed"):
        notes.append(f"The memory overflowed in {quantity(overflowed, 'example')}, scored as 0.")
    return list(filter(None, notes))


def _store_samples(file: Path, samples: list[Row]) -> None:
    by_id = {sample["id"]: sample for sample in (*_read_samples(file), *samples)}
    text = _lines([by_id[index] for index in sorted(by_id)])
    if not file.exists() or file.read_bytes() != text.encode():
        write_text(file, text)
    for part in _unfinished(file):  # a longer evaluation that was interrupted still needs its own
        if all(sample["id"] in by_id for sample in _read_samples(part)):
            part.unlink()


def _with_rows(stored: list[Row], added: list[Row]) -> list[Row]:
    """Return `stored` with `added` at the end, but before any larger result of the same kind."""
    rows = stored
    for new in added:
        larger = [row for row in rows if _same_but_for(SEQUENCES, row, new) and row["n"] > new["n"]]
        is_needless = any(row["settings"] == new["settings"] for row in larger)
        kept = [row for row in rows if row not in larger and not _is_replaced(row, new)]
        rows = [*kept, *([] if is_needless else [new]), *sorted(larger, key=lambda row: row["n"])]
    return rows


def _is_replaced(row: Row, new: Row) -> bool:
    """A row with another `scoring` is wrong. One that names no identity may well be right."""
    settings = row.get("settings") or {}
    unrecorded = () if MODEL_IDENTITY in settings else (MODEL_IDENTITY, "precision")
    ignored = ("scoring", *(key for key in unrecorded if key not in settings))
    if _measure(row) != _measure(new) or _settings(row, ignored) != _settings(new, ignored):
        return False
    return row["n"] <= new["n"] or settings.get("scoring") != new["settings"].get("scoring")


def _same_but_for(key: str, row: Row, other: Row) -> bool:
    return _measure(row) == _measure(other) and _settings(row, [key]) == _settings(other, [key])


def _measure(row: Row) -> tuple[Any, ...]:
    return tuple(row.get(key) for key in IDENTITY[:-1])


def _settings(row: Row, without: Collection[str]) -> Row:
    return {key: value for key, value in (row.get("settings") or {}).items() if key not in without}


def _by_measure(rows: list[Row]) -> dict[tuple[Any, ...], list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[_measure(row)].append(row)
    return grouped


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
