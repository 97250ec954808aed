"""What every task and method feeds a model, and the bytes counted, against the tokenizer's own."""

import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoTokenizer

import mone
from common.base.loss import IGNORED
from common.data.tokenizer import Tokenizer
from common.eval import harness, perplexity
from common.eval.decoding import Decoder
from common.eval.language_model import LanguageModel
from common.eval.method import InContext
from common.eval.retrieval import Retrieval
from common.eval.scoring import task_cells
from common.runs.folder import RunFolder
from common.tasks.building import build_task_source
from common.tasks.longbench import LongBench
from common.tasks.needles import RulerTask
from common.tasks.recall_qa import RecallQa
from common.tasks.task import Request
from mone.baselines import Adapted
from mone.cli import main as mone_main
from mone.methods import FromMemory
from tests.helpers import write_jsonl
from tests.small_models import FAMILIES, save_model, small_tokenizer

PROSE = "The café is 記憶 🙂 and \ufffd, naïve 𝄞.\nThen a block opens. " * 6


@pytest.fixture(scope="module", params=list(product(FAMILIES, [True, False])), ids=str)
def pretrained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, small_tokenizer(*request.param))
    return SimpleNamespace(folder=str(folder), own=AutoTokenizer.from_pretrained(folder))


def own_tokens(own, chat, message, prefix=""):
    """As RULER makes them: the template, a space and the answer's prefix are one text."""
    reply = f" {prefix}" if prefix else ""
    if not chat:
        return own(message + reply).input_ids
    chat = [{"role": "user", "content": message}]
    framed = own.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return own(framed + reply, add_special_tokens=False).input_ids


@contextmanager
def recording(model):
    """Yield the inputs of each forward pass, flattened."""
    fed = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: fed.append(inputs[0].flatten().tolist())
    ):
        yield fed


def first_fed(model, cells):
    with recording(model.model) as fed:
        cells[0].score([0])
    return fed[0]


def save_rows(folder, task, split, row):
    (folder / task).mkdir()
    (folder / task / f"{split}.jsonl").write_text(json.dumps(row))


@pytest.mark.parametrize("chat", [True, False])
def test_the_prompts_of_every_task(pretrained, chat, tmp_path, monkeypatch):
    model = LanguageModel.from_hub(pretrained.folder, torch.device("cpu"), chat)
    own, generate = pretrained.own, Decoder.generate
    monkeypatch.setattr(Decoder, "generate", lambda self, prompts, _: generate(self, prompts, 1))
    for name in ("niah_single_1", "niah_multiquery", "fwe"):
        request = Request(tasks=[name], lengths=[700], samples=1, data={"haystack": "words"})
        ruler = RulerTask(name, model.prompts, request).generator
        example = ruler.example(name, 700, "0/0", True, model.prompts.count)
        message = f"{example.context}\n{example.question.text}"
        fed = first_fed(model, task_cells(RulerTask, InContext(model, "icl"), request))
        assert fed == own_tokens(own, chat, message, example.question.prefix)

    row = {"context": PROSE, "question": "What opens?", "answers": ["a block"]}
    save_rows(tmp_path, "hotpotqa", "test", row)
    request = Request(tasks=["hotpotqa"], lengths=[2000], data_dir=str(tmp_path))
    message = LongBench("hotpotqa", model.prompts, request).template
    message = message.replace("{{context}}", PROSE).replace("{{question}}", "What opens?")
    fed = first_fed(model, task_cells(LongBench, InContext(model, "icl"), request))
    assert fed == own_tokens(own, chat, message)

    save_rows(tmp_path, "fda", "validation", {"text": f"{PROSE}Name:", "value": "café"})
    request = Request(tasks=["fda"], data_dir=str(tmp_path))
    fed = first_fed(model, task_cells(RecallQa, InContext(model, "icl"), request))
    assert fed == own(f"{PROSE}Name:").input_ids  # a completion, also for a chat model


