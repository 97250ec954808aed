"""The baselines on a real backbone and a real encoder."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mone
from common.data.batches import Batches
from common.eval.method import InContext
from common.eval.retrieval import Retrieval
from common.runs.folder import RunFolder
from common.tasks.building import build_task_source
from mone.baselines import Adapted
from mone.cli import main
from tests.helpers import downloaded
from tests.sources import example_of


@pytest.fixture(scope="module")
def smollm():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def lora_run(smollm, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora")
    settings = ("method=lora", "trainer.max_steps=5", "data.batch_size=2", "data.chat=true")
    settings += (
        "data.context=128",
        "data.min_context=128",
        "data.wording=short",
        "data.max_new_tokens=4",
    )
    settings += ("data.haystack=manual", "data.keys=1800", "data.values=[10,99]")
    settings += ("data.tasks=[niah_multikey_1]", "memory.layers=[18,21,23]", "adapter_lr_share=1.5")
    settings += ("data.validation_samples=4", f"backbone.name={smollm}", f"out={out}")
    assert main(["train", "backbone=smollm2-135m", "trainer.accelerator=cpu", *settings]) == 0
    return out


@pytest.mark.slow
def test_the_baselines(smollm, lora_run):
    reader, source = mone.load(lora_run), build_task_source(RunFolder(lora_run).training().data)
    source.use_tokenizer(reader.tokenizer)
    plain = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(smollm)

    examples = [example_of(source, "niah_multikey_1", 128, index) for index in range(2)]
    answers = list(InContext(reader, "icl").answer(examples, 12))
    for example, answer in zip(examples, answers, strict=True):
        chat = [{"role": "user", "content": f"{example.context}\n{example.question.text}"}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = plain.generate(**prompt, max_new_tokens=12, do_sample=False)
        new = tokens[0, prompt["input_ids"].shape[1] :]
        assert answer["icl"] == tokenizer.decode(new, skip_special_tokens=True).strip()

    (batch,) = Batches(source, seed=0, batch_size=4, micro_batch_limit=4).validation()
    with torch.no_grad():
        in_context = torch.nn.functional.cross_entropy(
            plain(batch.input_ids).logits.mT, batch.targets
        )
    assert RunFolder(lora_run).metrics()[-1]["val/loss"] < 0.8 * in_context
    # Five steps need not change an answer. Adapters made huge must, and for `lora` alone.
    for adapters in reader.model.adapters.values():
        adapters.scale = 1000
    assert next(InContext(reader, "icl").answer(examples, 12)) == answers[0]
    assert next(Adapted(reader, "lora").answer(examples, 12))["lora"] != answers[0]["icl"]

    encoder = downloaded("intfloat/e5-small-v2")
    rag = Retrieval(reader, "rag", encoder, "mean", "query: ", "passage: ", chunk=128, k=[1, 4])
    examples = [example_of(source, "niah_single_2", 1500, index) for index in range(4)]
    nearest = [rag.retrieve(example)[0][1] for example in examples]
    assert sum(e.question.text in chunk for e, chunk in zip(examples, nearest, strict=True)) >= 3
    assert next(rag.answer(examples, 2)).keys() == {"rag@1", "rag@4"}
