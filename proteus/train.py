"""`proteus train`: this package's models on the common training loop."""

import sys
from types import SimpleNamespace
from typing import Any, cast

import torch

from common.base.device import require_memory
from common.config.values import Values
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.resuming import Parent, tokenizer_facts
from common.train.command import run_command
from common.train.hooks import ModelHooks
from common.train.parallelize import parallelize
from common.train.sizing import shape_of
from proteus.config import model_config, require_used
from proteus.footprint import activation_bytes, sample_block
from proteus.hope import GatedAdamW
from proteus.loading import load, load_tokenizer
from proteus.model import ProteusForCausalLM
from proteus.ops.kernels import FUSED
from proteus.pretrained.base import base_config, keep_base
from proteus.pretrained.loading import empty_hybrid, load_hybrid
from proteus.pretrained.saving import recorded
from proteus.pretrained.trainable import Continued
from proteus.schema.parents import ARCHITECTURE
from proteus.schema.training import TrainConfig
from proteus.tokenizer import keep_vocabulary, tokenizer_of

TITANS_V1_CONTEXT = 1024
VOCABULARIES = {"meta-llama/Llama-2-7b-hf": 32000, "openai-community/gpt2": 50257}


def command(config: TrainConfig) -> None:
    model, schedule = config.model, config.schedule
    # An existing run must still accept its own config.
    if not config.hf and not RunFolder(config.out).record():
        require_used(model)
    if config.data.keeps_context_apart:
        raise UserError(
            "These models read the context in their prompt.", "Leave out data.in_context."
        )
    if model.periods and not issubclass(config.optimizer.find_class(), GatedAdamW):
        raise UserError(
            f"{config.optimizer.target} cannot be used as the optimizer of Hope.",
            "Name a subclass of proteus.hope.GatedAdamW.",
        )
    if schedule.blocks == 1 and (schedule.name != "uniform" or schedule.start):
        print(
            "With schedule.blocks=1 this is the base model, whatever the schedule.", file=sys.stderr
        )
    if config.hf:
        run_command(HfHooks(config))
        return
    if not config.dry_run:  # before the model is tried, which for thousands of layers takes minutes
        weights = model.num_hidden_layers * (48 * model.hidden_size**2 + 100_000)
        require_memory(weights, torch.device("cpu"), "This model", "Choose a smaller model.")
    run_command(Hooks(config))


class Hooks(ModelHooks[TrainConfig, ProteusForCausalLM]):
    def load_tokenizer(self) -> Tokenizer:
        return sized_tokenizer(self.config) if self.config.dry_run else tokenizer_of(self.config)

    def build_model(self, tokenizer: Tokenizer) -> ProteusForCausalLM:
        return ProteusForCausalLM(model_config(self.config, tokenizer))

    def try_device(self, shape: ProteusForCausalLM, device: torch.device) -> None:
        """Refuse a kernel that was asked for by name and cannot run."""
        if shape.config.kernel in FUSED:
            with torch.random.fork_rng([]), torch.no_grad():
                # Use eval mode, as learned openings may bypass the kernel in training.
                for index in range(len(shape.config.mixers)):
                    sample_block(shape.eval(), device, index)(2)

    def activation_bytes(
        self, shape: ProteusForCausalLM, micro_batch_size: int, mixed: bool
    ) -> int:
        return activation_bytes(shape, micro_batch_size, self.config.data.context, mixed)

    def flops(self) -> float:
        return 3 * self.config.samples * forward_flops(self.config, self.config.data.context)

    def make_inputs(self, tokenizer: Tokenizer) -> None:
        keep_vocabulary(self.config, tokenizer)

    def take_weights(self, model: ProteusForCausalLM, parent: Parent, tokenizer: Tokenizer) -> None:
        """The context and the schedule may differ. Learned openings carry over if they fit."""
        with torch.device("cpu"), torch.random.fork_rng([]):
            theirs = load(parent.path)[0]
        if not isinstance(theirs, ProteusForCausalLM):
            raise UserError(f"{parent} is a model with Proteus attached.", "Give it as hf=.")
        their_tokenizer = load_tokenizer(parent.path)
        if theirs.config.vocab_size > their_tokenizer.vocab_size:  # rows that pad the embedding
            theirs.resize_token_embeddings(their_tokenizer.vocab_size)
        parent.require_fit(_facts(theirs, their_tokenizer), _facts(model, tokenizer))
        parent.require_fit(_shapes(theirs), _shapes(model))
        if model.device.type == "meta":
            return
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        fitting = {
            key: tensor
            for key, tensor in theirs.state_dict().items()
            # Hope's open units follow the new run's own steps.
            if tensor.shape == shapes.get(key) and not key.endswith(".open_units")
        }
        model.load_state_dict(fitting, strict=False)

    def instability(self) -> str | None:
        if self.config.model.mixer == "titans_v1" and self.config.data.context > TITANS_V1_CONTEXT:
            return (
                f"model.mixer=titans_v1 is unstable beyond {TITANS_V1_CONTEXT:,} tokens, at any "
                "learning rate. Train with model.mixer=titans, in a new out=."
            )
        return None


