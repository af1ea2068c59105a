"""Adds up a loss over pieces of a shard, so that only one piece's activations are alive at once."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.fsdp.sharded_model import find_sharded_model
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
    sharded = find_sharded_model(model)
    params_by_id: dict[int, Tensor] = {}
    grads: dict[int, Tensor] = {}
    parts = []
    for loss in losses:
        total = loss.terms["loss"].total
        # With fsdp, which parameters the graph holds is known only once their units have run.
        candidates = [*model.parameters(), *(sharded.list_gathered() if sharded else ())]
        params_by_id |= {id(param): param for param in candidates if param.requires_grad}
        params = list(params_by_id.values())
        with torch.autocast(total.device.type, enabled=False):
            if sharded:
                new_grads = sharded.differentiate_early(total, params)
            else:
                new_grads = torch.autograd.grad(total, params, allow_unused=True)
        for key, new_grad in zip(params_by_id, new_grads, strict=True):
            if new_grad is not None:
                grads[key] = grads[key] + new_grad if key in grads else new_grad
        parts.append({**loss.terms, **loss.metrics})
    if sharded:
        sharded.expect_gradients()

    means = {
        name: Mean(
            torch.stack([part[name].total.detach() for part in parts]).sum(),
            sum(part[name].count for part in parts),
        )
        for name in parts[0]
    }
    total, count = means.pop("loss")
    with_gradients = _WithGradients.apply(total, list(grads.values()), *map(params_by_id.get, grads))
    return Loss({"loss": Mean(with_gradients, count)}, means)


class _WithGradients(torch.autograd.Function):
    """A scalar whose gradients by the parameters are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], *params: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad * factor for grad in ctx.grads)
