"""Several samples in one row: a corpus's documents, or what a transformers collator packs.

A mixer never sees the packing. The samples become rows of their own, in a few batches of similar
lengths that are padded on the right, where a causal mixer's output cannot depend on the padding.

    packed   a a a a a b b c c c c d d
    batches  a a a a a     b b
             c c c c .     d d
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import register_dataclass

from common.base.loss import IGNORED
from common.base.schedule import Schedule
from common.errors import UserError
from proteus.layers.mixer import Tokens

# As a fraction of the real tokens. Less padding takes more batches, and so more calls of a mixer.
MOST_PADDING = 1 / 8


@dataclass  # and no tuple, whose contents a compiled block would be specialized on
class Samples:
    """How a packed batch [B, T] becomes the padded batches, whose N tokens lie end to end."""

    sources: Tensor  # [N]: each token's place in the flattened packed batch
    places: Tensor  # [B * T]: the way back, and N for what was padding
    shapes: list[tuple[int, int]]  # each batch's rows and length


register_dataclass(Samples)  # so that the training loop pins its tensors


def find_documents(input_ids: Tensor, targets: Tensor, end_id: int) -> Samples:
    """Return the documents of a training batch [B, T].

    The end token of one document is the first input of the next, so that every target is predicted
    from its own document alone. A row with a prompt, which has no targets, is a task's example: its
    later questions follow an end token too, and need the context.
    """
    is_text = (targets != IGNORED).cummin(1).values
    return _batched((input_ids == end_id) & is_text, real=None)


def find_samples(
    shape: torch.Size, real: Tensor | None, position_ids: Tensor | None, others: dict[str, Any]
) -> Samples | None:
    """Return the samples of a collator's batch [B, T], or None if each row is one sample.

    Args:
        real: bool [B, T], if the caller gave an attention mask.
        others: the further keywords of the forward pass, such as the collator's `seq_idx`.
    """
    starts = _starts(shape, real, position_ids, others) if shape[1] > 1 else None
    return _batched(starts, real) if starts is not None and starts.any() else None


# The lengths differ from batch to batch, and each set of them would be compiled anew.
@torch.compiler.disable
def mix_apart(mixer: nn.Module, x: Tensor, samples: Samples, schedule: Schedule) -> Tensor:
    """Run `mixer` on each sample of x [B, T, hidden], from a new state and from position 1."""
    tokens = x.flatten(0, 1).index_select(0, samples.sources.to(x.device))
    batches = tokens.split([rows * length for rows, length in samples.shapes])
    outputs = []
    for batch, (rows, length) in zip(batches, samples.shapes, strict=True):
        position = torch.arange(1, length + 1, device=x.device)[None]
        output, _ = mixer(batch.view(rows, length, -1), Tokens(position, None, schedule), None)
        outputs.append(output.flatten(0, 1))
    mixed = torch.cat([*outputs, torch.zeros_like(outputs[0][:1])])
    return mixed.index_select(0, samples.places.to(x.device)).view_as(x)


def _batched(starts: Tensor, real: Tensor | None) -> Samples:
    """`starts` is bool [B, T]: the tokens that begin a sample, besides each row's first."""
    tokens = torch.arange(starts.numel(), device=starts.device)
    tokens = tokens if real is None else tokens[real.flatten()]
    sample_of = F.pad(starts[:, 1:], (1, 0), value=True).flatten().cumsum(0)[tokens]
    counts = sample_of.unique_consecutive(return_counts=True)[1]
    lengths, order = counts.sort(descending=True, stable=True)
    firsts = (counts.cumsum(0) - counts)[order]

    sources, is_own, shapes = [], [], []
    for begin, end in pairwise(_cuts(lengths.tolist())):
        own = lengths[begin:end, None]
        column = torch.arange(int(own[0]), device=starts.device)
        # A row's last token is its padding too, so a mixer gets only inputs of the usual kind.
        sources.append(tokens[firsts[begin:end, None] + column.minimum(own - 1)].flatten())
        is_own.append((column < own).flatten())
        shapes.append((end - begin, len(column)))
    source, kept = torch.cat(sources), torch.cat(is_own).nonzero()[:, 0]
    places = source.new_full((starts.numel(),), len(source)).index_copy(0, source[kept], kept)
    return Samples(source, places, shapes)


def _cuts(lengths: list[int]) -> list[int]:
    """Return the bounds of the batches in the descending `lengths`.

    Each new cut is the one that saves the most padding, until little enough is left.
    """
    cuts, padding = [0, len(lengths)], len(lengths) * lengths[0] - sum(lengths)
    while padding > MOST_PADDING * sum(lengths):
        saved, cut = max(
            ((lengths[begin] - lengths[at]) * (end - at), at)
            for begin, end in pairwise(cuts)
            for at in range(begin, end)
        )
        cuts, padding = sorted([*cuts, cut]), padding - saved
    return cuts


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
