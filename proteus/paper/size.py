"""What a training takes, with no download."""

from types import SimpleNamespace
from typing import Any

import torch

from common.data.tokenizer import Tokenizer
from common.reproduce.plan import Size
from common.train.checkpoints import disk_bytes
from proteus.train import build_model

VOCABULARIES = {"meta-llama/Llama-2-7b-hf": 32000, "openai-community/gpt2": 50257}


def training_size(config: dict[str, Any]) -> Size:
    name, data = str(config["tokenizer"]["name"]), config["data"]
    known = name in VOCABULARIES and SimpleNamespace(vocab_size=VOCABULARIES[name], end_id=0)
    tokenizer: Any = known or Tokenizer(name)
    with torch.device("meta"):
        model = build_model(config, tokenizer)
    tokens = config["trainer"]["max_steps"] * data["batch_size"] * data["context"]
    flops = tokens * model.flops_per_token(data["context"])
    return Size(tokens, flops, disk_bytes(model.num_parameters()))
