"""The `proteus` command."""

from common.cli.program import Program
from common.cli.verb import STATUS, Verb
from common.config.verbs import ExportConfig, ReportConfig
from proteus.schema.evaluation import EvalConfig
from proteus.schema.training import BenchConfig, PilotConfig, PrepareConfig, TrainConfig
from proteus.schema.verbs import (
    GenerateConfig,
    PilotTargetConfig,
    PrepareTargetConfig,
    ReproduceConfig,
)

PROGRAM = Program(
    "proteus",
    "Train and use language models whose recurrent memory unlocks as the context grows.",
    {
        "train": Verb(
            TrainConfig,
            "proteus.train:command",
            "train a model, or resume a run",
            (
                "model=titans size=tiny schedule.blocks=16 data=local data.path=corpus/ out=runs/a",
                "-m schedule.blocks=1,4,16 seed=0,1,2 out=runs/blocks",
                "recipe=paper out=runs/paper",
                "hf=Qwen/Qwen3.5-0.8B schedule.blocks=16 data=local data.path=corpus/",
            ),
            sweeps=True,
        ),
        "pilot": Verb(
            PilotConfig,
            "proteus.paper:pilot",
            "check this machine, and measure the cost of a `train` or `reproduce` command",
            ("recipe=paper", "figure3 scale=paper budget_gpu_hours=380"),
            takes_names=True,
            with_names=PilotTargetConfig,
        ),
        "prepare": Verb(
            PrepareConfig,
            "proteus.paper:prepare",
            "fetch and tokenize all that a `train` or `reproduce` command needs, with no GPU",
            (
                "recipe=paper",
                "data=local data.path=corpus/ tokenizer=gpt2 workers=8",
                "figure3 scale=paper dry_run=true",
            ),
            takes_names=True,
            with_names=PrepareTargetConfig,
        ),
        "eval": Verb(
            EvalConfig,
            "proteus.evaluate:command",
            "score a run, an export or any Hugging Face model",
            (
                "run=runs/a eval=niah eval.lengths=[1024,4096]",
                "hf=distilbert/distilgpt2 eval=commonsense eval.data_dir=benchmarks/ out=runs/b",
                "-m run=runs/a eval=perplexity,position",
                "run=runs/a eval=longbench method=rag",
            ),
            sweeps=True,
        ),
        "generate": Verb(
            GenerateConfig,
            "proteus.generate:command",
            "continue a prompt",
            (
                'run=runs/a prompt="def main(" max_new_tokens=50',
                'run=runs/a prompt="It was" temperature=0.8 top_p=0.95 seed=1',
                'run=runs/a prompt="It was" num_beams=4',
            ),
        ),
        "export": Verb(
            ExportConfig,
            "proteus.export:command",
            "write a folder that transformers and its tools load",
            ("run=runs/a out=export/a",),
        ),
        "bench": Verb(
            BenchConfig,
            "proteus.bench:command",
            "time a model's op, training step and decoding",
            ("model=comba", "size=760m model=titans what=step lengths=[2048,8192]"),
        ),
        "status": STATUS,
        "report": Verb(
            ReportConfig,
            "proteus.report:command",
            "write tables and plots of every run below a folder to its report/",
            ("runs/blocks", "runs/blocks best_over=optimizer.lr"),
            takes_names=True,
            uses_models=False,
        ),
        "reproduce": Verb(
            ReproduceConfig,
            "proteus.paper:reproduce",
            "train, evaluate and report a target: table1 to table3, figure2 to figure4, or all; "
            "or a study: seeds, mechanism, schedules, layouts, capacity, scaling, studies "
            "(those six), optimizers or resets",
            (
                "table1 scale=laptop eval.data_dir=benchmarks/ out=runs/table1",
                "all scale=paper dry_run=true",
            ),
            takes_names=True,
        ),
    },
)

main, run = PROGRAM.main, PROGRAM.run
