"""The steps of `init.name=answers`, and which layer gets which answers."""

import torch
import torch.nn.functional as F

from common.errors import UserError
from mone.model.fast import FastMoNe
from mone.schema.model import Init
from mone.training.init.answers.addresses import start_addresses
from mone.training.init.answers.asked import Questions, read_questions
from mone.training.init.answers.codes import token_code
from mone.training.init.answers.fitting import fit_to_answers
from mone.training.init.answers.located import Answer, locate_answers
from mone.training.init.answers.roles import STORING, classify_tokens, roles_for, share_ranks
from mone.training.init.answers.switch import add_switch
from mone.training.init.entries import ReadOut, start_entries
from mone.training.init.examples import Examples
from mone.training.init.induction import start_layer, start_values
from mone.training.init.layers import Layer, layers_on_text

QUESTIONS = 512
FIRST_SIZE = 0.5  # of what an entry adds to the residual stream, relative to that stream
# The sizes of the entries' upper factors, in steps of the optimizer.
KEY_STEPS, VALUE_STEPS = 200, 2
SMALLEST_STEP = 5e-5
SPARE_RANKS = 2  # for the switch's two constants


@torch.no_grad()
def start_from_answers(
    model: FastMoNe, examples: Examples, init: Init, lr: float, bar: bool
) -> None:
    """Fit the memories of `model`, on the CPU.

    Args:
        lr: the learning rate at which the entries will train.
        bar: show the progress.
    """
    fitted = init.fitted(model.layers)
    located = locate_answers(model, fitted, examples, init.samples, bar)
    asked = read_questions(model, fitted, examples, min(init.samples, QUESTIONS))
    kinds = _kinds_by_layer(fitted, {each.recurs for each in located[fitted[0]]})
    step = max(lr, SMALLEST_STEP)
    for layer in layers_on_text(model, examples, bar):
        with torch.autocast("cpu", enabled=False):
            if (index := layer.number) in fitted:
                _fit(model, layer, located.pop(index), asked.pop(index), kinds[index], init, step)
            else:
                start_layer(model, layer, init)


def _kinds_by_layer(layers: list[int], kinds: set[bool]) -> dict[int, set[bool]]:
    """Return, for each layer, whether its answers recur.

    Two kinds crowd one memory. Two layers for one kind would not help, as the first one's entries
    would disturb the second one's queries.
    """
    if len(layers) == 1:
        return {layers[0]: kinds}
    if len(kinds) == 1:
        raise UserError(
            "init.layers=2 needs answers that occur once in their context, and others that recur.",
            "These examples have one kind, so set init.layers=1.",
        )
    return {layers[0]: {False}, layers[1]: {True}}


def _fit(
    model: FastMoNe,
    layer: Layer,
    everything: list[Answer],
    questions: Questions,
    kinds: set[bool],
    init: Init,
    step: float,
) -> None:
    memory, frozen = layer.memory, layer.attention.frozen
    heads, _, dim, _ = memory.start.shape
    memory.start.zero_()
    answers = [each for each in everything if each.recurs in kinds]
    filler = torch.cat([each.filler() for each in everything]).float()
    is_ours = torch.tensor([recurs in kinds for recurs in questions.recurs])[:, None]
    constants = add_switch(layer, filler, questions, is_loud=questions.is_target & is_ours)
    rank = memory.settings.rank - SPARE_RANKS
    storing = heads - STORING.start
    width = min(rank, storing * ((dim - 1) // 2))
    book = token_code(frozen, model.backbone.lm_head.weight, answers, width)
    recover = F.normalize(start_values(memory, frozen, layer.seen, book.encode, STORING.start))
    # The read of a lone write then has a code of length 1.
    recover = recover / init.gate / (storing * dim / 2) ** 0.5
    roles = roles_for(answers, heads)
    addressed = share_ranks(roles, answers, rank)
    unasked = questions.x[questions.is_real & ~(questions.is_located & is_ours)]
    classify_tokens(memory, roles, answers, filler, unasked)
    for each in addressed:
        start_addresses(memory, frozen, layer.seen, each)
    fit_to_answers(layer, answers, addressed, book, recover)
    read_out = ReadOut(
        recover=recover,
        decode=book.decode * FIRST_SIZE * questions.stream_size,
        loudness=1.0,
        key_up=KEY_STEPS * step,
        value_up=VALUE_STEPS * step,
    )
    start_entries(memory, frozen, constants, read_out)
