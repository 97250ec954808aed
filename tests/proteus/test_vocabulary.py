"""`tokenizer=bpe`, and bytes with spare ids."""

import shutil

from transformers import AutoTokenizer

from common.config.data import Data
from common.data.vocabulary import padded_bytes, trained_tokenizer
from common.tasks.building import build_source
from proteus.loading import load_tokenizer
from tests.helpers import documents, write_jsonl

TEXT = "the memory opens a block, 記憶 ☃"


def test_it_is_learned_from_the_training_text_alone_and_is_the_same_each_time(tmp_path):
    held = ["zebra " * 500]
    keys = {
        "_target_": "local",
        "context": 8,
        "batch_size": 1,
        "micro_batch_size": 1,
        "validation_samples": 1,
        "path": str(write_jsonl(tmp_path / "train.jsonl", documents(50) + held)),
        "validation_path": str(write_jsonl(tmp_path / "held.jsonl", held)),
    }

    def trained(cache):
        source = build_source(Data.parse(keys | {"cache_dir": str(tmp_path / cache)}))
        return trained_tokenizer(source, 300)

    first = trained("a")
    assert first.vocab_size == 300 and first.decode(first.encode(TEXT)) == TEXT
    assert len(first.encode(" memory")) == 1 and len(first.encode(" zebra")) >= 5
    assert trained("a").fingerprint == trained("b").fingerprint == first.fingerprint
    next((tmp_path / "a/vocabularies").glob("*.json")).write_text("{")
    assert trained("a").fingerprint == first.fingerprint


def test_a_run_keeps_it_for_its_checkpoints_and_children(micro, tmp_path, proteus_command):
    corpus, run = write_jsonl(tmp_path / "own.jsonl", documents(100)), tmp_path / "run"
    keys = "model=comba", "tokenizer=bpe", "tokenizer.vocab_size=300", "trainer.max_steps=2"
    proteus_command(*micro, *keys, f"data.path={corpus}", f"out={run}")
    proteus_command("eval", f"run={run}", "eval.samples=1")
    ids = AutoTokenizer.from_pretrained(run / "model")(TEXT).input_ids
    assert len(ids) < len(TEXT) / 2

    write_jsonl(corpus, [f"Other words, {n} of them. " * 9 for n in range(99)])
    child = tmp_path / "child"
    proteus_command("train", f"init_from={run}", "trainer.accelerator=cpu", f"out={child}")
    shutil.rmtree(run / "model")
    corpus.unlink()
    checkpoint = next((run.rename(tmp_path / "moved") / "checkpoints").glob("*.ckpt"))
    assert load_tokenizer(checkpoint).encode(TEXT) == load_tokenizer(child).encode(TEXT) == ids


def test_spare_ids_leave_the_bytes_as_they_are():
    tokenizer, text = padded_bytes(600), "a <|300|>"
    assert (tokenizer.vocab_size, tokenizer.end_id) == (600, 256)
    assert tokenizer.encode(text) == list(text.encode())


def test_generated_data_has_no_text_to_learn_from(tmp_path, proteus_command):
    result = proteus_command("train", "data=recall", "tokenizer=bpe", f"out={tmp_path}", status=2)
    assert "this data has none" in result.err
