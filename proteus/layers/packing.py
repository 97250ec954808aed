"""Several samples in one row, as transformers' `DataCollatorWithFlattening` packs them."""

from typing import Any

import torch
from torch import Tensor, nn

from common.base.schedule import Schedule
from common.errors import UserError
from proteus.layers.mixer import Tokens


def find_samples(
    shape: torch.Size, real: Tensor | None, position_ids: Tensor | None, others: dict[str, Any]
) -> list[Tensor] | None:
    """Return the samples of a packed batch [B, T], or None if each row is one sample.

    Args:
        real: bool [B, T], if the caller gave an attention mask.
        others: the further keywords of the forward pass, such as the collator's `seq_idx`.

    Returns:
        For each length, its samples' places in the flattened batch: [samples, length].
    """
    starts = _starts(shape, real, position_ids, others) if shape[1] > 1 else None
    if starts is None or not starts.any():
        return None
    starts[:, 0] = True
    places = torch.arange(shape.numel(), device=starts.device)
    places = places if real is None else places[real.flatten()]
    lengths = starts.flatten().cumsum(0)[places].unique_consecutive(return_counts=True)[1]
    by_length: dict[int, list[Tensor]] = {}
    for sample in places.split(lengths.tolist()):
        by_length.setdefault(len(sample), []).append(sample)
    return [torch.stack(samples) for samples in by_length.values()]


# The lengths differ from batch to batch, and each set of them would be compiled anew.
@torch.compiler.disable
def mix_apart(mixer: nn.Module, x: Tensor, samples: list[Tensor], schedule: Schedule) -> Tensor:
    """Run `mixer` on each sample of x [B, T, hidden] from a new state, so it sees no packing."""
    places = torch.cat([group.flatten() for group in samples])
    pieces = x.flatten(0, 1)[places].split([group.numel() for group in samples])
    outputs = []
    for group, piece in zip(samples, pieces, strict=True):
        position = torch.arange(1, group.shape[1] + 1, device=x.device)[None]
        output, _ = mixer(piece.unflatten(0, group.shape), Tokens(position, None, schedule), None)
        outputs.append(output.flatten(0, 1))
    mixed = torch.cat(outputs)
    return mixed.new_zeros(x.flatten(0, 1).shape).index_copy(0, places, mixed).view_as(x)


def _starts(
    shape: torch.Size, real: Tensor | None, position_ids: Tensor | None, others: dict[str, Any]
) -> Tensor | None:
    """Return bool [B, T]: the real tokens that begin a sample, other than a row's first."""
    if (index := others.get("seq_idx")) is not None:
        index = _per_token("seq_idx", index, shape)
        starts = index != index.roll(1, 1)
    elif (offsets := others.get("cu_seq_lens_q")) is not None:
        starts = torch.isin(torch.arange(shape.numel(), device=offsets.device), offsets).view(shape)
    elif position_ids is None:
        return None
    elif real is None:
        ids = _per_token("position_ids", position_ids, shape)
        starts = ids != ids.roll(1, 1) + 1
    else:
        # Around padding the count may skip or fall, so only its return to the start is a boundary.
        ids = _per_token("position_ids", position_ids, shape).to(real.device)
        starts = ids == ids.where(real, ids.max()).amin(1, keepdim=True)
    if real is None:
        starts[:, 0] = False
        return starts
    return starts.to(real.device) & real & (real.cumsum(1) > 1)


def _per_token(name: str, values: Tensor, shape: torch.Size) -> Tensor:
    """Like a mask, `values` may also cover what a cache has seen."""
    rows = torch.atleast_2d(values)
    if rows.ndim != 2 or len(rows) not in (1, shape[0]) or rows.shape[1] < shape[1]:
        raise UserError(
            f"{name} is {list(values.shape)}, and the input {list(shape)}.", "Give one per token."
        )
    return rows[:, -shape[1] :].expand(shape)
