"""The built-in optimizers and clippings, which match `torch.optim` and use its fused or foreach kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import ParamSpec

import torch
from torch import Tensor

from purestep.core.gating import assign_if_, lerp_if_, update_if_
from purestep.core.patterns import PerPattern
from purestep.core.transforms import (
    MISSED,
    Gated,
    ParameterGroups,
    Transform,
    count_missed_,
    count_update_,
    global_norm,
)
from purestep.core.trees import Params, Tree, clone, host_can_read
from purestep.utils.errors import UserError, require, require_int
from purestep.utils.reprs import settings_of

P = ParamSpec("P")


def _noting_settings(make: Callable[P, Transform]) -> Callable[P, Transform]:
    @wraps(make)
    def noting(*args: P.args, **kwargs: P.kwargs) -> Transform:
        return replace(make(*args, **kwargs), settings=settings_of(make, args, kwargs))

    return noting


@_noting_settings
def clip_by_norm(max_norm: float) -> Transform:
    """Scales the gradients down to a global L2 norm of `max_norm`, like `clip_grad_norm_`."""
    require(max_norm > 0, f"max_norm must be above 0, not {max_norm}.")

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        factor = (max_norm / (global_norm(grads) + 1e-6)).clamp(max=1.0)
        if not (host_can_read(factor) and factor == 1):
            torch._foreach_mul_(list(grads.values()), factor)

    return Transform(lambda params: (), Gated(update_, changes_only_gradients=True))


@_noting_settings
def clip_by_value(limit: float) -> Transform:
    """Clamps each gradient element to ±`limit`."""
    require(limit > 0, f"limit must be above 0, not {limit}.")

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        torch._foreach_clamp_min_(list(grads.values()), -limit)
        torch._foreach_clamp_max_(list(grads.values()), limit)

    return Transform(lambda params: (), Gated(update_, changes_only_gradients=True))


@_noting_settings
def sgd(
    learning_rate: PerPattern,
    momentum: float | None = None,
    weight_decay: PerPattern = 0.0,
    nesterov: bool = False,
) -> Transform:
    """SGD. `momentum` must be given, and may be 0.

    v ← momentum · v + g + weight_decay · θ, then θ ← θ - learning_rate · v.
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
        found_inf = _found_inf(applied)
        for rate, decay, (weights, gradients, *velocity) in groups.of(params, grads, *state.values()):
            torch._fused_sgd_(
                weights, gradients, velocity[0] if velocity else [],
                lr=rate * lr_scale, weight_decay=decay, momentum=momentum, nesterov=nesterov,
                dampening=0.0, maximize=False, is_first_step=False, found_inf=found_inf,
            )  # fmt: skip

    return Transform(init, Gated(update_), dict(groups.rates))


@_noting_settings
def adam(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.0,
) -> Transform:
    """Adam. The decay is added to the gradient."""
    return _adam(torch._fused_adam_, ParameterGroups(learning_rate, weight_decay), betas, eps)


@_noting_settings
def adamw(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.01,
) -> Transform:
    """Adam with decoupled decay: θ ← θ · (1 - learning_rate · weight_decay) before each update."""
    return _adam(torch._fused_adamw_, ParameterGroups(learning_rate, weight_decay), betas, eps)


@_noting_settings
def adamax(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.0,
) -> Transform:
    """Adam with a decaying maximum of |g| in place of the root of the mean square."""

    def kernel(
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
        rates = {id(count): (lr / (1 - betas[0] ** count.double())).float() for count in set(counts)}
        if len(rates) == 1:
            torch._foreach_mul_(moves, rates[id(counts[0])])
        else:
            torch._foreach_mul_(moves, [rates[id(count)] for count in counts])
        torch._foreach_sub_(weights, moves)

    # This kernel ignores `found_inf`.
    return _adam(kernel, ParameterGroups(learning_rate, weight_decay), betas, eps, skips_on_device=False)


@_noting_settings
def rmsprop(
    learning_rate: PerPattern, alpha: float = 0.99, eps: float = 1e-8, weight_decay: PerPattern = 0.0
) -> Transform:
    """RMSprop.

    s ← alpha · s + (1 - alpha) · g², then θ ← θ - learning_rate · g / (√s + eps).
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

    return Transform(init, Gated(update_, skips_on_device=False), dict(groups.rates))


@_noting_settings
def clip_weights(limit: float) -> Transform:
    """Clamps each parameter to ±`limit`. It goes after the optimizer."""
    clip = clip_by_value(limit)

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        clamp_ = partial(clip.update_, grads, params, state, lr_scale)
        clamp_() if applied is None else update_if_(applied, params, clamp_)

    return Transform(clip.init, Gated(update_))


@_noting_settings
def lookahead(period: int = 5, alpha: float = 0.5) -> Transform:
    """Lookahead, which goes after an optimizer.

    After every `period` updates: slow ← slow + alpha · (θ - slow), then θ ← slow.
    """
    require_int("period", period)

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        fast, slow = [params[name] for name in grads], [state["slow"][name] for name in grads]
        is_due = count_update_(state["count"], applied) % period == 0
        is_due = is_due if applied is None else is_due & applied
        lerp_if_(is_due, slow, fast, alpha)
        assign_if_(is_due, fast, slow)

    return Transform(lambda params: {"count": _counter(params), "slow": clone(params)}, Gated(update_))


def _adam(
    kernel: Callable[..., None],
    groups: ParameterGroups,
    betas: tuple[float, float],
    eps: float,
    skips_on_device: bool = True,
) -> Transform:
    require(len(betas) == 2 and all(0 <= beta < 1 for beta in betas), f"betas {betas} must lie in [0, 1).")

    def init(params: Params) -> Tree:
        groups.check(params)
        return {
            "count": _counter(params),
            "mean": _zeros_like(params),
            "square": _zeros_like(params),
            MISSED: {},
        }

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        count, found_inf = count_update_(state["count"], applied).float(), _found_inf(applied)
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

    return Transform(init, Gated(update_, skips_on_device=skips_on_device), dict(groups.rates))


def _found_inf(applied: Tensor | None) -> Tensor | None:
    """The flag with which torch's fused optimizers skip an update."""
    return None if applied is None else (~applied).float()


def _zeros_like(params: Params) -> Params:
    return {name: param.new_zeros(param.shape) for name, param in params.items()}


def _counter(params: Params) -> Tensor:
    return next(iter(params.values())).new_zeros((), dtype=torch.int64)
