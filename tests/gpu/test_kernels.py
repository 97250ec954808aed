from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from proteus import contract
from proteus.ops.kernels import FUSED
from proteus.ops.titans.rule import Titans
from proteus.workloads import OPS, Workload


class AsDeclared(TorchDispatchMode):
    """Holds our custom ops to what the compiler assumes: their fake results, and no mutation."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "proteus":
            return func(*args, **kwargs or {})
        before = tree_map_only(torch.Tensor, torch.clone, args)
        real, fake = func(*args), func(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args))
        layouts = [[(x.shape, x.dtype, x.is_contiguous()) for x in xs] for xs in (real, fake)]
        assert layouts[0] == layouts[1]
        for now, then in zip(args, before, strict=True):
            assert not isinstance(now, torch.Tensor) or torch.equal(now, then)
        self.calls += 1
        return real


def errors(name, kernel, device, dtype, against, **size):
    """Return the relative error of the output and of each gradient, against float64."""
    ours, exact = (Workload(**size, device=device, dtype=d) for d in (dtype, torch.float64))
    with AsDeclared() if kernel in FUSED else nullcontext() as declared:
        actual = ours.results(name, kernel)
    assert declared is None or declared.calls >= 2
    pairs = zip(actual, exact.results(name, against, ours), strict=True)
    return [float((a.double() - b).norm() / b.norm()) for a, b in pairs]


def fused(name, device):
    if name == "titans":
        return "triton"
    pytest.importorskip("fla")
    return "fla"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n == "kda" else n for n in OPS]
)
def test_float32_matches_the_definition(name, device, monkeypatch):
    """Blocks open inside chunks, the length is no multiple of one, and Titans has two spans."""
    monkeypatch.setattr(import_module("proteus.ops.titans.triton"), "SPAN", 3)
    size = {"length": 83, "heads": 2, "dim": 32, "batch": 1 + (device == "cuda")}
    kernel = fused(name, device)
    limit = 1e-2 if (device, kernel) == ("cuda", "fla") else 1e-4  # fla takes TF32
    assert max(errors(name, kernel, device, torch.float32, "reference", **size)) < limit


@pytest.mark.parametrize(
    "name",
    ["comba", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gated_deltanet", "retnet"))],
)
def test_values_reach_fla_in_16_bits_with_no_cast(name, device, monkeypatch):
    """In float16, since the interpreter has no bfloat16."""
    widened, to = [], torch.Tensor.to

    def noting(x, *arguments, **options):
        result = to(x, *arguments, **options)
        if (
            x.ndim == 4
            and x.shape[1] == 20
            and (x.dtype, result.dtype) == (torch.half, torch.float)
        ):
            widened.append(x.shape)
        return result

    monkeypatch.setattr(torch.Tensor, "to", noting)
    size = {"length": 20, "heads": 2, "dim": 32}
    assert max(errors(name, fused(name, device), device, torch.half, "reference", **size)) < 0.01
    assert widened == []


@pytest.mark.parametrize(
    "check",
    [
        check if index in (2, 4, 5) else pytest.param(check, marks=pytest.mark.slow)
        for index, check in enumerate(contract.CHECKS)
    ],
)
def test_the_triton_kernel_keeps_the_contract(check, device):
    if device == "cuda":
        pytest.skip("the contract's cases are on the CPU, for the interpreter")
    check(Titans, "triton")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["titans", "comba", "kda"])
def test_a_block_is_one_graph_on_the_gpus_kernels(name, device):
    pytest.importorskip("hydra")
    from tests.helpers import micro_model, random_ids

    torch.compiler.reset()
    tokens, found = random_ids(1, 32).to(device), []
    for kernel in ("torch", fused(name, device)):
        model = micro_model(name, f"kernel={kernel}", "model.num_hidden_layers=1").to(device)
        if kernel != "torch":
            model.repeated_blocks()[0].compile(backend="aot_eager", fullgraph=True)
        loss = model.train().score(tokens, tokens).loss
        found.append(
            torch.cat([x.flatten() for x in torch.autograd.grad(loss, model.parameters())])
        )
    assert (found[0] - found[1]).norm() < 0.01 * found[0].norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_bfloat16_at_the_papers_shape(name, device):
    size = {"length": 8192, "heads": 24, "dim": 64}
    assert max(errors(name, fused(name, device), device, torch.bfloat16, "torch", **size)) < 0.03