def test_the_harness_gets_the_tokenizers_own_tokens(pretrained, tmp_path):
    model = LanguageModel.from_hub(pretrained.folder, torch.device("cpu"), chat=True)
    save_rows(tmp_path, "lambada_openai", "test", {"text": "The café opens a block"})
    cells = harness.commonsense(model, Request(tasks=["lambada_openai"], data_dir=str(tmp_path)))
    assert first_fed(model, cells) == pretrained.own("The café opens a block").input_ids[:-1]


def test_the_tokens_and_bytes_of_a_perplexity(pretrained, tmp_path):
    own = pretrained.own
    model = LanguageModel.from_hub(pretrained.folder, torch.device("cpu"), chat=True)
    texts = [PROSE.strip(), "It is short.", f"So it ends at last. {PROSE}"]
    data = {"path": str(write_jsonl(tmp_path / "text.jsonl", texts)), "column": "text"}
    start = own("").input_ids
    documents = [[*own(text).input_ids, own.eos_token_id] for text in texts]

    # A document's buckets end inside characters and before spaces, and lose no byte by it.
    length = len(documents[0]) - 3
    (cell,) = perplexity.position(model, Request(lengths=[length], data=data))
    assert first_fed(model, [cell]) == documents[0][:length]
    scores = [sample["scores"] for sample in cell.score([0])[0]]
    unscored = own.decode(documents[0][:1], skip_special_tokens=True)
    scored = own.decode(documents[0][: length + 1], skip_special_tokens=True)
    assert sum(s["bits_per_byte"][1] for s in scores) == len(scored.encode()) - len(unscored)
    tokens = torch.tensor([documents[0][: length + 1]])
    nats = length * model.model(tokens, labels=tokens).loss.item()
    assert sum(s["perplexity"][0] for s in scores) == pytest.approx(nats, 1e-5)

    # In a packed sequence, each document begins as its tokenizer begins it.
    packed = [token for document in documents for token in document]
    length = len(documents[0]) + len(documents[1]) + len(start) + 5
    (cell,) = perplexity.perplexity(model, Request(lengths=[length], data=data))
    assert first_fed(model, [cell]) == packed[:length]
    ((sample,),) = cell.score([0])
    third = own.decode(documents[2][: len(start) + 6], skip_special_tokens=True)
    size = len((texts[0] + texts[1] + third).encode()) - len(unscored)
    assert sample["scores"]["bits_per_byte"][1] == size
    assert sample["scores"]["perplexity"][1] == length - 2 * len(start)

    # So does a sequence that begins inside a document.
    (cell,) = perplexity.perplexity(model, Request(lengths=[8], data=data))
    with recording(model.model) as fed:
        cell.score([1])
    assert fed == [(start + documents[0][len(start) + 8 :])[:8]]


