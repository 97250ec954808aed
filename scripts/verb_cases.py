"""The cases of `bench_verbs.py`: every subcommand, and the Python calls that the docs show."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import verb_floors as floors
from verb_inputs import CHOICE_TASKS, MICRO, TINY

import mone
import proteus

PROTEUS, BACKBONE = "runs/proteus/model", "runs/mone/backbone"
SEGMENT = 32  # of the micro MoNe
Call = Callable[[], object]


class Case(NamedTuple):
    job: str  # what is ten times as large in the large input
    ours: str | Call  # a command line, or a function
    peer: str = ""
    theirs: Call | None = None

    def sides(self) -> list[Call]:
        ours = partial(run, self.ours) if isinstance(self.ours, str) else self.ours
        return [ours, self.theirs] if self.theirs else [ours]


class Inputs(NamedTuple):
    """What may be replaced by real data and models. `{n}` stands for the input's scale."""

    corpus: str = "{n}/corpus.jsonl"
    tokenizer: str = "tokenizer"
    benchmarks: str = "{n}/benchmarks"
    model: str = PROTEUS
    questions: str = "{n}/questions.jsonl"
    memory: str = "runs/mone"
    backbone: str = BACKBONE


def cases(n: int, given: Inputs) -> dict[str, Case]:
    """Return by name the cases at the scale `n`. They write to the folder `out`."""
    inputs = Inputs(*(path.replace("{n}", str(n)) for path in given))
    return _proteus_verbs(n, inputs) | _mone_verbs(n, inputs) | _python_calls(n)


def run(line: str) -> None:
    program, *arguments = shlex.split(line)
    {"proteus": proteus, "mone": mone}[program].run(*arguments)


def _proteus_verbs(n: int, inputs: Inputs) -> dict[str, Case]:
    steps, hybrid = 10 * n, f"hf=qwen schedule.blocks=4 {MICRO}"
    loop = partial(floors.proteus_steps, MICRO, steps)
    corpus = f"data=local data.path={inputs.corpus} tokenizer.name={inputs.tokenizer}"
    scored = "proteus eval run=runs/proteus out=out"
    tasks = f"eval.tasks=[{','.join(CHOICE_TASKS)}] eval.data_dir={inputs.benchmarks}"
    long = f"data.context={256 * n}"
    return _folder_verbs("proteus", n) | {
        "proteus train": Case(
            "steps", f"proteus train {MICRO} trainer.max_steps={steps} out=out", "a bare loop", loop
        ),
        "proteus train hf=": Case(
            "steps",
            f"proteus train {hybrid} trainer.max_steps={3 * n} out=out",
            "a bare loop",
            partial(floors.proteus_steps, hybrid, 3 * n),
        ),
        "proteus train dry_run": Case(
            "layers", f"proteus train {MICRO} model.num_hidden_layers={4 * n} dry_run=true"
        ),
        "proteus pilot": Case("steps", f"proteus pilot {MICRO} steps={steps}", "a bare loop", loop),
        "proteus prepare": Case(
            "text",
            f"proteus prepare {corpus} trainer.max_steps=1000000 workers=1 data.cache_dir=out",
            "tokenizers",
            partial(floors.tokenize, inputs.tokenizer, inputs.corpus),
        ),
        "proteus eval=perplexity": Case(
            "samples",
            f"{scored} eval=perplexity data.path=10/corpus.jsonl eval.samples={400 * n}",
            "its forward pass",
            lambda: floors.forward(floors.load(PROTEUS)[0], 400 * n * 64, 64, logits=0),
        ),
        "proteus eval=niah": Case(
            "length",
            f"{scored} eval=niah eval.tasks=niah_single_1 eval.samples=16 eval.lengths={1024 * n}",
            "its forward pass",
            partial(floors.forward_on_samples, PROTEUS, "out"),
        ),
        "proteus eval=commonsense": Case(
            "rows",
            f"proteus eval hf={inputs.model} out=out eval=commonsense {tasks}",
            "lm_eval",
            partial(floors.harness, inputs.model, inputs.benchmarks, CHOICE_TASKS),
        ),
        "proteus generate": Case(
            "new tokens",
            f"proteus generate run=runs/proteus prompt=The max_new_tokens={50 * n}",
            "transformers' generate",
            partial(floors.generate, PROTEUS, 1, 50 * n),
        ),
        "proteus export": Case(
            "layers",
            f"proteus export run={n}/deep out=out",
            "a copy",
            partial(floors.copy, f"{n}/deep/model", "out"),
        ),
        "proteus bench": Case(
            "length",
            f"proteus bench {MICRO} {long} what=step",
            "its five steps",
            partial(floors.proteus_steps, f"{MICRO} {long}", 5),
        ),
    }


