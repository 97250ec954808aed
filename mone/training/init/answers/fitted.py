"""`init.name=fitted`: a finished memory, of which training refines the entries alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from mone.model.fast import FastMoNe
from mone.model.memory import LayerMemory
from mone.schema.model import Init
from mone.training.init.answers.addresses import start_addresses
from mone.training.init.answers.asked import Questions, read_questions
from mone.training.init.answers.codes import unembedding_code, unit_recover
from mone.training.init.answers.fitting import Trial, fit_to_answers
from mone.training.init.answers.located import Answer, Located
from mone.training.init.answers.read_out import fit_read_out
from mone.training.init.answers.roles import STORING, roles_for, set_gates, set_rates, share_ranks
from mone.training.init.answers.switch import add_switch
from mone.training.init.entries import ReadOut, start_entries
from mone.training.init.examples import Examples
from mone.training.init.induction import code_width, start_values
from mone.training.init.layers import Layer, layers_on_text

FIRST_SIZE = 0.5  # of what an entry adds to the residual stream, relative to that stream
KEY_STEPS, VALUE_STEPS = 1000, 100  # the sizes of the entries' upper factors, in training's steps
QUESTIONS = 512  # on which the switch is fitted
SPARE_RANKS = 2  # for the switch's two constants
# Of the read of one write. It is well above the norm's epsilon, in which filler's writes vanish.
ONE_READ = 0.03


def start_fitted(
    model: FastMoNe, examples: Examples, located: Located, init: Init, step: float, bar: bool
) -> None:
    asked = read_questions(model, examples, min(init.samples, QUESTIONS))
    kinds = kinds_by_layer(model.layers, located[model.layers[0]])
    unembedding = model.backbone.lm_head.weight
    for layer in layers_on_text(model, examples, bar):
        index = layer.number
        with torch.autocast("cpu", enabled=False):
            fit_layer(layer, located[index], asked[index], kinds[index], unembedding, step)
    fit_read_out(model, located, bar)


def kinds_by_layer(layers: list[int], answers: list[Answer]) -> dict[int, set[bool]]:
    """Return, for each of one or two layers, whether its answers recur.

    Two kinds crowd one memory. Two layers for one kind would not help, as the first one's entries
    would disturb the second one's queries.
    """
    kinds = {each.recurs for each in answers}
    if len(layers) == 1:
        return {layers[0]: kinds}
    if len(kinds) == 1:
        raise UserError(
            "With init.name=fitted, a second layer is for answers that recur in their context, "
            "beside others that occur once. These examples have one kind.",
            f"Set memory.layers=[{layers[0]}].",
        )
    return {layers[0]: {False}, layers[1]: {True}}


def fit_layer(
    layer: Layer,
    everything: list[Answer],
    questions: Questions,
    kinds: set[bool],
    unembedding: Tensor,
    step: float,
) -> None:
    memory, frozen = layer.memory, layer.attention.frozen
    memory.start.zero_()
    answers = [each for each in everything if each.recurs in kinds]
    filler = torch.cat([each.filler() for each in everything])
    is_ours = torch.tensor([recurs in kinds for recurs in questions.recurs])[:, None]
    constants = add_switch(layer, filler, questions, is_loud=questions.is_target & is_ours)
    rank = memory.settings.rank - SPARE_RANKS
    book = unembedding_code(frozen, unembedding, answers, code_width(memory, rank, STORING.start))
    recover = start_values(memory, frozen, layer.seen, book.encode, idle_heads=STORING.start)
    recover = unit_recover(memory, recover)
    roles = roles_for(answers, memory.settings.heads)
    addressed = share_ranks(roles, answers, rank)
    unasked = questions.x[questions.is_real & ~(questions.is_located & is_ours)]
    set_rates(memory, roles, answers, filler)
    set_gates(memory, roles, answers, unasked=torch.cat([filler, unasked.to(filler)]))
    for each in addressed:
        start_addresses(memory, frozen, layer.seen, each)
    trial = Trial(layer, book, recover)
    fit_to_answers(trial, answers, addressed)
    for each in addressed:
        sizes = F.pad(trial.read_sizes(each), (STORING.start, 0))[each.heads]
        memory.start[each.heads, 1] *= (ONE_READ / sizes).sqrt()[:, None, None]
    decode = book.decode * FIRST_SIZE * questions.stream_size
    read_out = ReadOut(recover, decode, 1.0, KEY_STEPS * step, VALUE_STEPS * step)
    start_entries(memory, frozen, constants, read_out)


def freeze(memory: LayerMemory) -> None:
    """What is fitted is so finely scaled that one step of AdamW would undo it."""
    for path, weight in list(memory.named_parameters()):
        if not path.startswith("entries."):
            # A buffer, since checkpoints leave frozen parameters out.
            owner, _, name = path.rpartition(".")
            delattr(memory.get_submodule(owner), name)
            memory.get_submodule(owner).register_buffer(name, weight.detach())
