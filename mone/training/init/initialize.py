"""The initialization of a run's model, by `init.name`."""

import torch

from common.errors import UserError
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from common.train.hardware import choose_accelerator
from mone.model.fast import FastMoNe
from mone.schema.training import TrainConfig
from mone.training.init.answers.start import start_from_answers
from mone.training.init.calibrated.calibrate import calibrate, require_calibratable
from mone.training.init.examples import Examples
from mone.training.init.induction import start_from_backbone

SMALLEST_RANK = 8  # two for the switch, and some for each head's addresses
NARROWEST = 4  # channels of a head: a rotary pair for the reads' constant, and one for addresses


def require_initializable(model: FastMoNe, config: TrainConfig) -> None:
    """Refuse a model that `initialize` cannot handle. Its shape is enough for this."""
    if not model.memories or config.init.name == "random":
        return
    if config.init.name == "calibrated":
        require_calibratable(model, config)
    elif (dim := model.memories[model.layers[0]].start.shape[-1]) < NARROWEST:
        raise UserError(
            f"memory.heads={config.memory.heads} leaves a head {dim} channels, and it needs "
            f"{NARROWEST}.",
            "Use fewer memory.heads.",
        )
    elif config.init.name == "answers" and config.memory.rank < SMALLEST_RANK:
        raise UserError(
            f"init.name=answers needs a memory.rank of at least {SMALLEST_RANK}.",
            "Use a larger one, or init.name=backbone.",
        )
    elif config.init.name == "answers" and config.memory.heads == 1:
        raise UserError(
            "init.name=answers stores nothing in the first head, and memory.heads is 1.",
            "Use more memory.heads, or init.name=backbone.",
        )


def freeze_fitted(model: FastMoNe, config: TrainConfig) -> None:
    """What `init.name=answers` fits is so finely scaled that one step of AdamW would undo it."""
    for index in config.init.fitted(list(model.memories.indices())):
        memory = model.memories[index]
        for path, weight in list(memory.named_parameters()):
            if not path.startswith("entries."):
                # A buffer, since checkpoints leave frozen parameters out.
                owner, _, name = path.rpartition(".")
                delattr(memory.get_submodule(owner), name)
                memory.get_submodule(owner).register_buffer(name, weight.detach())


def initialize(model: FastMoNe, examples: Examples, config: TrainConfig, inputs: list[str]) -> None:
    """Set the weights that depend on the data. `inputs` is for `calibrate`."""
    if not model.memories or config.init.name == "random":
        return
    if config.init.name == "calibrated":  # even under stored weights, which need its coordinates
        calibrate(model, examples, config, inputs)
        return
    if Parent.of(config) or Checkpoints(RunFolder(config.out).checkpoints).steps():
        return  # stored weights will replace these
    trainer = config.trainer
    is_mixed = (
        trainer.precision == "bf16-mixed" and choose_accelerator(trainer.accelerator) == "cpu"
    )
    init, bar = config.init, trainer.enable_progress_bar
    with torch.autocast("cpu", enabled=is_mixed):
        if init.name == "answers":
            start_from_answers(model, examples, init, config.optimizer.lr, bar)
        else:
            start_from_backbone(model, examples, init, bar)
