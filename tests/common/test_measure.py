import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common.base.measure import multiply_adds, peak_bytes
from common.cli.config import Composer
from common.train.sizing import shape_of
from mone.schema.training import TrainConfig
from mone.training.trainable import activation_bytes
from mone.verbs.train import Hooks


def test_meta_tensors_take_what_real_ones_do_also_when_a_call_repeats():
    def peak(device):
        x = torch.ones(6, 10, dtype=torch.int16, device=device)
        steps = (lambda: x * 2, lambda: x * 2.0, lambda: x.T.long(), lambda: x.add_(1)[:2] + 1)
        return peak_bytes(lambda: [step() for step in 3 * steps], x.device)

    assert peak("meta") == peak("cpu") == 3 * (120 + 240 + 480 + 40)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_view_takes_nothing_unless_it_has_to_copy(mode):
    with mode():
        x = torch.ones(6, 10)
        assert peak_bytes(lambda: x.reshape(-1), x.device) == 0
        assert peak_bytes(lambda: x.T.reshape(-1), x.device) == x.nbytes


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_activations_of_many_segments_follow_from_those_of_three(checkpointing):
    hooks = Hooks(Composer(TrainConfig).load(["recipe=tiny", "dry_run=true"]))
    shape = shape_of(hooks, hooks.load_tokenizer(), checkpointing)
    model, tokens = shape.model, torch.zeros(2, 8 * 32, dtype=torch.long, device="meta")

    def step():
        state = model.write(model.unwritten(2), tokens)
        model.hidden_states(tokens[:, :64], state).sum().backward()

    gradients = sum(tensor.nbytes for tensor in model.trained_tensors().values())
    whole = peak_bytes(step, tokens.device) - gradients
    assert activation_bytes(shape, 2, 8 * 32, mixed=False) == pytest.approx(whole, rel=0.01)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_multiply_adds_are_those_of_torchs_counter(mode):
    hooks = Hooks(Composer(TrainConfig).load(["recipe=tiny", "dry_run=true"]))
    model = shape_of(hooks, hooks.load_tokenizer()).model.requires_grad_(False)

    @mode()
    def write():
        model.write(model.unwritten(), torch.zeros(1, 64, dtype=torch.long, device="meta"))

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        write()
    assert 2 * multiply_adds(write) == counter.get_total_flops() > 0
