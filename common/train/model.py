"""What the training loop asks of a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from common.base.loss import Score

if TYPE_CHECKING:  # it imports transformers, which makes `proteus` import its model, and so this
    from common.data.source import Source


class Trainable(nn.Module):
    """A model that the loop can train. It must define `score` and `save_pretrained`."""

    # `score(input_ids, targets)` returns the summed loss of `targets` [B, T], which are already
    # shifted. Where the source gives contexts, they come as a third argument.
    score: Callable[..., Score]

    def save_pretrained(self, save_directory: Path) -> None:
        """Write the final weights."""
        raise NotImplementedError

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups.

        `lr_share` scales a group's learning rate, except for its final rate with `same_final_lr`.
        """
        return [{"params": list(self.parameters())}]

    def hidden_matrices(self) -> list[Tensor]:
        """Return the weights that Muon trains: by default, those of the blocks' linear layers."""
        modules = (module for block in self.repeated_blocks() for module in block.modules())
        return [m.weight for m in modules if isinstance(m, nn.Linear) and m.weight.requires_grad]

    def begin_step(self, step: int) -> None:
        """Get ready for optimizer step `step`, counted from 1."""

    # Validation

    def controls(self) -> dict[str, Callable[["Source"], "Source"]]:
        """Return by name the functions that turn a source into a control, to validate on too."""
        return {}

    def validation_warning(self, metrics: dict[str, float], step: int, steps: int) -> str | None:
        """Return what the user must be told of a validation at `step` of `steps`, if anything."""
        return None

    # Checkpoints

    def checkpoint_extras(self) -> Mapping[str, object]:
        """Return what else it takes to open the model from a checkpoint alone."""
        return {}

    def require_resumable(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint that no longer fits what it leaves out, such as a frozen backbone."""

    # Speed and memory

    def flops_per_token(self, context: int) -> float | None:
        """Return the FLOPs of training on one token, where they are known."""
        return None

    def width(self) -> int:
        """Return the size of a token's embedding, or 0 if the model has none."""
        return next((m.embedding_dim for m in self.modules() if isinstance(m, nn.Embedding)), 0)

    def repeated_blocks(self) -> list[nn.Module]:
        """Return the modules to compile and to shard one by one."""
        return []

    def activation_checkpointing_enable(self) -> None:
        """Recompute each block in the backward pass, around whatever its `compile` compiles."""

    def autocast_weights(self) -> list[Tensor]:
        """Return the blocks' weights that only autocast matmuls use. FSDP gathers them in bf16."""
        return []

    def filling_batch(self) -> int:
        """Return the number of sequences that are needed at once to keep a GPU busy."""
        return 1

    def host_arguments(self, input_ids: Tensor, targets: Tensor, *_: Tensor) -> dict[str, Tensor]:
        """Return further arguments of `score`, whose computation on a GPU would force a sync."""
        return {}
