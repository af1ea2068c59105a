"""Adds up a loss over pieces of a shard, so that only one piece's activations are alive at once."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.losses import Loss, Mean
from purestep.core.vmap_support import is_transformed


def can_differentiate_early(device: torch.device) -> bool:
    """Returns whether a forward pass on `device` may take gradients of its own.

    `torch.func` forbids that, and in fp16 they would lack the loss scale.
    """
    is_fp16 = (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    )
    return torch.is_grad_enabled() and not (is_fp16 or is_transformed())


def add_up_piecewise(model: nn.Module, losses: Iterable[Loss]) -> Loss:
    """Returns the sum of some losses, each of which is differentiated before the next is computed.

    Args:
        model: has the parameters. The result's backward pass gives them the gradients that were added up.
        losses: a generator. Each has the one term "loss", and the same metrics.
    """
    params = [param for param in model.parameters() if param.requires_grad]
    grads: list[Tensor | None] = [None] * len(params)
    parts = []
    for loss in losses:
        total = loss.terms["loss"].total
        with torch.autocast(total.device.type, enabled=False):
            new_grads = torch.autograd.grad(total, params, allow_unused=True)
        for index, (grad, new_grad) in enumerate(zip(grads, new_grads, strict=True)):
            if new_grad is not None:
                grads[index] = new_grad if grad is None else grad + new_grad
        parts.append({**loss.terms, **loss.metrics})

    means = {
        name: Mean(
            torch.stack([part[name].total.detach() for part in parts]).sum(),
            sum(part[name].count for part in parts),
        )
        for name in parts[0]
    }
    total, count = means.pop("loss")
    return Loss({"loss": Mean(_WithGradients.apply(total, grads, *params), count)}, means)


class _WithGradients(torch.autograd.Function):
    """A scalar whose gradients by the parameters are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor | None], *params: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else grad * factor for grad in ctx.grads)
