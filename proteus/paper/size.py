"""What a training takes, with no download."""

from typing import Any

import torch

from common.reproduce.plan import Size
from common.train.checkpoints import disk_bytes
from proteus.train import build_model, sized_tokenizer


def training_size(config: dict[str, Any]) -> Size:
    tokenizer, data = sized_tokenizer(config), config["data"]
    with torch.device("meta"):
        model = build_model(config, tokenizer)
    tokens = config["trainer"]["max_steps"] * data["batch_size"] * data["context"]
    flops = tokens * model.flops_per_token(data["context"])
    return Size(tokens, flops, disk_bytes(model.num_parameters()))
