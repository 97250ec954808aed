"""Data, training, evaluation and command-line code shared by Proteus and MoNe."""

from common.moved import keep_importable

keep_importable(
    {
        "common.data.niah_fwe": "common.tasks.niah_fwe",
        "common.eval.generation": "common.eval.scoring",
    }
)
