"""The initialization of a run's model, by `init.name`."""

import torch

from common.errors import UserError
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from common.train.hardware import choose_accelerator
from mone.model.fast import FastMoNe
from mone.schema.model import PAPER
from mone.schema.training import TrainConfig
from mone.training.init.answers.fitted import start_fitted
from mone.training.init.answers.located import locate_answers
from mone.training.init.answers.trainable import start_trainable
from mone.training.init.calibrated.calibrate import calibrate, require_calibratable
from mone.training.init.examples import Examples
from mone.training.init.induction import start_from_backbone
from mone.training.init.slots import start_slots

FROM_ANSWERS = {"answers": start_trainable, "fitted": start_fitted}
SMALLEST_STEP = 5e-5  # of the adapters in training, to which their factors are sized
RANKS_PER_HEAD = 2  # of the adapters, for its addresses or for the switch
NARROWEST = 4  # channels of a head: a rotary pair for the reads' constant, and one for addresses


def require_initializable(model: FastMoNe, config: TrainConfig) -> None:
    """Refuse a model that `initialize` cannot handle. Its shape is enough for this."""
    if not model.memories or config.memory.kind != PAPER or (name := config.init.name) == "random":
        return
    if name == "calibrated":
        require_calibratable(model, config)
    elif (dim := model.papers_memory(model.layers[0]).start.shape[-1]) < NARROWEST:
        raise UserError(
            f"memory.heads={config.memory.heads} leaves a head {dim} channels, and it needs "
            f"{NARROWEST}.",
            "Use fewer memory.heads.",
        )
    elif name in FROM_ANSWERS and config.memory.heads == 1:
        raise UserError(
            f"init.name={name} stores nothing in the first head, and memory.heads is 1.",
            "Use more memory.heads, or init.name=backbone.",
        )
    elif name == "fitted" and config.memory.rank < (least := RANKS_PER_HEAD * config.memory.heads):
        raise UserError(
            f"init.name=fitted needs a memory.rank of at least {least}.",
            "Use a larger one, or fewer memory.heads.",
        )
    elif name == "fitted" and len(model.layers) > 2:
        raise UserError(
            f"init.name=fitted fits one or two memory layers, and there are {len(model.layers)}.",
            "Choose early ones, such as memory.layers=[3].",
        )


def initialize(model: FastMoNe, examples: Examples, config: TrainConfig, inputs: list[str]) -> None:
    """Set the weights that depend on the data. `inputs` is for `calibrate`."""
    if not model.memories or config.init.name == "random":
        return
    if config.init.name == "calibrated":  # even under stored weights, which need its coordinates
        calibrate(model, examples, config, inputs)
        return
    if Parent.of(config) or Checkpoints(RunFolder(config.out).checkpoints).steps():
        return  # stored weights will replace these
    if model.slots:
        start_slots(model, model.slots, examples, config.data.to_dict()["answer_prefix"])
    if config.memory.kind != PAPER:
        return
    trainer = config.trainer
    is_mixed = (
        trainer.precision == "bf16-mixed" and choose_accelerator(trainer.accelerator) == "cpu"
    )
    init, bar = config.init, trainer.enable_progress_bar
    with torch.no_grad(), torch.autocast("cpu", enabled=is_mixed):
        if init.name in FROM_ANSWERS:
            located = locate_answers(model, examples, init.samples, bar)
            step = max(config.optimizer.lr * config.adapter_lr_share, SMALLEST_STEP)
            FROM_ANSWERS[init.name](model, examples, located, init, step, bar)
        else:
            start_from_backbone(model, examples, init, bar)
