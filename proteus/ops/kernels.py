"""Kernel dispatch: choose a rule's fused kernel, and self-check it on first use."""

import copy
import operator
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from common.errors import UserError, first_line
from proteus.ops.cpp import REALS
from proteus.ops.cpp.step import Unfit, is_unobserved
from proteus.ops.draw import Draw
from proteus.ops.state import map_state, state_tensors

if TYPE_CHECKING:
    from proteus.ops.rule import Rule

Example = tuple[dict[str, Tensor], dict[str, Tensor]]

FUSED = {"fla": "cuda", "triton": "cuda", "cpp": "cpu"}  # the device type of each
KERNELS = ("auto", "torch", "reference", *FUSED)
CHECKED_TOKENS, CHECKED_STEPS = 80, 20
WIDEST_HEAD = 4096  # the C++ kernels keep rows of a head on a thread's stack


class _Call(NamedTuple):
    """What a kernel is compiled for. The self-check uses the same, to test the same binary."""

    device: torch.device
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    width: int


_faults: dict[tuple[type, str, tuple[int, ...], _Call], str | None] = {}
_sound_steps: dict[tuple[type, torch.dtype], bool] = {}


def require_kernel(kernel: str) -> None:
    if kernel not in KERNELS:
        raise UserError(f"kernel={kernel} is not available.", f"Choose from {', '.join(KERNELS)}.")


def choose(rule: "Rule", kernel: str, inputs: dict[str, Tensor], dtype: torch.dtype) -> str:
    """Return what to run for values of `dtype`: `kernel` itself, or the best one for `auto`."""
    if kernel in ("torch", "reference"):
        return kernel
    v = inputs["v"]
    widths = (inputs.get("k", v).shape[-1], v.shape[-1], rule.width(inputs))
    call: Any = (v.device, dtype, *(operator.index(width) for width in widths))
    if torch.compiler.is_dynamo_compiling():
        return _choose_for_graph(type(rule), kernel, call, rule.settings())
    return _choose(rule, kernel, _Call(*call))


def self_checks(work: Callable[[], object]) -> dict[str, str | None]:
    """Run `work` with fresh self-checks. Return each fused kernel that it wanted, and its fault."""
    _faults.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The slower kernel=torch")
        work()
    return {
        f"{rule.__name__}'s {name} kernel": fault for (rule, name, *_), fault in _faults.items()
    }


def wants_fused_step(rule: "Rule", kernel: str) -> bool:
    return rule.has_cpp_step and kernel in ("auto", "cpp") and is_unobserved()


def has_fused_step(rule: "Rule", kernel: str, inputs: dict[str, Tensor]) -> bool:
    """Whether to offer `rule.cpp_step` these inputs, which need not have been checked."""
    if not wants_fused_step(rule, kernel):
        return False
    for x in inputs.values():
        if type(x) is not Tensor:
            return False
    v = inputs.get("v")
    if v is None or not v.is_cpu or v.dtype not in REALS:
        return False
    if v.ndim != 4 or v.is_nested or v.shape[1] != 1:
        return False
    key = type(rule), v.dtype
    if key not in _sound_steps:
        _sound_steps[key] = _step_agrees(rule, v.dtype)
    return _sound_steps[key]


def _step_agrees(rule: "Rule", dtype: torch.dtype) -> bool:
    """Whether `cpp_step` compiles and matches `step`, which a subclass may have overridden."""
    with torch.device("cpu"):
        example = rule.example(Draw(1, CHECKED_STEPS, 2, 5, torch.Generator().manual_seed(0)))
        inputs, weights = ({name: x.to(dtype) for name, x in part.items()} for part in example)
        twin = _with_weights(rule, weights)
        state, outputs = map_state(Tensor.contiguous, twin.start(inputs)), []
        mask = (torch.arange(twin.width(inputs)) > 0).expand(1, CHECKED_STEPS, -1)
        exact, _ = twin.run("reference", state, mask, inputs, dtype)
        for time in range(CHECKED_STEPS):
            token = {name: x[:, time : time + 1].contiguous() for name, x in inputs.items()}
            try:
                output, state = twin.cpp_step(state, mask[:, :1], **token)
            except (OSError, RuntimeError, TypeError, Unfit):
                return False
            outputs.append(output)
    return bool((torch.cat(outputs, 1) - exact).norm() <= 1e-5 * exact.norm())


