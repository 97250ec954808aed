"""The `mone` command."""

from common.cli.program import Program
from common.cli.verb import STATUS, Verb
from common.config.verbs import ExportConfig, ReportConfig
from mone.schema.evaluation import EvalConfig
from mone.schema.training import BenchConfig, CostConfig, PilotConfig, PrepareConfig, TrainConfig
from mone.schema.verbs import (
    AskConfig,
    InspectConfig,
    PilotTargetConfig,
    PrepareTargetConfig,
    ReproduceConfig,
    WriteConfig,
)

PROGRAM = Program(
    "mone",
    "Give a frozen language model a memory that reads a long text once and then answers from it.",
    {
        "train": Verb(
            TrainConfig,
            "mone.verbs.train:command",
            "train the memory of a backbone, or resume a run",
            (
                "recipe=tiny out=runs/m",
                "recipe=cpu-needle data.haystack=corpus/ out=runs/needle",
                "recipe=cpu-squad data.path=questions.jsonl out=runs/questions",
                "-m memory.segment=128,256,512 out=runs/segments",
                "method=lora out=runs/l",
            ),
            sweeps=True,
        ),
        "pilot": Verb(
            PilotConfig,
            "mone.paper:pilot",
            "check this machine, and measure the cost of a `train` or `reproduce` command",
            ("recipe=paper", "table1 scale=paper"),
            takes_names=True,
            with_names=PilotTargetConfig,
        ),
        "prepare": Verb(
            PrepareConfig,
            "mone.paper:prepare",
            "fetch all that a `train` or `reproduce` command needs, with no GPU",
            ("recipe=paper", "table1 scale=paper dry_run=true"),
            takes_names=True,
            with_names=PrepareTargetConfig,
        ),
        "write": Verb(
            WriteConfig,
            "mone.verbs.write_ask:write",
            "write a text file to a memory file",
            (
                "run=runs/m context=book.txt out=book.safetensors",
                "run=runs/m context=sequel.txt memory_file=book.safetensors out=both.safetensors",
            ),
        ),
        "ask": Verb(
            AskConfig,
            "mone.verbs.write_ask:ask",
            "answer questions about a text, or from a memory file",
            (
                'run=runs/m context=book.txt question="Who ...?"',
                'run=runs/m context=book.txt question="Who ...?" method=bm25',
                'run=runs/m memory_file=book.safetensors question="Who ...?"',
                "run=runs/m memory_file=book.safetensors questions=questions.txt",
            ),
        ),
        "inspect": Verb(
            InspectConfig,
            "mone.verbs.inspection:command",
            "make a page that shows how strongly each token of a text is written",
            ("run=runs/m context=book.txt out=book.html",),
        ),
        "eval": Verb(
            EvalConfig,
            "mone.verbs.evaluate:command",
            "score a method on a task",
            (
                "run=runs/m eval=niah eval.lengths=[4096,131072] eval.controls=true",
                "run=runs/questions eval=qa data.path=test.jsonl eval.controls=true",
                "-m run=runs/m method=mone,icl,rag eval=longbench",
            ),
            sweeps=True,
        ),
        "export": Verb(
            ExportConfig,
            "mone.verbs.export:command",
            "write the trained parts with a model card, for `mone.load`",
            ("run=runs/m out=export/m",),
        ),
        "cost": Verb(
            CostConfig,
            "mone.verbs.cost:command",
            "count the FLOPs of MoNe and of in-context answers, and measure time and memory",
            (
                "lengths=[32768,131072] out=runs/cost",
                "recipe=tiny lengths=[1024,8192] measure=true out=runs/cost-tiny",
            ),
            sweeps=True,
        ),
        "bench": Verb(
            BenchConfig,
            "mone.verbs.bench:command",
            "time writing, answering and a training step",
            ("recipe=tiny lengths=[1024,8192]", "what=[write,answer]"),
        ),
        "status": STATUS,
        "report": Verb(
            ReportConfig,
            "mone.verbs.report:command",
            "write tables and plots of every run below a folder to its report/",
            ("runs/segments", "runs/segments best_over=optimizer.lr"),
            takes_names=True,
            uses_models=False,
        ),
        "reproduce": Verb(
            ReproduceConfig,
            "mone.paper:reproduce",
            "train, evaluate and report a target: table1, table2, figure2, figure4 or all; "
            "or a study: capacity, fairness, serving, proteus, studies (those four) or questions",
            ("table1 scale=laptop out=runs/table1", "all scale=paper dry_run=true"),
            takes_names=True,
        ),
    },
)

main, run = PROGRAM.main, PROGRAM.run
