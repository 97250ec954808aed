import csv
import math
import shutil

import pytest
import torch

import proteus
from common.eval import language_model
from common.eval.decoding import Decoder
from common.runs.folder import RunFolder
from common.runs.results import Results
from tests.forking import finish, start_ranks
from tests.helpers import ROOT, documents, downloaded, snapshot, write_jsonl

SHARED = ROOT.parent / "shared"
NEEDLES = (
    "eval=niah",
    "eval.lengths=192",
    "data.wording=bare",
    "data.haystack=words",
    "data.max_new_tokens=6",
)


def figures(folder):
    return {(r["task"], r["metric"], r["length"]): r for r in Results(folder).rows()}


def predictions(folder):
    results = Results(folder)
    return [[(s["id"], s["prediction"]) for s in results.samples(row)] for row in results.rows()]


@pytest.mark.parametrize(
    "tasks",
    [
        "[winogrande]",
        pytest.param("null", marks=pytest.mark.slow, id="all"),
    ],
)
def test_distilgpt2_scores_as_upstream_lm_eval_does(tasks, tmp_path, proteus_command):
    if not SHARED.is_dir():
        pytest.skip("the benchmarks' samples are not here")
    asked = (
        f"eval.tasks={tasks}",
        f"eval.data_dir={SHARED / 'data/benchmarks'}",
        "eval.samples=100",
    )
    model = f"hf={downloaded('distilbert/distilgpt2')}"
    proteus_command("eval", model, "eval=commonsense", *asked, f"out={tmp_path}")
    ours = {key[:2]: row for key, row in figures(tmp_path).items()}
    with (SHARED / "published/distilgpt2_samples.csv").open() as file:
        theirs = [row for row in csv.DictReader(file) if tasks == "null" or row["task"] in tasks]
    assert len(ours) == len(theirs)
    for row in theirs:
        found, near_tie = ours[row["task"], row["metric"]], 0.011 * (row["task"] == "boolq")
        assert found["value"] == pytest.approx(float(row["value"]), rel=1e-3, abs=near_tie)
        assert found["n"] == int(row["n"])


@pytest.mark.slow
def test_smollm2_finds_a_needle_in_context(tmp_path, proteus_command):
    model = f"hf={downloaded('HuggingFaceTB/SmolLM2-135M-Instruct')}"
    asked = ("eval=niah", "eval.tasks=niah_single_1", "eval.lengths=1024", "eval.samples=20")
    proteus_command("eval", model, *asked, f"out={tmp_path}")
    assert figures(tmp_path)["niah_single_1", "match", 1024]["value"] > 0.8


def test_a_model_with_a_table_of_positions_refuses_or_counts_what_is_too_long(
    finished_run, tmp_path, proteus_command
):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=257, n_positions=64, n_layer=1, n_embd=8, n_head=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    for file in (finished_run / "model").glob("tokenizer*"):
        shutil.copy(file, tmp_path / "gpt2")
    command = ("eval", f"hf={tmp_path / 'gpt2'}", f"out={tmp_path}", "eval.samples=2")
    assert "the model has 64 positions" in proteus_command(*command, *NEEDLES, status=2).err
    asked = ("eval=commonsense", "eval.tasks=[boolq,lambada_openai]", "eval.stand_ins=always")
    assert "[2 of 2 cut]  [a generated stand-in]" in proteus_command(*command, *asked).out
    assert {key[0]: row["cut"] for key, row in figures(tmp_path).items()} == {
        "boolq": 2,
        "lambada_openai": 0,
    }


def test_perplexity_is_the_runs_validation_loss(finished_run, tmp_path, proteus_command):
    proteus_command("eval", f"run={finished_run}", "eval.samples=8", f"out={tmp_path}")
    loss = RunFolder(finished_run).metrics()[-1]["val/loss"]
    assert figures(tmp_path)["perplexity", "perplexity", 64]["value"] == pytest.approx(
        math.exp(loss), 1e-5
    )


def test_every_position_averages_the_same_whole_documents(
    finished_run, tmp_path, proteus_command, monkeypatch
):
    monkeypatch.setattr(language_model, "LOGITS_AT_ONCE", 1)  # in pieces, through the cache
    long = documents(3, words=200)
    text = write_jsonl(tmp_path / "text.jsonl", ["short", *long[:2], "short again", long[2]])
    asked = ("eval=position", "eval.lengths=320", f"data.path={text}", f"out={tmp_path}")
    proteus_command("eval", f"run={finished_run}", *asked)
    tokens = torch.tensor([list(document.encode()[:321]) for document in long])
    logits = proteus.load(finished_run)[0](tokens[:, :-1]).logits.detach()
    losses = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
    rows = [figures(tmp_path)["position", "perplexity", end] for end in range(20, 321, 20)]
    expected = losses.view(3, 16, 20).mean((0, 2)).exp().tolist()
    assert [row["value"] for row in rows] == pytest.approx(expected, 1e-4)
    assert {row["n"] for row in rows} == {3}


