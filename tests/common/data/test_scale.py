"""Large corpora."""

import json
import random
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data import token_cache
from common.data.shards import Shard
from common.data.token_cache import Holdout, TokenCache
from common.data.tokenizer import Tokenizer
from tests.helpers import ROOT, documents, python
from tests.sources import source_of

PEAK = """
import resource, sys
from common.data.tokenizer import Tokenizer
from tests.sources import source_of
source = source_of("local", path=sys.argv[1], context=256, cache_dir=sys.argv[1] + ".cache")
source.prepare(Tokenizer("bytes"), 100)
[source.train_sample(0, index) for index in range(100)]
print(len(source.train), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_shards_are_tokenized_side_by_side_and_never_read_again(tmp_path, monkeypatch):
    together, read = threading.Barrier(2, timeout=60), []

    def shard(number):
        def texts():
            read.append(number)
            if number in (1, 2):
                together.wait()
            yield from documents(20, number)

        return Shard(str(number), number, texts)

    cache = TokenCache(tmp_path, Tokenizer("bytes"), Holdout())
    whole = cache.load(shards := [shard(number) for number in range(9)], 25_000)
    expected = b"".join(text.encode() for number in range(9) for text in documents(20, number))
    tokens = np.concatenate([part.kept for part in whole])
    assert (
        expected.startswith(bytes(tokens[tokens < 256].tolist())) and 25_000 <= len(tokens) < 25_500
    )
    assert sorted(read) == list(range(len(whole)))
    monkeypatch.setattr(token_cache, "document_hash", None)
    assert [part.digest for part in cache.load(shards, 25_000)] == [part.digest for part in whole]
    assert len(read) == len(whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_ten_times_the_corpus_takes_no_more_memory(kind, tmp_path):
    figures, generator = [], random.Random(0)
    for count in (6_000, 60_000):
        texts, file = (
            [generator.randbytes(2500).hex() for _ in range(count)],
            tmp_path / f"{count}.{kind}",
        )
        if kind == "parquet":
            pq.write_table(pa.table({"text": texts}), file)
        else:
            file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        figures.append([int(word) for word in python("-c", PEAK, file, cwd=ROOT).stdout.split()])
    (few, small), (many, large) = figures
    assert many > 9.9 * few and large < 1.2 * small


@pytest.mark.slow
def test_one_line_of_100_mb(tmp_path):
    text = "A line that goes on, and on. " * 3_500_000
    (tmp_path / "a.JSONL").write_text(json.dumps({"Text": text}), "utf-8-sig")
    source = source_of(
        "local",
        path=str(tmp_path / "a.JSONL"),
        context=64,
        validation_samples=1,
        cache_dir=tmp_path,
    )
    source.prepare(Tokenizer("bytes"), 1)
    tokens = np.concatenate(source.train.parts + source.validation.parts)
    assert tokens[:-1].astype(np.uint8).tobytes() == text.encode()
