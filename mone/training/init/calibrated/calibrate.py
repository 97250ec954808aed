"""Calibration as a resumable step of a run."""

import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from filelock import FileLock

from common.base.atomic import writing, written_aside
from common.base.device import choose_device
from common.base.hashing import digest
from common.errors import UserError
from common.eval.identity import model_identity
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from common.train.hardware import choose_accelerator
from mone.model.network import MoNe
from mone.schema.training import TrainConfig
from mone.training.init.calibrated.closed_form import set_weights
from mone.training.init.calibrated.lookback import lookback_layer, set_lookback
from mone.training.init.calibrated.moments import Moments, add_for_lookback, add_for_memory
from mone.training.init.calibrated.statistics import FILE, Statistics
from mone.training.init.examples import Examples

COMMON = 0.3  # a token is common if more than this fraction of the examples hold it
# The keys that the statistics depend on.
KEYS = {"memory", "init", "calibration", "data", "seed", "separate_questions"}


def require_calibratable(model: MoNe, config: TrainConfig) -> None:
    last = model.layers[-1]
    if config.calibration.lookback:
        lookback_layer(model)
    if "o_proj" not in model.adapters[last].up:
        raise UserError(
            "init.name=calibrated reads out through the adapters of the last memory layer.",
            f"Add {last} to memory.adapted_layers, or set that to null.",
        )
    if config.calibration.early_exit and (top := model.trained_layers()[-1]) > last:
        raise UserError(
            f"With calibration.early_exit, the adapters of layer {top} would never train.",
            f"Keep memory.adapted_layers at or below {last}.",
        )
    if config.trainer.strategy == "fsdp":
        raise UserError("A calibrated memory cannot be sharded.", "Use trainer=ddp.")


def calibrate(model: MoNe, examples: Examples, config: TrainConfig, inputs: list[str]) -> None:
    """The ranks share one file of statistics: the first computes it, and the others find it done.

    Args:
        inputs: the fingerprints of the backbone's weights and of the data.
    """
    run = RunFolder(config.out)
    parent = Parent.of(config)
    identity = digest([config.model_dump(include=KEYS), inputs, model_identity(model.backbone)])
    with writing(run.path), FileLock(run.path / ".calibration.lock"):
        is_in_use = bool(Checkpoints(run.checkpoints).steps())
        # A branch must train in its parent's coordinates, to the last bit.
        if parent and parent.is_resumed and (theirs := parent.run.path / FILE).is_file():
            with written_aside(run.path / FILE) as aside:
                shutil.copyfile(theirs, aside)
            is_in_use = True
        statistics = Statistics(run.path / FILE, identity, is_in_use)
        # A parent's weights replace the calibrated ones, and only the coordinates remain.
        label = "Measuring the {}'s inputs (weights kept)" if parent else "Calibrating the {}"
        _gather(model, examples, config, statistics, label)
        set_weights(model, statistics.moments, config.calibration)
    model.cpu()


def _gather(
    model: MoNe, examples: Examples, config: TrainConfig, statistics: Statistics, label: str
) -> None:
    count = config.init.samples
    device = choose_device(choose_accelerator(config.trainer.accelerator).replace("gpu", "cuda"))

    def gather(name: str, add: Callable[..., None]) -> None:
        def add_example(moments: Moments, index: int) -> None:
            # The model moves only now, so that the ranks with nothing to add do not crowd one GPU.
            add(moments, model.to(device), examples.finder, examples[index])

        shown = label.format(name) if config.trainer.enable_progress_bar else None
        statistics.gather(name, count, add_example, shown)

    if config.calibration.lookback:
        is_common = _common_tokens(examples, count, model.backbone.config.vocab_size)
        gather("lookback", partial(add_for_lookback, is_common=is_common))
        set_lookback(model, statistics.moments)
    gather("memory", partial(add_for_memory, apart=config.separate_questions))
    if not statistics.moments[f"{model.layers[0]}.pairs"][-1, -1]:
        raise UserError(
            f"None of {count} training examples has its answer in its context.",
            "Calibration needs such answers. Use a recipe with init.name=backbone.",
        )


def _common_tokens(examples: Examples, count: int, vocabulary: int) -> torch.Tensor:
    holding: Counter[int] = Counter()
    for index in range(count):
        question, _, context = examples[index]
        holding.update({*question, *(() if context is None else context)})
    is_common = torch.zeros(vocabulary, dtype=torch.bool)
    is_common[[token for token, n in holding.items() if n > max(1, COMMON * count)]] = True
    return is_common
