"""A state is a tensor, None, or a (named) tuple of states. A tensor's first axis is the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def map_state(function: Callable[..., Tensor], state: Any, *others: Any) -> Any:
    """Apply `function` to each tensor of `state`, beside the matching tensors of `others`."""
    if state is None:
        return None
    if isinstance(state, Tensor):
        return function(state, *others)
    parts = [map_state(function, *part) for part in zip(state, *others, strict=True)]
    return type(state)(*parts) if hasattr(state, "_fields") else tuple(parts)


def state_tensors(state: Any) -> list[Tensor]:
    """Return every tensor of `state`."""
    if state is None:
        return []
    if isinstance(state, Tensor):
        return [state]
    return [tensor for part in state for tensor in state_tensors(part)]


def select_rows(state: Any, rows: Tensor) -> Any:
    """Return the state of the batch rows `rows` [n]."""
    return map_state(lambda tensor: tensor[rows], state)


def group_rows(label: Tensor) -> list[Tensor]:
    """Return the indices of the rows that share each value of `label` [B, ...]."""
    if (label == label[:1]).all():
        return [torch.arange(len(label), device=label.device)]
    values, group = label.unique(dim=0, return_inverse=True)
    return [(group == index).nonzero()[:, 0] for index in range(len(values))]


def merge_rows(states: Sequence[Any], groups: Sequence[Tensor]) -> Any:
    """Put the states of `group_rows`' groups back into one batch, in its order."""
    order = torch.cat(list(groups)).argsort()
    return map_state(lambda *tensors: torch.cat(tensors)[order], *states)
