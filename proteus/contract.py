"""The checks that every memory rule must pass. Each takes the rule's class and a kernel's name.

Run them on a rule of your own with `python -m proteus.contract my_module.MyRule`, or give
`CHECKS` to pytest. `--layouts` repeats them for each block layout that the rule takes. They need
nothing but torch.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from common.base.plugins import find
from common.base.schedule import Schedule
from common.errors import UserError
from proteus.ops import Draw, Rule
from proteus.ops.layout import PLAIN, BlockLayout
from proteus.ops.state import merge_rows, select_rows, state_tensors
from proteus.ops.titans_v1 import TitansV1

TOLERANCE = 1e-9


def all_rules() -> list[type[Rule]]:
    """Return every rule in `proteus.ops`, and every other one that has been imported."""
    found = Rule.__subclasses__()
    for rule in found:
        found += rule.__subclasses__()
    return [rule for rule in found if not inspect.isabstract(rule)]


@dataclass
class Case:
    """A rule with example inputs."""

    rule: Rule
    inputs: dict[str, Tensor]
    weights: dict[str, Tensor]
    fast: str  # the kernel under test
    layout: BlockLayout = PLAIN

    @classmethod
    def draw(
        cls,
        rule: type[Rule],
        length: int,
        seed: int = 0,
        batch: int = 2,
        fast: str = "torch",
        layout: BlockLayout = PLAIN,
    ) -> "Case":
        heads = 5 if layout.axis == "heads" else 2  # enough for four blocks
        inputs, weights = rule.example(
            Draw(batch, length, heads, 11, torch.Generator().manual_seed(seed))
        )
        return cls(rule(**weights), inputs, weights, fast, layout)

    def mask(self, horizon: int, blocks: int = 4, late: int = 0) -> Tensor:
        position = torch.arange(self.inputs["v"].shape[1]) + 1 + late
        width = self.rule.width_along(self.layout.axis, self.inputs)
        return Schedule("uniform", blocks, horizon).mask(position, width)

    def run(
        self,
        mask: Tensor | None = None,
        state: Any = None,
        kernel: str | None = None,
        tokens: slice = slice(None),
    ) -> tuple[Tensor, Any]:
        inputs = {name: tensor[:, tokens] for name, tensor in self.inputs.items()}
        mask = None if mask is None else mask[..., tokens, :]
        return self.rule(mask, state, kernel or self.fast, self.layout, **inputs)


def _assert_close(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)


def fast_form_equals_definition(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    """In outputs, states and all gradients, at awkward lengths, with blocks opening mid-chunk."""
    for length, horizon in ((2, 4), (37, 30), (101, 94)):
        case = Case.draw(rule, length, fast=fast, layout=layout)
        leaves = [x.requires_grad_() for x in (*case.inputs.values(), *case.weights.values())]
        shared = case.mask(horizon)
        per_row = torch.stack([shared, case.mask(horizon, late=3).flip(-1)])
        for mask in (None, shared, per_row):
            results = []
            for kernel in (fast, "reference"):
                output, state = case.run(mask, kernel=kernel)
                values = [x for x in (output, *state_tensors(state)) if x.requires_grad]
                generator = torch.Generator().manual_seed(1)
                loss = [(x * torch.randn(x.shape, generator=generator)).sum() for x in values]
                results.append((output, state, torch.autograd.grad(loss, leaves)))
            _assert_close(*results)


def pieces_equal_the_whole(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    """In outputs, states and the gradients that flow back through the state; decoding included."""
    case = Case.draw(rule, 90, fast=fast, layout=layout)
    leaves = [x.requires_grad_() for x in (*case.inputs.values(), *case.weights.values())]
    mask, state, outputs = case.mask(70), None, []
    for begin, end in pairwise((0, 1, 2, 7, 16, 17, 17, 30, 31, 32, 33, 77, 90)):
        output, state = case.run(mask, state, tokens=slice(begin, end))
        outputs.append(output)
    results = [(torch.cat(outputs, 1), state), case.run(mask)]
    _assert_close(*results)
    _assert_close(*(torch.autograd.grad(output.sin().sum(), leaves) for output, _ in results))


def rows_keep_to_themselves(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    """Rows that have seen different numbers of tokens share a batch, as after left padding."""
    case = Case.draw(rule, 40, fast=fast, layout=layout)
    rows = [torch.tensor([0]), torch.tensor([1])]
    warm = [case.run(tokens=slice(seen))[1] for seen in (5, 18)]
    mixed = merge_rows([select_rows(*pair) for pair in zip(warm, rows, strict=True)], rows)
    for tokens in (slice(1), slice(None)):
        together = case.run(state=mixed, tokens=tokens)
        for state, row in zip(warm, rows, strict=True):
            alone = case.run(state=state, tokens=tokens)
            _assert_close(select_rows(together, row), select_rows(alone, row))


def no_output_depends_on_a_later_token(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    case, other = (Case.draw(rule, 70, seed, fast=fast, layout=layout) for seed in (0, 1))
    mask = case.mask(50)
    before, _ = case.run(mask)
    for cut in (53, 32, 9, 1):
        for name, tensor in case.inputs.items():
            tensor[:, cut:] = other.inputs[name][:, cut:]
        after, _ = case.run(mask)
        _assert_close(after[:, :cut], before[:, :cut])
        assert not torch.allclose(after[:, cut:], before[:, cut:]), "the inputs are ignored"


def locked_state_is_bit_identical(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    case = Case.draw(rule, 45, fast=fast, layout=layout)
    mask = case.mask(horizon=84)
    locked = ~mask[-1]
    start = case.rule.along(layout.axis, case.rule.start(case.inputs))
    assert locked.any()
    for kernel in (fast, "reference"):
        end = case.rule.along(layout.axis, case.run(mask, kernel=kernel)[1])
        bits = [x[..., locked].contiguous().view(torch.int64) for x in (start, end)]
        assert torch.equal(*bits), f"kernel={kernel} changed a locked coordinate"
        assert (start != end)[..., ~locked].flatten(0, -2).any(0).all(), "an open one is unwritten"


def one_block_equals_no_mask(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    case = Case.draw(rule, 45, fast=fast, layout=layout)
    for kernel in (fast, "reference"):
        masked = case.run(case.mask(45, blocks=1), kernel=kernel)
        torch.testing.assert_close(masked, case.run(kernel=kernel), rtol=0, atol=0)


def a_repeated_token_stays_finite(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    """32K equal tokens in bfloat16, with the state kept in float32."""
    token = Case.draw(rule, 1, batch=1, fast=fast, layout=layout)
    inputs = {n: x.bfloat16().expand(1, 32768, *x.shape[2:]) for n, x in token.inputs.items()}
    weights = {name: tensor.bfloat16() for name, tensor in token.weights.items()}
    case = Case(rule(**weights), inputs, weights, fast, layout)
    with torch.autocast("cpu", torch.bfloat16):
        output, state = case.run(case.mask(8192))
    assert output.dtype == torch.bfloat16
    assert output.isfinite().all()
    for tensor in filter(torch.is_floating_point, state_tensors(state)):
        assert tensor.dtype == torch.float32
        assert tensor.isfinite().all()


def the_gradient_does_not_grow_with_the_length(
    rule: type[Rule], fast: str = "torch", layout: BlockLayout = PLAIN
) -> None:
    """With heads of 64, a token's gradient at 8,192 tokens is at most 3 times that at 1,024.

    The tokens come from a vocabulary of 32, with Zipf's frequencies, since it is the repeats in a
    text that make an unstable inner loop run away.
    """
    generator = torch.Generator().manual_seed(0)
    vocabulary, weights = rule.example(Draw(1, 32, 1 + (layout.axis == "heads"), 64, generator))
    tokens = torch.multinomial(1 / torch.arange(1.0, 33), 8192, True, generator=generator)
    sizes = []
    for length in (1024, 8192):
        inputs = {n: x[:, tokens[:length]].float().requires_grad_() for n, x in vocabulary.items()}
        case = Case(rule(**{n: x.float() for n, x in weights.items()}), inputs, {}, fast, layout)
        blocks = 2 if layout.axis == "heads" else 16
        output, _ = case.run(None if layout == PLAIN else case.mask(length, blocks))
        cotangent = torch.randn(output.shape, generator=generator)
        gradients = torch.autograd.grad(output, list(inputs.values()), cotangent)
        sizes.append(float(torch.cat([x.flatten() for x in gradients]).square().mean().sqrt()))
    assert sizes[1] <= 3 * sizes[0], (
        f"the gradient per token is {sizes[0]:.2g} at 1,024 tokens and {sizes[1]:.2g} at 8,192"
    )


CHECKS: tuple[Callable[..., None], ...] = (
    fast_form_equals_definition,
    pieces_equal_the_whole,
    rows_keep_to_themselves,
    no_output_depends_on_a_later_token,
    locked_state_is_bit_identical,
    one_block_equals_no_mask,
    a_repeated_token_stays_finite,
    the_gradient_does_not_grow_with_the_length,
)
# An unstable rule, and the check that it must fail.
NEGATIVE_CONTROL = (TitansV1, the_gradient_does_not_grow_with_the_length)


def main(names: list[str]) -> int:
    """Check the named rules, or all of them, and return the exit status."""
    every_layout, names = "--layouts" in names, [n for n in names if n != "--layouts"]
    built_in = {rule.__name__: rule for rule in all_rules()}
    try:
        rules = [find("rule", name, built_in) for name in names or built_in]
        for rule in rules:
            if rule not in all_rules():
                raise UserError(f"{rule} is not a rule.", "Name a subclass of proteus.ops.Rule.")
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    for rule in rules:
        for layout, check in product(rule.layouts if every_layout else [PLAIN], CHECKS):
            name = rule.__name__ if layout == PLAIN else f"{rule.__name__}, {layout}"
            line = f"{name}: {check.__name__.replace('_', ' ')}"
            try:
                check(rule, layout=layout)
                fault = None
            except AssertionError as error:
                fault = str(error)
            if (rule, check) == NEGATIVE_CONTROL:
                line += ": the negative control must fail this"
                fault = "it passed" if fault is None else None
            if fault is not None:
                print(f"{line}: FAILED: {fault}", file=sys.stderr)
                return 1
            print(line)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
