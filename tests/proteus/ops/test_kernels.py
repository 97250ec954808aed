"""Choosing kernels, and what can be checked of the GPU's without one. tests/gpu/ runs them."""

import sys
import types
import warnings
from importlib import import_module

import pytest
import torch

from common.errors import UserError
from proteus import ops
from proteus.contract import Case
from proteus.layers.attention import flash_attention
from proteus.ops import cpp, kernels
from proteus.ops.comba import Comba
from proteus.ops.titans.rule import Titans
from proteus.workloads import OPS, Workload
from tests.gpu.test_kernels import errors
from tests.helpers import ROOT


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(kernels, "_faults", {})
    cpp.library.cache_clear()


@pytest.mark.parametrize(
    ("name", "kernel"), [(n, "torch") for n in OPS] + [(n, "cpp") for n in OPS if n != "kda"]
)
def test_bfloat16_stays_near_float64_at_8192_tokens(name, kernel):
    size = {"length": 8192, "heads": 1, "dim": 64}
    assert max(errors(name, kernel, "cpu", torch.bfloat16, "torch", **size)) < 0.01


@pytest.mark.parametrize("name", ["titans", "comba"])
def test_threads_change_no_bit(name):
    size, found = {"length": 300, "heads": 3, "dim": 16, "batch": 2}, []
    for threads in (4, 1):
        torch.set_num_threads(threads)
        found.append(errors(name, "cpp", "cpu", torch.float32, "torch", **size))
    assert found[0] == found[1] and max(found[0]) < 1e-4


@pytest.mark.parametrize("name", ["comba", "gated_deltanet", "retnet"])
def test_a_relay_of_more_threads_than_heads_changes_no_bit(name):
    found = []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        found.append(Workload(length=700, heads=2, dim=16).results(name, "cpp"))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(("threads", "heads"), [(2, 1), (3, 1), (5, 2)])
def test_a_team_of_threads_on_each_of_titans_heads_equals_the_torch_form(threads, heads):
    expected = Workload(160, heads, 32, dtype=torch.float64).results("titans", "torch")
    torch.set_num_threads(threads)
    actual = Workload(160, heads, 32, dtype=torch.float64).results("titans", "cpp")
    torch.set_num_threads(1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def wrong_gradient(self, _, state, mask, v, **inputs):
    return self.chunked(state, mask, v=v.detach() + 0.9 * (v - v.detach()), **inputs)


@pytest.mark.parametrize("fault", ["no compiler", "wrong gradient"])
def test_auto_falls_back_with_one_warning_and_a_named_kernel_is_refused(
    fault, unchecked, monkeypatch
):
    if fault == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    else:
        monkeypatch.setattr(Comba, "cpp", wrong_gradient)
    case = Case.draw(Comba, 20)
    with (
        pytest.warns(UserWarning, match="takes the place of cpp") as caught,
        torch.inference_mode(),
    ):
        outputs = [case.run(kernel=kernel)[0] for kernel in ("auto", "auto", "torch")]
    assert len(caught) == 1 and torch.equal(outputs[0], outputs[2])
    with pytest.raises(UserError, match="kernel=cpp is not available"):
        case.run(kernel="cpp")


def test_auto_takes_the_fused_kernel_and_checks_it_inside_a_checkpoint(unchecked):
    case = Case.draw(Titans, 40)
    case.inputs["v"].requires_grad_()
    with warnings.catch_warnings(action="error"):
        output = torch.utils.checkpoint.checkpoint(
            lambda: case.run(kernel="auto")[0], use_reentrant=False
        )
        output.sum().backward()
    assert torch.equal(output, case.run(kernel="cpp")[0])
    assert not torch.equal(output, case.run(kernel="torch")[0])


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cached_kernel_that_is_cut_short_is_rebuilt(share, unchecked, tmp_path, monkeypatch):
    monkeypatch.setenv("PROTEUS_MONE_CACHE", str(tmp_path / "first"))
    case = Case.draw(Comba, 20)
    expected = case.run(kernel="cpp")[0]
    # The self-check ran the same binary. A copy is cut, as this process has the original mapped.
    (built,) = (tmp_path / "first/kernels").glob("*.so")
    (cut := tmp_path / "second/kernels" / built.name).parent.mkdir(parents=True)
    cut.write_bytes(built.read_bytes()[: int(share * built.stat().st_size)])
    monkeypatch.setenv("PROTEUS_MONE_CACHE", str(tmp_path / "second"))
    cpp.library.cache_clear()
    assert torch.equal(case.run(kernel="cpp")[0], expected)


def test_a_missing_fla_names_the_extra(unchecked, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(sys.modules, "fla.ops.comba", None)
    with pytest.raises(UserError, match=r"\[cuda\]"):
        Case.draw(Comba, 20).run(kernel="fla")


def test_a_state_of_another_shape_never_reaches_a_kernel():
    inputs = Case.draw(Comba, 20).inputs
    with pytest.raises(UserError, match="The state is"):
        ops.comba(**inputs, state=torch.zeros(1, 2, 11, 14))
    titans = Case.draw(Titans, 20)
    with pytest.raises(UserError, match="The state is"):
        titans.run(state=Case.draw(Titans, 16, batch=1).run()[1], kernel="cpp")


def test_our_call_of_flash_attn_is_causal_attention(monkeypatch):
    """Its real Python interface, over a plain definition in place of its CUDA extension."""
    if not (folder := ROOT / ".venv/flash-attn").is_dir():
        pytest.skip("`make test` fetches flash-attn's Python files")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "flash_attn_2_cuda", types.ModuleType("extension"))
    interface = import_module("flash_attn.flash_attn_interface")

    def definition(q, k, v, dropout, scale, causal, window_size_left, window_size_right, **_):
        assert (dropout, window_size_left, window_size_right) == (0, -1, -1)
        scores = scale * torch.einsum("bthk,bshk->bhts", q, k)
        scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
        return torch.einsum("bhts,bshk->bthk", scores.softmax(-1), v), None, None, None

    check = flash_attention.__wrapped__  # past the cache
    try:
        monkeypatch.setattr(interface, "_wrapped_flash_attn_forward", definition)
        assert check(torch.device("cpu"), torch.float32, 64) is interface.flash_attn_func
        monkeypatch.setattr(
            interface, "_wrapped_flash_attn_forward", lambda q, *_, **__: (q, 0, 0, 0)
        )
        with pytest.warns(UserWarning, match="SDPA takes the place"):
            assert check(torch.device("cpu"), torch.float32, 64) is None
    finally:
        for name in [name for name in sys.modules if name.startswith("flash_attn.")] + [
            "flash_attn"
        ]:
            del sys.modules[name]
