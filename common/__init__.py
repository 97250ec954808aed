"""Data, training and command-line machinery that knows neither method."""

from common.moved import keep_importable

keep_importable(
    {
        "common.data.niah_fwe": "common.tasks.niah_fwe",
        "common.eval.generation": "common.eval.scoring",
    }
)
