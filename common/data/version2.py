"""The file listing of data version 2, so that its runs resume and are scored on the same tokens.

It reads every split in a folder. Among other files, it skips a CSV file unless its first row has
the text column, between the separators that its extension stands for.
"""

import csv
import sys
from pathlib import Path

from common.data import listing
from common.data.documents import kind_of
from common.data.rows import SEPARATORS, matching_columns
from common.data.splits import other_splits
from common.data.text import ending_of, read_lines


def find_files(key: str, location: str, column: str | None) -> list[Path]:
    files = listing.find_files(key, location, column)
    if (path := Path(location).expanduser()).is_dir() and other_splits(path, files, False):
        print(f"This run has data version 2, so it reads every split of {path}", file=sys.stderr)
    if column is None or all(kind_of(file) == "csv" for file in files):
        return files
    return [f for f in files if kind_of(f) != "csv" or matching_columns(_first_row(f), column)]


def _first_row(file: Path) -> list[str]:
    rows = csv.reader(read_lines(file), delimiter=SEPARATORS[ending_of(file)])
    return next((row for row in rows if any(map(str.strip, row))), [])
