from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

from common.base import products
from common.base.products import fast_attention, fast_products
from mone.model.attached import Attached
from tests.common.train.test_loop import at_step, terminate
from tests.helpers import python, random_ids, weights

CPU = torch.device("cpu")
ONEDNN, CUDA = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
on_amd = pytest.mark.skipif(not products._gains_and_stays_exact(), reason="no AMD with AVX-512")
MANY_SHAPES = """
import psutil, torch
from common.base.products import fast_products
weight, before = torch.ones(256, 256), psutil.Process().memory_info().rss
with fast_products(weight.device, 1024, 256):
    for rows in range(1500, 300, -1):
        torch.ones(rows, 256) @ weight
print(psutil.Process().memory_info().rss - before)
"""


@pytest.fixture
def as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "_gains_and_stays_exact", lambda: True)
    yield
    torch.set_float32_matmul_precision("highest")
    ONEDNN.fp32_precision = CUDA.fp32_precision = "none"


def switches():
    return torch.get_float32_matmul_precision(), torch.backends.cuda.flash_sdp_enabled()


@on_amd
@pytest.mark.parametrize("length", [136, 600])
def test_products_attention_and_gradients_keep_float32s_precision(length):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(s, generator=generator) for s in ((2, length, 576), (192, 576)))

    def results(context, dtype=torch.float32):
        leaves = [each.to(dtype).requires_grad_() for each in (x, weight / 24)]
        with context, fast_attention(x[..., 0]):
            q = F.linear(*leaves).unflatten(-1, (3, 64)).transpose(1, 2)
            y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
            return [y, *torch.autograd.grad(y.square().sum(), leaves)]

    exact = results(nullcontext(), torch.float64)
    ours, rounded = results(fast_products(CPU, 2 * length, 576)), results(torch.autocast("cpu"))
    for wanted, one, control in zip(exact, ours, rounded, strict=True):
        assert (one - wanted).norm() < 1e-5 * wanted.norm() < (control - wanted).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_that_would_round_is_left_to_mkl(dtype, monkeypatch):
    amd = {"cpu_name": "AMD EPYC", "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: amd)
    monkeypatch.setattr(products, "_through_onednn", nullcontext)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda x, y: x.to(dtype).float().mm(y))
    assert products._gains_and_stays_exact.__wrapped__() == (dtype == torch.float32)


def test_the_switches_last_only_for_large_work_and_survive_an_error(as_on_amd):
    short, long = random_ids(2, 256), random_ids(2, 257)
    with fast_products(CPU, 1, 576), fast_products(torch.device("meta"), 4096, 576):
        assert switches() == ("highest", True)
    with pytest.raises(KeyError), fast_products(CPU, 512, 576), fast_attention(short):
        with fast_products(CPU, 512, 576):
            pass
        assert switches() == ("medium", False)
        raise KeyError
    with fast_products(CPU, 512, 576), fast_attention(short, long):
        assert switches() == ("medium", True)
    assert switches() == ("highest", True) and not CUDA.allow_tf32
    assert ONEDNN.fp32_precision == CUDA.fp32_precision == "none"


@pytest.mark.parametrize("choice", ["highest", "high"])
def test_a_callers_own_choice_is_kept(choice, as_on_amd):
    with fast_products(CPU, 512, 576):
        torch.set_float32_matmul_precision(choice)
    with fast_products(CPU, 512, 576):
        assert torch.get_float32_matmul_precision() == choice


@on_amd
def test_a_thousand_shapes_do_not_fill_the_memory():
    assert int(python("-c", MANY_SHAPES).stdout) < 400e6  # 800 MB without `KEPT_SHAPES`


def test_the_frozen_head_gets_a_batchs_last_tokens_in_one_piece(reader):
    model, tokens, seen = Attached(reader.model), random_ids(3, 9), []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, x: seen.append(x[0].is_contiguous())):
        last = model(tokens, logits_to_keep=2).logits
    assert seen == [True]
    torch.testing.assert_close(last, model(tokens).logits[:, -2:])


def test_a_run_uses_them_and_resumes_exactly_with_recomputation(
    micro, tmp_path, proteus_command, monkeypatch, as_on_amd
):
    monkeypatch.setattr(products, "LEAST_MULTIPLY_ADDS", 0)
    run = (*micro, "model=transformer", "activation_checkpointing=true", "trainer.max_steps=4")
    seen = set()
    with register_optimizer_step_pre_hook(lambda *_: seen.add(ONEDNN.fp32_precision) or None):
        proteus_command(*run, f"out={tmp_path / 'whole'}")
    assert seen == {"bf16"}
    at_step(monkeypatch, 2, terminate)
    proteus_command(*run, f"out={tmp_path / 'cut'}", status=143)
    proteus_command(*run, f"out={tmp_path / 'cut'}")
    ours, expected = weights(tmp_path / "cut"), weights(tmp_path / "whole")
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
