"""What `bench_verbs.py` holds each verb against: the same job with the library beneath it alone."""

import json
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.bench import training_step
from common.cli.config import Composer
from common.data.documents import read_documents
from common.eval.harness import task_definition
from common.tasks.benchmarks import load_rows
from mone.schema.training import TrainConfig as MoneConfig
from mone.training.building import build_model, load_tokenizer
from proteus.schema.training import TrainConfig
from proteus.train import hooks_of

TOKENS_AT_ONCE = 2048
HARNESS_BATCH = 8  # as in `eval=commonsense`


def load(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


@torch.inference_mode()
def forward(model: Any, tokens: int, length: int, logits: int = 1) -> None:
    """Run that many tokens in rows of `length`, with no padding. `logits=0` keeps all logits."""
    rows = torch.randint(200, (max(1, round(tokens / length)), length))
    for batch in rows.split(max(1, TOKENS_AT_ONCE // length)):
        model(batch, use_cache=False, logits_to_keep=logits)


def forward_on_text(name: str, file: str, length: int | None = None) -> None:
    model, tokenizer = load(name)
    tokens = len(tokenizer(Path(file).read_text())["input_ids"])
    forward(model, tokens, min(tokens, length or tokens))


def forward_on_samples(name: str, out: str) -> None:
    """Run the prompts and the answers of the examples that an evaluation has stored in `out`."""
    model, tokenizer = load(name)
    lines = min(Path(out, "samples").glob("*.jsonl")).read_text().splitlines()
    samples = [sample for sample in map(json.loads, lines) if "tokens" in sample]
    tokens = sum(s["tokens"] + len(tokenizer.tokenize(s["prediction"])) for s in samples)
    forward(model, tokens, tokens // len(samples))


def generate(name: str, rows: int, tokens: int) -> None:
    model = load(name)[0]
    for batch in torch.randint(200, (rows, 8)).split(32):
        model.generate(batch, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)


def tokenize(name: str, corpus: str) -> None:
    backend = AutoTokenizer.from_pretrained(name).backend_tokenizer
    texts = list(read_documents(Path(corpus)))
    for encoding in backend.encode_batch_fast(texts, add_special_tokens=False):
        _ = encoding.ids


def harness(name: str, data_dir: str, tasks: Sequence[str]) -> None:
    """Without the harness's index of tasks and its bootstrap, which would slow it down."""
    model, tokenizer = load(name)
    wrapped = HFLM(model, tokenizer=tokenizer, max_length=2**30, batch_size=HARNESS_BATCH)
    defined: Any = {task: task_definition(task, load_rows(task, data_dir).rows) for task in tasks}
    evaluate(wrapped, {"tasks": defined}, bootstrap_iters=0)


def proteus_steps(keys: str, steps: int) -> None:
    config = Composer(TrainConfig).load(keys.split())
    hooks = hooks_of(config)
    tokens = torch.randint(200, (config.data.batch_size, config.data.context))
    step = training_step(hooks.build_model(hooks.load_tokenizer()), config, tokens, nullcontext)
    for _ in range(steps):
        step()


def mone_steps(keys: str, steps: int) -> None:
    config = Composer(MoneConfig).load(keys.split())
    context = torch.randint(200, (config.data.batch_size, config.data.context))
    model = build_model(config, load_tokenizer(config))
    step = training_step(model, config, context[:, :32], nullcontext, context)
    for _ in range(steps):
        step()


def copy(folder: str, out: str) -> None:
    shutil.copytree(folder, f"{out}/copy")


def parse(folder: str) -> None:
    """Parse the metrics and the results of the runs below `folder`."""
    for file in Path(folder).rglob("*.jsonl"):
        for line in file.read_text().splitlines():
            json.loads(line)
