"""`schedule.axis` and `schedule.renormalize` in whole models."""

import pytest
import torch

from common.base.schedule import Schedule
from common.errors import UserError
from proteus import ProteusCache
from proteus.layers.mixer import Tokens
from proteus.layers.scheduling import build_schedule
from proteus.ops.layout import LAYOUTS
from tests.helpers import RECURRENT, micro_model, random_ids

FOUR_HEADS = ("model.num_heads=4", "model.head_dim=16")


@pytest.mark.parametrize("name", [*RECURRENT, "titans_mag"])
@torch.no_grad()
def test_each_layout_is_another_model_and_decodes_as_it_reads(name):
    """Blocks open at 11, 21 and 31. The second row begins with padding."""
    model, ids, seen = micro_model(name, *FOUR_HEADS), random_ids(2, 40), []
    real = torch.arange(40) >= torch.tensor([[0], [3]])
    for layout in LAYOUTS:
        settings = model.config.schedule | layout._asdict()
        model.model.schedule = build_schedule(settings, model.config, model.model.layers)
        cache = ProteusCache()
        cuts = ((0, 9), (9, 10), (10, 11), (11, 12), (12, 40))
        pieces = torch.cat([model(ids[:, a:b], real[:, :b], cache).logits for a, b in cuts], 1)
        for row, tokens, kept in zip(pieces, ids, real, strict=True):
            whole = model(tokens[kept][None]).logits[0]
            torch.testing.assert_close(row[kept], whole, rtol=0, atol=2e-4)
        assert not any(torch.allclose(whole, other, atol=1e-3) for other in seen), layout
        seen.append(whole)


@pytest.mark.parametrize("name", ["comba", "titans"])
def test_a_locked_head_adds_nothing_and_renormalizing_scales_the_open_ones(name):
    mixer = micro_model(name, *FOUR_HEADS).model.layers[0].mixer
    x, position = torch.randn(1, 10, 32), torch.arange(1, 11)[None]

    def heads(**keys):
        return mixer.read(x, Tokens(position, None, Schedule(horizon=42, **keys)), None)[0]

    first_alone = heads() * torch.tensor([1, 0, 0, 0])[:, None]
    torch.testing.assert_close(heads(blocks=4, axis="heads"), first_alone)
    torch.testing.assert_close(heads(blocks=4, axis="heads", renormalize=True), 2 * first_alone)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("comba schedule.axis=heads", "4 is more than the memory's 2 heads"),
        ("comba schedule.axis=rows", "schedule.axis=rows is not valid"),
        ("comba schedule.axis=values schedule=learned", "opens blocks of keys"),
        ("titans schedule.renormalize=true model.mixer=titans_v1", "takes neither"),
        ("hope schedule.axis=values", "need a recurrent memory"),
        ("titans model.value_expansion=2", "values are as wide as keys"),
        ("comba model.value_expansion=1.1", "a whole number of values"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(UserError, match=message):
        micro_model(*arguments.split())
