import pytest
import torch

import proteus
from common.data.tokenizer import Tokenizer
from common.runs.results import Results
from proteus.train import build_model
from tests.helpers import RECURRENT, micro_model, random_ids, train_config


def fresh(name, *overrides):
    torch.manual_seed(0)
    config = train_config("size=micro", f"model={name}", "schedule.blocks=4", *overrides)
    return build_model(config, Tokenizer("bytes"))


@pytest.mark.parametrize(
    ("name", "keys"),
    [(name, ()) for name in RECURRENT] + [("comba", ("schedule.start=0.75",))],
)
def test_it_starts_as_uniform_and_a_steep_ramp_is_the_hard_schedule(name, keys):
    ids = random_ids(2, 70)
    expected = fresh(name, *keys)(ids).logits
    learned = fresh(name, "schedule=learned", *keys)
    assert torch.equal(learned.eval()(ids).logits, expected)
    assert not torch.allclose(learned.train()(ids).logits, expected, atol=1e-3)
    steep = fresh(name, "schedule=learned", "schedule.ramp=0.01", *keys).train()
    torch.testing.assert_close(steep(ids).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["titans", "comba"])
def test_the_gradient_of_the_openings_is_that_of_moving_them(name):
    model, ids = micro_model(name, "schedule=learned").double().train(), random_ids(2, 50)
    gaps, direction = model.model.layers[0].mixer.openings.gaps, torch.tensor([1.0, -2, 0, 1])

    def loss(shift):
        with torch.no_grad():
            gaps.add_(shift * direction)
        return model(ids).logits.sin().sum()

    (gradient,) = torch.autograd.grad(loss(0), gaps)
    slope = (loss(1e-6) - loss(-2e-6)).item() / 2e-6
    assert abs(slope) > 0.01 and (gradient * direction).sum() == pytest.approx(slope, rel=1e-3)


def test_a_trained_schedule_is_saved_decoded_stretched_and_shown(micro, tmp_path, proteus_command):
    proteus_command(*micro, "schedule=learned", "schedule.blocks=4", f"out={tmp_path}")
    (model, _), ids = proteus.load(tmp_path), random_ids(1, 70)
    first, second = (layer.mixer.openings.gaps for layer in model.model.layers)
    assert first.abs().max() > 0.1 and not torch.allclose(first, second, atol=0.01)
    cache = proteus.ProteusCache()
    pieces = [model(piece, cache=cache).logits for piece in ids.split([9, 1, 1, 59], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids).logits, rtol=0, atol=1e-4)

    asked = ("eval", f"run={tmp_path}", "eval=openings", f"eval.lengths={[*range(1, 129)]}")
    proteus_command(*asked)
    proteus_command(*asked, "schedule.horizon=128")
    for method, horizon in (("icl", 64), ("horizon@128", 128)):
        ends = horizon * torch.stack([first, second]).softmax(1).cumsum(1)[:, :-1]
        expected = [(1 + (ends < t - 0.5).sum().item() / 2) / 4 for t in range(1, 129)]
        rows = [row for row in Results(tmp_path).rows() if row["method"] == method]
        assert [row["value"] for row in rows] == expected


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model=hope", "needs a recurrent memory"),
        ("schedule.ramp=0", "schedule.ramp=0"),
        ("kernel=triton", "not available"),
    ],
)
def test_refusals(key, message, micro, tmp_path, proteus_command):
    result = proteus_command(*micro, "schedule=learned", key, f"out={tmp_path}", status=2)
    assert message in result.err and not any(tmp_path.iterdir())
