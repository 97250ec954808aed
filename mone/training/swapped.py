"""The control of a validation: each question is asked of another example's memory."""

from collections.abc import Mapping

import numpy as np

from common.data.batches import NO_TOKEN
from common.data.source import Sample, Source
from common.data.tokenizer import Tokenizer
from common.eval.scoring import gives_away
from common.tasks.source import TaskSource

PATIENCE = 0.1  # the fraction of the steps after which the memory must help
LEAST_GAIN = 0.05  # of the loss with another example's memory
SEARCHED = 64  # examples, for a context without the answer's passage


class Swapped(Source):
    """The validation samples of `source`, each with the next other context of the same task."""

    def __init__(self, source: Source) -> None:
        assert isinstance(source, TaskSource), "Only a task has contexts to swap."
        super().__init__(source.context, source.validation_samples)
        self.source = source

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        return self.source.prepare(tokenizer, train_samples)

    def train_sample(self, seed: int, index: int) -> Sample:
        return self.source.train_sample(seed, index)

    def validation_sample(self, index: int) -> Sample:
        source = self.source
        sample, example = source.validation_sample(index), source.validation_example(index)
        for turn in range(1, SEARCHED + 1):
            other = index + turn * len(source.tasks)
            if not gives_away(source.validation_example(other).context, example):
                return sample._replace(context=source.validation_sample(other).context)
        # Questions whose answer every context holds are asked of an unwritten memory.
        return sample._replace(context=np.full(1, NO_TOKEN))


def idle_memory_warning(metrics: Mapping[str, float], step: int, steps: int) -> str | None:
    """Say so if the true memory predicts the answers no better than another example's."""
    true, swapped = metrics["val/loss"], metrics["val/swapped_loss"]
    if step < PATIENCE * steps or true < (1 - LEAST_GAIN) * swapped:
        return None
    return (
        f"After {step:,} of {steps:,} steps the memory does not help: the validation loss is "
        f"{true:.3f} with it, and {swapped:.3f} with another example's. Stop the run, and begin "
        "with shorter contexts (data.easy_samples and data.easy_context)."
    )
