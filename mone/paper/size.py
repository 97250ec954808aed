"""What a training takes, with no download for the paper's backbone."""

import torch

from common.config.values import Values
from common.reproduce.plan import Size
from common.train.checkpoints import disk_bytes
from mone.schema.training import TrainConfig
from mone.training.building import untrained_model
from mone.verbs.cost import Counter


def training_size(config: TrainConfig | Values) -> Size:
    """Training costs about three times the writing of its contexts."""
    config = TrainConfig.view(config)
    with torch.device("meta"):
        model = untrained_model(config)
    data = config.data
    length = (min(data.shortest_context, data.context) + data.context) // 2
    examples = config.samples
    forward = Counter(model, 1, 1).count("total", "mone" if model.memories else "icl", length)
    trained = sum(tensor.numel() for tensor in model.trained_tensors().values())
    return Size(examples * length, 3 * 2 * forward * examples, disk_bytes(trained))
