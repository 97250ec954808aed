import numpy as np
import pytest
import torch

from common.base.loss import IGNORED
from common.data.batches import Batches
from common.data.recall import Recall
from common.errors import UserError

SOURCE = Recall(context=70, validation_samples=3, pairs=8, keys=64, values=64, gap=32)


def rows(batches):
    return sorted(row for batch in batches for row in batch.input_ids.tolist())


@pytest.mark.parametrize(("world_size", "limit", "accumulation"), [(1, 5, 3), (2, 2, 3), (4, 9, 1)])
def test_a_step_has_the_same_samples_however_it_is_divided(world_size, limit, accumulation):
    ranks = [
        Batches(
            SOURCE, seed=0, batch_size=12, micro_batch_limit=limit, rank=rank, world_size=world_size
        )
        for rank in range(world_size)
    ]
    batches = [batch for rank in ranks for batch in rank.training(range(5, 6))]
    assert ranks[0].accumulation == accumulation == len(batches) / world_size
    assert rows(batches) == sorted(SOURCE.train_sample(0, i)[0].tolist() for i in range(60, 72))
    counted = sum(int((batch.targets != IGNORED).sum()) for batch in batches)
    assert {batch.step_targets for batch in batches} == {counted}


def test_more_ranks_than_validation_samples_count_each_once():
    ranks = [
        list(
            Batches(
                SOURCE, seed=0, batch_size=4, micro_batch_limit=1, rank=rank, world_size=4
            ).validation()
        )
        for rank in range(4)
    ]
    assert [len(batches) for batches in ranks] == [1] * 4
    assert (torch.cat([batches[0].targets for batches in ranks]) != IGNORED).sum() == 3 * 8


def test_a_batch_that_does_not_split_is_refused():
    with pytest.raises(UserError, match="does not split over 4 devices"):
        Batches(SOURCE, seed=0, batch_size=6, micro_batch_limit=1, rank=0, world_size=4)


def test_recall_asks_each_key_once_after_the_gap():
    answers = set()
    for index in range(100):
        tokens, targets, _ = SOURCE.train_sample(0, index)
        stored, asked = dict(tokens[:16].reshape(8, 2)), np.flatnonzero(targets != IGNORED)
        assert sorted(tokens[asked]) == sorted(stored)
        assert [stored[key] for key in tokens[asked]] == targets[asked].tolist()
        assert not tokens[16 : asked[0]].any() and asked[0] >= 16 + 32
        assert (tokens != SOURCE.validation_sample(index).input_ids).any()
        answers |= set(targets[asked])
    assert len(answers) == 64
