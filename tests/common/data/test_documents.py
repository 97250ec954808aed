import codecs
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data.documents import read_documents
from common.data.shards import find_files
from common.errors import UserError
from tests.helpers import documents

TEXTS = [*documents(3), "a line separator \u2028 and an emoji 🙂"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)

SAVED = {
    "": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf16": lambda text: text.encode("utf-16"),
    "utf16be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ".gz": lambda text: gzip.compress(text.encode()),
    ".ZST": lambda text: pa.compress(text.encode("utf-16"), "zstd", asbytes=True),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(
    ("name", "content", "expected"), [("a b.JSONL", LINES, TEXTS), ("a.txt", TEXTS[0], TEXTS[:1])]
)
def test_files_as_people_save_them(tmp_path, name, content, expected, how):
    path = tmp_path / (name + how * how.startswith("."))
    path.write_bytes(SAVED[how](content))
    assert find_files("data.path", str(tmp_path)) == [path]
    assert list(read_documents(path)) == expected


def test_blank_rows_and_another_case_of_the_column(tmp_path):
    rows = [None, TEXTS[0], "", " \n", TEXTS[1]]
    parquet, lines = tmp_path / "x [1] (é).parquet", tmp_path / "x.jsonl"
    pq.write_table(pa.table({"id": range(5), "Text": rows}), parquet)
    lines.write_text("\n\n".join(json.dumps({"Text": row}) for row in rows))
    assert list(read_documents(parquet)) == list(read_documents(lines)) == TEXTS[:2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has no single column `text`; it has body"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "no single column"),
        ("a.jsonl", b'{"text": 3}', "holds int, not text"),
        ("a.txt", b"fine\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"\0\1\2", "line 1 is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "cannot be read"),
        ("a.txt.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)[:-9], "cannot be read"),
        ("a.parquet", b"PAR1 cut off", "cannot be read"),
    ],
)
def test_a_malformed_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        list(read_documents(tmp_path / name))


def test_a_folder_is_read_without_what_tools_leave_in_it(tmp_path):
    names = ["b/2.jsonl", "a.jsonl", "README.md", "._a.jsonl", ".git/x.txt", "cover.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    expected = [tmp_path / "a.jsonl", tmp_path / "b/2.jsonl"]
    assert find_files("data.path", str(tmp_path)) == expected
    assert find_files("data.path", f"{tmp_path}/*.jsonl") == expected[:1]
