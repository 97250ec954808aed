"""Corpora that are already on this machine."""

import sysconfig
from pathlib import Path

from common.config import data
from common.data.packed import PackedText
from common.data.rules import RULES, DataRules
from common.data.shards import Shard, find_files, local_shards
from common.errors import UserError


class Local(PackedText):
    """Tables, JSON or text files at `path`: a file, a folder or a glob."""

    def __init__(self, keys: data.Local, rules: DataRules = RULES) -> None:
        if keys.path is None:
            raise UserError("data=local needs a corpus.", "Add data.path=<file, folder or glob>.")
        super().__init__(keys, rules)
        self.files = find_files("data.path", keys.path, self.column, rules)

    def shards(self) -> list[Shard]:
        return local_shards(self.files, self.column, rules=self.rules)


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
