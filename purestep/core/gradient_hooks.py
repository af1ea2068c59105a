"""Calls the gradient hooks of parameters on the gradient of the whole batch, and not on each shard's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from purestep.core.fsdp.pieces import is_split
from purestep.core.state import TrainState
from purestep.core.trees import Params
from purestep.core.vmap_support import is_vmapped
from purestep.core.weight_lending import WeightLender
from purestep.utils.errors import require


def _list_hook_tables(param: Tensor) -> list[dict[int, Any]]:
    return [table for table in (param._backward_hooks, param._post_accumulate_grad_hooks) if table]


@contextmanager
def suspend_hooks(params: Iterable[Tensor]) -> Iterator[None]:
    """Keeps `backward()` from calling the hooks of these `params`, for the length of the block."""
    tables = [(table, dict(table)) for param in params for table in _list_hook_tables(param)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def call_hooks_(lender: WeightLender, state: TrainState, grads: Params) -> None:
    """Calls the hooks of `register_hook` and `register_post_accumulate_grad_hook`, as `backward()` would.

    Args:
        lender: the lender for the model whose parameters have the hooks.
        state: gives the weights that the hooks see.
        grads: the whole batch's gradients. They are overwritten with what the hooks make of them.
    """
    hooked_names = [
        name
        for name in grads
        if _list_hook_tables(lender.get_tensor(name)) and not is_split(state.params[name])
    ]
    if not hooked_names:
        return
    require(not is_vmapped(), f"The gradient hook of {hooked_names[0]} can't be called under vmap.")
    with lender.lend(state.weights(), state.params), torch.no_grad():
        for name in hooked_names:
            param = lender.get_tensor(name)
            grad = grads[name]
            for hook in list((param._backward_hooks or {}).values()):
                replacement = hook(grad)
                if replacement is not None:
                    grad = replacement
            param.grad = grad
            for hook in list((param._post_accumulate_grad_hooks or {}).values()):
                hook(param)
            if param.grad is None:
                del grads[name]
            else:
                grads[name].copy_(param.grad)
