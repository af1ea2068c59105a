"""The built-in optimizers and clippings, which match `torch.optim` and use its fused or foreach kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import ParamSpec

import torch
from torch import Tensor

from purestep.core.conditional_updates import assign_if_, lerp_if_, update_if_
from purestep.core.foreach_kernels import host_can_read
from purestep.core.patterns import PerPattern
from purestep.core.transforms import (
    MISSED,
    ParameterGroups,
    SkippableUpdate,
    Transform,
    count_missed_,
    count_update_,
    global_norm,
)
from purestep.core.trees import Params, Tree, clone
from purestep.utils.errors import UserError, require, require_int
from purestep.utils.reprs import settings_of

P = ParamSpec("P")


def _record_settings(make: Callable[P, Transform]) -> Callable[P, Transform]:
    """Fills in the `settings` of the transforms that `make` returns, from the arguments of each call."""

    @wraps(make)
    def make_with_settings(*args: P.args, **kwargs: P.kwargs) -> Transform:
        return replace(make(*args, **kwargs), settings=settings_of(make, args, kwargs))

    return make_with_settings


@_record_settings
def clip_by_norm(max_norm: float) -> Transform:
    """Returns a transform that scales the gradients down to a global L2 norm, like `clip_grad_norm_`.

        g ← g · min(1, max_norm / (‖g‖ + 1e-6))

    Args:
        max_norm: the largest norm of all gradients together.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.chain([purestep.clip_by_norm(0.5), purestep.sgd(1.0, momentum=0)])
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([3.0, 4.0])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.7000, 0.6000])
    """
    require(max_norm > 0, f"max_norm must be above 0, not {max_norm}.")

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        factor = (max_norm / (global_norm(grads) + 1e-6)).clamp(max=1.0)
        if not (host_can_read(factor) and factor == 1):
            torch._foreach_mul_(list(grads.values()), factor)

    return Transform(lambda params: (), SkippableUpdate(update_, changes_only_gradients=True))


@_record_settings
def clip_by_value(limit: float) -> Transform:
    """Returns a transform that clamps each element of the gradients, like `clip_grad_value_`.

        g ← min(max(g, -limit), limit)

    Args:
        limit: the largest absolute value of an element.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.chain([purestep.clip_by_value(0.5), purestep.sgd(1.0, momentum=0)])
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([0.2, -4.0])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.8000, 1.5000])
    """
    require(limit > 0, f"limit must be above 0, not {limit}.")

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        torch._foreach_clamp_min_(list(grads.values()), -limit)
        torch._foreach_clamp_max_(list(grads.values()), limit)

    return Transform(lambda params: (), SkippableUpdate(update_, changes_only_gradients=True))


@_record_settings
def sgd(
    learning_rate: PerPattern,
    momentum: float | None = None,
    weight_decay: PerPattern = 0.0,
    nesterov: bool = False,
) -> Transform:
    """Returns stochastic gradient descent, which matches `torch.optim.SGD`.

    For each parameter θ with the gradient g:

        g ← g + weight_decay · θ
        v ← momentum · v + g
        θ ← θ - learning_rate · v

    Args:
        learning_rate: one number, or (pattern, number) pairs of which the first that matches a parameter's
            name counts, such as [("backbone.*", 1e-5), ("*", 1e-3)].
        momentum: from 0 to below 1. It must be given, and may be 0.
        weight_decay: the factor of θ that is added to the gradient, as one number or by pattern.
        nesterov: moves by g + momentum · v in place of v.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.sgd(0.1, momentum=0.9)
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([1.0, -2.0])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9000, 1.2000])
    """
    if momentum is None:
        raise UserError(
            "Give sgd its momentum (in gin, sgd.momentum): 0 as in torch.optim.SGD, or such as 0.9."
        )
    require(0 <= momentum < 1, f"momentum must be from 0 to below 1, not {momentum}.")
    groups = ParameterGroups(learning_rate, weight_decay)

    def init(params: Params) -> Tree:
        groups.check(params)
        return {"momentum": _zeros_like(params)} if momentum else {}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        found_inf = _make_skip_flag(applied)
        for rate, decay, (weights, gradients, *moments) in groups.of(params, grads, *state.values()):
            velocities = moments[0] if moments else []
            torch._fused_sgd_(
                weights, gradients, velocities,
                lr=rate * lr_scale, weight_decay=decay, momentum=momentum, nesterov=nesterov,
                dampening=0.0, maximize=False, is_first_step=False, found_inf=found_inf,
            )  # fmt: skip

    return Transform(init, SkippableUpdate(update_), dict(groups.rates))


@_record_settings
def adam(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.0,
) -> Transform:
    """Returns Adam (Kingma and Ba, 2015), which matches `torch.optim.Adam`.

    For each parameter θ with the gradient g, in its update number t:

        g ← g + weight_decay · θ
        m ← β₁ · m + (1 - β₁) · g
        v ← β₂ · v + (1 - β₂) · g²
        θ ← θ - learning_rate · (m / (1 - β₁ᵗ)) / (√(v / (1 - β₂ᵗ)) + eps)

    Args:
        learning_rate: one number, or (pattern, number) pairs of which the first that matches a parameter's
            name counts, such as [("backbone.*", 1e-5), ("*", 1e-3)].
        betas: β₁ and β₂, each from 0 to below 1.
        eps: keeps the divisor above 0.
        weight_decay: the factor of θ that is added to the gradient, as one number or by pattern.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.adam(0.1)
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([5.0, -0.01])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9000, 1.1000])
    """
    return _make_adam(torch._fused_adam_, ParameterGroups(learning_rate, weight_decay), betas, eps)


@_record_settings
def adamw(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.01,
) -> Transform:
    """Returns Adam with decoupled decay (Loshchilov and Hutter, 2019), which matches `torch.optim.AdamW`.

    For each parameter θ with the gradient g, in its update number t:

        θ ← θ · (1 - learning_rate · weight_decay)
        m ← β₁ · m + (1 - β₁) · g
        v ← β₂ · v + (1 - β₂) · g²
        θ ← θ - learning_rate · (m / (1 - β₁ᵗ)) / (√(v / (1 - β₂ᵗ)) + eps)

    Args:
        learning_rate: one number, or (pattern, number) pairs of which the first that matches a parameter's
            name counts, such as [("backbone.*", 1e-5), ("*", 1e-3)].
        betas: β₁ and β₂, each from 0 to below 1.
        eps: keeps the divisor above 0.
        weight_decay: one number, or pairs such as [("*.bias", 0), ("*", 0.01)].

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.adamw(0.1, weight_decay=0.1)
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([5.0, -0.01])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.8900, 1.0900])
    """
    return _make_adam(torch._fused_adamw_, ParameterGroups(learning_rate, weight_decay), betas, eps)


@_record_settings
def adamax(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.0,
) -> Transform:
    """Returns Adam with a decaying maximum of |g| as its divisor, which matches `torch.optim.Adamax`.

    For each parameter θ with the gradient g, in its update number t:

        g ← g + weight_decay · θ
        m ← β₁ · m + (1 - β₁) · g
        u ← max(β₂ · u, |g| + eps)
        θ ← θ - learning_rate / (1 - β₁ᵗ) · m / u

    Args:
        learning_rate: one number, or (pattern, number) pairs of which the first that matches a parameter's
            name counts, such as [("backbone.*", 1e-5), ("*", 1e-3)].
        betas: β₁ and β₂, each from 0 to below 1.
        eps: keeps the divisor above 0.
        weight_decay: the factor of θ that is added to the gradient, as one number or by pattern.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.adamax(0.1)
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([5.0, -0.01])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9000, 1.1000])
    """

    def apply_adamax_(
        weights: list[Tensor], grads: list[Tensor], means: list[Tensor], peaks: list[Tensor],
        _: object, counts: list[Tensor], *, lr: float, weight_decay: float, **ignored: object,
    ) -> None:  # fmt: skip
        if weight_decay:
            torch._foreach_add_(grads, weights, alpha=weight_decay)
        torch._foreach_lerp_(means, grads, 1 - betas[0])
        torch._foreach_abs_(grads)
        torch._foreach_add_(grads, eps)
        torch._foreach_mul_(peaks, betas[1])
        torch._foreach_maximum_(peaks, grads)
        moves = torch._foreach_div(means, peaks)
        # Parameters share one tensor as their count, unless some have missed an update.
        rates = {id(count): (lr / (1 - betas[0] ** count.double())).float() for count in set(counts)}
        if len(rates) == 1:
            torch._foreach_mul_(moves, rates[id(counts[0])])
        else:
            torch._foreach_mul_(moves, [rates[id(count)] for count in counts])
        torch._foreach_sub_(weights, moves)

    # This kernel ignores `found_inf`.
    return _make_adam(
        apply_adamax_, ParameterGroups(learning_rate, weight_decay), betas, eps, skips_on_device=False
    )


@_record_settings
def rmsprop(
    learning_rate: PerPattern, alpha: float = 0.99, eps: float = 1e-8, weight_decay: PerPattern = 0.0
) -> Transform:
    """Returns RMSprop, which matches `torch.optim.RMSprop` without momentum.

    For each parameter θ with the gradient g:

        g ← g + weight_decay · θ
        s ← alpha · s + (1 - alpha) · g²
        θ ← θ - learning_rate · g / (√s + eps)

    Args:
        learning_rate: one number, or (pattern, number) pairs of which the first that matches a parameter's
            name counts, such as [("backbone.*", 1e-5), ("*", 1e-3)].
        alpha: the share of s that each update keeps, from 0 to below 1.
        eps: keeps the divisor above 0.
        weight_decay: the factor of θ that is added to the gradient, as one number or by pattern.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.rmsprop(0.01)
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([5.0, -0.01])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9000, 1.1000])
    """
    require(0 <= alpha < 1, f"alpha must be from 0 to below 1, not {alpha}.")
    groups = ParameterGroups(learning_rate, weight_decay)

    def init(params: Params) -> Tree:
        groups.check(params)
        return {"square": _zeros_like(params)}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        for rate, decay, (weights, gradients, squares) in groups.of(params, grads, state["square"]):
            if decay:
                torch._foreach_add_(gradients, weights, alpha=decay)
            torch._foreach_mul_(squares, alpha)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - alpha)
            roots = torch._foreach_sqrt(squares)
            torch._foreach_add_(roots, eps)
            torch._foreach_addcdiv_(weights, gradients, roots, -rate * lr_scale)

    return Transform(init, SkippableUpdate(update_, skips_on_device=False), dict(groups.rates))


@_record_settings
def clip_weights(limit: float) -> Transform:
    """Returns a transform that clamps each element of the parameters. It goes after the optimizer.

        θ ← min(max(θ, -limit), limit)

    Args:
        limit: the largest absolute value of an element.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.chain([purestep.sgd(0.1, momentum=0), purestep.clip_weights(1.0)])
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([1.0, -1.0])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9000, 1.0000])
    """
    clip = clip_by_value(limit)

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        # `clip` clamps its second argument, so the parameters take the place of the gradients.
        clamp_ = partial(clip.update_, grads, params, state, lr_scale)
        if applied is None:
            clamp_()
        else:
            update_if_(applied, params, clamp_)

    return Transform(clip.init, SkippableUpdate(update_))


@_record_settings
def lookahead(period: int = 5, alpha: float = 0.5) -> Transform:
    """Returns Lookahead (Zhang and others, 2019), which goes after an optimizer.

    It keeps a slow copy of each parameter θ. After every `period` updates:

        slow ← slow + alpha · (θ - slow)
        θ ← slow

    Args:
        period: the number of updates between two moves of the slow copy.
        alpha: the share of the way to θ that the slow copy moves.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.chain([purestep.sgd(0.1, momentum=0), purestep.lookahead(period=1)])
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([1.0, -2.0])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9500, 1.1000])
    """
    require_int("period", period)

    def init(params: Params) -> Tree:
        return {"count": _make_counter(params), "slow": clone(params)}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        fast = [params[name] for name in grads]
        slow = [state["slow"][name] for name in grads]
        is_due = count_update_(state["count"], applied) % period == 0
        if applied is not None:
            is_due = is_due & applied
        lerp_if_(is_due, slow, fast, alpha)
        assign_if_(is_due, fast, slow)

    return Transform(init, SkippableUpdate(update_))


def _make_adam(
    kernel: Callable[..., None],
    groups: ParameterGroups,
    betas: tuple[float, float],
    eps: float,
    skips_on_device: bool = True,
) -> Transform:
    """Returns a variant of Adam, whose `kernel` takes the arguments of `torch._fused_adam_`."""
    require(len(betas) == 2 and all(0 <= beta < 1 for beta in betas), f"betas {betas} must lie in [0, 1).")

    def init(params: Params) -> Tree:
        groups.check(params)
        return {
            "count": _make_counter(params),
            "mean": _zeros_like(params),
            "square": _zeros_like(params),
            MISSED: {},
        }

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        count = count_update_(state["count"], applied).float()
        found_inf = _make_skip_flag(applied)
        count_missed_(state, params, grads, applied)
        # The correction of the moments' bias goes by each parameter's own number of updates.
        counts = {name: count - state[MISSED][name] if name in state[MISSED] else count for name in grads}
        for rate, decay, (*tensors, steps) in groups.of(
            params, grads, state["mean"], state["square"], counts
        ):
            kernel(
                *tensors, [], steps,
                lr=rate * lr_scale, weight_decay=decay, beta1=betas[0], beta2=betas[1], eps=eps,
                amsgrad=False, maximize=False, found_inf=found_inf,
            )  # fmt: skip

    return Transform(init, SkippableUpdate(update_, skips_on_device=skips_on_device), dict(groups.rates))


def _make_skip_flag(applied: Tensor | None) -> Tensor | None:
    """Returns the `found_inf` with which torch's fused optimizers skip an update."""
    return None if applied is None else (~applied).float()


def _zeros_like(params: Params) -> Params:
    return {name: param.new_zeros(param.shape) for name, param in params.items()}


def _make_counter(params: Params) -> Tensor:
    return next(iter(params.values())).new_zeros((), dtype=torch.int64)
