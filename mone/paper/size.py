"""The cost of training and of answering. The paper's backbone needs no download for this."""

from common.reproduce.plan import Size
from common.runs.checkpoints import disk_bytes
from mone.schema.training import TrainConfig
from mone.verbs.cost import counter_of, training_flops, typical_length

RETRIEVED = 13 * 128  # tokens, over the three values of K


def training_size(config: TrainConfig) -> Size:
    model = counter_of(config).model
    trained = sum(tensor.numel() for tensor in model.trained_tensors().values())
    tokens = config.samples * typical_length(config)
    disk = disk_bytes(trained, config.milestones)
    return Size(tokens, training_flops(config), disk, trained, model.backbone.config.vocab_size)


def answering_flops(config: TrainConfig, method: str, length: int) -> float:
    """RAG's encoder is counted as a backbone that reads the context in chunks of 128 tokens.

    So is an evicted cache, whose attention is small.
    """
    if method == "echo":
        return 0
    counter, kind = counter_of(config), method.partition("-")[0]
    if kind == "bm25":
        return 2 * counter.count("total", "icl", 128) * RETRIEVED / 128
    if kind in ("streaming", "keydiff"):
        return 2 * counter.count("total", "icl", 128) * length / 128
    if method == "rag":
        return 2 * counter.count("total", "icl", 128) * (length + RETRIEVED) / 128
    return 2 * counter.count("total", "icl" if method in ("icl", "lora") else "mone", length)
