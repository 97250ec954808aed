import json
import os

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from common.data import shards
from common.data.packed import TokenStream, shuffled
from common.data.token_cache import Holdout, document_hash
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from tests.helpers import documents, write_jsonl
from tests.sources import source_of

BYTES = Tokenizer("bytes")


def prepared(path, tokenizer=BYTES, **settings):
    source = source_of(
        "local", path=str(path), **{"context": 32, "validation_samples": 1000} | settings
    )
    source.fingerprint = source.prepare(tokenizer, 10)
    return source


def texts_of(stream):
    text = BYTES.backend.decode(np.concatenate(stream.parts).tolist(), skip_special_tokens=False)
    return text.split(BYTES.end_token)[:-1]


def test_copies_of_a_document_under_other_ids_stay_on_one_side(tmp_path):
    texts = documents(100) * 3
    rows = (json.dumps({"id": str(index), "text": text}) for index, text in enumerate(texts))
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    source = prepared(tmp_path, validation_share=0.2)
    train, validation = texts_of(source.train), texts_of(source.validation)
    assert sorted(train + validation) == sorted(texts)
    assert not set(train) & set(validation)
    assert 30 < len(validation) < 100


def test_given_validation_documents_are_kept_from_training(tmp_path):
    train, validation = documents(20), documents(5, seed=1)
    write_jsonl(tmp_path / "train.jsonl", train + validation[:2])
    write_jsonl(tmp_path / "validation/a.jsonl", validation)
    source = prepared(tmp_path, validation_path=str(tmp_path / "validation"))
    assert (texts_of(source.train), texts_of(source.validation)) == (train, validation)
    with pytest.raises(UserError, match=r"without what is also in data\.validation_path, is empty"):
        prepared(tmp_path, validation_path=str(tmp_path))


@pytest.mark.parametrize("share", [1e-6, 0.5])
@pytest.mark.parametrize("seed", range(4))
def test_a_single_document_is_split_at_its_end(tmp_path, seed, share):
    text = documents(1, seed)[0]
    source = prepared(write_jsonl(tmp_path / "a.jsonl", [text]), validation_share=share)
    assert texts_of(TokenStream(source.train.parts + source.validation.parts)) == [text]
    assert min(len(source.train), len(source.validation)) >= 33


def test_one_large_document_is_not_held_out_whole(tmp_path):
    books = (documents(1, seed, words=2000)[0] for seed in range(999))
    book = next(book for book in books if document_hash(book) in Holdout(0.02))
    source = prepared(write_jsonl(tmp_path / "a.jsonl", [book, *documents(1)]))
    assert len(source.validation) < 0.03 * len(source.train)


def test_an_epoch_holds_each_sequence_once_and_the_next_has_a_new_order(corpus):
    source = prepared(corpus)
    tokens, size = np.concatenate(source.train.parts), source.train.sequences(32)
    expected = [tuple(tokens[32 * i : 32 * i + 33]) for i in range(size)]
    samples = (source.train_sample(0, index) for index in range(2 * size))
    seen = [(*sample.input_ids, sample.targets[-1]) for sample in samples]
    assert sorted(seen[:size]) == sorted(seen[size:]) == sorted(expected)
    assert expected != seen[:size] != seen[size:]
    first, other_seed = source.train_sample(0, 0), source.train_sample(1, 0)
    assert (first.input_ids[1:] == first.targets[:-1]).all()
    assert (first.input_ids != other_seed.input_ids).any()


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffled_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_a_stream_reads_across_its_parts():
    stream = TokenStream(np.split(np.arange(30), [0, 4, 4, 5, 19]))
    assert [stream.sample(i, 7).targets.tolist() for i in range(stream.sequences(7))] == (
        np.arange(1, 29).reshape(4, 7).tolist()
    )


def test_the_cache_is_reused_but_never_stale(tmp_path, monkeypatch):
    path, cache = write_jsonl(tmp_path / "a.jsonl", documents(50)), tmp_path / "cache"
    first, before = prepared(path, cache_dir=str(cache)), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(shards, "read_documents", None)
        assert prepared(path, cache_dir=str(cache)).fingerprint == first.fingerprint
    tokens, first_fingerprint = len(first.train), first.fingerprint
    del first

    next(cache.rglob("kept.bin")).write_bytes(b"cut off!")
    assert len(prepared(path, cache_dir=str(cache)).train) == tokens

    path.write_text(path.read_text().replace("memory", "MEMORY"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared(path, cache_dir=str(cache)).fingerprint != first_fingerprint


def test_ids_past_uint16_do_not_wrap(tmp_path):
    vocabulary = {str(number): number for number in range(70000)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="0").save_pretrained(tmp_path / "t")
    path = write_jsonl(tmp_path / "a.jsonl", [" ".join(map(str, range(69900, 69999)))])
    assert prepared(path).train_sample(0, 0).targets.max() < 256
    targets = prepared(path, Tokenizer(str(tmp_path / "t"))).train_sample(0, 0).targets
    assert set(targets) <= set(range(69900, 69999))


def test_the_saved_tokenizer_is_the_one_that_trained(tmp_path):
    text = "naïve 記憶 <|endoftext|> stays text ,\r\n\ttoo"
    BYTES.save(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved(text, split_special_tokens=True).input_ids == list(text.encode())
    assert BYTES.encode_documents([text])[0].tolist() == [*text.encode(), saved.eos_token_id]
    assert saved.decode(saved(text).input_ids) == text
