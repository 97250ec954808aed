"""`proteus train`: this package's models on the common training loop."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from common.base.device import require_memory
from common.base.plugins import find_subclass
from common.config.values import Values
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.resuming import Parent, tokenizer_facts
from common.train.command import run_command
from common.train.loop import ModelHooks
from common.train.parallelize import parallelize
from proteus.config import model_config, require_used
from proteus.footprint import activation_bytes, sample_block
from proteus.hope import GatedAdamW
from proteus.loading import load, load_tokenizer
from proteus.model import ProteusForCausalLM
from proteus.ops.kernels import FUSED
from proteus.schema.parents import ARCHITECTURE
from proteus.schema.training import TrainConfig
from proteus.tokenizer import keep_vocabulary, tokenizer_of

TITANS_V1_CONTEXT = 1024
VOCABULARIES = {"meta-llama/Llama-2-7b-hf": 32000, "openai-community/gpt2": 50257}


def sized_tokenizer(config: TrainConfig | Values) -> Any:
    """Return enough of a tokenizer to build a model, with no download for those we know."""
    keys = TrainConfig.view(config).tokenizer
    size = VOCABULARIES.get(keys.name) or keys.vocab_size
    return SimpleNamespace(vocab_size=size, end_id=0) if size else Tokenizer(keys.name)


def build_model(config: TrainConfig | Values, tokenizer: Tokenizer) -> ProteusForCausalLM:
    """Build the model of a composed config, for a loop of one's own on one device."""
    config = TrainConfig.view(config)
    return parallelize(_plain_model(config, tokenizer), config.activation_checkpointing)


def _plain_model(config: TrainConfig, tokenizer: Tokenizer) -> ProteusForCausalLM:
    return ProteusForCausalLM(model_config(config, tokenizer))


def forward_flops(config: TrainConfig, length: int) -> float:
    """Return the FLOPs of one forward pass over `length` tokens."""
    with torch.device("meta"):
        return length * _plain_model(config, sized_tokenizer(config)).flops_per_token(length) / 3


def _take_weights(model: ProteusForCausalLM, parent: Parent, tokenizer: Tokenizer) -> None:
    """The context and the schedule may differ. Learned openings carry over if they fit."""
    with torch.device("cpu"), torch.random.fork_rng([]):
        theirs = load(parent.path)[0]
    parent.require_fit(_facts(theirs, load_tokenizer(parent.path)), _facts(model, tokenizer))
    parent.require_fit(_shapes(theirs), _shapes(model))
    if model.device.type != "meta":
        ours, weights = model.state_dict(), theirs.state_dict().items()
        fitting = {k: x for k, x in weights if k in ours and x.shape == ours[k].shape}
        # Hope's open units follow the new run's own steps.
        fitting = {k: x for k, x in fitting.items() if not k.endswith(".open_units")}
        model.load_state_dict(fitting, strict=False)


def _facts(model: ProteusForCausalLM, tokenizer: Tokenizer) -> Values:
    facts = {f"model.{key}": getattr(model.config, key) for key in ARCHITECTURE}
    return facts | {"model.periods": len(model.config.periods or ()), **tokenizer_facts(tokenizer)}


def _shapes(model: ProteusForCausalLM) -> Values:
    return {
        k: list(x.shape)
        for k, x in model.state_dict().items()
        if not k.endswith((".gaps", ".open_units"))
    }


def command(config: TrainConfig | Values) -> None:
    config = TrainConfig.parse(config)
    model, schedule = config.model, config.schedule
    if not RunFolder(config.out).record():  # an existing run must still accept its original command
        require_used(model)
    if config.data.keeps_context_apart:
        raise UserError(
            "These models read the context in their prompt.", "Leave out data.in_context."
        )
    if model.periods:
        find_subclass("optimizer of Hope", config.optimizer.target, {}, GatedAdamW)
    if schedule.blocks == 1 and (schedule.name != "uniform" or schedule.start):
        print(
            "With schedule.blocks=1 this is the base model, whatever the schedule.", file=sys.stderr
        )
    hooks = ModelHooks(
        _plain_model,
        tokenizer_of,
        make_inputs=keep_vocabulary,
        activation_bytes=activation_bytes,
        try_device=_try_kernel,
        instability=_instability,
        take_weights=_take_weights,
        flops=lambda config: 3 * config.samples * forward_flops(config, config.data.context),
    )
    if config.dry_run:
        hooks = replace(hooks, load_tokenizer=sized_tokenizer)
    else:  # before the model is tried, which for thousands of layers takes minutes
        weights = model.num_hidden_layers * (48 * model.hidden_size**2 + 100_000)
        require_memory(weights, torch.device("cpu"), "This model", "Choose a smaller model.")
    run_command(config, hooks)


def _instability(config: TrainConfig) -> str | None:
    if config.model.mixer == "titans_v1" and config.data.context > TITANS_V1_CONTEXT:
        return (
            f"model.mixer=titans_v1 is unstable beyond {TITANS_V1_CONTEXT:,} tokens, at any "
            "learning rate. Train with model.mixer=titans, in a new out=."
        )
    return None


def _try_kernel(shape: ProteusForCausalLM, device: torch.device) -> None:
    """Refuse a kernel that was asked for by name and cannot run, before any long work."""
    if shape.config.kernel in FUSED:
        with torch.random.fork_rng([]), torch.no_grad():
            # Use eval mode, as learned openings may bypass the kernel in training.
            for index in range(len(shape.config.mixers)):
                sample_block(shape.eval(), device, index)(2)
