"""Calibration as a resumable step of a run, which gathers the statistics."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.base.atomic import written_aside
from common.base.checksums import DamagedError, load_checked, save_checked
from common.base.files import require_format
from common.base.hashing import digest, model_identity
from common.base.terminal import progress_bar
from common.data.source import Sample
from common.errors import UserError
from common.tasks.mix import TaskMix
from common.tasks.source import TaskSource
from mone.model.network import MoNe
from mone.training.answers import AnswerFinder
from mone.training.calibration import calibrate
from mone.training.lookback import set_lookback
from mone.training.moments import Moments, add_for_lookback, add_for_memory

FILE, FORMAT = "calibration.safetensors", 2
SAVE_EVERY = 64  # examples
COMMON = 0.3  # a token is common if more than this fraction of the examples hold it
SEED = -1  # no run trains on these examples


class Statistics:
    """The `Moments` in a file, with the number of examples that each pass has added.

    Args:
        identity: a hash of the run's settings. Statistics from other settings are discarded.
        bar: whether to show the progress.
        keeps_weights: whether trained weights will replace the calibrated ones, so that the
            statistics only set the `coordinates`.
    """

    def __init__(
        self, path: Path | None, identity: str, bar: bool = False, keeps_weights: bool = False
    ) -> None:
        self.path, self.identity, self.bar = path, identity, bar
        self.label = (
            "Measuring the {}'s inputs (weights kept)" if keeps_weights else "Calibrating the {}"
        )
        self.moments: Moments = {}
        self.done: dict[str, int] = {}
        self.method: str | None = None  # format 1 does not record it
        if path is None or not path.exists():
            return
        try:
            tensors, facts = _read(path)
        except DamagedError as error:
            print(f"{path} is damaged, and is computed again: {error}.", file=sys.stderr)
            return
        if facts["identity"] == identity:
            self.moments, self.done, self.method = tensors, facts["done"], facts.get("method")

    def use_method(self, method: str) -> None:
        """Discard what was gathered in another way than the one that `method` is a hash of."""
        if self.method not in (None, method):
            self.moments, self.done = {}, {}
        self.method = method

    def gather(self, name: str, count: int, add: Callable[[Moments, int], None]) -> None:
        first = self.done.get(name, 0)
        for index in progress_bar(
            self.label.format(name),
            iterable=range(first, count),
            initial=first,
            total=count,
            unit="example",
            leave=False,
            disable=not self.bar,
        ):
            add(self.moments, index)
            self.done[name] = index + 1
            if self.path and (self.done[name] % SAVE_EVERY == 0 or self.done[name] == count):
                self._save(self.path)

    def _save(self, path: Path) -> None:
        facts = {
            "format": FORMAT,
            "identity": self.identity,
            "method": self.method,
            "done": self.done,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_aside(path) as aside:
            save_checked(self.moments, aside, {"calibration": json.dumps(facts)})


def _read(path: Path) -> tuple[Moments, dict[str, Any]]:
    tensors, metadata = load_checked(path, required=False)
    if "calibration" not in metadata:
        raise UserError(f"{path} is not a calibration.", "Move it away, or choose another out=.")
    facts = json.loads(metadata["calibration"])
    require_format(path, facts.get("format"), FORMAT)
    if facts["format"] == 1 and not all(map(_is_symmetric, tensors.values())):
        raise DamagedError("its sums are not symmetric")
    return {key: tensor.clone() for key, tensor in tensors.items()}, facts


def _is_symmetric(moment: torch.Tensor) -> bool:
    """Format 1 has no checksum, but damage breaks the symmetry of a sum of outer products."""
    return bool((moment - moment.T).abs().max() <= 1e-4 * moment.abs().max())


def run_calibration(
    model: MoNe,
    source: TaskSource | TaskMix,
    statistics: Statistics,
    device: torch.device,
    separate_questions: bool = False,
) -> None:
    """Calibrate `model` on examples of `source`, which has its tokenizer.

    The model moves to `device` only if there are statistics left to gather, so that the ranks which
    find them done do not crowd one GPU.
    """
    statistics.use_method(digest([separate_questions, model_identity(model.backbone)]))
    count = model.settings.calibration_samples
    finder = AnswerFinder(source.prompts.tokenizer, source.answers_are_spans)

    def sample(index: int) -> Sample:
        return source.train_sample(SEED, source.easy_samples + index)

    def gather(name: str, add: Callable[..., None]) -> None:
        statistics.gather(
            name, count, lambda sums, i: add(sums, model.to(device), finder, sample(i))
        )

    if model.settings.lookback:
        holding = Counter(token for s in map(sample, range(count)) for token in _tokens_of(s))
        is_common = torch.zeros(model.backbone.config.vocab_size, dtype=torch.bool)
        is_common[[token for token, n in holding.items() if n > max(1, COMMON * count)]] = True
        gather("lookback", partial(add_for_lookback, is_common=is_common))
        set_lookback(model, statistics.moments)
    gather("memory", partial(add_for_memory, apart=True) if separate_questions else add_for_memory)
    if not statistics.moments[f"{model.layers[0]}.pairs"][-1, -1]:
        raise UserError(
            f"None of {count} training examples has its answer in its context.",
            "Calibration needs such answers. Set memory.init=random and memory.addressing=0.",
        )
    calibrate(model, statistics.moments)


def _tokens_of(sample: Sample) -> set[int]:
    return {*sample.input_ids, *(() if sample.context is None else sample.context)}
