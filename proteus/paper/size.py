"""The cost of a training job, computed without any download."""

import torch

from common.config.values import Values
from common.reproduce.plan import Size
from common.runs.checkpoints import disk_bytes
from proteus.schema.training import TrainConfig
from proteus.schema.verbs import Scale
from proteus.train import build_model, forward_flops, sized_tokenizer

# The sizes that share the paper's recipe, so that a budget may put one in the place of another.
PAPERS_RECIPE = ("1.3b", "760m", "340m", "125m")


def training_size(config: TrainConfig) -> Size:
    tokenizer, data = sized_tokenizer(config), config.data
    with torch.device("meta"):
        model = build_model(config, tokenizer)
    tokens = config.samples * data.context
    flops = tokens * model.flops_per_token(data.context)
    parameters = model.num_parameters()
    disk = disk_bytes(parameters, config.milestones)
    return Size(tokens, flops, disk, parameters, tokenizer.vocab_size)


def answering_flops(config: TrainConfig, method: str, length: int) -> float:
    return forward_flops(config, length)


def smaller(scale: Scale) -> list[Values]:
    """Return the scale's first size alone, and then each smaller one."""
    first = scale.sizes[0]
    sizes = PAPERS_RECIPE[PAPERS_RECIPE.index(first) :] if first in PAPERS_RECIPE else [first]
    return [{"sizes": [size]} for size in sizes]
