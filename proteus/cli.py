"""The `proteus` command."""

from common.cli.program import Program, Verb

PROGRAM = Program(
    "proteus",
    "Train and use language models whose recurrent memory unlocks as the context grows.",
    {
        "train": Verb(
            "proteus",
            "proteus.train:command",
            "train a model, or resume a run",
            (
                "model=titans size=tiny schedule.blocks=16 data=local data.path=corpus/ out=runs/a",
                "-m schedule.blocks=1,4,16 seed=0,1,2 out=runs/blocks",
                "recipe=paper out=runs/paper",
            ),
            sweeps=True,
        ),
        "generate": Verb(
            "generate",
            "proteus.generate:command",
            "continue a prompt",
            (
                'run=runs/a prompt="def main(" max_new_tokens=50',
                'run=runs/a prompt="It was" temperature=0.8 top_p=0.95 seed=1',
                'run=runs/a prompt="It was" num_beams=4',
            ),
        ),
        "export": Verb(
            "export",
            "proteus.export:command",
            "write a folder that transformers and its tools load",
            ("run=runs/a out=export/a",),
        ),
    },
)

main = PROGRAM.main
