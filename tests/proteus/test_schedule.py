import math
from fractions import Fraction

import pytest
import torch

from common.errors import UserError
from proteus import Schedule, block_mask


def open_blocks(schedule, length):
    return schedule.mask(torch.arange(1, length + 1), schedule.blocks).sum(1).tolist()


def test_the_papers_schedule():
    width = block_mask(length=9000, dim=128, blocks=16, horizon=8192).sum(1)
    blocks = {1: 1, 512: 1, 513: 2, 1024: 2, 3585: 8, 4096: 8, 7680: 15, 7681: 16, 9000: 16}
    assert {position: width[position - 1] // 8 for position in blocks} == blocks


@pytest.mark.parametrize(("dim", "blocks", "horizon"), [(10, 3, 10), (7, 7, 3), (5, 1, 9)])
def test_uniform_with_remainders(dim, blocks, horizon):
    for t, row in enumerate(block_mask(20, dim, blocks, horizon).tolist(), 1):
        count = min(blocks, 1 + (t - 1) // max(1, horizon // blocks))
        width = dim if count == blocks else count * (dim // blocks)
        assert row == [True] * width + [False] * (dim - width)


@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_power_is_exact_at_its_boundaries(exponent):
    expected = [min(10, math.ceil(10 * Fraction(t, 100) ** exponent)) for t in range(1, 121)]
    assert open_blocks(Schedule("power", 10, 100, exponent=exponent), 120) == expected


def test_constant_never_opens_more():
    assert set(open_blocks(Schedule("constant", 16, 32, fraction=0.25), 500)) == {4}


def test_a_head_start_with_twice_the_width_begins_at_the_base_capacity():
    width = Schedule("uniform", 16, 90, start=0.5).mask(torch.arange(1, 91), 2 * 64).sum(1)
    assert width.tolist() == [64 + 8 * (t // 10) for t in range(90)]


def closing(position, blocks, horizon):
    return blocks if position == 1 else 1


def halfway(position, blocks, horizon, share):
    return blocks if position > share * horizon else 1


def test_a_users_own_function():
    assert open_blocks(Schedule(f"{__name__}.halfway", 4, 4, share=0.5), 5) == [1, 1, 4, 4, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": 9}, "more than the memory's 8 coordinates"),
        ({"blocks": 0}, "schedule.blocks=0"),
        ({"blocks": 2.5}, "whole number"),
        ({"start": 2}, "schedule.start"),
        ({"name": "power", "exponent": -1}, "schedule.exponent"),
        ({"name": "constant"}, "fraction"),
        ({"name": "cubic"}, "no schedule named cubic"),
        ({"name": "shutil.which", "cmd": "ls"}, "not a schedule"),
        ({"name": f"{__name__}.closing", "blocks": 2, "horizon": 4}, "closes a block"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(UserError, match=message):
        Schedule(**settings).openings(8)
