from collections import Counter

import numpy as np
import pytest
import yaml

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.results import Results
from tests.forking import finish, start_ranks
from tests.helpers import documents, history, write_jsonl
from tests.sources import source_of

RECALL = {"_target_": "recall", "pairs": 2, "keys": 8, "values": 8, "gap": 0}
NEEDLES = {"tasks": "[niah_single_2]", "wording": "bare", "haystack": "words", "max_new_tokens": 9}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    write_jsonl(folder / "books/a.jsonl", documents(100))
    write_jsonl(folder / "code.jsonl", [f"x{n} = {n} * {n}\n" * 20 for n in range(100)])
    return folder


@pytest.fixture(scope="module")
def mixed(corpora):
    """The arguments of a run on two corpora and a task."""
    paths = f"data.paths=[{corpora / 'books'},{corpora / 'code.jsonl'}]"
    needles = [f"data.sources.needles.{key}={value}" for key, value in NEEDLES.items()]
    data = ("data=mix", paths, "+data@data.sources.needles=niah_fwe", *needles)
    small = ("size=micro", "model=comba", "trainer.max_steps=6", "trainer.accelerator=cpu")
    return ("train", *small, *data, "data.weights=[3,2,1]", "data.context=96", "checkpoint.every=3")


def test_the_parts_are_listed_only_when_asked(capsys):
    mix = source_of("mix", context=8, sources={"a": RECALL, "b": RECALL}, weights=[3, 1])
    mix.prepare(Tokenizer("bytes"), 4)
    assert not capsys.readouterr().err
    mix.print_plan(4)
    listed = "a: 3 training samples (75.0%)\nb: 1 training sample (25.0%)\n"
    assert capsys.readouterr().err == listed


@pytest.mark.parametrize("weights", [[1], [3, 1], [0.7, 0.29, 0.01], [0, 5, 0, 1e-2, 2, 0]])
def test_every_stretch_has_the_shares_and_each_part_its_own_order(weights):
    mix = source_of(
        "mix", context=8, sources={f"p{i}": RECALL for i in range(len(weights))}, weights=weights
    )
    sources = [part.source for part in mix.parts().values()]
    shares = np.array(weights) / sum(weights)
    for first in (0, 10**15):
        counts, last = Counter(), {}
        for seen, index in enumerate(range(first, first + 1500), 1):
            source, own = mix.locate(index)
            assert own == last.get(source, own - 1 if first else -1) + 1
            counts[source], last[source] = counts[source] + 1, own
            off = [counts[source] for source in sources] - seen * shares
            assert abs(off).max() < len(weights)
        assert abs(off).max() < 0.01 * seen and not off[shares == 0].any()


def test_a_corpus_gives_the_samples_that_it_gives_alone(corpora):
    paths = [str(corpora / "books"), str(corpora / "code.jsonl"), str(corpora / "books/*.jsonl")]
    mix, alone = (
        source_of("mix", context=32, paths=paths),
        source_of("local", path=paths[1], context=32),
    )
    assert list(mix.parts()) == ["books", "code", "books-2"]
    mix.prepare(Tokenizer("bytes"), 9), alone.prepare(Tokenizer("bytes"), 3)
    code = mix.parts()["code"].source
    ours = [mix.train_sample(7, i).targets for i in range(9) if mix.locate(i)[0] is code]
    assert np.array_equal(ours, [alone.train_sample(7, i).targets for i in range(3)])


def test_a_run_validates_each_part_and_resumes_on_two_devices(mixed, tmp_path, proteus_command):
    whole, cut, log = tmp_path / "whole", tmp_path / "cut", tmp_path / "log"
    for out in (whole, cut):
        proteus_command(*mixed, "trainer.log_every_n_steps=1", f"out={out}")
    (cut / "checkpoints/step-00000006.ckpt").unlink()
    RunFolder(cut).update_record(status="running")
    two = (*mixed, "trainer.log_every_n_steps=1", "trainer=ddp", "trainer.devices=2", f"out={cut}")
    assert "3/6" in finish(start_ranks("proteus", two, log), log)
    for ours, theirs in zip(history(cut), history(whole), strict=True):
        losses = [key for key in theirs if "/loss" in key]
        assert [ours[k] for k in losses] == pytest.approx([theirs[k] for k in losses], rel=1e-4)

    # A needle's answer is a space, seven digits and the end token.
    targets = {"books": 3 * 96, "code": 2 * 96, "needles": 9}
    parts = [theirs[f"val/loss/{name}"] for name in targets]
    assert len(set(parts)) == 3
    assert theirs["val/loss"] == pytest.approx(np.average(parts, weights=list(targets.values())))

    asked = ("eval=niah", "eval.tasks=niah_single_2", "eval.samples=1")
    proteus_command("eval", f"run={whole}", *asked)
    assert Results(whole).rows()[0]["settings"]["not_ruler"]["wording"] == "bare"
    assert (
        "data.weights"
        in proteus_command(*mixed, "data.weights=[1,2,3]", f"out={cut}", status=2).err
    )

    saved = yaml.safe_load((whole / "config.yaml").read_text())
    saved["data"]["sources"]["needles"]["_target_"] = "theirs.code.Task"
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(saved))
    repeated = ("train", "--config", tmp_path / "saved.yaml", f"out={tmp_path / 'new'}")
    assert "would run its code" in proteus_command(*repeated, status=2).err


def test_a_changed_corpus_changes_the_fingerprint(tmp_path):
    fingerprints = set()
    for seed in (0, 0, 1):
        path = write_jsonl(tmp_path / "a.jsonl", documents(60, seed))
        fingerprints.add(
            source_of("mix", context=16, paths=[path], sources={"r": RECALL}).prepare(
                Tokenizer("bytes"), 4
            )
        )
    assert len(fingerprints) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sources": None}, "no parts"),
        ({"weights": [1, 2]}, "in this order: r"),
        *(({"weights": [weight]}, "data.weights") for weight in (0, -1, "a", float("nan"))),
        ({"paths": ["nowhere"]}, "part nowhere"),
        ({"sources": {"r": {"pairs": 2}}}, "not a part"),
        ({"sources": {"r": RECALL | {"context": 99}}}, "at most 8"),
        ({"sources": {"r": RECALL | {"pears": 1}}}, "no key data.sources.r.pears"),
        ({"validation_path": "held"}, "each of its parts"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        source_of("mix", context=8, **{"sources": {"r": RECALL}} | keys)
