"""Any method answers any task, and a task with a training split trains with both commands."""

import json
from dataclasses import replace

import pytest
import torch

from common.base.loss import IGNORED
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.decoding import Decoder
from common.eval.method import InContext
from common.eval.scoring import task_cells
from common.runs.folder import RunFolder
from common.runs.results import Results
from common.tasks.needles import RulerTask
from common.tasks.task import Request, Task
from mone.methods import FromMemory
from mone.model.reader import Reader
from tests.helpers import ROOT
from tests.small_models import save_model, small_tokenizer
from tests.sources import source_of

LOOKUP = ("--config-dir", ROOT / "examples/lookup")
PAGE = "The mill stood by a slow river. " * 12 + "Mara kept it."


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    rows = {
        "hotpotqa/test": {"context": PAGE, "question": "Who kept it?", "answers": ["Mara"]},
        "swde/validation": {"text": f"{PAGE}\nkeeper:", "value": "Mara"},
    }
    for name, row in rows.items():
        (folder / name).parent.mkdir()
        lines = (json.dumps(row).replace("Mara", keeper) for keeper in ("Mara", "Nora", "Tara"))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture
def seen(monkeypatch):
    """The texts that are written to memories, and those that models are to continue."""
    written, prompts, write, generate = [], [], Reader.write_many, Decoder.generate

    def writing(self, texts):
        written.extend(texts)
        return write(self, texts)

    def generating(self, rows, max_new_tokens):
        prompts.extend(map(self.prompts.tokenizer.decode, rows))
        return generate(self, rows, min(max_new_tokens, 2))

    monkeypatch.setattr(Reader, "write_many", writing)
    monkeypatch.setattr(Decoder, "generate", generating)
    return written, prompts


def labels(out):
    return {(row["task"], row["method"], row["metric"], row["n"]) for row in Results(out).rows()}


@pytest.mark.parametrize(
    ("suite", "task", "metric", "cue"),
    [("longbench", "hotpotqa", "f1", "Who kept it?"), ("recall_qa", "swde", "contains", "keeper:")],
)
def test_mone_answers_a_benchmark_from_its_memory(
    suite, task, metric, cue, benchmarks, mone_run, seen, tmp_path, mone_command
):
    asked = (f"eval={suite}", f"eval.tasks={task}", f"eval.data_dir={benchmarks}")
    mone_command("eval", f"run={mone_run}", *asked, "eval.controls=true", f"out={tmp_path}")
    assert labels(tmp_path) == {(task, name, metric, 3) for name in ("mone", *FromMemory.CONTROLS)}
    written, prompts = seen
    assert len(written) == 3 and all(PAGE[:-13] in text and cue not in text for text in written)
    assert prompts and all(cue in text and "mill" not in text for text in prompts)


def test_mone_answers_a_task_that_tokenizes_its_own_examples(
    mone_run, seen, tmp_path, mone_command
):
    example = ("--config-dir", ROOT / "examples/copying", "eval=copying", "eval.samples=2")
    mone_command("eval", f"run={mone_run}", *example, f"out={tmp_path}")
    assert labels(tmp_path) == {("copying", "mone", "exact", 2)}
    results, (written, prompts) = Results(tmp_path), seen
    lines = [sample["answers"][0] for sample in results.samples(results.rows()[0])]
    assert [text.strip() for text in written] == lines
    assert [text.strip() for text in prompts] == ["", ""]


def test_a_task_without_a_token_budget_is_told_its_name(reader):
    class Own(Task):
        names, room, count, settings = ("own",), 1, 1, {}

    with pytest.raises(UserError, match="attribute `max_new_tokens`"):
        task_cells(Own, InContext(reader, "icl"), Request())


def test_a_proteus_model_answers_from_chunks_of_a_document_beyond_its_context(
    finished_run, mone_run, benchmarks, seen, tmp_path, proteus_command
):
    rag = ("method=rag", f"method.encoder={mone_run / 'backbone'}", "method.chunk=40")
    asked = ("eval=longbench", "eval.tasks=hotpotqa", f"eval.data_dir={benchmarks}")
    asked += ("eval.samples=1", "schedule.horizon=128", f"out={tmp_path}")
    proteus_command("eval", f"run={finished_run}", *rag, "method.k=[1,99]", *asked)
    assert labels(tmp_path) == {("hotpotqa", f"rag-horizon@128@{k}", "f1", 1) for k in (1, 99)}
    one, every = seen[1]
    assert "Who kept it?" in one and one.count("river") <= 2
    assert PAGE in every.replace("\n", "")


def test_a_proteus_model_trains_on_needles_and_is_scored_with_their_settings(
    tmp_path, proteus_command
):
    small = ("model=comba", "trainer.max_steps=8", "data.batch_size=4", "data.validation_samples=4")
    small += ("trainer.log_every_n_steps=1", "trainer.accelerator=cpu")
    proteus_command("train", "recipe=needles", *small, f"out={tmp_path}")
    losses = [row["train/loss"] for row in RunFolder(tmp_path).metrics()]
    assert losses[-1] < losses[0] - 1
    proteus_command(
        "eval", f"run={tmp_path}", "eval=niah", "eval.samples=1", "data.max_new_tokens=5"
    )
    changed = Results(tmp_path).rows()[0]["settings"]["not_ruler"]
    assert (changed["wording"], changed["max_new_tokens"]) == ("bare", 5)


