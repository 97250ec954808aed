"""Reading the documents of one file. Its extension determines the format."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from common.config.values import Values
from common.data.rows import (
    Rows,
    Wanted,
    arrow_rows,
    csv_rows,
    header_advice,
    json_rows,
    matching_columns,
    parquet_rows,
)
from common.data.text import SAVE_AS_TEXT, ending_of, read_lines
from common.errors import UserError

KINDS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
READERS = {"parquet": parquet_rows, "arrow": arrow_rows, "jsonl": json_rows, "csv": csv_rows}
NAME_THE_COLUMN = "Name the column that holds the text with data.column=."


def kind_of(path: Path) -> str | None:
    """Return a value of `KINDS` by the file's ending, or None for any other."""
    return KINDS.get(ending_of(path))


def read_documents(path: Path, column: str = "text", fix: str = NAME_THE_COLUMN) -> Iterator[str]:
    """Yield the non-blank documents. A text file, or a file of unknown type, is one document.

    Args:
        fix: what to advise where the text is not in `column`.
    """
    texts: Iterable[str | None]
    if reader := READERS.get(kind_of(path) or ""):
        rows = reader(path, Wanted([column], alone=True))
        texts = (_text_of(row, column, where, fix) for where, row in rows)
    else:
        tables = ", ".join(ending for ending, kind in KINDS.items() if kind in READERS)
        hint = "" if kind_of(path) else f" A table needs one of these extensions: {tables}."
        texts = ["".join(read_lines(path, fix=SAVE_AS_TEXT + hint))]
    yield from (text for text in texts if text and not text.isspace())


def read_text(path: Path) -> Iterator[str]:
    """Yield a text file in pieces of bounded size, however long its lines."""
    return read_lines(path, longest=2**16)


def read_objects(path: Path, in_header: Sequence[str] = ()) -> Rows:
    """Yield a file's rows as (location, row). A file of unknown type is read as JSON.

    Args:
        in_header: the names of one column, by which the header of a CSV file is found.
    """
    return READERS.get(kind_of(path) or "", json_rows)(path, Wanted(in_header))


def whole_characters(text: str) -> str:
    """Replace lone surrogates, which JSON escapes can produce and tokenizers reject."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _text_of(row: Values, column: str, where: str, fix: str) -> str | None:
    matches = matching_columns(row, column)
    if len(matches) == 1 and isinstance(value := row[matches[0]], str | None):
        return value and whole_characters(value)
    if chats := [name for name in matches or row if _is_chat(row[name])]:
        raise UserError(
            f"{where} holds chat messages in `{chats[0]}`, and a corpus is plain text.",
            f"Join each conversation into one string, as a tokenizer's apply_chat_template does, "
            f"and save those in the column `{column}`.",
        )
    fix += header_advice(row)
    if not any(isinstance(value, str | None) for value in row.values()):
        fix = f"No column of it holds text. Save each document as a string in `{column}`."
    if len(matches) == 1:
        raise UserError(f"{where}: `{matches[0]}` holds {type(value).__name__}, not text.", fix)
    raise UserError(
        f"{where} has no single column `{column}`; it has {', '.join(row) or 'none'}.", fix
    )


def _is_chat(value: object) -> bool:
    """Messages name their speaker by `role`, or in ShareGPT's layout by `from`."""
    return isinstance(value, list) and any(
        isinstance(message, dict) and message.keys() & {"role", "from"} for message in value
    )