@pytest.mark.parametrize("chat", [True, False])
def test_mones_training_and_every_method(pretrained, chat, tmp_path):
    own, out = pretrained.own, tmp_path / "run"
    sizes = "memory.rank=2 memory.heads=2 memory.segment=512 trainer.max_steps=1 data.batch_size=1"
    data = "data.tasks=[niah_single_1] data.context=400 data.min_context=400 data.max_new_tokens=9"
    others = f"data.validation_samples=1 data.chat={chat} trainer.accelerator=cpu out={out}"
    command = f"train backbone.name={pretrained.folder} {sizes} {data} {others}"
    assert mone_main(command.split()) == 0

    source = build_task_source(RunFolder(out).training().data)
    source.use_tokenizer(Tokenizer.of_model(pretrained.folder))
    example = source.generator.example(
        "niah_single_1", 400, "validation/0", True, source.prompts.count
    )
    context, question = example.context, example.question
    text, prefix, (answer,) = question.text, question.prefix, question.answers
    sample = source.validation_sample(0)
    assert sample.context.tolist() == own(context).input_ids
    assert sample.input_ids.tolist() == own_tokens(own, chat, text, f"{prefix} {answer}")
    assert (sample.targets == IGNORED).sum() + 1 == len(own_tokens(own, chat, text, prefix))

    reader = mone.load(out)
    with recording(reader.model.backbone) as fed:
        next(FromMemory(reader, "mone").answer([example], 1))
        reader.write("It goes on.", reader.write(PROSE))
    written = [own(PROSE).input_ids, own("It goes on.", add_special_tokens=False).input_ids]
    assert fed == [own(context).input_ids, own_tokens(own, chat, text, prefix), *written]

    rag = Retrieval(reader, "rag", pretrained.folder, "mean", "", "", chunk=3, k=[999])
    chunks = [chunk for _, chunk in sorted(rag.retrieve(replace(example, context=PROSE)))]
    assert "".join(chunks) == PROSE and len(chunks) >= len(written[0]) // 4
    rag.chunk = 999
    reader.model.memories.clear()
    expected = own_tokens(own, chat, f"{context}\n{text}", prefix)
    for method in (InContext(reader, "icl"), Adapted(reader, "lora"), rag):
        with recording(reader.model.backbone) as fed:
            next(method.answer([example], 1))
        with recording(reader.model.backbone) as served:
            method.serve(context, 1)(example.question)
        assert fed == [expected] and [token for part in served for token in part] == expected


def test_a_proteus_export_gets_its_tokenizers_tokens(pretrained, micro, tmp_path, proteus_command):
    own, run, export = pretrained.own, tmp_path / "run", tmp_path / "export"
    settings = ("model=transformer", "schedule.blocks=1", "trainer.max_steps=1")
    proteus_command(*micro, *settings, f"tokenizer.name={pretrained.folder}", f"out={run}")
    proteus_command("export", f"run={run}", f"out={export}")
    saved, chat = AutoTokenizer.from_pretrained(export), [{"role": "user", "content": "Hi"}]
    assert saved.apply_chat_template(chat) == own.apply_chat_template(chat)

    def first_fed_by(*command):
        fed = []

        def record(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                fed.append(inputs[0][0].tolist())

        with register_module_forward_pre_hook(record):
            proteus_command(*command, f"run={export}")
        return fed[0]

    text = "The café opens a block"
    expected = saved(text).input_ids
    assert expected == own(text, add_special_tokens=False).input_ids  # as in its training
    assert first_fed_by("generate", f"prompt={text}", "max_new_tokens=1") == expected
    save_rows(tmp_path, "lambada_openai", "test", {"text": text})
    lambada = ("eval=commonsense", "eval.tasks=lambada_openai", f"eval.data_dir={tmp_path}")
    assert first_fed_by("eval", *lambada) == expected[:-1]


def test_a_saved_tokenizer_reads_special_tokens_and_a_corpus_does_not(pretrained, tmp_path):
    own, ours = pretrained.own, Tokenizer(pretrained.folder)
    ours.save(tmp_path)
    saved, chat = AutoTokenizer.from_pretrained(tmp_path), [{"role": "user", "content": "Hi"}]
    for text in ("Done.</s>", "<|im_start|>user"):
        # Training from scratch shows a model no start token.
        assert saved(text).input_ids == own(text, add_special_tokens=False).input_ids
        for tokenizer in (ours, Tokenizer.saved_in(tmp_path)):
            assert not set(tokenizer.encode_documents([text])[0][:-1]) & set(own.all_special_ids)
    expected = own.apply_chat_template(chat, add_generation_prompt=True)
    assert saved.apply_chat_template(chat, add_generation_prompt=True) == expected

    specials = [token for token in expected["input_ids"] if token in own.all_special_ids]
    prompt = ours.encode_chat("Hi </s><s> there", " <|im_start|>")
    assert [token for token in prompt if token in own.all_special_ids] == specials
