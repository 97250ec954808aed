"""A run's `calibration.safetensors`: the `Moments` so far, so that a calibration resumes."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from common.base.atomic import written_aside
from common.base.checksums import DamagedError, load_checked, save_checked
from common.base.files import require_format
from common.base.terminal import progress_bar
from common.errors import UserError
from mone.training.init.calibrated.moments import Moments

FILE, FORMAT = "calibration.safetensors", 2
SAVE_EVERY = 64  # examples


class Statistics:
    """The `Moments` in a file, with the number of examples that each pass has added.

    Args:
        identity: a hash of all that they depend on. Statistics with another are discarded.
        is_in_use: a checkpoint is in their coordinates, so they are kept whatever their identity.
    """

    def __init__(self, path: Path, identity: str, is_in_use: bool = False) -> None:
        self.path = path
        self.identity = identity
        self.moments: Moments = {}
        self.done: dict[str, int] = {}
        try:
            if path.exists():
                self._read(is_in_use)
        except DamagedError as error:
            print(f"{path} is damaged, and is computed again: {error}.", file=sys.stderr)

    def gather(
        self, name: str, count: int, add: Callable[[Moments, int], None], label: str | None
    ) -> None:
        """Call `add` for each of `count` examples that the pass `name` has not added yet.

        Args:
            label: of the progress bar. None shows no bar.
        """
        first = self.done.get(name, 0)
        for index in progress_bar(
            label or "",
            iterable=range(first, count),
            initial=first,
            total=count,
            unit="example",
            leave=False,
            disable=not label,
        ):
            add(self.moments, index)
            self.done[name] = index + 1
            if self.done[name] % SAVE_EVERY == 0 or self.done[name] == count:
                self._save()

    def _save(self) -> None:
        facts = {"format": FORMAT, "identity": self.identity, "done": self.done}
        with written_aside(self.path) as aside:
            save_checked(self.moments, aside, {"calibration": json.dumps(facts)})

    def _read(self, is_in_use: bool) -> None:
        tensors, metadata = load_checked(self.path, required=False)
        if "calibration" not in metadata:
            raise UserError(
                f"{self.path} is not a calibration.", "Move it away, or choose another out=."
            )
        facts = json.loads(metadata["calibration"])
        require_format(self.path, facts.get("format"), FORMAT)
        if facts["format"] == 1 and not all(map(_is_symmetric, tensors.values())):
            raise DamagedError("its sums are not symmetric")
        if is_in_use or facts["identity"] == self.identity:
            self.moments = {key: tensor.clone() for key, tensor in tensors.items()}
            self.done = facts["done"]


def _is_symmetric(moment: Tensor) -> bool:
    """Format 1 has no checksum, but damage breaks the symmetry of a sum of outer products."""
    return bool((moment - moment.T).abs().max() <= 1e-4 * moment.abs().max())
