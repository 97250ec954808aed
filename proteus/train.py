"""`proteus train`: this package's models on the common training loop."""

import sys
from dataclasses import fields
from typing import Any

from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.plugins import find_subclass
from common.train.loop import Method, summarize, train
from proteus.config import ProteusConfig
from proteus.hope import GatedAdamW
from proteus.model import ProteusForCausalLM


def build_model(config: dict[str, Any], tokenizer: Tokenizer) -> ProteusForCausalLM:
    """Build the model of a composed config. Keys that `ProteusConfig` lacks go to the mixer."""
    settings = {key: value for key, value in config["model"].items() if key != "name"}
    known = {field.name for field in fields(ProteusConfig)}
    derived = {
        "mixer_options": {key: settings.pop(key) for key in list(settings) if key not in known},
        "schedule": config["schedule"],
        "kernel": config["kernel"],
        "max_position_embeddings": config["data"]["context"],
        "vocab_size": tokenizer.vocab_size,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.end_id),
    }
    if clash := settings.keys() & derived.keys():
        raise UserError(f"model.{min(clash)} follows from other keys.", "Leave it out.")
    model = ProteusForCausalLM(ProteusConfig(**settings, **derived))
    if config["activation_checkpointing"]:
        model.activation_checkpointing_enable()
    return model


def command(config: dict[str, Any]) -> None:
    schedule, optimizer = config["schedule"], config["optimizer"]["_target_"]
    if config["model"].get("periods"):
        find_subclass("optimizer of Hope", optimizer, {}, GatedAdamW)
    if schedule["blocks"] == 1 and (schedule["name"] != "uniform" or schedule["start"]):
        print(
            "With schedule.blocks=1 this is the base model, whatever the schedule.", file=sys.stderr
        )
    if metrics := train(config, Method(build_model)):
        print(summarize(config, metrics))
