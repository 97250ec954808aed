"""No source, and no part of a mixture, trains on text that the run holds out anywhere."""

import json
import random
import re
from itertools import combinations_with_replacement

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data.batches import Batches
from common.data.held_out import PASSAGE, SHORTEST, HeldOut
from common.data.rules import DataRules
from common.data.shards import documents_in, find_files
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks import haystack, quotes
from common.tasks.task import Request
from tests.helpers import write_jsonl
from tests.sources import source_of

BYTES = Tokenizer("bytes")
# Every sentence has a mark of its own, which shows where it went.
MARK = re.compile(r"#\d{4}#")
SIZES = {"context": 256, "validation_samples": 24}


def paragraph(number):
    generator = random.Random(number)
    words = ("".join(generator.choices("abcdeé記", k=5)) for _ in range(99))
    return "\n".join(
        f"Then {next(words)} {next(words)} #{3 * number + n:04}# {next(words)} {next(words)}."
        for n in range(3)
    )


PARAGRAPHS = [paragraph(number) for number in range(40)]


def save_rows(path, contexts):
    rows = [{"context": c, "question": "Which?", "answers": MARK.findall(c)[:1]} for c in contexts]
    path.write_text("".join(json.dumps(row | {"text": row["context"]}) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each source that reads text, with each way to name its validation set, on the same text."""
    folder = tmp_path_factory.mktemp("text")
    rows = save_rows(folder / "rows.jsonl", PARAGRAPHS + PARAGRAPHS[::3])
    copies = save_rows(folder / "copies.jsonl", PARAGRAPHS[5:9])
    # Other documents than the corpus has: two paragraphs each, with other line breaks.
    excerpts = [" ".join(" ".join(PARAGRAPHS[n : n + 2]).split()) for n in (11, 20)]
    excerpts = save_rows(folder / "excerpts.jsonl", excerpts)
    book = save_rows(folder / "book.jsonl", ["\n\n".join(PARAGRAPHS)] * 2)
    (folder / "splits").mkdir()
    save_rows(folder / "splits/train.jsonl", PARAGRAPHS[:34])
    save_rows(folder / "splits/validation.jsonl", PARAGRAPHS[32:])
    pq.write_table(pa.table({"text": PARAGRAPHS}), folder / "web.parquet")

    splits = str(folder / "splits")
    ways = {
        "share": {"path": rows, "validation_share": 0.15},
        "copies": {"path": rows, "validation_path": copies},
        "excerpts": {"path": rows, "validation_path": excerpts},
        "splits": {"path": splits, "validation_path": splits},
    }
    kinds = {
        "local": {"_target_": "local"},
        "qa": {"_target_": "qa", "tasks": ["qa_sentence", "qa_document"]},
        "quotes": {"_target_": "quotes"},
    }
    web = {"_target_": "fineweb", "subset": None, "revision": "main"}
    web |= {"path": str(folder / "web.parquet")}
    needles = {"_target_": "niah_fwe", "tasks": ["niah_single_2"]}
    return {f"{kind}-{way}": kinds[kind] | ways[way] for kind in kinds for way in ways} | {
        "local-end": kinds["local"] | {"path": book, "validation_share": 0.1},
        "fineweb-share": web | {"validation_share": 0.15},
        "fineweb-excerpts": web | {"validation_path": excerpts},
        "needles": needles
        | {"haystack": rows, "wording": "bare", "max_new_tokens": 9, "chat": False},
    }


def marks(samples):
    texts = (BYTES.decode(np.asarray(sample.input_ids).tolist()) for sample in samples)
    return {mark for text in texts for mark in MARK.findall(text)}


def trained_and_held(keys, samples, version=3):
    source = source_of(keys["_target_"], version, **SIZES | keys)
    source.prepare(BYTES, samples)
    parts = [part.source for part in source.parts().values()] or [source]
    held = (part.validation_sample(i) for part in parts for i in range(part.validation_samples))
    return marks(source.train_sample(0, index) for index in range(samples)), marks(held)


def test_no_source_trains_on_its_validation_set(sources):
    for name, keys in sources.items():
        trained, held = trained_and_held(keys, 80)
        assert held and len(trained) > 60 and not trained & held, name


def test_no_part_of_a_mixture_trains_on_what_another_holds_out(sources):
    for pair in combinations_with_replacement(sources, 2):
        parts = {f"part{n}": sources[name] for n, name in enumerate(pair)}
        trained, held = trained_and_held({"_target_": "mix", "sources": parts}, 40)
        assert held and len(trained) > 20 and not trained & held, pair


@pytest.mark.parametrize("name", ["qa-share", "local-share", "needles"])
def test_documents_that_overlap_do_not_leak_through_a_share(sources, name, tmp_path):
    """Each paragraph is in two documents, as in a multi-hop set, and no document is a copy."""
    joined = [f"{PARAGRAPHS[n]}\n{PARAGRAPHS[(n + 17) % 40]}" for n in range(40)]
    path = save_rows(tmp_path / "joined.jsonl", joined)
    keys = sources[name] | {"haystack" if name == "needles" else "path": path}
    trained, held = trained_and_held(keys, 80)
    assert held and trained
    assert not trained & held
    trained, held = trained_and_held(keys, 80, version=2)
    assert trained & held


@pytest.mark.parametrize("name", ["qa-copies", "quotes-copies", "local-excerpts", "local-end"])
def test_the_marks_show_a_leak_as_data_version_2_had_them(sources, name):
    trained, held = trained_and_held(sources[name], 80, version=2)
    assert trained & held


@pytest.mark.parametrize("kind", ["local", "qa", "quotes"])
def test_a_validation_set_that_leaves_nothing_is_refused(sources, kind):
    keys = sources[f"{kind}-copies"]
    with pytest.raises(UserError, match="validat"):
        trained_and_held(keys | {"validation_path": keys["path"]}, 1)


def test_the_index_finds_what_a_search_for_each_passage_finds():
    generator = random.Random(0)
    for _ in range(30):
        text = bytes(generator.choices(b"abc", k=600))
        starts = generator.sample(range(500), 2)
        texts = [text[at : at + generator.randrange(5, 100)] for at in starts]
        sought = [t[i : i + PASSAGE] for t in texts for i in range(max(1, len(t) - PASSAGE + 1))]
        expected = np.zeros(len(text), bool)
        for passage in (each for each in sought if len(each) >= SHORTEST):
            for at in range(len(text)):
                expected[at : at + len(passage)] |= text.startswith(passage, at)
        held = HeldOut.of([b" ".join([texts[0][:3], texts[0][3:]])]) | HeldOut.of(texts[1:])
        pieces = [text[at : at + 3] + b"\n" for at in range(0, len(text), 3)]
        assert held.touches(pieces).tolist() == expected.reshape(-1, 3).any(1).tolist()


def test_boilerplate_is_not_held_out():
    notice = (
        "This report is confidential, and is meant for the named recipient and for no one else."
    )
    held = HeldOut.of(f"{notice}{n} {text}".encode() for n, text in enumerate(PARAGRAPHS[:3]))
    other = f"{notice} {PARAGRAPHS[9]}"
    assert held.without([other, PARAGRAPHS[1]]) == [other]


def read(location, **options):
    return list(documents_in(find_files("data.path", str(location), **options), "text"))


def test_a_saved_dataset_gives_one_split(tmp_path, capsys):
    names = ("train", "test", "unsupervised")
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in names}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "reviews")
    assert read(tmp_path / "reviews") == read(tmp_path) == ["train"]
    assert "Not read, as another split" in capsys.readouterr().err
    assert read(tmp_path, held_out=True) == ["test"]
    assert read(tmp_path, rules=DataRules.of(2)) == read(tmp_path / "reviews/*") == sorted(names)


@pytest.mark.parametrize(
    ("train", "held_out", "other"),
    [
        ("train/a", "val/b", "test/a"),
        ("wiki.train", "wiki.valid", "wiki.test"),
        ("data/train-00001-of-00002", "data/dev-00000-of-00001", "data/test-00000-of-00001"),
    ],
)
def test_splits_are_known_by_their_names(tmp_path, train, held_out, other):
    unrelated = ["a-test-of-will", "constraint", "the-last-train"]
    for name in (train, held_out, other, *unrelated):
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    assert set(read(tmp_path)) == {train, *unrelated}
    assert set(read(tmp_path, held_out=True)) == {held_out, *unrelated}


def test_a_text_past_the_limit_is_sampled_from_every_file(tmp_path, monkeypatch):
    for name in "ABCDE":
        (tmp_path / f"{name}.txt").write_text(" ".join(f"{name}x {n}." for n in range(200)))
    monkeypatch.setattr(haystack, "MOST_WORDS", 300)
    monkeypatch.setattr(quotes, "MOST_SENTENCES", 300)
    sentences = quotes.Quotes.read(Request(data={"path": str(tmp_path)})).training
    for sample in (sentences, haystack.Haystack(str(tmp_path)).prose):
        files = [item[0] for item in sample if item[0].isalpha()]
        assert len(sample) == 300 and files == sorted(files)
        assert all(files.count(name) > len(files) / 10 for name in "ABCDE")


def test_padding_is_not_counted_as_tokens(sources):
    source = source_of("qa", **SIZES | sources["qa-share"])
    source.prepare(BYTES, 8)
    real = sum(len(source.train_sample(0, index).input_ids) for index in range(8))
    for size in (1, 8):
        batches = list(
            Batches(source, seed=0, batch_size=8, micro_batch_limit=size).training(range(1))
        )
        assert sum(batch.tokens for batch in batches) == real
    assert batches[0].input_ids.numel() > real
