"""What the training loop asks of a program: how to build its model, and what that model needs."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch

from common.config.training import TrainingConfig
from common.data.source import Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.resuming import Parent
from common.train.model import Trainable

Config = TypeVar("Config", bound=TrainingConfig)
Model = TypeVar("Model", bound=Trainable)


class ModelHooks(ABC, Generic[Config, Model]):
    """Subclass this to train a new kind of model. Only the first two methods are required.

    Before any long work, the loop builds the model on the meta device and checks it. An argument
    named `shape` is that model, which has no weights.
    """

    label = "Training"  # what the progress bar says

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def load_tokenizer(self) -> Tokenizer:
        """Return the tokenizer to train with."""

    @abstractmethod
    def build_model(self, tokenizer: Tokenizer) -> Model:
        """Build the model on the default device, without reading data or training anything."""

    # Checks and estimates

    def try_device(self, shape: Model, device: torch.device) -> None:
        """Refuse a device that the model cannot run on."""

    def activation_bytes(self, shape: Model, micro_batch_size: int, mixed: bool) -> int:
        """Estimate a micro-batch's activations, in bfloat16 if `mixed`. 0 means unknown."""
        return 0

    def flops(self) -> float:
        """Return the FLOPs of the whole run, for a dry run. 0 means unknown."""
        return 0

    # Before the first step of each launch, in this order

    def make_inputs(self, tokenizer: Tokenizer) -> None:
        """On rank 0, write whatever the model needs into the run folder."""

    def await_inputs(self, tokenizer: Tokenizer) -> None:
        """On the other ranks, wait for what `make_inputs` takes long to make."""

    def initialize(self, model: Model, source: Source, fingerprint: str) -> None:
        """Set the weights that depend on the data, from its prepared source and its fingerprint."""

    def take_weights(self, model: Model, parent: Parent, tokenizer: Tokenizer) -> None:
        """Load the weights of `init_from`, or refuse them. Given the shape, only check them."""
        raise UserError("This model cannot start from other weights.", "Leave out init_from=.")

    def workers(self) -> int:
        """Return how many processes build the samples ahead."""
        return 0

    # During training

    def instability(self) -> str | None:
        """Return advice if the config has a known cause of exploding gradients."""
        return None
