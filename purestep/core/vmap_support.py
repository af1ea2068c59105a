"""Lets `torch.func.vmap` run a whole step: torch's kernels for lists of tensors have no batching rules."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.overrides import TorchFunctionMode


def is_vmapped() -> bool:
    """Returns whether the caller runs under `torch.func.vmap`."""
    levels = get_interpreter_stack()
    return levels is not None and any(level.key() == TransformType.Vmap for level in levels)


def is_transformed() -> bool:
    """Returns whether the caller runs under `torch.compile` or `torch.func`, where tensors are stand-ins."""
    return torch.compiler.is_compiling() or bool(get_interpreter_stack())


def unfuse_if_vmapped() -> AbstractContextManager[Any]:
    """Returns a context in which, under vmap, `_foreach` and fused kernels run one tensor at a time."""
    return _UnfusedMode() if is_vmapped() else nullcontext()


class _UnfusedMode(TorchFunctionMode):
    """A mode that replaces each kernel for lists by its formula. The two agree up to rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in ("_fused_adam_", "_fused_adamw_"):
            weights, grads, means, squares, _, counts = args[:6]
            settings = kwargs | {"decoupled": name == "_fused_adamw_"}
            return _call_per_tensor(_apply_adam_, [weights, grads, means, squares, counts], settings)
        if name == "_fused_sgd_":
            weights, grads, velocities = args[:3]
            return _call_per_tensor(_apply_sgd_, [weights, grads, velocities or None], kwargs)
        if name.startswith("_foreach_"):
            method = name.removeprefix("_foreach_")
            formula = _FORMULAS[method] if method in _FORMULAS else getattr(Tensor, method)
            return _call_per_tensor(formula, args, kwargs)
        return func(*args, **kwargs)


def _call_per_tensor(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> list[Any]:
    """Calls `function` once for each item of the lists in `args`. Every call gets the other arguments."""
    lists = [arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args]
    return [function(*items, **kwargs) for items in zip(*lists, strict=True)]


# These take the place of tensor methods that vmap can't batch, or that take other arguments.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "addcdiv_": lambda x, a, b, value: x.add_(value * a / b),
    "addcmul_": lambda x, a, b, value: x.add_(value * a * b),
    "lerp_": lambda x, end, weight: x.copy_(x.lerp(end, weight)),
    "maximum_": lambda x, other: x.copy_(x.maximum(other)),
}


def _apply_sgd_(weight: Tensor, grad: Tensor, velocity: Tensor | None, **settings: Any) -> None:
    move = grad + settings["weight_decay"] * weight
    if velocity is not None:
        velocity.mul_(settings["momentum"]).add_(move)
        move = move + settings["momentum"] * velocity if settings["nesterov"] else velocity
    weight.sub_(settings["lr"] * move)


def _apply_adam_(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, count: Tensor, **settings: Any
) -> None:
    rate, decay, beta1, beta2 = (settings[name] for name in ("lr", "weight_decay", "beta1", "beta2"))
    if settings["decoupled"]:
        weight.mul_(1 - rate * decay)
    else:
        grad = grad + decay * weight
    mean.mul_(beta1).add_((1 - beta1) * grad)
    square.mul_(beta2).add_((1 - beta2) * grad.square())
    mean_correction = (1 - beta1 ** count.double()).to(weight.dtype)
    square_correction = (1 - beta2 ** count.double()).to(weight.dtype)
    weight.sub_(rate / mean_correction * mean / ((square / square_correction).sqrt() + settings["eps"]))
