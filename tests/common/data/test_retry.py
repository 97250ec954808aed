import time

import pytest
from huggingface_hub import constants

from common.data.batches import Batches
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from tests.fake_hub import fake_hub
from tests.sources import source_of


def batches(address, cache, monkeypatch, samples=400):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    settings = {"context": 64, "validation_samples": 4, "validation_share": 0.1, "cache_dir": cache}
    source = source_of("fineweb", revision="a" * 40, **settings)
    source.prepare(Tokenizer("bytes"), samples)
    return [
        batch.input_ids.tolist()
        for batch in Batches(source, seed=0, batch_size=4, micro_batch_limit=4).training(range(100))
    ]


def test_faults_change_no_batch(fineweb, tmp_path, monkeypatch):
    with fake_hub(fineweb) as (address, _):
        expected = batches(address, tmp_path / "clean", monkeypatch)
    each = ["drop", 429, 503, "cut"]
    faults = {"list": each * 2, "HEAD": each[:3] * 4, "GET": each * 4}
    with fake_hub(fineweb, faults=faults) as (address, _):
        assert batches(address, tmp_path / "faulty", monkeypatch) == expected
    assert not any(faults.values())


def test_an_outage_ends_with_its_cause_and_keeps_what_was_finished(fineweb, tmp_path, monkeypatch):
    with fake_hub(fineweb, faults={"GET": [None, *[503] * 9999]}) as (address, sent):
        with pytest.raises(UserError, match="503"):
            batches(address, tmp_path, monkeypatch)
        (first,) = sent
    with fake_hub(fineweb) as (address, sent):
        batches(address, tmp_path, monkeypatch)
    assert sent and first not in sent and len(set(sent)) == len(sent)
