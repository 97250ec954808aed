"""`init.name=answers`: initial weights that are fitted to where the training answers stand.

It goes on from `start_memory`, whose addresses then pair answers with their questions. The read-out
stays the backbone's own, and is left to training.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.memory import LayerMemory
from mone.training.init.induction import WRITE
from mone.training.init.linalg import inverse_root

ADDRESS_SIZE = 0.3  # fitted addresses should change slowly
RATE_LOGIT = 16.0  # of an answer. Filler gets at most its negative, which is a rate of 1e-7.
SHUT = -20.0  # the logit of the rates of W_in and W_gate
RECALL = 2.5  # what a key reads of its own write, in the unit of `start_memory`
NEWTON_STEPS = 6
# For the hidden units: each step draws `GROUPS` runs of `GROUP` neighbouring answer tokens.
GROUPS, GROUP, STEP_SIZE, SHARPNESS = 16, 56, 0.03, 8.0
MOST_STEPS, TOKENS_PER_STEP = 400, 32  # few tokens get few steps, or they would be memorized


@torch.no_grad()
def write_answers_alone(memory: LayerMemory, answers: Tensor, filler: Tensor) -> None:
    """Have the memory add up answers and skip filler. Both are normed inputs, [N, hidden]."""
    heads, classifier = memory.settings.heads, RATE_LOGIT * _classifier(answers, filler)
    weight, bias = memory.rate.weight.view(heads, 3, -1), memory.rate.bias.view(heads, 3)
    weight[:, 2], bias[:, 2], bias[:, :2] = classifier[:-1], classifier[-1], SHUT
    memory.start[:, 2] *= RATE_LOGIT * WRITE / RECALL  # which makes every write that much smaller


def _classifier(answers: Tensor, filler: Tensor) -> Tensor:
    """Return the affine map [hidden + 1] that gives answers 1, and filler -1 or less."""
    answers, filler = (F.pad(x, (0, 1), value=1.0) for x in (answers, filler))
    missed = filler
    for _ in range(NEWTON_STEPS):  # least squares, over the filler that is still too high
        root = inverse_root((answers.T @ answers + missed.T @ missed).double(), 1e-3)
        weights = (root @ root @ (answers.sum(0) - missed.sum(0)).double()).to(answers)
        missed = filler[filler @ weights > -1]
    return weights


def fit_hidden_units(memory: LayerMemory, keys: Tensor, queries: Tensor, tokens: Tensor) -> None:
    """Fit W_in and W_gate, so that among its neighbours' writes a query recalls its own token.

    Args:
        keys, queries: [N, H, D], in the order of the examples.
        tokens: [N], the answers' tokens.
    """
    start = memory.start[:, :2, 1:].detach().clone()  # unit 0 carries the constant
    is_used = start != 0
    sizes = start.square().sum((2, 3), keepdim=True) / is_used.sum((2, 3), keepdim=True)
    unit, change = is_used * sizes.sqrt(), torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.Adam([change], STEP_SIZE)
    steps = min(MOST_STEPS, len(keys) // TOKENS_PER_STEP)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    group = min(GROUP, len(keys))
    for _ in range(steps):
        chosen = torch.randint(len(keys) - group + 1, (GROUPS, 1)) + torch.arange(group)
        with torch.enable_grad():
            weights = start + unit * change
            products = _hidden(weights, queries[chosen]) @ _hidden(weights, keys[chosen]).mT
            _recall_loss(products, tokens[chosen]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        fitted = start + unit * change
        # A write keeps the size that `start_memory` gave it.
        before, after = (_hidden(each, keys).norm() for each in (start, fitted))
        fitted[:, 1] *= before / after
        memory.start[:, :2, 1:] = fitted


def _hidden(weights: Tensor, addresses: Tensor) -> Tensor:
    """[..., H, D] -> the hidden units of all heads, joined."""
    a, b = torch.einsum("...hd,hmed->m...he", addresses, weights)
    return (F.silu(a) * b).flatten(-2)


def _recall_loss(products: Tensor, tokens: Tensor) -> Tensor:
    """products [groups, queries, keys], tokens [groups, keys]. Equal tokens' writes add up."""
    products = products / products.diagonal(0, 1, 2).mean()
    same = tokens[:, :, None] == tokens[:, None]
    logits = SHARPNESS * products @ same.float() - same.sum(1, keepdim=True).log()
    missed = -logits.log_softmax(-1).where(same, -torch.inf).logsumexp(-1).mean()
    return missed + (products.diagonal(0, 1, 2) - 1).square().mean()
