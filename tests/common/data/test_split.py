"""The share that is held out, and runs that began under data version 1."""

import json
import shutil

import numpy as np
import pytest

from common.data.token_cache import Holdout, document_hash
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs import resuming
from common.runs.folder import RunFolder
from tests.helpers import documents, history, write_jsonl
from tests.sources import source_of

BYTES = Tokenizer("bytes")


def drawn(count, words, held):
    texts = documents(300, seed=words, words=words) if held else documents(count + 9, words, words)
    return [text for text in texts if (document_hash(text) in Holdout(0.02)) == held][:count]


BOOKS, ESSAYS = drawn(16, 2000, False), drawn(48, 25, False) + drawn(1, 26, True)


def prepared(path, version=2, context=32, **settings):
    source = source_of(
        "local", version, path=str(path), context=context, validation_samples=8, **settings
    )
    source.fingerprint = source.prepare(BYTES, 10)
    return source


def share(source):
    return len(source.validation) / (len(source.validation) + len(source.train))


def pieces(stream):
    return [part[part < 256].astype(np.uint8).tobytes() for part in stream.parts]


@pytest.mark.parametrize("copies", [1, 2])
def test_books_among_essays_each_give_their_end(tmp_path, copies):
    texts = (BOOKS + ESSAYS) * copies
    source = prepared(write_jsonl(tmp_path / "a.jsonl", texts))
    assert share(source) == pytest.approx(0.02, rel=0.05)
    train, held = pieces(source.train), pieces(source.validation)
    assert sum(map(len, train + held)) == len("".join(texts).encode())
    assert all(any(book.encode().endswith(end) for end in held) for book in BOOKS)
    assert not any(end in text for end in held for text in train)


@pytest.mark.parametrize(("books", "context"), [(BOOKS[1:] + drawn(1, 2001, True), 512), ([], 8)])
def test_too_much_is_corrected_too(tmp_path, books, context):
    path = write_jsonl(tmp_path / "a.jsonl", books + ESSAYS + drawn(3, 27, True))
    assert share(prepared(path, 1, context)) > 0.05
    assert share(prepared(path, 2, context)) == pytest.approx(0.02, rel=0.05)


def test_a_share_that_is_near_is_left_alone(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ESSAYS)
    assert prepared(path).fingerprint == prepared(path, version=1).fingerprint


@pytest.fixture
def mixed(tmp_path):
    """A corpus that the two versions read and split differently."""
    write_jsonl(tmp_path / "corpus/v2/a.jsonl", BOOKS + ESSAYS)
    (tmp_path / "corpus/current").symlink_to("v2")
    (tmp_path / "corpus/more.csv").write_text("id,text\n" + "1,Some more words.\n" * 50)
    return tmp_path / "corpus"


# What release 0.1.0 gave: the fingerprint's start, and the tokens on each side.
RELEASED = {"": ("06225e4ce78c845b", 400316, 342), "more.csv": ("7eddfe9557ceb2e5", 926, 33)}


@pytest.mark.parametrize("name", RELEASED)
def test_version_1_gives_the_released_tokens_and_shares_no_cache(mixed, name):
    old, new = prepared(mixed / name, version=1), prepared(mixed / name)
    assert (old.fingerprint[:16], len(old.train), len(old.validation)) == RELEASED[name]
    assert new.fingerprint != old.fingerprint
    text = b"".join(pieces(new.train) + pieces(new.validation))
    assert text.count(b"Some more words.") == 50 and b"id,text" not in text


def test_a_run_of_version_1_resumes_and_is_scored_on_its_split(
    mixed, tmp_path, proteus_command, monkeypatch
):
    train = ("train", "size=micro", "model=transformer", "data=local", f"data.path={mixed}")
    train += ("trainer.max_steps=4", "checkpoint.every=2", "trainer.accelerator=cpu")
    whole, cut = tmp_path / "whole", RunFolder(tmp_path / "cut")
    with monkeypatch.context() as patch:
        patch.setattr(resuming, "DATA_VERSION", 1)
        said = proteus_command(*train, f"out={whole}").err
    (data,) = (line for line in said.splitlines() if line.startswith("Data:"))
    shutil.copytree(whole, cut.path, ignore=shutil.ignore_patterns("model", "*4.ckpt"))
    record = cut.record() | {"status": "interrupted"}
    del record["data_version"]
    (cut.path / "run.json").write_text(json.dumps(record))

    assert data in proteus_command(*train, f"out={cut.path}").err
    assert history(cut.path) == history(whole)
    said = proteus_command("eval", f"run={cut.path}", "eval=perplexity", "eval.samples=1").err
    assert f"Data: {data.split()[-3]} tokens held out" in said and "to train on" not in said
    assert data not in proteus_command(*train, f"out={tmp_path / 'new'}").err
    assert RunFolder(tmp_path / "new").record()["data_version"] == 3


def test_a_haystack_is_read_like_a_corpus_of_its_version(mixed):
    def words(haystack, version):
        source = source_of("niah_fwe", version, context=512, haystack=str(haystack))
        return source.generator._haystack.prose

    prose = " ".join(BOOKS + ESSAYS).split()
    assert words(mixed, 2) == ["Some", "more", "words."] * 50 + prose
    assert words(mixed, 1) == prose * 2
    (mixed / "more.csv").write_text("body\nwords\n")
    with pytest.raises(UserError, match="rename the one"):
        words(mixed / "more.csv", 2)
