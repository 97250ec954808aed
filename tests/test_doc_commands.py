"""The manual's commands are valid as written, and run in their page's order at a small size."""

import gzip
import json
import re
import shlex
import shutil

import pytest

from common.errors import UserError
from examples import small_qwen
from tests.helpers import (
    PAGES,
    PROGRAMS,
    ROOT,
    SMOLLM2,
    commands_of,
    documents,
    downloaded,
    write_jsonl,
)
from tests.proteus.pretrained.fla_reference import save_checkpoint
from tests.small_models import declining_tokenizer, save_model
from tests.validation import validate

WITH_COMMANDS = pytest.mark.parametrize(
    "page", [page for page in PAGES if commands_of(page)], ids=lambda p: str(p.relative_to(ROOT))
)
# These need a dataset on the Hub or a cluster, so they are only validated.
NOT_RUN = r"^\w+ (prepare|pilot) |hydra/launcher=|eval.tasks=\[sciq"
NOT_RUN += "| reproduce "  # test_reproduce.py runs every target at scale=smoke
PLANNED = "recipe=paper"
STEPS = "trainer.max_steps=4 trainer.val_check_interval=4 data.validation_samples=2"
# What a command gets after its own arguments, if it matches. A later value of a key wins.
SMALLER = {
    r" train ": f"{STEPS} trainer.accelerator=cpu",
    r"^proteus train (?!.*(_from|hf)=)": "model.hidden_size=64 model.num_hidden_layers=2",
    r"^proteus train (?!.*(data=|data\.path|data@))": "data=local data.path=corpus/validation",
    r"^proteus train ": "data.batch_size=2 data.micro_batch_size=2",
    r"keep_every=400": "checkpoint.keep_every=2 trainer.max_steps=8",
    r"resume_from=": "resume_from=runs/wsd/checkpoints/step-00000002.ckpt trainer.max_steps=10",
    r"^mone train .*recipe=tiny": "backbone.hidden_size=32 backbone.steps=3",
    r"^mone train .*recipe=demo": "backbone.hidden_size=48 backbone.steps=3 init.samples=16",
    r"^mone train .*recipe=cpu-(?!.*init_from)": "backbone.name=my-llama",
    r"^mone train .*recipe=": "init.samples=4 data.batch_size=2",
    r"recipe=cpu-(ruler|needle) ": "memory.layers=[18]",
    r"recipe=cpu-needle": "data.min_context=1024 data.easy_context=640",
    r"recipe=cpu-ruler": "data.min_context=640",  # the small tokenizer needs more tokens
    r"^mone train .*name=my-llama": "data.batch_size=2",
    r"^mone train .*init_from": "trainer.max_steps=1",
    r" eval ": "eval.samples=2",
    r" eval .*eval.lengths=\[?(2048|4096|8192|32768|131072|512,|256,)": "eval.lengths=1024",
    r"^mone eval .*haystack=": "data.max_new_tokens=8",
    r"eval=serving": "eval.lengths=136 eval.questions=[1,2]",
    r" hf=distilbert": "hf=my-llama",
    r" hf=Qwen": "hf=small-qwen",
    r"^proteus train .*(hf=|init_from=my)": "data.context=64",
    r"^proteus eval .*hf=Qwen": "eval.lengths=64",
    r"method=rag": "method.encoder=my-llama",
    r"^proteus eval .*eval=(commonsense|longbench)": "eval.stand_ins=always",
    r"^mone eval .*eval=(commonsense|recall_qa)": "eval.stand_ins=always",
    r"^proteus bench ": "size=micro lengths=[64]",
    r"^mone bench ": "backbone.hidden_size=32 lengths=[64]",
}
TASK = """
task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: test.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "{{context}} {{question}}"
doc_to_target: "{{answers[0]}}"
generation_kwargs: {max_gen_toks: 4}
metric_list: [{metric: exact_match}]
"""


