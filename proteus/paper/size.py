"""The cost of a training job, computed without any download."""

import torch

from common.reproduce.plan import Size
from common.runs.checkpoints import disk_bytes
from proteus.schema.training import TrainConfig
from proteus.train import build_model, forward_flops, sized_tokenizer


def training_size(config: TrainConfig) -> Size:
    tokenizer, data = sized_tokenizer(config), config.data
    with torch.device("meta"):
        model = build_model(config, tokenizer)
    tokens = config.samples * data.context
    flops = tokens * model.flops_per_token(data.context)
    return Size(tokens, flops, disk_bytes(model.num_parameters(), config.milestones))


def answering_flops(config: TrainConfig, method: str, length: int) -> float:
    return forward_flops(config, length)