def _mone_verbs(n: int, inputs: Inputs) -> dict[str, Case]:
    text, steps = f"{n}/text.txt", 4 * n
    loop = partial(floors.mone_steps, TINY, steps)
    in_segments = "the backbone", partial(floors.forward_on_text, BACKBONE, text, SEGMENT)
    scoring = "the backbone", partial(floors.forward_on_samples, BACKBONE, "out")
    questions = f"eval=qa data.path={inputs.questions} eval.samples={20 * n} out=out"
    needles = f"eval.tasks=niah_single_2 eval.samples=8 eval.lengths={400 * n} out=out"
    methods = {
        "mone": "run=runs/mone",
        "icl": "run=runs/mone method=icl",
        "lora": "run=runs/lora method=lora",
        "bm25": "run=runs/mone method=bm25",
        "rag": f"run=runs/mone method=rag method.encoder={BACKBONE}",
        "streaming": "run=runs/mone method=streaming",
        "keydiff": "run=runs/mone method=keydiff",
    }
    by_method = {}
    for name, keys in methods.items():
        # A prompt must fit the backbone's window.
        file, length = (f"{n}/short.txt", None) if name in ("icl", "lora") else (text, SEGMENT)
        by_method[f"mone ask method={name}"] = Case(
            "text",
            f"mone ask {keys} context={file} question=Who?",
            "the backbone",
            partial(floors.forward_on_text, BACKBONE, file, length),
        )
        by_method[f"mone eval method={name}"] = Case(
            "length", f"mone eval {keys} {needles}", *scoring
        )
    on_questions = "the backbone", partial(floors.forward_on_samples, inputs.backbone, "out")
    return {
        "mone train": Case(
            "steps", f"mone train {TINY} trainer.max_steps={steps} out=out", "a bare loop", loop
        ),
        "mone train dry_run": Case("length", f"mone train data.context={1024 * n} dry_run=true"),
        "mone pilot": Case("steps", f"mone pilot {TINY} steps={steps}", "a bare loop", loop),
        "mone prepare": Case(
            "text", f"mone prepare {TINY} data.haystack={n}/corpus.jsonl trainer.max_steps={steps}"
        ),
        "mone write": Case(
            "text", f"mone write run=runs/mone context={text} out=out/m", *in_segments
        ),
        "mone inspect": Case(
            "text", f"mone inspect run=runs/mone context={text} out=out/a.html", *in_segments
        ),
        "mone ask questions=": Case(
            "questions",
            f"mone ask run=runs/mone memory_file=memory.safetensors questions={n}/questions.txt "
            "max_new_tokens=8",
            "transformers' generate",
            partial(floors.generate, BACKBONE, 50 * n, 8),
        ),
        **by_method,
        "mone eval=qa": Case("rows", f"mone eval run={inputs.memory} {questions}", *on_questions),
        "mone eval=qa method=icl": Case(
            "rows", f"mone eval run={inputs.memory} {questions} method=icl", *on_questions
        ),
        "mone export": Case(
            "rank",
            f"mone export run={n}/wide out=out",
            "a copy",
            partial(floors.copy, f"{n}/wide/model", "out"),
        ),
        "mone cost": Case("length", f"mone cost {TINY} lengths={512 * n} measure=true out=out"),
        "mone bench": Case("length", f"mone bench {TINY} lengths={128 * n}"),
        **_folder_verbs("mone", n),
    }


