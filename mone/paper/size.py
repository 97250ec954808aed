"""What a training takes, with no download for the paper's backbone."""

from typing import Any

import torch

from common.reproduce.plan import Size
from common.train.checkpoints import disk_bytes
from mone.verbs.cost import Counter
from mone.verbs.train import untrained_model


def training_size(config: dict[str, Any]) -> Size:
    """Training costs about three times the writing of its contexts."""
    with torch.device("meta"):
        model = untrained_model(config)
    data = config["data"]
    length = (min(data["min_context"], data["context"]) + data["context"]) // 2
    examples = config["trainer"]["max_steps"] * data["batch_size"]
    forward = Counter(model, 1, 1).count("total", "mone" if model.memories else "icl", length)
    trained = sum(tensor.numel() for tensor in model.trained_tensors().values())
    return Size(examples * length, 3 * 2 * forward * examples, disk_bytes(trained))
