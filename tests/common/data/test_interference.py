import numpy as np
import pytest

from common.base.loss import IGNORED
from common.data.interference import Interference
from common.errors import UserError


@pytest.mark.parametrize(("context", "questions"), [(40, 1), (128, 2)])
def test_every_question_is_about_one_earlier_fact_of_the_part_that_it_names(context, questions):
    source = Interference(context, 1, keys=64, values=9, questions=questions)
    for seed in range(20):
        (tokens, targets, _), origins = source.draw_with_origins(np.random.default_rng(seed))
        unasked, cells = {}, []
        for at in range(0, context, 2):
            part = 4 * at // context
            if targets[at] == IGNORED:
                assert tokens[at] not in tokens[:at]
                unasked[tokens[at]] = tokens[at + 1], part
            else:
                assert unasked.pop(tokens[at]) == (targets[at], origins[at])
                cells.append((origins[at], part))
        wanted = [(written, asked) for asked in range(4) for written in range(asked + 1)]
        assert sorted(cells) == sorted(wanted * questions)
        assert (targets != IGNORED).sum() == source.target_count(0, 0)


@pytest.mark.parametrize(
    ("context", "keys", "message"), [(32, 64, "at least 40"), (44, 64, "multiple"), (64, 9, "22")]
)
def test_refusals(context, keys, message):
    with pytest.raises(UserError, match=message):
        Interference(context, 1, keys, 9, 1)
