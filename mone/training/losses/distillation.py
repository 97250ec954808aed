"""`loss.distillation`: the KL divergence from the bare backbone with the context in its prompt.

    student    opening          question answer        and the memory of the context
    teacher    opening context  question answer

The teacher reads an example's questions one after another. The opening is the chat template up to
the user's text, or the tokenizer's start token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.data.batches import NO_TOKEN
from common.tasks.prompts import Prompts
from mone.model.network import MoNe
from mone.training.losses.forward import ForwardPass


def distillation_loss(model: MoNe, batch: ForwardPass, prompts: Prompts) -> Tensor:
    student = batch.asked.hidden[batch.is_target]
    teacher = _teacher(model, batch, prompts)
    ours, theirs = (model.backbone.lm_head(x).float().log_softmax(-1) for x in (student, teacher))
    return F.kl_div(ours, theirs, reduction="sum", log_target=True)


@torch.no_grad()
def _teacher(model: MoNe, batch: ForwardPass, prompts: Prompts) -> Tensor:
    """Return its last hidden states at the A targets, [A, hidden]."""
    tokens = batch.tokens
    start = len(prompts.start)
    opening = start if prompts.frame is None else len(prompts.frame[0])
    separator = tokens.new_tensor(prompts.tokenizer.encode_continuation("\n"))
    contexts = [torch.cat([row[row != NO_TOKEN][start:], separator]) for row in batch.context]
    joined = [
        torch.cat([row[:opening], context, row[opening:]])
        for row, context in zip(tokens, contexts, strict=True)
    ]
    hidden = model.backbone.model(pad_sequence(joined, True), use_cache=False).last_hidden_state
    rows, columns = batch.is_target.nonzero(as_tuple=True)
    shifts = tokens.new_tensor([len(context) for context in contexts])
    return hidden[rows, columns + shifts[rows]]