@pytest.mark.parametrize("in_context", [True, False])
def test_training_has_evaluations_prompt_and_a_loss_on_the_answer_alone(in_context, monkeypatch):
    monkeypatch.syspath_prepend(LOOKUP[1])
    source, tokenizer = (
        source_of("lookup.Lookup", context=99, in_context=in_context),
        Tokenizer("bytes"),
    )
    source.prepare(tokenizer, 1)
    sample = source.train_sample(0, 0)
    answer = sample.targets[sample.targets != IGNORED].tolist()
    text = tokenizer.decode(sample.input_ids.tolist())
    context, question = text.split("\n") if in_context else (tokenizer.decode(sample.context), text)
    assert f"{question}." in context and question.endswith(f"lives in{tokenizer.decode(answer)}")
    assert answer[-1] == tokenizer.end_id
    assert len({tuple(source.train_sample(seed, 0).input_ids) for seed in range(9)}) > 1


def test_a_task_of_ones_own_trains_and_is_scored_with_both_commands(
    tmp_path, proteus_command, mone_command
):
    save_model(tmp_path / "llama", small_tokenizer("byte_level", True))
    small = ("data=lookup", "trainer.max_steps=2", "data.batch_size=2", "data.validation_samples=2")
    backbone = (f"backbone.name={tmp_path / 'llama'}", "memory.segment=16", "memory.heads=2")
    for name, command, model in (
        ("icl", proteus_command, ("size=micro", "data.context=96")),
        ("mone", mone_command, backbone),
    ):
        out = tmp_path / name
        command("train", *LOOKUP, *small, *model, "trainer.accelerator=cpu", f"out={out}")
        command("eval", *LOOKUP, f"run={out}", "eval=lookup", "eval.samples=2")
        assert labels(out) == {("lookup", name, "exact", 2)}
        command("export", f"run={out}", f"out={out}-export")


def test_a_method_of_ones_own_is_scored_by_the_same_loop(reader):
    class Oracle(InContext):
        def answer(self, examples, max_new_tokens):
            return ({self.name: " ".join(e.question.answers)} for e in examples)

    data = {"wording": "bare", "haystack": "words", "max_new_tokens": 4}
    request = Request(tasks=["niah_multivalue"], lengths=[200], samples=2, controls=True, data=data)
    for controls, expected in ((True, [1, 0]), (False, [1])):
        (cell,) = task_cells(
            RulerTask, Oracle(reader, "oracle"), replace(request, controls=controls)
        )
        assert [sample["scores"]["strict"] for sample in cell.score([1])[0]] == expected


def test_a_memory_is_read_through_transformers_generate(reader):
    memory, question = reader.write(PAGE), "find meteor"
    model, tokens = reader.model_with(memory), torch.tensor([reader.prompts.question(question)])
    output = model.generate(tokens, max_new_tokens=4, do_sample=False)
    answer = reader.tokenizer.decode(output[0, tokens.shape[1] :].tolist())
    assert answer.strip() == reader.ask(memory, question, 4)
    logits = model(tokens).logits
    assert not torch.allclose(logits, reader.model_with(reader.unwritten())(tokens).logits)
    assert model.generate(tokens, max_new_tokens=2, num_beams=2).shape == (1, tokens.shape[1] + 2)


@pytest.mark.parametrize(
    ("program", "arguments", "message"),
    [
        ("proteus", "eval eval=niah method=mone", "no method named mone"),
        ("proteus", "eval eval=perplexity method=echo", "asks questions"),
        ("proteus", "train size=micro data=niah_fwe +data.in_context=false", "in_context"),
        ("mone", "eval eval=perplexity", "no contexts to write"),
        ("mone", "eval data.room=4", "It is now data.max_new_tokens"),
        (
            "mone",
            "train data=mix +data@data.sources.a=niah_fwe data.sources.a.room=4",
            "It is now data.sources.a.max_new_tokens",
        ),
        ("mone", "eval +data.wordnig=bare", "data.wordnig"),
        ("mone", "train data=mix data.paths=[a.txt]", "trains on questions"),
        (
            "mone",
            "train data=quotes data._target_=common.tasks.longbench.LongBench",
            "no training split",
        ),
    ],
)
def test_what_does_not_go_together_is_refused(
    program, arguments, message, finished_run, mone_run, tmp_path, proteus_command, mone_command
):
    command, run = (
        (mone_command, mone_run) if program == "mone" else (proteus_command, finished_run)
    )
    given = [*arguments.split(), *[f"run={run}"] * arguments.startswith("eval")]
    assert message in command(*given, f"out={tmp_path / 'new'}", status=2).err
    assert not list(tmp_path.iterdir())
