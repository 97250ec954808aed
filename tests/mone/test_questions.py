"""Natural questions: the losses, the commands, and a memory inside transformers' tools."""

import json
import threading
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import mone
from common.base.loss import IGNORED
from common.data.batches import NO_TOKEN
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.method import InContext
from common.runs.results import Results
from common.tasks.example import Example, Question
from common.tasks.needles import RulerTask
from common.tasks.prompts import Prompts
from common.tasks.qa import Qa
from common.tasks.questions import answer_start
from common.tasks.task import Request, Split
from common.tasks.wording import WORDINGS
from mone.cli import main
from mone.model.reader import Reader
from mone.schema.verbs import WriteConfig
from mone.training.answers import AnswerFinder
from mone.training.losses.distillation import distillation_loss
from mone.training.losses.forward import ForwardPass
from mone.training.questions import Asked, ask_apart
from mone.verbs import write_ask
from tests.common.tasks.test_declining import articles
from tests.common.tasks.test_qa import towns
from tests.helpers import history, random_ids, snapshot
from tests.mone.test_model import trained
from tests.small_models import declining_tokenizer, save_model, small_tokenizer
from tests.test_reproduce import points

PAGE = "Town 3 has 53 wells. Its mayor is No3x."
QUESTIONS = ["How many wells?", "Who is the mayor of «Town 3»?"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return towns(tmp_path_factory.mktemp("rows") / "towns.jsonl")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """`recipe=cpu-squad-aided` on a small random Llama."""
    folder = tmp_path_factory.mktemp("llama")
    save_model(folder, small_tokenizer("byte_level", False), hidden_size=32, num_hidden_layers=3)
    memory = ("memory.layers=[2]", "memory.adapted_layers=[1,2]", "memory.rank=8", "memory.alpha=8")
    sizes = ("init.samples=6", "data.batch_size=4", "data.validation_samples=2")
    steps = ("trainer.max_steps=3", "trainer.accelerator=cpu")
    return ("train", "recipe=cpu-squad-aided", f"backbone.name={folder}", *memory, *sizes, *steps)


@pytest.fixture(scope="module")
def run(recipe, rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("questions") / "run"
    assert main([*recipe, f"data.path={rows}", f"out={out}"]) == 0
    return out


def test_a_span_is_found_whole_and_its_end_after_it():
    tokenizer = Tokenizer("bytes")
    context = torch.tensor([tokenizer.encode("b a b c")])
    targets = torch.tensor([[IGNORED, *tokenizer.encode("a b"), tokenizer.end_id]])
    places = AnswerFinder(tokenizer, spans=True)(context, targets)
    assert places.found.nonzero().tolist() == [[0, 2], [1, 3], [2, 4], [3, 5]]


@torch.no_grad()
def test_questions_asked_apart_are_as_if_each_were_alone():
    model, tokens = trained(), random_ids(2, 9)
    asked = torch.tensor([[0, 0, 1, 1, 0, 0, 0, 1, 1], [0, 1, 1, 0, 0, 0, 0, 0, 0]]).bool()
    contexts = random_ids(2, 12, seed=1)
    state = model.write(model.unwritten(2), contexts)
    hidden = ask_apart(model, tokens, asked, state, first=0).hidden
    for row, span in ((0, slice(0, 4)), (0, slice(5, 9)), (1, slice(0, 3))):
        own = model.write(model.unwritten(1), contexts[row, None])
        alone = model.hidden_states(tokens[None, row, span], own)[0]
        torch.testing.assert_close(hidden[row, span], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("chat", [False, True])
def test_distillation_is_the_kl_to_the_backbone_in_context(chat, tmp_path):
    small_tokenizer("byte_level", True).save_pretrained(tmp_path)
    tokenizer = Tokenizer(str(tmp_path))
    prompts, model = Prompts(tokenizer, chat, [1]), trained(shape={"vocab_size": 400})
    question, texts = Question("Who?", "", ("Zoe",)), ["Zoe left", "It was Zoe who left early"]
    answer = prompts.answer(question)[:-1]
    tokens = torch.tensor([prompts.question(question.text) + answer] * 2)
    asked = (torch.arange(tokens.shape[1]) >= tokens.shape[1] - len(answer) - 1).expand(2, -1)
    contexts = [torch.tensor(prompts.plain(text)) for text in texts]
    context = torch.nn.utils.rnn.pad_sequence(contexts, True, NO_TOKEN)
    hidden = torch.randn(*tokens.shape, 32)

    whole = (torch.tensor([prompts.in_context(text, question) + answer]) for text in texts)
    theirs = torch.cat([model.backbone(each).logits[0, -len(answer) - 1 :] for each in whole])
    ours = F.log_softmax(model.backbone.lm_head(hidden[asked]), -1)
    expected = (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours)).sum()
    batch = ForwardPass(context, tokens, tokens.where(asked, IGNORED), [], Asked(hidden, {}, None))
    actual = distillation_loss(model, batch, prompts)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_questions_are_scored_with_controls_and_on_the_card(run, rows, tmp_path, mone_command):
    tasks = "eval.tasks=[qa_sentence,qa_document]"
    asked = ("eval=qa", f"data.path={rows}", tasks, "eval.samples=2", "data.context=128")
    mone_command("eval", f"run={run}", *asked, "eval.controls=true")
    scored = {(row["task"], row["method"], row["metric"]) for row in Results(run).rows()}
    assert len(scored) == 2 * 3 * 3 and ("qa_document", "swapped", "exact_match") in scored
    mone_command("export", f"run={run}", f"out={tmp_path / 'export'}")
    card = (path := tmp_path / "export/README.md").read_text()
    assert "qa_sentence, f1 (test set " in card and "a hash of its data" in card
    assert "| Tokens |" in card and "RULER" not in card
    # An older card, with only the task that has no length.
    lines = card.replace("(test set ", "(rows ").splitlines(keepends=True)
    path.write_text("".join(line for line in lines if "qa_document" not in line))
    for source, out in (("export", "second"), ("second", "third")):
        mone_command("export", f"run={tmp_path / source}", f"out={tmp_path / out}")
        card = (tmp_path / out / "README.md").read_text()
        assert "| Task | Method | Score | Examples |" in card and card.count("(test set ") == 6


def test_held_out_rows_are_scored_only_while_the_file_is_unchanged(recipe, tmp_path, mone_command):
    file, run = tmp_path / "towns.jsonl", tmp_path / "run"
    towns(file)
    mone_command(*recipe, f"data.path={file}", "trainer.max_steps=1", f"out={run}")
    mone_command("eval", f"run={run}", "eval=qa")
    assert {row["n"] for row in Results(run).rows()} == {2}
    mone_command("export", f"run={run}", f"out={tmp_path / 'export'}")
    exported = ("eval", f"run={tmp_path / 'export'}", "eval=qa", f"out={tmp_path / 'scores'}")
    assert "data.path=" in mone_command(*exported, status=2).err
    towns(file, count=11)
    assert "has changed since" in mone_command("eval", f"run={run}", "eval=qa", status=2).err


def test_a_long_question_does_not_pad_the_short_ones(run, monkeypatch):
    reader, shapes = mone.load(run), []

    def greedy(model, prompts, *_):
        shapes.append((len(prompts), max(map(len, prompts))))
        return [prompt[-1:] for prompt in prompts]

    monkeypatch.setattr("common.eval.decoding.greedy", greedy)
    monkeypatch.setattr("mone.model.reader.window_of", lambda _: 10**6)
    reader.ask(reader.write(PAGE), ["Who?"] * 7 + ["q z " * 4000] + ["Who?"] * 8)
    assert [rows for rows, width in shapes if width > 100] == [1]


def test_another_split_of_the_training_dataset_is_scored_whole(
    recipe, rows, tmp_path, mone_command, monkeypatch
):
    on_hub = list(map(json.loads, Path(rows).read_text().splitlines()))
    monkeypatch.setattr("common.tasks.qa_rows.load_split", lambda *_: on_hub)
    mone_command(*recipe, "data.path=someone/towns", f"out={tmp_path}")
    mone_command("eval", f"run={tmp_path}", "eval=qa", "data.split=test")
    assert {row["n"] for row in Results(tmp_path).rows()} == {len(on_hub)}


def test_many_questions_get_the_answers_that_each_gets_alone(run, tmp_path, mone_command):
    reader = mone.load(run)
    (memory := reader.write(PAGE)).save(tmp_path / "page.safetensors")
    alone = [reader.ask(memory, question, 5) for question in QUESTIONS]
    assert reader.ask(memory, QUESTIONS, 5) == alone and alone[0] != alone[1]
    (tmp_path / "questions.txt").write_text("\r\n\r\n".join(QUESTIONS), "utf-8-sig")
    keys = (f"run={run}", f"memory_file={tmp_path / 'page.safetensors'}", "max_new_tokens=5")
    lines = mone_command("ask", *keys, f"questions={tmp_path / 'questions.txt'}").out.splitlines()
    assert [tuple(json.loads(line).values()) for line in lines] == [*zip(QUESTIONS, alone)]  # noqa: B905
    assert "no question" in mone_command("ask", *keys, status=2).err


def test_a_text_is_written_and_asked_in_one_command(run, tmp_path, mone_command):
    reader, page, file = mone.load(run), tmp_path / "page.txt", tmp_path / "first.safetensors"
    page.write_text(PAGE)
    (first := reader.write("It rains. " * 9)).save(file)
    before = snapshot(tmp_path)
    keys = ("ask", f"run={run}", f"context={page}", f"question={QUESTIONS[0]}", "max_new_tokens=9")
    alone, added = (reader.ask(reader.write(PAGE, x), QUESTIONS[0], 9) for x in (None, first))
    assert mone_command(*keys).out == f"{alone}\n"
    assert mone_command(*keys, f"memory_file={file}").out == f"{added}\n"
    assert snapshot(tmp_path) == before


def test_a_baseline_answers_a_text_as_it_does_in_an_evaluation(run, recipe, tmp_path, mone_command):
    (page := tmp_path / "page.txt").write_text(PAGE)
    (tmp_path / "questions.txt").write_text("\n".join(QUESTIONS), "utf-8")
    keys = ("ask", f"run={run}", f"context={page}", f"questions={tmp_path / 'questions.txt'}")
    keys += ("max_new_tokens=5", "chat=false")
    examples = [Example(PAGE, (Question(f"Question: {q}", "Answer:", ()),)) for q in QUESTIONS]
    expected = [each["icl"] for each in InContext(mone.load(run), "icl").answer(examples, 5)]
    encoder = next(key for key in recipe if "backbone" in key).replace("backbone.name", "encoder")
    # Each of these keeps the whole of so short a text.
    for method in ("icl", "bm25", f"rag method.{encoder}", "keydiff method.factor=99"):
        lines = mone_command(*keys, *f"method={method}".split()).out.splitlines()
        assert [json.loads(line)["answer"] for line in lines] == expected
    assert (
        "mone train method=lora"
        in mone_command(*keys, "method=bm25", "adapters=true", status=2).err
    )
    page.write_text(PAGE * 99)
    assert "window is 2,048" in mone_command(*keys, "method=icl", status=2).err


def test_answers_are_printed_as_they_come(run, tmp_path, mone_command, monkeypatch):
    mone.load(run).write(PAGE).save(tmp_path / "page.safetensors")
    (tmp_path / "questions.txt").write_text("Question\n" + "Who?\n" * 40)
    batches = iter([["Tom"] * 16])

    def one_batch(*_):
        if (answers := next(batches, None)) is None:
            raise UserError("The second batch fails.")
        return answers

    monkeypatch.setattr(Reader, "ask_many", one_batch)
    keys = (f"run={run}", f"memory_file={tmp_path / 'page.safetensors'}")
    out = mone_command("ask", *keys, f"questions={tmp_path / 'questions.txt'}", status=2).out
    assert out == '{"question": "Who?", "answer": "Tom"}\n' * 16


def test_two_writers_of_one_memory_file_keep_both_texts(run, tmp_path, monkeypatch):
    reader, file, text = mone.load(run), tmp_path / "page.safetensors", tmp_path / "page.txt"
    text.write_text(PAGE)
    (first := reader.write(PAGE)).save(file)
    keys = {"run": str(run), "device": "cpu", "context": str(text)}
    keys |= {"memory_file": str(file), "out": str(file)}
    keys = WriteConfig.parse(keys)
    other = threading.Thread(target=write_ask.write, args=[keys])

    def while_another_writes(_):
        if threading.current_thread() is not other:
            other.start()
            other.join(0.5)
        return reader

    monkeypatch.setattr(write_ask, "open_reader", while_another_writes)
    write_ask.write(keys)
    other.join()
    assert reader.load_memory(file).tokens == 3 * first.tokens
    assert set(tmp_path.iterdir()) == {file, text}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("ask memory_file=nope question=Who?", "nope is missing"),
        ("ask memory_file=nope questions=none.txt", "none.txt cannot be read"),
        ("ask memory_file=nope questions=long.txt", "line 2 has more than 262,144 characters"),
        ("ask question=Who?", "nothing to answer from"),
        ("ask context=none.txt question=Who?", "none.txt cannot be read"),
        ("ask context=blank.txt question=Who? method=icl", "is empty"),
        ("ask context=long.txt question=Who? method=rag method.encoder=./nope", "nope"),
        ("ask context=long.txt memory_file=nope question=Who? method=icl", "not from a memory"),
        ("ask context=long.txt question=Who? method=swapped", "is a control"),
        ("ask context=long.txt question=Who? adapters=true", "does not take adapters"),
        ("ask method.context=long.txt question=Who?", "Give the file as context="),
        ("write context=none.txt out=new", "none.txt cannot be read"),
        ("write context=blank.txt out=new", "is empty"),
        ("write context=long.txt memory_file=nope out=new", "nope is missing"),
    ],
)
def test_files_are_checked_before_the_model_loads(
    keys, message, tmp_path, mone_command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(write_ask, "load", None)
    Path("blank.txt").write_text("\n")
    Path("long.txt").write_text("Who?\n" + "x" * (2**18 + 1))
    assert message in mone_command(*keys.split(), "run=.", status=2).err


def test_an_answer_starts_as_it_did_in_training():
    prompts = Prompts(Tokenizer("bytes"), chat=False)
    for wording, name in product(WORDINGS, ("niah_single_3", "niah_multiquery", "fwe")):
        keys = {"wording": wording, "haystack": "words"}
        task = RulerTask(name, prompts, Request(data=keys))
        question = task.example(Split("train"), 0, 1500).question
        for data in (keys, {"sources": {"rows": {}, "needles": keys}}):
            assert answer_start(question.text, data) == question.prefix
    usual = "The special magic number mentioned in the provided text is"
    assert answer_start("Red-fox's number?", {"wording": "ruler"}) == usual
    assert answer_start("Red-fox's number?", {"path": "rows.jsonl"}) == ""


def test_a_memory_is_read_in_a_pipeline(run):
    reader = mone.load(run)
    memory, tokenizer = reader.write(PAGE), reader.tokenizer.to_transformers()
    generate = transformers.pipeline("text-generation", reader.model_with(memory), None, tokenizer)
    options = {"max_new_tokens": 5, "do_sample": False, "return_full_text": False}
    (output,) = generate(f"Question: {QUESTIONS[0]} Answer:", **options)
    assert output["generated_text"].strip() == reader.ask(memory, QUESTIONS[0], 5)
    assert output["generated_text"].strip() != reader.ask(reader.unwritten(), QUESTIONS[0], 5)


def test_lm_eval_scores_the_model_with_its_memory(run, tmp_path, mone_command):
    (tmp_path / "page.txt").write_text(PAGE)
    keys = ("eval", f"run={run}", "eval=commonsense", "eval.tasks=[lambada_openai]")
    keys += ("eval.stand_ins=always", "eval.samples=4", f"out={tmp_path / 'scores'}")
    assert "method.context" in mone_command(*keys, status=2).err
    mone_command(*keys, f"method.context={tmp_path / 'page.txt'}")
    mone_command(*keys, "method=unwritten")
    mone_command(*keys, "method=unwritten", "precision=bf16-mixed", f"out={tmp_path / 'rounded'}")
    scores = Results(tmp_path / "scores").rows()
    by_method = {row["method"]: row["value"] for row in scores if "perplexity" in row["metric"]}
    assert by_method["mone"] != by_method["unwritten"]
    (rounded,) = (r for r in Results(tmp_path / "rounded").rows() if "perplexity" in r["metric"])
    assert rounded["value"] == pytest.approx(by_method["unwritten"], rel=0.1)


@pytest.mark.slow
def test_the_study_scores_every_method_at_every_context(tmp_path, mone_command, monkeypatch):
    monkeypatch.setattr(Qa, "max_new_tokens", 3)
    rows, out = articles(tmp_path / "rows.jsonl"), tmp_path / "study"
    # A document's whole KV cache must exceed four memories, or nothing would be evicted.
    shape = {"hidden_size": 32, "head_dim": 256}
    save_model(backbone := tmp_path / "llama", declining_tokenizer(), **shape)
    small = ["recipe=cpu-squad", f"backbone.name={backbone}", "data.contexts=[1,2]"]
    small += ["memory.layers=[1]", "memory.slots=128", "memory.width=8", "memory.rank=8"]
    keys = (f"mone.questions_recipe={json.dumps(small)}", f"mone.questions_path={rows}")
    keys += (f"data.path={rows}", f"method.encoder={backbone}", "mone.questions_longbench=[]")
    keys += ("data.absent_share=0.3", "trainer.accelerator=cpu", f"out={out}")
    keys += ("mone.questions_lengths=[512]",)
    mone_command("reproduce", "questions", "scale=smoke", *keys)
    trained = {"mone", "unwritten", "swapped", "lora", "bm25-lora@4", "rag-lora@4"}
    trained |= {"streaming-lora", "keydiff-lora"}
    for name in ("", "-length", "-state", "-declining", "-second-text"):
        scores = points(out, f"questions{name}")
        untrained = set() if name in ("-declining", "-second-text") else {"icl", "rag@4"}
        assert {row["method"] for row in scores} == trained | untrained
        assert "missing" not in {row["value"] for row in scores}
    sizes = {
        method: [float(row["state"]) for row in points(out, "questions-state", method=method)]
        for method in ("mone", "streaming-lora", "keydiff-lora")
    }
    (memory,) = sizes["mone"]
    assert (
        sizes["streaming-lora"]
        == sizes["keydiff-lora"]
        == pytest.approx([memory, 4 * memory], 0.01)
    )


def test_a_mixture_trains_with_distillation(recipe, rows, tmp_path, mone_command):
    (tmp_path / "book.txt").write_text(" ".join(f"We saw {n} birds there." for n in range(99)))
    parts = ("+data@data.sources.squad=qa", "+data@data.sources.text=quotes")
    parts += (f"data.sources.squad.path={rows}", f"data.sources.text.path={tmp_path / 'book.txt'}")
    keys = (*recipe, "data=mix", *parts)
    keys += ("data.context=160", "trainer.log_every_n_steps=1")
    for weight in (0, 1):
        mone_command(*keys, f"loss.distillation={weight}", f"out={tmp_path / str(weight)}")
    plain, distilled = (history(tmp_path / name)[0] for name in "01")
    assert plain["train/loss"] == distilled["train/loss"]
    assert plain["grad_norm"] != distilled["grad_norm"]