class HfHooks(ModelHooks[TrainConfig, Continued]):
    """Continued pretraining of the model of `hf`, with Proteus attached."""

    def load_tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.config)

    def build_model(self, tokenizer: Tokenizer) -> Continued:
        """Without a parent, it loads the pretrained weights, also if a checkpoint replaces them.

        Only rank 0 knows whether the checkpoints are intact, and no rank may start at random.
        """
        config, settings = self.config, base_config(self.config)
        if torch.get_default_device().type == "meta" or Parent.of(config):
            return Continued(empty_hybrid(settings), config, tokenizer.end_id)
        return Continued(load_hybrid(str(config.hf), settings), config, tokenizer.end_id)

    def flops(self) -> float:
        return 3 * self.config.samples * forward_flops(self.config, self.config.data.context)

    def make_inputs(self, tokenizer: Tokenizer) -> None:
        config = self.config
        saved = recorded(base_config(config)).get("schedule", {"blocks": 1})
        is_kept = saved.items() <= config.schedule.to_dict().items()
        if saved["blocks"] > 1 and not is_kept and not Parent.of(config):
            print(
                f"{config.hf} was saved with {saved['blocks']} blocks over {saved['horizon']:,} "
                "positions, and this run replaces that schedule. init_from= would keep it.",
                file=sys.stderr,
            )
        keep_base(config, tokenizer)

    def take_weights(self, model: Continued, parent: Parent, tokenizer: Tokenizer) -> None:
        with torch.device("cpu"), torch.random.fork_rng([]):
            theirs = load(parent.path)[0]
        parent.require_fit(_shapes(theirs), _shapes(model.model))
        if model.model.device.type != "meta":
            model.model.load_state_dict(theirs.state_dict())
            model.model.generation_config = theirs.generation_config


def hooks_of(config: TrainConfig) -> ModelHooks[TrainConfig, Any]:
    return HfHooks(config) if config.hf else Hooks(config)


def sized_tokenizer(config: TrainConfig) -> Tokenizer:
    """Return enough of a tokenizer to build a model, with no download for those we know."""
    size = VOCABULARIES.get(config.tokenizer.name) or config.tokenizer.vocab_size
    if size := base_config(config).vocab_size if config.hf else size:
        return cast(Tokenizer, SimpleNamespace(vocab_size=size, end_id=0))
    return Tokenizer(config.tokenizer.name)


def build_model(config: TrainConfig, tokenizer: Tokenizer) -> ProteusForCausalLM:
    """Build the model of a config, for a loop of one's own on one device."""
    return parallelize(hooks_of(config).build_model(tokenizer), config.activation_checkpointing)


def forward_flops(config: TrainConfig, length: int) -> float:
    """Return the FLOPs of one forward pass over `length` tokens."""
    shape = shape_of(hooks_of(config), sized_tokenizer(config))
    return length * shape.flops_per_token(length) / 3


def _facts(model: ProteusForCausalLM, tokenizer: Tokenizer) -> Values:
    facts = {f"model.{key}": getattr(model.config, key) for key in ARCHITECTURE}
    return facts | {"model.periods": len(model.config.periods or ()), **tokenizer_facts(tokenizer)}


def _shapes(model: torch.nn.Module) -> Values:
    return {
        key: list(tensor.shape)
        for key, tensor in model.state_dict().items()
        if not key.endswith((".gaps", ".open_units"))
    }
