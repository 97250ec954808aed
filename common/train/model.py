"""What the training loop asks of a model."""

from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from common.base.loss import Score


class Trainable(Protocol):
    """An `nn.Module` with these methods.

    It may also define these optional methods:
        autocast_weights(): the blocks' parameters that are used only in matmuls under autocast,
            which FSDP then gathers in bfloat16.
        controls(): by name, functions that turn a source into a control, which is validated too.
        validation_warning(): takes a validation's metrics, the step and the run's length, and
            returns what the user must be told, if anything.
        filling_batch(): the number of sequences needed at once to keep a GPU busy.
        host_arguments(): takes `score`'s tensors before they move to the device, and returns
            further keyword arguments whose computation on the device would force a sync.
    """

    def score(self, input_ids: Tensor, targets: Tensor) -> Score:
        """Return the summed loss of `targets` [B, T], which are already shifted.

        Where the source gives contexts, they come as a third argument.
        """

    def begin_step(self, step: int) -> None:
        """Get ready for optimizer step `step`, counted from 1."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups.

        `lr_share` scales a group's learning rate, except for its final rate with `same_final_lr`.
        """

    def flops_per_token(self, context: int) -> float | None:
        """Return the FLOPs of training on one token, where they are known."""

    def activation_checkpointing_enable(self) -> None:
        """Recompute each block in the backward pass, around whatever its `compile` compiles."""

    def repeated_blocks(self) -> list[nn.Module]:
        """Return the modules to compile one by one."""

    def save_pretrained(self, save_directory: Path) -> None:
        """Write the final weights."""
