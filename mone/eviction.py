"""A KV cache of a fixed size, which reads a text block by block and evicts after each one.

A rule scores the entries of each head, and the highest scores stay. It never sees a question.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from common.base.device import changing_shapes, is_mixed, mixed_precision
from mone.model.attached import Attached, NarrowCache
from mone.model.attention import rotate

SINKS = 4  # the first tokens, on which attention rests when it has nothing else to look at

Rule = Callable[[Tensor], Tensor]  # keys [B, H, T, K] -> scores [B, H, T]


def streaming_scores(keys: Tensor) -> Tensor:
    """StreamingLLM (Xiao et al., arXiv 2309.17453) keeps the sinks and the latest tokens."""
    order = torch.arange(keys.shape[2], device=keys.device, dtype=torch.float32)
    return order.masked_fill(order < SINKS, torch.inf).expand(keys.shape[:3])


def keydiff_scores(keys: Tensor) -> Tensor:
    """KeyDiff (Park et al., arXiv 2504.15364) keeps the keys that are least like their mean."""
    directions = F.normalize(keys.float(), dim=-1)
    return -F.cosine_similarity(directions, directions.mean(2, keepdim=True), dim=-1)


@torch.inference_mode()
def read_within(
    model: Attached, tokens: list[int], rule: Rule, budget: int, block: int, renumber: bool
) -> Cache:
    """Return a cache of `tokens` with at most `budget` entries a head, for `model` to continue.

    While it reads, the cache has at most `budget + block` entries.

    Args:
        model: its first position is moved on, past the tokens that the cache has lost.
        renumber: give the entries that stay the positions 0, 1, ..., and not those in the text.
    """
    cache = NarrowCache(config=model.config)
    layers = cast(list[Any], cache.layers)  # whose keys and values are set after the first block
    frequencies = model.backbone.model.rotary_emb.inv_freq
    for first in range(0, len(tokens), block):
        inputs = torch.tensor([tokens[first : first + block]], device=model.device)
        with mixed_precision(model.device), changing_shapes():
            model(inputs, cache=cache, use_cache=True, logits_to_keep=1)
        if (excess := cache.get_seq_length() - budget) > 0:
            for layer in layers:
                _evict(layer, rule, budget, frequencies if renumber else None)
            model.first += 0 if renumber else excess
    for layer in layers:
        layer.keys = layer.keys.to(layer.values.dtype)
    return cache


def _evict(layer: Any, rule: Rule, budget: int, frequencies: Tensor | None) -> None:
    kept = rule(layer.keys).topk(budget, sorted=False).indices.sort().values  # [1, H, budget]
    layer.keys = layer.keys.take_along_dim(kept[..., None], 2)
    layer.values = layer.values.take_along_dim(kept[..., None], 2)
    if frequencies is None:
        return
    shifts = torch.arange(budget, device=kept.device) - kept[0]  # [H, budget]
    angles = (shifts[..., None] * frequencies.float()).repeat(1, 1, 2)
    # A key is rotated after every block, so it stays float32: rounding errors would add up.
    by_head = layer.keys.float().transpose(0, 1)
    layer.keys = rotate(by_head, angles.cos(), angles.sin()).transpose(0, 1)


def bytes_per_token(backbone: Any) -> int:
    """Return the size of one token's keys and values in all layers, at the current precision."""
    attentions = (layer.self_attn for layer in backbone.model.layers)
    width = sum(getattr(each, "frozen", each).k_proj.out_features for each in attentions)
    return 2 * width * (2 if is_mixed(backbone.device) else 4)
