"""A fused kernel as a pair of `torch.library` ops, which `torch.compile` keeps in its graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from common.errors import UserError
from proteus.ops.cpp.step import is_traced


def custom_op(
    name: str,
    inputs: str,
    constants: str,
    forward: Callable[..., Sequence[Tensor]],
    backward: Callable[..., Sequence[Tensor | None]],
    saved_like: Callable[..., Sequence[Tensor]],
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Register `proteus::<name>` and its backward pass, and return arguments -> (output, state).

    Every tensor is contiguous, and neither pass changes one that it is given.

    Args:
        inputs: the schema of the first arguments, which have a gradient: the state, q, k, v, ...
        constants: the schema of the other arguments.
        forward: (keep, *arguments) -> the output, the new state and, if `keep`, what is saved.
        backward: (d_output, d_state, saved, *arguments) -> the gradient of each of `inputs`.
        saved_like: arguments -> empty tensors like those that `forward` saves.
    """
    count, schema = len(inputs.split(",")), ", ".join(filter(None, [inputs, constants]))
    forward_op = torch.library.custom_op(
        f"proteus::{name}",
        lambda *arguments: list(forward(*arguments)),
        mutates_args=(),
        schema=f"(bool keep, {schema}) -> Tensor[]",
    )
    backward_op = torch.library.custom_op(
        f"proteus::{name}_backward",
        lambda *arguments: [x for x in backward(*arguments) if x is not None],
        mutates_args=(),
        schema=f"(Tensor d_output, Tensor d_state, Tensor[] saved, {schema}) -> Tensor[]",
    )

    @forward_op.register_fake
    def _(keep: bool, *arguments: Any) -> list[Tensor]:
        state, _, _, v = arguments[:4]
        saved = saved_like(*arguments) if keep else ()
        return [v.new_empty(v.shape), state.new_empty(state.shape), *saved]

    @backward_op.register_fake
    def _(d_output: Tensor, d_state: Tensor, saved: list[Tensor], *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arguments[:count] if x is not None]

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        arguments, saved = inputs[1:], output[2:]
        tensors = [x for x in arguments if x is None or isinstance(x, Tensor)]  # they come first
        ctx.save_for_backward(*saved, *tensors)
        ctx.saved_count, ctx.others = len(saved), arguments[len(tensors) :]
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)  # or autograd allocates zero gradients for `saved`

    def differentiate(ctx: Any, d_results: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # torch's `once_differentiable` would drop terms silently
            raise UserError(
                "This kernel has no second derivative, which create_graph=True asks for.",
                "Use kernel=torch.",
            )
        tensors = ctx.saved_tensors
        saved, arguments = tensors[: ctx.saved_count], (*tensors[ctx.saved_count :], *ctx.others)
        d_output, d_state = (
            torch.zeros_like(like) if given is None else given.contiguous()
            for given, like in zip(d_results, (arguments[3], arguments[0]), strict=False)
        )
        found = iter(backward_op(d_output, d_state, list(saved), *arguments))
        gradients = [None if x is None else next(found) for x in arguments[:count]]
        return None, *gradients, *[None] * (len(arguments) - count)

    forward_op.register_autograd(differentiate, setup_context=save)

    def run(*arguments: Any) -> tuple[Tensor, Tensor]:
        given = [x for x in arguments[:count] if x is not None]
        # A custom op would drop a tangent silently.
        if not torch.compiler.is_compiling() and any(
            unpack_dual(x).tangent is not None for x in given
        ):
            raise UserError("This kernel has no forward-mode derivative.", "Use kernel=reference.")
        keep = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        # With nothing to record, the dispatcher would only add its time.
        is_direct = not (keep or is_traced()) and all(type(x) is Tensor for x in given)
        output, state, *_ = (forward if is_direct else forward_op)(keep, *arguments)
        return output, state

    return run
