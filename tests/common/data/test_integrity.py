"""A damaged token cache is built again, and a sound one is not read again."""

import json
import shutil

import numpy as np
import pytest

from common.data import integrity, token_cache
from common.data.shards import Shard
from common.data.token_cache import CachedShard, Holdout, TokenCache
from common.data.tokenizer import Tokenizer
from tests.helpers import FIXTURES, documents

BYTES, TEXTS = Tokenizer("bytes"), documents(600)


def load(cache, texts=TEXTS, enough=float("inf")):
    """Return a shard's contents. With no `texts`, it cannot be built."""
    shard = Shard("a", "a", texts and (lambda: iter(texts)))
    (cached,) = TokenCache(cache, BYTES, Holdout(0.2)).load([shard], enough)
    return cached.kept.tobytes(), cached.held.tobytes(), cached.hashes(), cached.digest


def zero(file, at, size=2):
    with file.open("r+b") as opened:
        opened.seek(at % file.stat().st_size)
        opened.write(bytes(size))


@pytest.mark.parametrize("enough", [float("inf"), 50_000])
@pytest.mark.parametrize(
    ("name", "at", "size"),
    [("kept.bin", -999, 999), ("kept.bin", 9000, 2), ("held.bin", 0, 2), ("hashes.bin", 8, 2)],
)
def test_damage_anywhere_is_found(tmp_path, name, at, size, enough, capsys):
    sound = load(tmp_path, enough=enough)
    zero(next(tmp_path.rglob(name)), at, size)
    assert load(tmp_path, enough=enough) == sound
    assert capsys.readouterr().err.count("is damaged") == 1


def test_a_lost_tail_is_found_where_no_time_has_changed(tmp_path, monkeypatch):
    without_times = integrity.digest
    monkeypatch.setattr(
        integrity, "digest", lambda state: without_times([v for v in state[1:] if v < 2**32])
    )
    sound = load(tmp_path)
    zero(next(tmp_path.rglob("kept.bin")), -2)
    assert load(tmp_path) == sound


@pytest.mark.parametrize("header", ["", "{}", '{"dtype": "no"}'])
def test_a_damaged_header(tmp_path, header):
    sound = load(tmp_path)
    next(tmp_path.rglob("shard.json")).write_text(header)
    assert load(tmp_path) == sound


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_copied_cache_is_read_whole_once(tmp_path, monkeypatch, is_writable):
    checks = []
    monkeypatch.setattr(
        token_cache, "token_digest", lambda *a: checks.append(1) or integrity.token_digest(*a)
    )
    sound = load(tmp_path / "a")
    assert load(tmp_path / "a", None) == sound and not checks
    shutil.copytree(tmp_path / "a/tokens", tmp_path / "b/tokens")
    if not is_writable:
        (tmp_path / "b/checked").touch()
    assert load(tmp_path / "b", None) == load(tmp_path / "b", None) == sound
    assert len(checks) == 1


def test_a_shard_with_no_digest_of_its_hashes_is_checked_too(tmp_path):
    shutil.copytree(FIXTURES / "v1/shard", tmp_path, dirs_exist_ok=True)
    assert "hashes" not in json.loads((tmp_path / "shard.json").read_text())
    assert CachedShard.open(tmp_path).matches_its_digests(Holdout(), BYTES.end_id)
    zero(tmp_path / "kept.bin", -8, 8)
    assert not CachedShard.open(tmp_path).matches_its_digests(Holdout(), BYTES.end_id)


def test_documents_are_found_across_scans(monkeypatch):
    monkeypatch.setattr(integrity, "SCANNED_AT_ONCE", 2)
    parts = integrity.split_documents(np.array([1, 2, 0, 0, 3, 0]), 3, end_id=0)
    assert [part.tolist() for part in parts] == [[1, 2, 0], [0], [3, 0]]
