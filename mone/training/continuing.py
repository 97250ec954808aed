"""`init_from`: a parent's trained parts, in a new model on the same backbone."""

from pathlib import Path

from common.config.values import Values
from common.data.tokenizer import Tokenizer
from common.runs.resuming import Parent, tokenizer_facts
from mone.model.loading import Description, describe_parts, open_parts
from mone.schema.model import SLOTS, MemoryKeys
from mone.training.coordinates import load_plain_weights
from mone.training.trainable import TrainableMoNe

# The keys that determine the weights' shapes and meaning. Others, such as `segment`, may change.
ARCHITECTURE = (
    "kind",
    "heads",
    "layers",
    "adapted_layers",
    "rank",
    "alpha",
    "own_adapters",
    "token_gate",
    "momentum",
)


def take_weights(trainable: TrainableMoNe, parent: Parent, tokenizer: Tokenizer) -> None:
    model, parts = trainable.model, open_parts(parent.path)
    saved, ours = parts.saved, describe_parts(model, trainable.description)
    if model.backbone.device.type == "meta":
        parent.require_fit(_facts(saved, parts.tokenizer), _facts(ours, tokenizer))
        shapes = (
            {key: list(tensor.shape) for key, tensor in tensors.items()}
            for tensors in (parts.tensors, model.trained_tensors())
        )
        parent.require_fit(*shapes)
        return
    weights = (
        {"backbone.name": f"{Path(each['backbone']).name} ({each['backbone_fingerprint'][:8]})"}
        for each in (saved, ours)
    )
    if saved["backbone_fingerprint"] != ours["backbone_fingerprint"]:
        parent.require_fit(*weights)
    load_plain_weights(model, parts.tensors)


def _facts(saved: Description, tokenizer: Tokenizer) -> Values:
    memory = MemoryKeys.with_defaults(saved["memory"])
    facts = {f"memory.{key}": memory[key] for key in ARCHITECTURE}
    facts["init.name"] = saved.get("init", "not fitted")  # only a fitted memory is frozen
    if memory["kind"] == SLOTS:  # they know an answer by the tokens before it
        facts |= {f"data.{key}": saved["data"].get(key) for key in ("answer_prefix", "chat")}
    return {"method": saved["method"], **tokenizer_facts(tokenizer), **facts}
