"""Gradient hooks on parameters. They see the gradient of the whole batch, and not that of each shard."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from purestep.core.holding import Holder
from purestep.core.state import TrainState
from purestep.core.trees import Params
from purestep.core.vmapping import is_vmapped
from purestep.utils.errors import require


def _hook_tables(param: Tensor) -> list[dict[int, Any]]:
    return [table for table in (param._backward_hooks, param._post_accumulate_grad_hooks) if table]


@contextmanager
def suspending_hooks(params: Iterable[Tensor]) -> Iterator[None]:
    """Within the block, `backward()` doesn't call the hooks of these parameters."""
    tables = [(table, dict(table)) for param in params for table in _hook_tables(param)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def call_hooks_(holder: Holder, state: TrainState, grads: Params) -> None:
    """Calls both kinds of hook as `backward()` would, and puts what they make of a gradient into `grads`."""
    hooked = [name for name in grads if _hook_tables(holder.tensor(name))]
    if not hooked:
        return
    require(not is_vmapped(), f"The gradient hook of {hooked[0]} can't be called under vmap.")
    with holder.holding(state.weights(), state.params), torch.no_grad():
        for name in hooked:
            param, grad = holder.tensor(name), grads[name]
            for hook in list((param._backward_hooks or {}).values()):
                replacement = hook(grad)
                grad = grad if replacement is None else replacement
            param.grad = grad
            for hook in list((param._post_accumulate_grad_hooks or {}).values()):
                hook(param)
            if param.grad is None:
                del grads[name]
            else:
                grads[name].copy_(param.grad)
