"""Hand-written backward passes, which autograd cannot differentiate again."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from common.errors import UserError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse `create_graph=True`. torch's `once_differentiable` would drop terms silently."""

    @wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise UserError(
                "This kernel has no second derivative, which create_graph=True asks for.",
                "Use kernel=torch, or kernel=reference for the op `titans`.",
            )
        return backward(ctx, *gradients)

    return checked
