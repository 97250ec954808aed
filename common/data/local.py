"""Corpora that are already on this machine."""

import sysconfig
from pathlib import Path
from typing import Any

from common.data.packed import PackedText
from common.data.shards import Shard, find_files, local_shards
from common.errors import UserError


class Local(PackedText):
    """Tables, JSON or text files at `path`: a file, a folder or a glob."""

    def __init__(self, path: str | None, **settings: Any) -> None:
        if path is None:
            raise UserError("data=local needs a corpus.", "Add data.path=<file, folder or glob>.")
        super().__init__(**settings)
        self.path, self.files = path, find_files("data.path", path, self.column)

    def use_version(self, version: int) -> None:
        if version != self.version:
            self.files = find_files("data.path", self.path, self.column, version)
        super().use_version(version)

    def shards(self) -> list[Shard]:
        return local_shards(self.files, self.column, version=self.version)


class Stdlib(PackedText):
    """The running Python's own library source: real text, with no download."""

    # Tests hold broken files on purpose, and the codecs are tables.
    SKIPPED = frozenset(
        ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3")
    )

    def shards(self) -> list[Shard]:
        root = Path(sysconfig.get_path("stdlib"))
        tops = [path for path in root.iterdir() if path.name not in self.SKIPPED]
        files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top])]
        return local_shards(
            sorted(
                file
                for file in files
                if file.suffix == ".py"
                and file.is_file()
                and self.SKIPPED.isdisjoint(file.relative_to(root).parts)
            ),
            self.column,
        )
