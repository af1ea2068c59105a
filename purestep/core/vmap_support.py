"""Lets `torch.func.vmap` run a whole step: torch's kernels for lists of tensors have no batching rules."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.overrides import TorchFunctionMode


def is_vmapped() -> bool:
    levels = get_interpreter_stack()
    return levels is not None and any(level.key() == TransformType.Vmap for level in levels)


def is_transformed() -> bool:
    """Whether this runs under `torch.compile` or a transform of `torch.func`, where tensors are stand-ins."""
    return torch.compiler.is_compiling() or bool(get_interpreter_stack())


def unfused_if_vmapped() -> AbstractContextManager[Any]:
    return _Unfused() if is_vmapped() else nullcontext()


class _Unfused(TorchFunctionMode):
    """The same formulas, one tensor at a time. They agree with the kernels to rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("_fused_adam_", "_fused_adamw_"):
            return _for_each(_adam_, [*args[:4], args[5]], kwargs | {"decoupled": name == "_fused_adamw_"})
        if name == "_fused_sgd_":
            return _for_each(_sgd_, [*args[:2], args[2] or None], kwargs)
        if name.startswith("_foreach_"):
            method = name.removeprefix("_foreach_")
            return _for_each(_WRITTEN_OUT.get(method) or getattr(Tensor, method), args, kwargs)
        return func(*args, **kwargs)


def _for_each(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> list[Any]:
    columns = (each if isinstance(each, list | tuple) else [each] * len(args[0]) for each in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


_WRITTEN_OUT: dict[str, Callable[..., Tensor]] = {
    "addcdiv_": lambda x, a, b, value: x.add_(value * a / b),
    "addcmul_": lambda x, a, b, value: x.add_(value * a * b),
    "lerp_": lambda x, end, weight: x.copy_(x.lerp(end, weight)),
    "maximum_": lambda x, other: x.copy_(x.maximum(other)),
}


def _sgd_(weight: Tensor, grad: Tensor, velocity: Tensor | None, **given: Any) -> None:
    move = grad + given["weight_decay"] * weight
    if velocity is not None:
        velocity.mul_(given["momentum"]).add_(move)
        move = move + given["momentum"] * velocity if given["nesterov"] else velocity
    weight.sub_(given["lr"] * move)


def _adam_(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, count: Tensor, **given: Any) -> None:
    rate, decay, beta1, beta2 = (given[name] for name in ("lr", "weight_decay", "beta1", "beta2"))
    if given["decoupled"]:
        weight.mul_(1 - rate * decay)
    else:
        grad = grad + decay * weight
    mean.mul_(beta1).add_((1 - beta1) * grad)
    square.mul_(beta2).add_((1 - beta2) * grad.square())
    first, second = ((1 - beta ** count.double()).to(weight.dtype) for beta in (beta1, beta2))
    weight.sub_(rate / first * mean / ((square / second).sqrt() + given["eps"]))
