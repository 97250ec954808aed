from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common.base.loss import IGNORED
from common.data.mqar import Mqar
from common.errors import UserError
from common.eval.mqar import mqar
from common.tasks.task import Request

KEYS = {"validation_samples": 1, "keys": 70, "values": 9, "loads": [4, 24], "questions": 8}


def test_each_question_asks_for_one_fact_of_the_quarter_that_it_names():
    source, loads, places = Mqar(context=64, **KEYS), set(), set()
    for seed in range(40):
        (tokens, targets, _), origins = source.draw_with_origins(np.random.default_rng(seed))
        facts = {tokens[at]: (tokens[at + 1], at // 12) for at in range(0, 48, 2) if tokens[at]}
        assert len(facts) == np.count_nonzero(tokens[:48]) / 2
        loads.add(load := len(facts))
        places |= {*np.flatnonzero(tokens[:48])} if load == 4 else set()
        asked = np.flatnonzero(targets != IGNORED)
        assert all(at >= 48 and facts.pop(tokens[at]) == (targets[at], origins[at]) for at in asked)
        assert np.bincount(origins[asked]).tolist() == [min(load, 8) // 4] * 4
    assert loads == {4, 24} and len(places) > 40


def test_the_evaluation_tells_which_quarter_a_model_forgets():
    def guesses(rows):
        """Know the facts of the second half alone."""
        end = rows.shape[1] - 16
        facts = [dict(row[end // 2 : end].view(-1, 2).tolist()) for row in rows]
        pairs = zip(facts, rows.tolist(), strict=True)
        return torch.tensor([[known.get(token, 0) for token in row] for known, row in pairs])

    keys = {"_target_": "mqar", "context": 64, **KEYS}
    model = SimpleNamespace(trained_on=keys, settings={}, method="icl", guesses=guesses)
    cells = mqar(model, Request())
    named = [(cell.outputs[0].length, int(cell.task.removeprefix("pairs_"))) for cell in cells]
    assert named == [(64, 4), (64, 24), (256, 4), (256, 24), (256, 68)]  # there are only 70 keys
    for cell in cells:
        assert [list(row["scores"].values()) for (row,) in cell.score([0])] == [[0.5, 0, 0, 1, 1]]
    with pytest.raises(UserError, match="at least 64"):
        mqar(model, Request(lengths=[32]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"context": 68}, "multiple of 8"), ({"loads": [6]}, "quarters"), ({"keys": 23}, "24")],
)
def test_refusals(keys, message):
    with pytest.raises(UserError, match=message):
        Mqar(**{"context": 64} | KEYS | keys)
