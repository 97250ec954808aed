"""After `prepare`, `train` needs no network and tokenizes nothing."""

import os
import pickle
import shutil
import signal
import socket
import time
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data import local, token_cache
from common.data.shards import Shard
from common.data.token_cache import Holdout, TokenCache
from common.data.tokenizer import Tokenizer
from common.runs.folder import RunFolder
from tests import forking
from tests.fake_hub import COMMIT, fake_hub
from tests.helpers import FIXTURES, documents, wait_for, write_jsonl
from tests.small_models import small_tokenizer
from tests.sources import source_of

BYTES = Tokenizer("bytes")
RUN = ("size=micro", "model=transformer", "trainer.accelerator=cpu", "data.validation_share=0.1")


@pytest.fixture
def cut_off(monkeypatch):
    """Call it to record, and refuse, every later connection and every document's tokenizing."""
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise ValueError("cut off")

    def cut():
        monkeypatch.setattr(socket.socket, "connect", refuse)
        monkeypatch.setattr(Tokenizer, "encode_documents", refuse)
        return attempts

    return cut


@pytest.mark.parametrize("revision", ["a" * 40, "main"])
def test_a_hub_dataset_is_fetched_as_far_as_needed_and_then_never_asked_for(
    revision, fineweb, tmp_path, use_hub, cut_off, proteus_command
):
    # 12,800 tokens. The first file is so small that it suggests that all four are needed.
    pq.write_table(pa.table({"text": documents(3)}), fineweb / "sample/100BT/000_00000.parquet")
    run = (*RUN, "data=fineweb", f"data.revision={revision}", f"data.cache_dir={tmp_path / 'c'}")
    with fake_hub(fineweb) as (address, _):
        use_hub(address)
        said = proteus_command("prepare", *run, "trainer.max_steps=50", f"out={tmp_path / 'a'}").out
    assert not (tmp_path / "a").exists()
    attempts = cut_off()
    proteus_command("train", *run, "trainer.max_steps=50", f"out={tmp_path / 'a'}")
    proteus_command("train", *run, "trainer.max_steps=2", f"out={tmp_path / 'shorter'}")
    assert not attempts and RunFolder(tmp_path / "a").record()["data_fingerprint"] in said


def test_local_files_and_their_validation_set(corpus, tmp_path, cut_off, proteus_command):
    validation = write_jsonl(tmp_path / "validation.jsonl", documents(5, seed=1))
    run = (*RUN, "data=local", f"data.path={corpus}", f"data.validation_path={validation}")
    run += (f"data.cache_dir={tmp_path / 'c'}", "trainer.max_steps=1", f"out={tmp_path / 'a'}")
    assert "takes 256 tokens" in proteus_command("prepare", *run, "dry_run=true").out
    assert not (tmp_path / "c").exists()
    # The devices of the training need not be here.
    said = proteus_command("prepare", *run, "trainer.accelerator=cuda", "trainer.devices=8").out
    attempts = cut_off()
    proteus_command("train", *run)
    assert proteus_command("prepare", "--config", tmp_path / "a/config.yaml").out == said
    assert not attempts


def test_only_prepare_moves_a_pinned_branch(fineweb, tmp_path, use_hub):
    (pin := tmp_path / "hub/HuggingFaceFW/fineweb/main.json").parent.mkdir(parents=True)
    shutil.copy(FIXTURES / "pinned_revision.json", pin)
    settings = {"context": 8, "validation_samples": 1, "cache_dir": tmp_path}
    sources = [source_of("fineweb", revision="main", **settings) for _ in range(2)]
    with fake_hub(fineweb) as (address, sent):
        use_hub(address)
        sources[0].prepare(BYTES, 1)
        sources[1].prepare_ahead(BYTES, 1, workers=1)
    assert [source.revision for source in sources] == ["0" * 40, COMMIT]
    assert COMMIT in pin.read_text() and sent == ["sample/100BT/000_00000.parquet"]


def contents(shards):
    return [(s.kept.tobytes(), s.held.tobytes(), s.hashes(), s.digest) for s in shards]


@pytest.mark.parametrize("prepared", [float("inf"), 20_000])
def test_a_shorter_run_gets_from_a_longer_one_what_it_would_tokenize(prepared, tmp_path):
    def load(cache, enough, texts=None):
        shard = Shard("a", "a", texts and partial(iter, texts))
        return contents(TokenCache(tmp_path / cache, BYTES, Holdout(0.2)).load([shard], enough))

    load("shared", prepared, documents(200))
    assert load("shared", 9_000) == load("own", 9_000, documents(200))


def test_a_tokenizer_that_is_sent_to_a_worker_keeps_special_tokens_as_text(tmp_path):
    small_tokenizer("byte_level", True).save_pretrained(tmp_path)
    ours = Tokenizer(str(tmp_path))
    text = f"before {ours.end_token} after"
    assert pickle.loads(pickle.dumps(ours)).encode(text) == ours.encode(text)


def test_without_its_workers_the_command_does_their_work(tmp_path, monkeypatch, capsys):
    def submit(*_):
        raise BrokenExecutor

    pool = nullcontext(SimpleNamespace(submit=submit))
    monkeypatch.setattr(token_cache, "pool_of", lambda _: pool)
    shards = [Shard(str(n), n, partial(documents, 2, n)) for n in range(3)]
    assert len(TokenCache(tmp_path, BYTES, Holdout()).load(shards, workers=3)) == 3
    assert capsys.readouterr().err.count("continues alone") == 1


def stall_in_the_first_shard():
    """Each file is a shard. The command itself never ends its own, so the workers do the others."""
    local.local_shards = partial(local.local_shards, size=0)
    Tokenizer.encode_documents = lambda *_: time.sleep(300)


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_workers_share_the_shards_and_a_stopped_command_goes_on(
    stop, tmp_path, monkeypatch, proteus_command
):
    for number in range(3):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", documents(30, number))
    run, log = ("prepare", *RUN, "data=local", f"data.path={tmp_path / 'corpus'}"), tmp_path / "log"
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    process = forking.start(
        "proteus", [*run, cache, "workers=2"], log, {}, stall_in_the_first_shard
    )
    try:
        wait_for(lambda: len(list(tmp_path.glob("cache/checked/*"))) == 2)
        children = psutil.Process(process.pid).children()
    finally:
        os.kill(process.pid, stop)
    forking.finish([process], log, 143 if stop == signal.SIGTERM else -stop)
    assert len(children) >= 2
    wait_for(lambda: not any(map(is_alive, children)))

    monkeypatch.setattr(local, "local_shards", partial(local.local_shards, size=0))
    again = proteus_command(*run, cache)
    assert [f"Tokenizing [{n}/3]" in again.err for n in (1, 2, 3)] == [True, False, False]
    assert again.out == proteus_command(*run, f"data.cache_dir={tmp_path / 'alone'}").out
    assert not list(tmp_path.glob("cache/tokens/.*"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
