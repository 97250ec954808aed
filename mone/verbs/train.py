"""`mone train`: the trained parts of a frozen backbone, on the common training loop."""

from common.config.data import RulerSettings
from common.data.source import Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.resuming import Parent
from common.tasks.building import build_task_source
from common.tasks.mix import TaskMix
from common.tasks.source import TaskSource
from common.train.command import run_command
from common.train.hardware import choose_accelerator, choose_precision
from common.train.hooks import ModelHooks
from mone.model.backbone import round_to_bfloat16
from mone.schema.training import TrainConfig
from mone.tiny import copies
from mone.training.building import build_model, load_tokenizer
from mone.training.continuing import take_weights
from mone.training.init.examples import Examples
from mone.training.init.initialize import initialize
from mone.training.trainable import TrainableMoNe, activation_bytes
from mone.verbs.cost import training_flops

GPU_WORKERS = 2


def command(config: TrainConfig) -> None:
    build_task_source(config.data)  # which refuses data without questions
    config = config.replace(data=config.data.replace(in_context=not config.has_memory))
    if config.backbone.is_tiny:
        if isinstance(config.data, RulerSettings) and not config.data.changes():
            raise UserError(
                "The tiny backbone is not made for RULER's own tasks.",
                "Use recipe=tiny, which has this backbone, with tasks and sizes that suit it.",
            )
        copies.require_parents_backbone(config)
        if not config.dry_run:
            copies.require_own_backbone(config, load_tokenizer(config))
    run_command(Hooks(config))


class Hooks(ModelHooks[TrainConfig, TrainableMoNe]):
    def load_tokenizer(self) -> Tokenizer:
        config = self.config
        # A tiny backbone's size depends on its tokenizer, and a parent's tokenizer is compared.
        is_needed = not config.dry_run or config.backbone.is_tiny or config.init_from
        return load_tokenizer(config) if is_needed else Tokenizer("bytes")

    def build_model(self, tokenizer: Tokenizer) -> TrainableMoNe:
        return build_model(self.config, tokenizer)

    def activation_bytes(self, shape: TrainableMoNe, micro_batch_size: int, mixed: bool) -> int:
        if shape.model.slots:  # which depend on the examples' answers, and are few
            return 0
        return activation_bytes(shape, micro_batch_size, self.config.data.context, mixed)

    def flops(self) -> float:
        return training_flops(self.config)

    def make_inputs(self, tokenizer: Tokenizer) -> None:
        if self.config.backbone.is_tiny:
            copies.copy_backbone(self.config, tokenizer)

    def await_inputs(self, tokenizer: Tokenizer) -> None:
        if self.config.backbone.is_tiny:
            copies.find_backbone(self.config, tokenizer)  # one rank pretrains, under a lock

    def initialize(self, model: TrainableMoNe, source: Source, fingerprint: str) -> None:
        assert isinstance(source, TaskSource | TaskMix)
        inputs = [model.description["backbone_fingerprint"], fingerprint]
        initialize(model.model, Examples(source), self.config, inputs)
        trainer = self.config.trainer
        precision = choose_precision(trainer.precision, choose_accelerator(trainer.accelerator))
        if precision == "bf16-mixed" and trainer.strategy != "fsdp":
            round_to_bfloat16(model.model.backbone)

    def take_weights(self, model: TrainableMoNe, parent: Parent, tokenizer: Tokenizer) -> None:
        take_weights(model, parent, tokenizer)

    def workers(self) -> int:
        if self.config.workers != "auto":
            return self.config.workers
        return 0 if choose_accelerator(self.config.trainer.accelerator) == "cpu" else GPU_WORKERS