def test_batches_devices_and_a_cut_change_nothing(
    finished_run, tmp_path, proteus_command, monkeypatch
):
    asked = ("eval", f"run={finished_run}", *NEEDLES, "eval.samples=5")
    asked += ("eval.tasks=[niah_single_2,niah_multiquery]", "device=cpu")
    proteus_command(*asked, f"out={tmp_path / 'batched'}")
    expected = predictions(tmp_path / "batched")
    assert [index for index, _ in expected[0]] == [0, 1, 2, 3, 4]

    sharded, log = (
        (*asked, "trainer=ddp", "trainer.devices=2", f"out={tmp_path / 'two'}"),
        tmp_path / "log",
    )
    assert finish(start_ranks("proteus", sharded, log), log).count("match") == 2
    assert predictions(tmp_path / "two") == expected

    calls, generate = [], Decoder.generate

    def counted(self, prompts, max_new_tokens):
        calls.append(len(prompts))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return generate(self, prompts, max_new_tokens)

    monkeypatch.setattr(Decoder, "generate", counted)
    alone = (*asked, "eval.batch_size=1", f"out={tmp_path / 'alone'}")
    proteus_command(*alone, status=130)
    (part,) = (tmp_path / "alone/samples").iterdir()
    part.write_text(part.read_text()[:-9])
    proteus_command(*alone)
    assert predictions(tmp_path / "alone") == expected and sum(calls) == 4 + 8
    before = (
        snapshot(tmp_path / "alone/samples"),
        (tmp_path / "alone/results.jsonl").stat().st_mtime_ns,
    )
    proteus_command(*alone)
    assert sum(calls) == 12
    assert before == (
        snapshot(tmp_path / "alone/samples"),
        (tmp_path / "alone/results.jsonl").stat().st_mtime_ns,
    )


def test_a_changed_file_is_scored_anew_and_a_stretched_horizon_apart(
    finished_run, tmp_path, proteus_command
):
    asked = ("eval", f"run={finished_run}", f"data.path={tmp_path / 'a.jsonl'}", f"out={tmp_path}")
    for seed in (0, 1):
        write_jsonl(tmp_path / "a.jsonl", documents(2, seed))
        proteus_command(*asked)
    proteus_command(*asked, "schedule.horizon=256")
    rows = [row for row in Results(tmp_path).rows() if row["metric"] == "perplexity"]
    assert [row["method"] for row in rows] == ["lm", "lm", "horizon@256"]
    assert len({row["value"] for row in rows}) == 3


def test_a_task_of_ones_own(finished_run, tmp_path, proteus_command):
    example = ("--config-dir", ROOT / "examples/copying", "eval=copying", "eval.controls=true")
    proteus_command("eval", f"run={finished_run}", *example, "eval.samples=3", f"out={tmp_path}")
    scores = {row["method"]: row["value"] for row in Results(tmp_path).rows()}
    assert scores == {"icl": 0, "echo": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval=niah eval.lengths=64 data.haystack=words", "The shortest that fits"),
        ("eval=niah_fwe eval.data_dir=.", "paul_graham_essays/train.jsonl does not exist"),
        ("eval=niah eval.tasks=piqa", "no task named piqa"),
        ("eval=commonsense eval.data_dir=.", "wikitext/test.jsonl does not exist"),
        ("eval=longbench eval.stand_ins=always", "Give a limit"),
        ("eval=position eval.lengths=9999", "No held-out document"),
        ("eval.samples=0", "eval.samples=0"),
        ("hf=gpt2", "Name one model"),
        ("run=nowhere", "nowhere does not exist"),
        ("trainer.devices=0", "Lightning rejects"),
    ],
)
def test_bad_input_exits_2(
    arguments, message, finished_run, tmp_path, monkeypatch, proteus_command
):
    monkeypatch.chdir(tmp_path)
    result = proteus_command("eval", f"run={finished_run}", "out=new", *arguments.split(), status=2)
    assert message in result.err and not list(tmp_path.iterdir())


def test_interference_tells_where_a_fact_was_written_from_where_it_is_asked(
    finished_run, tmp_path, proteus_command, monkeypatch
):
    def forgetful(_, inputs):
        """Knows the pairs of the last quarter, and of the one before it, but none of the first."""
        guesses = torch.zeros_like(inputs)
        for row, tokens in zip(guesses, inputs.tolist(), strict=True):
            for at in range(0, 64, 2):
                known = tokens[16 * max(1, at // 16 - 1) : at]
                row[at] = dict(zip(known[::2], known[1::2], strict=True)).get(tokens[at], 0)
        return guesses

    small = ("size=micro", "trainer.max_steps=1", "trainer.accelerator=cpu")
    proteus_command("train", "data=interference", *small, f"out={tmp_path}")
    monkeypatch.setattr("common.eval.language_model.LanguageModel.guesses", forgetful)
    proteus_command("eval", f"run={tmp_path}", "eval=interference", "eval.samples=9")
    rows = Results(tmp_path).rows()
    recalled = {(int(row["task"][-1]), row["length"] // 16): row["value"] for row in rows}
    assert recalled == {
        (written, asked): float(written > 1 and asked - written < 2)
        for written in range(1, 5)
        for asked in range(written, 5)
    }
    other = proteus_command("eval", f"run={finished_run}", "eval=interference", status=2)
    assert "Train with data=interference" in other.err