def _folder_verbs(program: str, n: int) -> dict[str, Case]:
    """The verbs that both programs take from `common`."""
    parsing = "parsing its files", partial(floors.parse, f"{n}/runs")
    seeds = f"{program}.seeds=[{','.join(map(str, range(n)))}]"
    return {
        f"{program} status": Case("runs", f"{program} status {n}/runs", *parsing),
        f"{program} report": Case("runs", f"{program} report {n}/runs", *parsing),
        f"{program} reproduce dry_run": Case(
            "seeds", f"{program} reproduce table1 scale=smoke {seeds} dry_run=true"
        ),
    }


def _python_calls(n: int) -> dict[str, Case]:
    text = f"{n}/text.txt"
    return {
        "proteus.load": Case(
            "layers",
            partial(proteus.load, f"{n}/deep"),
            "from_pretrained",
            partial(floors.load, f"{n}/deep/model"),
        ),
        "proteus.ProteusCache": Case(
            "pieces",
            partial(_in_pieces, 20 * n),
            "one forward pass",
            lambda: floors.forward(floors.load(PROTEUS)[0], 20 * n * 256, 20 * n * 256, logits=0),
        ),
        "proteus.attach": Case(
            "length",
            lambda: floors.forward(_attached(512 * n), 512 * n, 512 * n),
            "the model without it",
            lambda: floors.forward(floors.load("qwen")[0], 512 * n, 512 * n),
        ),
        "proteus.ops": Case("length", partial(_op, 8192 * n)),
        "proteus.results": Case(
            "runs",
            partial(proteus.results, f"{n}/runs"),
            "parsing its files",
            partial(floors.parse, f"{n}/runs"),
        ),
        "transformers.Trainer": Case(
            "steps",
            partial(_with_trainer, 10 * n),
            "a bare loop",
            partial(floors.proteus_steps, MICRO, 10 * n),
        ),
        "mone.Reader": Case(
            "text",
            partial(_with_reader, text),
            "the backbone",
            partial(floors.forward_on_text, BACKBONE, text, SEGMENT),
        ),
    }


@torch.inference_mode()
def _in_pieces(pieces: int) -> None:
    model, cache = proteus.load("runs/proteus")[0], proteus.ProteusCache()
    for piece in torch.randint(200, (pieces, 1, 256)):
        model(piece, cache=cache)


def _attached(horizon: int) -> Any:
    return proteus.attach(floors.load("qwen")[0], blocks=16, horizon=horizon)


def _op(length: int) -> None:
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, length, 2, 64), dim=-1)
    beta = torch.rand(1, length, 2)
    mask = proteus.block_mask(length=length, dim=64, blocks=16, horizon=length)
    proteus.ops.comba(q, k, v, k, -beta, beta, mask=mask)


def _with_trainer(steps: int) -> None:
    rows = [{"input_ids": row} for row in torch.randint(200, (4 * steps, 64)).tolist()]
    options = transformers.TrainingArguments("out", per_device_train_batch_size=4, max_steps=steps)
    collator = transformers.DataCollatorWithFlattening()
    transformers.Trainer(proteus.load("runs/proteus")[0], options, collator, rows).train()


def _with_reader(text: str) -> None:
    reader = mone.load("runs/mone")
    Path("out").mkdir()
    reader.write("The ferry leaves at noon.", reader.write_file(text)).save("out/m")
    memory = reader.load_memory("out/m")
    reader.ask(memory, ["Who?", "When?"], max_new_tokens=8)
    reader.model_with(memory).generate(torch.tensor([[5, 6]]), max_new_tokens=8)
