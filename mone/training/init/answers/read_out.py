"""The entries, fitted so that the frozen later layers turn a recalled code into its token.

This is the loss of training, at a small part of its cost. A memory is written from the located
inputs, so no context is read. The entries are silent in a prompt, so only an answer's tokens need a
backward pass, and equal prompts run once.
"""

import random
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.loss import IGNORED, score_targets
from common.base.terminal import progress_bar
from common.data.batches import NO_TOKEN
from mone.model.attached import NarrowCache
from mone.model.backbone import round_to_bfloat16
from mone.model.fast import FastMoNe
from mone.model.network import State
from mone.model.segments import Segment
from mone.model.state import mapped
from mone.training.init.answers.located import Located
from mone.training.init.linalg import rms

SINGLE, RECURRING = 4, 16  # the answers of a step. The single ones share a memory.
ANSWERS_PER_STEP, MOST_STEPS, WARMUP = 25, 750, 10
STEP_SIZES = {"k_proj": 0.1, "v_proj": 0.7}  # relative to an adapter's upper factor


def fit_read_out(model: FastMoNe, located: Located, bar: bool) -> None:
    """Fit the upper factors of the entries' adapters. `bar` shows the progress."""
    if is_mixed := torch.is_autocast_enabled("cpu"):
        shared = {id(each): each for each in (model.memories, model.cache)}
        model = deepcopy(model, shared)
        round_to_bfloat16(model.backbone)
    answers = located[model.layers[0]]
    single = [number for number, answer in enumerate(answers) if not answer.recurs]
    recurring = [number for number, answer in enumerate(answers) if answer.recurs]
    sizes = [
        (model.papers_memory(index).entries.up[name].weight, size)
        for index in model.layers
        for name, size in STEP_SIZES.items()
    ]
    factors = [factor for factor, _ in sizes]
    steps = min(MOST_STEPS, len(answers) // ANSWERS_PER_STEP)
    optimizer = torch.optim.Adam(
        [{"params": [factor], "lr": size * rms(factor[:, 1:])} for factor, size in sizes],
        betas=(0.9, 0.98),
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP, 1 - step / max(steps, 1))
    )
    draw = random.Random(0).sample
    # Autocast's cache would keep the first step's factors.
    uncached = torch.autocast("cpu", enabled=is_mixed, cache_enabled=False)
    for _ in progress_bar(
        "Fitting the read-out", iterable=range(steps), unit="step", leave=False, disable=not bar
    ):
        groups = [draw(single, min(SINGLE, len(single)))] if single else []
        groups += [[number] for number in draw(recurring, min(RECURRING, len(recurring)))]
        with torch.enable_grad(), uncached:
            gradients = torch.autograd.grad(_loss(model, located, groups), factors)
        for factor, gradient in zip(factors, gradients, strict=True):
            gradient[:, 0] = 0  # the switch's silent constant, which no prompt holds in place
            factor.grad = F.normalize(gradient.flatten(), dim=0).view_as(gradient)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _loss(model: FastMoNe, located: Located, groups: list[list[int]]) -> Tensor:
    """Write each group of answers into a memory of its own, and ask all of their questions."""
    answers = [located[model.layers[0]][number] for group in groups for number in group]
    with torch.no_grad():
        state = _written(model, located, groups)
        cache, is_prompt = _read_prompts(model, [each.prompt[:-1] for each in answers])
    targets = pad_sequence([each.targets for each in answers], True, IGNORED)
    last = torch.stack([each.prompt[-1:] for each in answers])
    tokens = torch.cat([last, targets[:, :-1].clamp(min=0)], 1)
    hidden = model.backbone.model(
        tokens,
        attention_mask=F.pad(is_prompt, (0, tokens.shape[1]), value=True),
        position_ids=is_prompt.sum(1, keepdim=True) + torch.arange(tokens.shape[1]),
        cache=cache,
        attachments=model.attachments(state),
    ).last_hidden_state
    scored = targets != IGNORED
    head = model.backbone.lm_head
    return score_targets(hidden[scored][None], head, targets[scored][None]).loss


def _written(model: FastMoNe, located: Located, groups: list[list[int]]) -> State:
    """Return a state with one row for each answer."""
    sizes = torch.tensor([len(group) for group in groups])
    state = {}
    for index in model.layers:
        memory = model.papers_memory(index)
        rows = [[located[index][number] for number in group] for group in groups]
        x = pad_sequence([torch.cat([each.written for each in row]) for row in rows], True).float()
        counts = pad_sequence([torch.cat([each.counts for each in row]) for row in rows], True)
        positions = torch.randint(model.settings.segment, (1, x.shape[1]))
        segment = Segment(torch.zeros_like(counts).long(), positions, number=1)
        features = model.features_of(segment, x)
        update = memory.update(model.projections(index, x, features), features, counts > 0)
        update = update._replace(rates=update.rates * counts[..., None, None])
        state[index] = memory.write(memory.unwritten(len(rows)), update, segment)
    return mapped(lambda x: x.repeat_interleave(sizes, 0), state)


def _read_prompts(model: FastMoNe, prompts: list[Tensor]) -> tuple[NarrowCache, Tensor]:
    """Return their keys and values, padded on the left, and which are not padding: bool [B, T]."""
    tokens = pad_sequence(prompts, True, NO_TOKEN, padding_side="left")
    distinct, rows = tokens.unique(dim=0, return_inverse=True)
    is_real = distinct != NO_TOKEN
    cache = NarrowCache(config=model.backbone.config)
    model.backbone.model(
        distinct.clamp(min=0),
        attention_mask=is_real,
        position_ids=(is_real.cumsum(1) - 1).clamp(min=0),
        cache=cache,
        attachments=model.attachments(model.unwritten()),
    )
    cache.batch_select_indices(rows)
    return cache, is_real[rows]