def questions(count):
    for index in range(count):
        text = f"Tower {index} stands by the sea. It is {index + 20} metres tall."
        row = {"context": text, "question": f"How tall is tower {index}?"}
        yield json.dumps(row | {"answers": [f"{index + 20} metres"]}) + "\n"


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """The files that the pages ask their reader to bring."""
    folder = tmp_path_factory.mktemp("files")
    for seed, name in enumerate(("corpus/train", "corpus/validation", "books", "code")):
        write_jsonl(folder / name / "a.jsonl", documents(60, seed, words=400))
    prose = " ".join(f"On day {n} the keeper walked to the harbour and back." for n in range(300))
    for name in ("book.txt", "other-book.txt"):
        (folder / name).write_text(prose)
    (folder / "more.txt").write_text("The ferry leaves at noon.")
    (folder / "questions.txt").write_text("When does the ferry leave?\n")
    rows = "".join(questions(120))
    for name in ("train.jsonl", "test.jsonl"):
        (folder / name).write_text(rows)
    for name in ("squad-train.jsonl.gz", "squad-validation.jsonl.gz"):
        (folder / name).write_bytes(gzip.compress(rows.encode()))
    (folder / "benchmarks").mkdir()
    (folder / "tasks").mkdir()
    (folder / "tasks/mine.yaml").write_text(TASK)
    tokenizer = declining_tokenizer()
    save_model(folder / "my-llama", tokenizer, num_hidden_layers=20, max_position_embeddings=8192)
    small_qwen.write(folder / "small-qwen")
    save_checkpoint(folder / "my-gated-deltanet", tokenizer)
    for name in ("docs", "examples", "pretrained"):
        (folder / name).symlink_to(ROOT / name)
    return folder


def at_a_small_size(command):
    line = " ".join(command)
    if re.search(PLANNED, line):
        return [*command, "dry_run=true"]
    extra = [keys for pattern, keys in SMALLER.items() if re.search(pattern, line)]
    return [*command, *" ".join(extra).split()]


@WITH_COMMANDS
def test_the_commands_of_a_page_are_valid_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "pretrained"):
        (tmp_path / name).symlink_to(ROOT / name)
    for command in commands_of(page):
        if not re.search(r" (init|resume)_from=(runs|my)", " ".join(command)):  # they need that run
            validate(command)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_examples_in_help_are_valid(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, verb in PROGRAMS[program].verbs.items():
        for example in verb.examples:
            validate([program, name, *shlex.split(example)])


@pytest.mark.parametrize(
    "command",
    [
        "proteus prepare optimizer.lr=-1",
        "mone eval -m run=a eval.samples=1,0",
        "proteus reproduce figure3 scale=smoke trainer.max_steps=0",
        "proteus train -m hydra/launcher=submitit_slurm hydra.launcher.timeout_min=soon",
    ],
)
def test_a_wrong_value_is_not_valid(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"is not valid|timeout_min"):
        validate(command.split())


@WITH_COMMANDS
def test_the_commands_of_a_page_run(page, users_files, tmp_path, monkeypatch):
    commands = [each for each in commands_of(page) if not re.search(NOT_RUN, " ".join(each))]
    if any("=pretrained/" in argument for command in commands for argument in command):
        downloaded(SMOLLM2)
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "work", symlinks=True))
    for program, *arguments in [*earlier_runs(commands), *map(at_a_small_size, commands)]:
        for folder in PROGRAMS[program].run(*arguments):
            assert wrote(folder, arguments)


def wrote(path, arguments):
    only_prints = "dry_run=true" in arguments or arguments[0] == "bench"
    return only_prints or path.is_file() or any(path.iterdir())


def earlier_runs(commands):
    """Some pages begin with a run that the reader has trained before."""
    given = {argument for command in commands for argument in command}
    for name, command in {"a": "proteus train", "m": "mone train recipe=tiny"}.items():
        if f"run=runs/{name}" in given and f"out=runs/{name}" not in given:
            yield at_a_small_size([*command.split(), f"out=runs/{name}"])
