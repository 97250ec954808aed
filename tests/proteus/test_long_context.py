"""Every model at the paper's context and head width, with two layers."""

import math
from pydoc_data.topics import topics

import pytest
import torch

from common.data.tokenizer import Tokenizer
from proteus.train import build_model
from tests.helpers import RECURRENT, train_config

# Python's language reference: real prose that needs no download.
PROSE = torch.tensor([list(" ".join(" ".join(topics.values()).split()).encode()[:32768])])


def first_gradient_norm(tokens, *overrides):
    torch.manual_seed(0)
    config = train_config("recipe=long-context", f"data.context={tokens.shape[1]}", *overrides)
    model = build_model(config, Tokenizer("bytes"))
    model(tokens, labels=tokens).loss.backward()
    return float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))


@pytest.mark.parametrize(
    ("name", "blocks"),
    [(name, blocks) for blocks in (1, 16) for name in RECURRENT if name != "kda"]
    + [
        pytest.param(*slower, marks=pytest.mark.slow)
        for slower in (("transformer", 1), ("hope", 16), ("titans_mag", 16), ("kda", 16))
    ],
)
def test_the_first_gradient_does_not_grow_with_the_context(name, blocks):
    chosen = (f"model={name}", f"schedule.blocks={blocks}")
    short, *longer = (first_gradient_norm(PROSE[:, :n], *chosen) for n in (1024, 8192, 32768))
    assert all(norm <= 3 * short for norm in longer), (short, longer)
    assert math.isfinite(first_gradient_norm(torch.full((1, 8192), 32), *chosen))


def test_titans_v1_fails_this():
    chosen = ("model.mixer=titans_v1", "schedule.blocks=1")
    short, long = (first_gradient_norm(PROSE[:, :n], *chosen) for n in (1024, 8192))
    assert not long <= 3 * short
