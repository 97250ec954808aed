"""A run folder: its config, status and metrics. docs/formats.md describes each file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from common.base.atomic import write_json, write_text, writing
from common.base.files import read_json, read_yaml, require_format
from common.config.training import TrainingConfig
from common.config.values import Values, dotted
from common.errors import UserError
from common.runs import upgrade
from common.runs.heartbeat import Heartbeat
from common.runs.stored import config_text, read_config

RUN_FORMAT = 1
Config = TypeVar("Config", bound=TrainingConfig)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.backbone = self.path / "backbone"
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.heartbeat = Heartbeat(self.path / ".heartbeat")
        self._record = self.path / "run.json"
        self._lock = self.path / ".lock"

    def record(self) -> Values:
        """Return what `run.json` holds, or nothing if no run has started here."""
        if not os.path.isfile(self._record):  # noqa: PTH113, as Path's raises for a name too long
            return {}
        record = read_json(self._record)
        require_format(self._record, record.get("format"), RUN_FORMAT)
        return upgrade.record(record)

    def data_version(self, newest: int) -> int:
        """Return the version of the rules by which the run's files were read and split."""
        version = self.record().get("data_version", newest)
        require_format(f"The data of {self.path}", version, newest)
        return version

    def is_finished(self) -> bool:
        """A run whose model/ was deleted is unfinished: `train` rebuilds it from a checkpoint."""
        return self.record().get("status") == "done" and self.model.is_dir()

    def final_model(self, marker: str, program: str) -> Path:
        """Return the folder with the file `marker`: a run's model/, or this one, for an export."""
        for candidate in (self.model, self.path):
            if os.path.isfile(candidate / marker):  # noqa: PTH113
                return candidate
        fix = f"Give the out= of a `{program} train`; in a sweep, one job's folder."
        if not os.path.lexists(self.path):
            raise UserError(f"{self.path} does not exist.", fix)
        if self.record() and not self.model.exists():
            raise UserError(
                f"The run {self.path} has no final model.",
                f"If it is still training, wait. If it stopped, repeat its `{program} train` "
                "command to finish it.",
            )
        raise UserError(f"{self.path} is neither a run nor an export of {program}.", fix)

    def update_record(self, **changes: object) -> None:
        write_json(self._record, {"format": RUN_FORMAT} | self.record() | changes)

    def config(self) -> Values:
        """YAML that is cut short is still YAML, so the record names the key that came last."""
        last_key = self.record().get("last_config_key")
        if last_key and last_key not in dotted(read_yaml(self.config_file)):
            raise UserError(
                f"{self.config_file} is cut short, or lacks the key {last_key}.",
                "Restore it from a copy, or put the key back.",
            )
        return read_config(self.config_file)

    def training(self) -> TrainingConfig:
        """Return the keys that every program's training has."""
        return self.config_as(TrainingConfig)

    def config_as(self, schema: type[Config]) -> Config:
        """Return the config, validated by a program's own section."""
        config = self.config()
        try:
            return schema.parse(config)
        except UserError as error:
            raise UserError(f"{self.config_file} is not valid. {error}") from None

    def retired_keys(self) -> Values:
        """Return the keys that shaped this run, but no longer exist."""
        return upgrade.retired_keys(read_yaml(self.config_file))

    def require_trainable(self) -> None:
        upgrade.require_trainable(read_yaml(self.config_file), self.path)

    def require_writable(self) -> None:
        existing = next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(
                f"out={self.path} cannot be written: {existing} is a file, or read-only.",
                "Choose another out=.",
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against a second launch. The OS releases the lock if the process dies."""
        lock = FileLock(self._lock, timeout=0.5)  # `is_locked` holds it for a moment
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another process is training in {self.path}.",
                "Wait for it, or choose another out=.",
            ) from None
        except OSError:
            with writing(f"out={self.path}"):
                raise
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Return whether a launch holds the lock. Unlike `FileLock`, this needs no write access."""
        try:
            with self._lock.open("rb") as file:
                import fcntl  # which Windows lacks

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def begin(
        self, config: Values, step: int, history: "RunFolder | None" = None, **record: object
    ) -> None:
        """Mark the run as running from `step`, and forget the metrics that came after it.

        Args:
            history: the run whose metrics lead up to that step.
        """
        self.update_record(status="running", error=None, last_config_key=None, **record)
        write_text(self.config_file, config_text(config))
        self.update_record(last_config_key=next(reversed(dotted(config)), None))
        rows = [row for row in (history.metrics() if history else ()) if row["step"] <= step]
        write_text(self.metrics_file, "".join(json.dumps(row) + "\n" for row in rows))
        self.checkpoints.mkdir(exist_ok=True)

    def metrics(self) -> list[Values]:
        """Return the logged rows. Only an unfinished run may have lost its last ones."""
        record = self.record()  # first, as the run may be about to end
        content = self.metrics_file.read_bytes() if self.metrics_file.is_file() else b""
        lines = [line for line in content.splitlines() if line.strip()]
        rows = []
        with suppress(ValueError, TypeError):
            for line in lines:
                rows.append(dict(json.loads(line)))
        last_step = rows[-1].get("step", 0) if rows else 0
        if record.get("status") == "done" and lines:
            is_whole = len(rows) == len(lines) and last_step >= record.get("steps", 0)
        else:
            is_whole = len(rows) >= len(lines) - 1
        if not is_whole:
            raise UserError(
                f"{self.metrics_file} is damaged or cut short after step {last_step}.",
                "Restore it from a copy, or delete it to go on without it.",
            )
        return rows

    def log(self, row: Values) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")


def run_of_checkpoint(path: str | Path, must_exist: bool = True) -> RunFolder | None:
    """Return the run that a checkpoint lies in, or None if `path` names no checkpoint."""
    file = Path(path).expanduser()
    if file.suffix != ".ckpt" or os.path.isdir(file):  # noqa: PTH112, as above
        return None
    run = RunFolder(file.absolute().parent.parent)
    if not run.record():
        run = RunFolder(file.resolve().parent.parent)
    if must_exist and not os.path.isfile(file):  # noqa: PTH113
        kept = ", ".join(each.name for each in sorted(file.parent.glob("step-*.ckpt"))) or "none"
        raise UserError(
            f"{file} does not exist. That folder's checkpoints are: {kept}.",
            "A run keeps its last two, and those of checkpoint.keep_every.",
        )
    if must_exist and not run.record():
        raise UserError(
            f"{file} is not inside a run folder, and needs that run's config.yaml and run.json.",
            "Put it back into the checkpoints/ of its run.",
        )
    return run
