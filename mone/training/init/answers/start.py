"""The examples' answers are located once, and then each memory layer is fitted to them."""

import torch

from mone.model.fast import FastMoNe
from mone.schema.model import Init
from mone.training.init.answers.asked import read_questions
from mone.training.init.answers.fitted import fit_layer, kinds_by_layer
from mone.training.init.answers.located import locate_answers
from mone.training.init.answers.trainable import start_trainable
from mone.training.init.examples import Examples
from mone.training.init.induction import loudness_of
from mone.training.init.layers import layers_on_text

QUESTIONS = 512
SMALLEST_STEP = 5e-5


@torch.no_grad()
def start_from_answers(
    model: FastMoNe, examples: Examples, init: Init, adapter_lr: float, bar: bool
) -> None:
    """Initialize every memory of `model`, on the CPU.

    Args:
        adapter_lr: the learning rate at which the entries will train.
        bar: show the progress.
    """
    located = locate_answers(model, examples, init.samples, bar)
    step = max(adapter_lr, SMALLEST_STEP)
    if init.name == "fitted":
        asked = read_questions(model, examples, min(init.samples, QUESTIONS))
        kinds = kinds_by_layer(model.layers, located[model.layers[0]])
    unembedding = model.backbone.lm_head.weight
    for layer in layers_on_text(model, examples, bar):
        index = layer.number
        with torch.autocast("cpu", enabled=False):
            if init.name == "fitted":
                fit_layer(layer, located.pop(index), asked[index], kinds[index], unembedding, step)
            else:
                loudness = loudness_of(model, index)
                start_trainable(layer, located.pop(index), unembedding, init, step, loudness)
