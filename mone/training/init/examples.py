"""The examples that an initialization looks at."""

from common.data.source import Sample
from common.tasks.mix import TaskMix
from common.tasks.source import TaskSource
from mone.training.answers import AnswerFinder

SEED = -1  # no run trains on these examples


class Examples:
    """An endless sequence of training examples of full length, from a prepared source."""

    def __init__(self, source: TaskSource | TaskMix) -> None:
        self.source = source
        self.finder = AnswerFinder(source.prompts.tokenizer, source.answers_are_spans)

    def __getitem__(self, index: int) -> Sample:
        return self.source.train_sample(SEED, self.source.easy_samples + index)
