"""`init.name=answers`: the default's induction head, with rates and addresses for the answers.

The first head keeps the constant that gives the entries their key, and the others store. The
read-out stays the backbone's own, and every weight goes on to train.
"""

import torch
from torch import Tensor

from mone.model.fast import FastMoNe
from mone.schema.model import Init
from mone.training.init.answers.codes import copied_code, unit_recover
from mone.training.init.answers.fitting import Trial, fit_to_answers
from mone.training.init.answers.located import Answer, Located
from mone.training.init.answers.roles import STORING, one_role, set_rates, share_ranks
from mone.training.init.entries import Constant, ReadOut, constant_read, start_entries
from mone.training.init.entry_keys import quiet_key
from mone.training.init.examples import Examples
from mone.training.init.induction import code_width, loudness_of, start_memory
from mone.training.init.layers import Layer, layers_on_text

# What was fitted should change slowly, so it is made large beside the steps of AdamW.
CODE_SIZE, STEADY = 0.3, 10.0  # of what the adapters project down to, and of W_in and W_gate
KEY_STEPS, VALUE_STEPS = 200, 25  # the sizes of the entries' upper factors, in those steps
HEADROOM = 1e6  # in the norms of W_out's rows, so that a long text does not fill them
FULL_READ = 6.0  # the size of a read that outweighs its constant, in units of its code's


def start_trainable(
    model: FastMoNe, examples: Examples, located: Located, init: Init, step: float, bar: bool
) -> None:
    unembedding = model.backbone.lm_head.weight
    for layer in layers_on_text(model, examples, bar):
        loudness = loudness_of(model, layer.number)
        with torch.autocast("cpu", enabled=False):
            _start_layer(layer, located.pop(layer.number), unembedding, init, step, loudness)


def _start_layer(
    layer: Layer,
    answers: list[Answer],
    unembedding: Tensor,
    init: Init,
    step: float,
    loudness: float,
) -> None:
    memory, frozen = layer.memory, layer.attention.frozen
    rank, roles = memory.settings.rank, one_role(memory.settings.heads)
    book = copied_code(frozen, unembedding, answers, code_width(memory, rank, STORING.start))
    (addressed,) = share_ranks(roles, answers, rank)
    pairs = addressed.written, addressed.asking
    recover = start_memory(layer, pairs, book.encode, init, CODE_SIZE, idle_heads=STORING.start)
    set_rates(memory, roles, answers, filler=torch.cat([each.filler() for each in answers]))
    memory.start[STORING, :2, 1:] *= STEADY
    memory.start[STORING, 2, 0] *= STEADY**4  # the constant grows as a read does
    memory.start[STORING, 2, 1:] *= HEADROOM
    trial = Trial(layer, book, unit_recover(memory, recover))
    before = trial.write_size(addressed)
    fit_to_answers(trial, answers, [addressed])
    memory.start[STORING, 1, 1:] *= before / trial.write_size(addressed)
    quiet = Constant(constant_read(memory, heads=STORING.start), quiet_key(layer))
    recover = recover * FULL_READ / init.gate
    read_out = ReadOut(recover, book.decode, loudness, KEY_STEPS * step, VALUE_STEPS * step)
    start_entries(memory, frozen, [quiet], read_out)
