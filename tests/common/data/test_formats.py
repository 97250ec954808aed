"""Every format gives the documents of JSON Lines, or a message that names the file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data import rows
from common.data.documents import read_documents, read_objects, read_text
from common.data.shards import documents_in, find_files
from common.errors import UserError

TEXTS = ['First, café “x”.\n"Line"\t2', "007", "NA", "2020-01-01", "  indented \\n", "null"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(ROWS)
CHAT = {"id": "a", "messages": [{"role": "user", "content": "hi"}]}


def separated(separator, texts=TEXTS):
    out = io.StringIO()
    table = [("id", "text"), *enumerate(texts)]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(table)
    return out.getvalue()


def written(writer, table=TABLE):
    out = io.BytesIO()
    with writer(out, table.schema) as file:
        file.write_table(table, 2)
    return out.getvalue()


def read(location, column="text"):
    return list(documents_in(find_files("data.path", str(location), column), column))


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
QUOTED = [text.replace('"', '""') for text in TEXTS]
AS_TEXT = {
    "a.csv": separated(","),
    "a.tsv": separated("\t"),
    "spaces.csv": "\n" + separated(",").replace("id,text", "Id,Text ") + "\n,\n  \n",
    "semicolons.csv": separated(";"),
    "tabs.csv": separated("\t"),
    "bars.csv": "sep=|\n" + separated("|"),
    "title.csv": "Texts, by id;;\n;;\n" + separated(";"),
    "spaced.csv": "id, text\n" + "".join(f'0, "{t}"\n' for t in QUOTED),
    "single.csv": "My texts\nText\n" + "".join(f'"{t}"\n' for t in QUOTED),
    "a.jl": LINES,
    "a.jsonlines": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
SAVED = {
    "": str.encode,
    "excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    ".gz": lambda text: gzip.compress(text.encode()),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".xz": lambda text: lzma.compress(text.encode()),
    "unicode": lambda text: text.encode("utf-16"),
    ".zst": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", AS_TEXT)
def test_tables_of_text_however_they_are_saved(tmp_path, name):
    for how, save in SAVED.items():
        file = tmp_path / f"saved{how}" / (name + how * how.startswith("."))
        file.parent.mkdir()
        file.write_bytes(save(AS_TEXT[name]))
        assert read(file) == read(file.parent) == TEXTS, how


def random_value(generator, depth=0):
    kind = generator.randrange(6 if depth < 3 else 4)
    inner = [random_value(generator, depth + 1) for _ in range(generator.randrange(4) * (kind > 3))]
    text = "".join(generator.choices('a \n"\\{}[],:記\u2028\ufeff\x85😀', k=generator.randrange(6)))
    number = generator.choice([0, -17, 10**20, 2.5, -1e-9])
    flag = generator.choice([None, True, False])
    return [text, text, number, flag, inner, {f"{text}{n}": v for n, v in enumerate(inner)}][kind]


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_of_json_values_gives_each_row_and_line_or_is_refused_if_cut(tmp_path, seed):
    generator, file = random.Random(seed), tmp_path / "a.json"
    for _ in range(50):
        text, expected, spans = "", [], []
        for _ in range(generator.randint(1, 5)):
            text += "".join(generator.choices(" \t\n\ufeff", k=generator.randrange(4)))
            some = [{"v": random_value(generator)} for _ in range(generator.randrange(4))]
            value = some[0] if len(some) == 1 else some
            expected += [(text.count("\n") + 1, row) for row in some]
            indent, escapes = generator.choice([None, 0, 2]), generator.random() < 0.5
            start, text = len(text), text + json.dumps(value, indent=indent, ensure_ascii=escapes)
            spans.append((start, len(text)))
        file.write_text(text, "utf-8", newline=generator.choice(["\n", "\r\n"]))
        found = [(where.split(", ")[1], row) for where, row in read_objects(file)]
        assert found == [(f"line {line}", row) for line, row in expected]

        start, end = generator.choice(spans)
        file.write_text(text[: generator.randrange(start + 1, end)], "utf-8")
        line = text.count("\n", 0, start) + 1
        with pytest.raises(UserError, match=f"line {line} is not JSON"):
            list(read_objects(file))


def test_an_arrow_stream(tmp_path):
    (tmp_path / "a.arrow").write_bytes(written(pa.ipc.new_stream))
    assert read(tmp_path) == TEXTS


def test_a_saved_dataset_is_read_without_its_leftovers(tmp_path):
    datasets.Dataset(TABLE).save_to_disk(tmp_path / "train", num_shards=3)
    datasets.DatasetDict(train=datasets.Dataset(TABLE)).save_to_disk(
        tmp_path, num_shards={"train": 2}
    )
    (tmp_path / "train/cache-0123.arrow").write_bytes(written(pa.ipc.new_stream))
    assert read(tmp_path) == read(tmp_path / "train") == read(tmp_path / "train/*") == TEXTS
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00002\.arrow is missing"):
        read(tmp_path)


def test_a_csv_row_may_hold_a_book_and_its_limit_is_named(tmp_path, monkeypatch):
    texts = ["a", "A line, and more.\n" * 200_000, "b"]
    (tmp_path / "a.csv").write_text(separated(",", texts))
    assert read(tmp_path) == texts
    monkeypatch.setattr(rows, "LONGEST_CSV_FIELD", 2**20)
    with pytest.raises(UserError, match=r"a\.csv, line 3 cannot be read.*limit \(1048576"):
        read(tmp_path)


NOT_UTF8 = pa.table({"text": pa.array([b"fine", b"caf\xe9"]).view(pa.string())})
MALFORMED = {
    "deep.jsonl": ('{"text": "a"}\n{"m": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 2 is nested"),
    "open.jsonl": ('{"text": "a"}\n\n{"text": "b"\n' + LINES, "line 3 is not JSON"),
    "comma.json": ('[\n{"text": "a"},\n{"text": "b",}\n]', "is not JSON.*on line 3"),
    "cut.json": (AS_TEXT["pretty.json"][:-2], "is not JSON"),
    "items.json": ('[{"text": "a"}, 3]', "item 2 is not a JSON object"),
    "later.json": (AS_TEXT["jq.json"] + '\n{"text": 3}', "line 25: `text` holds int"),
    "bad.parquet": (written(pq.ParquetWriter, NOT_UTF8), "row 2 is not UTF-8"),
    "bad.arrow": (written(pa.ipc.new_stream, NOT_UTF8), "row 2 is not UTF-8"),
    "cut.arrow": (written(pa.ipc.new_stream)[:-40], "cannot be read"),
    "feather.arrow": (written(pa.ipc.new_file), r"\n.*an Arrow stream"),
    "header.csv": (b"caf\xe9,text\n1,a\n", "line 1 is not UTF-8"),
    "bad.csv": (b"text\nfine\ncaf\xe9\n", "line 3 is not UTF-8"),
    "stray.tsv": ('id\ttext\n1\t"Hello," she said.\n', "line 2 cannot be read.*expected after"),
    "unclosed.tsv": ('id\ttext\n1\t"Never closed\n2\tplain\n', "line 2 .*end of data"),
    "cut.csv": ('id,text\n1,"a\nb"\n2,"half a do', "line 4 .*end of data"),
    "escaped.csv": ('id,text\n1,"a \\"b\\" c"\n', 'line 2 (?s:.*)double each "'),
    "cut.csv.gz": (gzip.compress(separated(",", TEXTS * 9999).encode())[:-99], "cannot be read"),
    "ragged.csv": ("id,text\n1,a\n2,b,c\n", "line 3 has 3 fields, and the header 2"),
    "headless.csv": ("1,a\n2,b\n", r"it has 1, a\.\n.*put the header in the first row"),
    "named.csv": ("kind,body\ntext,a\n", "no single column `text`; it has kind, body"),
    "fence.csv": ("```csv\nid,text\n1,a\n```\n", r"line 4 .*\nRemove the ``` lines"),
    "fence.json": ('```json\n{"text": "a"}\n```\n', r"line 1 .*\nRemove the ``` lines"),
    "nul.csv": ("text\na\0b\n", "line 2 .* a NUL character"),
    "twice.csv": ("text,text\na,b\n", "two columns named `text`"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_table_is_named_with_its_cause(tmp_path, name):
    content, message = MALFORMED[name]
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path)


def test_a_table_under_an_unknown_ending_is_told_the_known_ones(tmp_path):
    (tmp_path / "a.parquet.gzip").write_bytes(written(pq.ParquetWriter))
    with pytest.raises(UserError, match=r"needs one of these extensions: \.parquet, "):
        read(tmp_path / "a.parquet.gzip")


@pytest.mark.parametrize("column", ["text", "messages"])
def test_chat_rows_get_one_message_whatever_the_column(tmp_path, column):
    (tmp_path / "a.jsonl").write_text(json.dumps(CHAT))
    pq.write_table(pa.Table.from_pylist([CHAT]), tmp_path / "a.parquet")
    for file in tmp_path.iterdir():
        with pytest.raises(UserError, match="holds chat messages in `messages`") as refusal:
            list(read_documents(file, column))
        assert "data.column" not in str(refusal.value)


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    os.write(writer, b"word " * 2000)
    os.close(writer)
    yield f"/dev/fd/{reader}"
    os.close(reader)


def test_a_pipe_is_no_corpus_and_keeps_its_bytes_for_one_reading(tmp_path, pipe):
    with pytest.raises(UserError, match="is a pipe"):
        find_files("data.path", pipe)
    assert "".join(read_text(tmp_path / pipe)) == "word " * 2000
    os.mkfifo(tmp_path / "a.txt")
    with pytest.raises(UserError, match=r"a\.txt is a pipe"):
        find_files("data.path", str(tmp_path))


def test_a_link_with_no_ending_is_read_as_its_file(tmp_path):
    """So is /dev/stdin after `< a.jsonl`."""
    (tmp_path / "a.jsonl").write_text(LINES)
    (tmp_path / "stdin").symlink_to("a.jsonl")
    assert read(tmp_path / "stdin") == TEXTS