@torch.compiler.assume_constant_result
def _choose_for_graph(kind: type["Rule"], kernel: str, call: Any, settings: tuple[int, ...]) -> str:
    """`_choose` under `torch.compile`. It runs once, at trace time, so it takes no tensors."""
    try:
        return _choose(kind.with_settings(*settings), kernel, _Call(*call))
    except UserError:  # Dynamo would hide it. "torch" runs eagerly, which raises it again.
        return "torch"


def _choose(rule: "Rule", kernel: str, call: _Call) -> str:
    name, dtype, device = kernel, call.dtype, call.device.type
    if kernel == "auto":
        # fla's matmuls use TF32 at best, so `auto` takes it only for 16-bit inputs.
        usable = (n for n in rule.fused if n != "fla" or dtype.itemsize == 2)
        if (name := next((n for n in usable if FUSED[n] == device), "torch")) == "torch":
            return name
    key = (type(rule), name, rule.settings(), call)
    is_new = key not in _faults
    if is_new:
        _faults[key] = _fault(rule, name, call)
    if (fault := _faults[key]) is None:
        return name
    if kernel != "auto":
        raise UserError(f"kernel={name} is not available: {fault}.", "Use kernel=auto.")
    if is_new:
        warnings.warn(f"The slower kernel=torch takes the place of {name}: {fault}.", stacklevel=1)
    return "torch"


def _fault(rule: "Rule", name: str, call: _Call) -> str | None:
    """Return why a kernel cannot be used, after trying a small case against the torch form."""
    if name not in rule.fused:
        return f"{type(rule).__name__} has none of that name"
    interpreted = FUSED[name] == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    if call.device.type != FUSED[name] and not interpreted:
        return f"it runs on {FUSED[name]}, and the input is on {call.device.type}"
    if max(call.key_dim, call.value_dim) > WIDEST_HEAD:
        return f"it takes keys and values of up to {WIDEST_HEAD:,} coordinates"

    def both() -> list[list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        sizes = (1, CHECKED_TOKENS, 2, call.key_dim)
        example = rule.example(Draw(*sizes, generator, call.value_dim, call.width))
        return [_results(rule, kernel, example, call) for kernel in (name, "torch")]

    # A new thread is outside the caller's inference mode, autocast and activation checkpoint.
    with ThreadPoolExecutor(1) as thread:
        try:
            fused, exact = thread.submit(both).result()
        except ImportError as error:
            return f"{first_line(error)}; install the extra: pip install '.[cuda]'"
        except Exception as error:  # compilers and drivers raise many exception types
            return first_line(error)
    tolerance = 0.05 if call.dtype.itemsize == 2 or name == "fla" else 1e-3
    for a, b in zip(fused, exact, strict=True):
        if not (a - b).norm() <= tolerance * b.norm():
            return "its results on a small case are wrong"
    return None


def _with_weights(rule: "Rule", weights: dict[str, Tensor]) -> "Rule":
    """Return a copy of `rule` that has its settings and an example's weights."""
    twin = copy.copy(rule)
    vars(twin).update(weights)
    return twin


def _results(rule: "Rule", kernel: str, example: Example, like: _Call) -> list[Tensor]:
    wide = torch.promote_types(like.dtype, torch.float32)
    inputs, weights = (
        {name: x.to(like.device, wide).detach().requires_grad_() for name, x in part.items()}
        for part in example
    )
    twin = _with_weights(rule, weights)
    width, position = twin.width(inputs), torch.arange(CHECKED_TOKENS, device=like.device)
    mask = position[:, None] >= 37 * (torch.arange(width, device=like.device) >= width // 2)
    output, state = twin.run(kernel, twin.start(inputs), mask[None], inputs, like.dtype)
    values = [x.to(wide) for x in (output, *state_tensors(state)) if x.requires_grad]
    loss = [x.sin().sum() for x in values]
    gradients = torch.autograd.grad(loss, [*inputs.values(), *weights.values()])
    return [x.detach() for x in (*values, *gradients)]
