"""Building a file or folder out of sight, and moving it into place.

Each writer has a hidden folder of its own, `.<target>.<random>.partial/`:

    lock          held while the writer lives, so that the next one can clear up after a kill
    new           what is being written
    old           the folder that is being replaced, where two folders cannot swap at once
    moving.json   the entries that are being moved into an existing folder
"""

import ctypes
import json
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

FILLING = "proteus-mone"  # used instead of the target's name when a stage is inside its target
FILL_LOCK = f".{FILLING}.lock"


class Stage:
    """One writer's staging folder.

    Args:
        inside: stage inside `target`, which may be a mount point or have a read-only parent.
    """

    def __init__(self, target: Path, inside: bool = False) -> None:
        self.target, self.home = target, target if inside else target.parent
        self.label = FILLING if inside else target.name[:48]  # a name may have 255 bytes in all
        self.folder = self.home / f".{self.label}.{uuid.uuid4().hex[:16]}.partial"
        self.new = self.folder / "new"

    @contextmanager
    def opened(self) -> Iterator["Stage"]:
        self.folder.mkdir()
        try:
            with FileLock(self.folder / "lock"):
                self._clear_abandoned()
                try:
                    yield self
                finally:
                    self._undo(self.folder)
        finally:
            if os.path.lexists(self.target) or not os.path.lexists(self.folder / "old"):
                shutil.rmtree(self.folder, ignore_errors=True)

    def seal(self) -> None:
        """Sync what was written, and give it the modes that the umask gives to anything new.

        safetensors writes files that only their owner can read, and a copy has its source's modes.
        """
        usual = stat.S_IMODE(self.folder.stat().st_mode)
        for path in [self.new, *(self.new.rglob("*") if self.new.is_dir() else ())]:
            if path.is_symlink():
                continue
            with suppress(OSError):  # some file systems have no modes
                path.chmod(usual if path.is_dir() else usual & 0o666)
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())

    def replace(self) -> None:
        """Put `new` in the target's place. A file keeps the mode of the one that it replaces."""
        if self.new.is_dir() and self.target.is_dir():
            if not _exchange(self.new, self.target):
                old = self.folder / "old"
                old.mkdir()
                self.target.rename(old / self.target.name)
                self.new.rename(self.target)
            return
        if self.target.is_file():
            with suppress(OSError):
                self.new.chmod(stat.S_IMODE(self.target.stat().st_mode) | 0o600)
        self.new.replace(self.target)

    def fill(self, last: str | None) -> bool:
        """Move the entries of `new` into the target, if it is still empty. `last` goes last."""
        with FileLock(self.target / FILL_LOCK):
            try:
                if contents(self.target):
                    return False
                entries = sorted(self.new.iterdir(), key=lambda entry: entry.name == last)
                moving = {entry.name: _identity(entry) for entry in entries}
                (self.folder / "moving.json").write_text(json.dumps(moving))
                for entry in entries:
                    entry.rename(self.target / entry.name)
                return True
            finally:
                with suppress(OSError):
                    (self.target / FILL_LOCK).unlink()

    def _clear_abandoned(self) -> None:
        for name in os.listdir(self.home):  # noqa: PTH208, as the folder may be large
            if _is_stage(name, self.label) and name != self.folder.name:
                other = self.home / name
                with suppress(OSError):  # a held lock's Timeout is one
                    # A stage with nothing in it may be about to take its lock.
                    if any(entry.name != "lock" for entry in other.iterdir()):
                        with FileLock(other / "lock", timeout=0):
                            self._undo(other)
                        shutil.rmtree(other)

    def _undo(self, stage: Path) -> None:
        """Roll back a multi-step move that was interrupted."""
        if not os.path.lexists(stage / "new"):
            return
        for old in stage.glob("old/*"):
            if not os.path.lexists(self.home / old.name):
                old.rename(self.home / old.name)
        if (stage / "moving.json").exists() and any((stage / "new").iterdir()):
            with suppress(ValueError):  # cut short, and so before the first move
                moving = json.loads((stage / "moving.json").read_bytes())
                for entry in self.home.iterdir():
                    if entry.name in moving and moving[entry.name] == _identity(entry):
                        entry.rename(stage / "new" / entry.name)


def contents(folder: Path) -> list[str]:
    """Return the names in a folder, except staging folders, their lock and lost+found."""
    names = (entry.name for entry in folder.iterdir())
    return sorted(n for n in names if n not in (FILL_LOCK, "lost+found") and not _is_stage(n))


def _is_stage(name: str, label: str = FILLING) -> bool:
    return bool(re.fullmatch(rf"\.{re.escape(label)}\.[0-9a-f]{{16}}\.partial", name))


def _identity(path: Path) -> list[int]:
    facts = path.lstat()
    return [facts.st_ino, facts.st_mtime_ns]


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths at once, where Linux and the file system can. NFS cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    from_here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return bool(rename and rename(from_here, bytes(first), from_here, bytes(second), exchange) == 0)
