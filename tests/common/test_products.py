from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from common.base import products
from common.base.products import fast_products, fast_training

CPU = torch.device("cpu")
ONEDNN = torch.backends.mkldnn.matmul


@pytest.fixture
def as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "_gains_and_stays_exact", lambda: True)


@pytest.mark.parametrize("length", [136, 600])
def test_products_attention_and_gradients_keep_float32s_precision(length):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(s, generator=generator) for s in ((2, length, 576), (192, 576)))

    def results(context, dtype=torch.float32):
        leaves = [each.to(dtype).requires_grad_() for each in (x, weight / 24)]
        with context:
            q = F.linear(*leaves).unflatten(-1, (3, 64)).transpose(1, 2)
            y = F.scaled_dot_product_attention(q, q, q, is_causal=True)
            return [y, *torch.autograd.grad(y.square().sum(), leaves)]

    exact = results(nullcontext(), torch.float64)
    ours, rounded = results(fast_training(CPU, 2, length, 576)), results(torch.autocast("cpu"))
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
    def switches():
        return ONEDNN.fp32_precision, torch.backends.cuda.flash_sdp_enabled()

    with fast_products(CPU, 1, 576), fast_products(torch.device("meta"), 4096, 576):
        assert switches() == ("none", True)
    with pytest.raises(KeyError), fast_training(CPU, 8, 256, 128):
        with fast_products(CPU, 512, 576):
            pass
        assert switches() == ("bf16", False)
        raise KeyError
    with fast_training(CPU, 1, 8192, 128):
        assert switches() == ("bf16", True)
    assert switches() == ("none", True) and torch.get_float32_matmul_precision() == "highest"


def test_a_callers_own_choice_is_kept(as_on_amd):
    ONEDNN.fp32_precision = "ieee"
    try:
        with fast_products(CPU, 512, 576):
            assert ONEDNN.fp32_precision == "ieee"
        assert ONEDNN.fp32_precision == "ieee"
    finally:
        ONEDNN.fp32_precision = "none"
