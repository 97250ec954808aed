"""The inputs of `bench_verbs.py`: micro models, and data from the text of Python's manual."""

import json
import re
import runpy
import shutil
from collections.abc import Iterable
from itertools import count, islice
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
from transformers import PreTrainedTokenizerFast

import mone
import proteus
from common.tasks.benchmarks import BENCHMARKS
from common.tasks.stand_ins import stand_in_rows

SCALES = (1, 10)
CHOICE_TASKS = ("lambada_openai", "piqa", "hellaswag", "arc_easy")
PARAGRAPHS = [
    " ".join(text.split()) for text in "".join(topics.values()).split("\n\n") if len(text) > 300
]
MICRO = "size=micro data=local data.path=corpus.jsonl"
TINY = "recipe=tiny backbone.hidden_size=64 backbone.steps=3 init.samples=8"


def write_inputs() -> None:
    """Fill the working directory. The folders `1` and `10` hold what differs in size."""
    _write_rows("corpus.jsonl", ({"text": text} for text in PARAGRAPHS))
    _write_tokenizer("tokenizer")
    runpy.run_path(str(Path(__file__).parents[1] / "examples/small_qwen.py"))["write"](Path("qwen"))
    proteus.run("train", "-m", *MICRO.split(), "schedule.blocks=1,4", "out=two")
    proteus.run("eval", "run=two", "eval=perplexity")
    shutil.copytree("two/schedule.blocks=4", "runs/proteus")
    for method in ("mone", "lora"):
        keys = f"{TINY} trainer.max_steps=6 method={method} out=runs/{method}"
        mone.run("train", *keys.split())
    for scale in SCALES:
        _write_sized(Path(str(scale)), scale)
    mone.run("write", "run=runs/mone", "context=1/text.txt", "out=memory.safetensors")


def _write_sized(folder: Path, scale: int) -> None:
    folder.mkdir()
    _write_rows(folder / "corpus.jsonl", ({"text": text} for text in _paragraphs(1000 * scale)))
    (folder / "text.txt").write_text("\n\n".join(PARAGRAPHS)[: 1500 * scale])
    (folder / "short.txt").write_text("\n\n".join(PARAGRAPHS)[: 700 * scale])
    (folder / "questions.txt").write_text("".join(f"Who is {n}?\n" for n in range(50 * scale)))
    questions = (
        {"context": text, "question": f"What follows {words[n]}?", "answers": [words[n + 1]]}
        for text in _paragraphs(10 * scale)
        for words in [re.findall(r"\w{4,}", text) or ["nothing"]]
        for n in range(min(3, len(words) - 1))
    )
    _write_rows(folder / "questions.jsonl", questions)
    for task in CHOICE_TASKS:
        rows = stand_in_rows(task)
        file = folder / "benchmarks" / task / f"{BENCHMARKS[task].split}.jsonl"
        _write_rows(file, (rows[n % len(rows)] for n in range(20 * scale)))
    seeds = ",".join(map(str, range(scale)))
    short = [*MICRO.split(), "trainer.max_steps=5", "schedule.blocks=1,4", f"seed={seeds}"]
    proteus.run("train", "-m", *short, f"out={folder}/runs")
    proteus.run("eval", f"run={folder}/runs", "eval=perplexity")
    deep = ["model.hidden_size=256", f"model.num_hidden_layers={scale}", "trainer.max_steps=1"]
    proteus.run("train", *MICRO.split(), *deep, f"out={folder}/deep")
    wide = [f"memory.rank={256 * scale}", "init.name=random", "trainer.max_steps=1"]
    mone.run("train", *TINY.split(), *wide, f"out={folder}/wide")


def _paragraphs(how_many: int) -> Iterable[str]:
    """Numbered, so that no two are alike."""
    return islice((f"{n}. {PARAGRAPHS[n % len(PARAGRAPHS)]}" for n in count()), how_many)


def _write_rows(file: Path | str, rows: Iterable[object]) -> None:
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _write_tokenizer(folder: str) -> None:
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(PARAGRAPHS, vocab_size=4096, special_tokens=["<end>"])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
