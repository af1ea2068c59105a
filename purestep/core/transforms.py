"""Optimizers as small transforms that chain, as in Optax, and that match `torch.optim`.

    optimizer = chain([clip_by_norm(10.0), sgd(0.1), lookahead()])

Each transform is written once, in place, on torch's fused or foreach kernels. The pure `update` copies its
arguments and runs the same code, so donating a state never changes the bits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import cast

import optree
import torch
from torch import Tensor

from purestep.base.errors import require, require_int
from purestep.core.contents import contents
from purestep.core.gating import assign_if_, lerp_if_, update_if_
from purestep.core.patterns import PerPattern, as_rules, assign
from purestep.core.trees import Params, Tree, clone, has_list_kernels, host_can_read


@dataclass(frozen=True)
class Transform:
    """An optimizer, or one part of it such as clipping, as two functions.

    `init(params)` returns its state. `update_(params, grads, state, lr_scale)` may overwrite all three.
    `learning_rates` maps each name pattern to its rate before the schedule, for the logs.
    """

    init: Callable[[Params], Tree]
    update_: Callable[[Params, Params, Tree, float], None]
    learning_rates: Mapping[str, float] = field(default_factory=dict)

    def update(
        self, params: Params, grads: Params, state: Tree, lr_scale: float = 1.0
    ) -> tuple[Params, Tree]:
        """Returns the new params and state, and leaves its arguments alone."""
        params, grads = (
            {name: tree[name].detach().clone(memory_format=torch.contiguous_format) for name in params}
            for tree in (params, grads)
        )
        state = clone(state)
        apply_if_(None, self, params, grads, state, lr_scale)
        return params, state


@dataclass(frozen=True)
class Gated:
    """An `update_` that can skip itself on the device, without a copy of the weights to fall back on.

    `run_` takes a fifth argument: the boolean scalar that says whether to update, or None for always.
    """

    run_: Callable[[Params, Params, Tree, float, Tensor | None], None]
    changes_only_gradients: bool = False

    def __call__(self, params: Params, grads: Params, state: Tree, lr_scale: float) -> None:
        self.run_(params, grads, state, lr_scale, None)


def apply_if_(
    applied: Tensor | None, transform: Transform, params: Params, grads: Params, state: Tree, lr_scale: float
) -> None:
    """`transform.update_`, which leaves `params` and `state` as they are if the scalar `applied` is False."""
    update_ = transform.update_

    def update_in_place_() -> None:
        result = cast(Callable[..., object], update_)(params, grads, state, lr_scale)
        if result is not None:
            _refuse_new_values(result, (params, grads, state))

    if applied is None:
        update_in_place_()
    elif isinstance(update_, Gated) and has_list_kernels() and not host_can_read(applied):
        update_.run_(params, grads, state, lr_scale, applied)
    else:
        update_if_(applied, (params, state), update_in_place_)


def _refuse_new_values(result: object, arguments: Tree) -> None:
    given = set(map(id, optree.tree_leaves(arguments)))
    is_norm = isinstance(result, Tensor) and result.ndim == 0  # as `clip_grad_norm_` returns
    require(
        is_norm or all(id(x) in given for x in contents(result).values() if isinstance(x, Tensor)),
        "A Transform's update_ has returned new tensors, which would be lost. Unlike in Optax, it must "
        "overwrite the params, the gradients or its state in place, and return nothing.",
    )


def chain(transforms: Sequence[Transform]) -> Transform:
    """Applies the transforms in order. Clipping goes before the optimizer, and Lookahead after it."""
    is_clipping = [isinstance(x.update_, Gated) and x.update_.changes_only_gradients for x in transforms]
    # A transform of the user's own might still read the gradients.
    readers = [i for i, x in enumerate(transforms) if x.learning_rates or not isinstance(x.update_, Gated)]
    require(
        not (readers and any(is_clipping[readers[-1] :])),
        "In this chain, clipping comes after the optimizer and has no effect. Put it first.",
    )

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        for transform, own_state in zip(transforms, state, strict=True):
            apply_if_(applied, transform, params, grads, own_state, lr_scale)

    rates = {pattern: rate for each in transforms for pattern, rate in each.learning_rates.items()}
    return Transform(
        lambda params: tuple(each.init(params) for each in transforms),
        Gated(update_, all(is_clipping)),
        rates,
    )


def global_norm(tensors: Params) -> Tensor:
    """The L2 norm of all elements. Sorting keeps its bits independent of the dictionary's order."""
    return torch.stack(torch._foreach_norm([tensors[name] for name in sorted(tensors)])).norm()


def clip_by_norm(max_norm: float) -> Transform:
    """Scales the gradients down to a global L2 norm of `max_norm`, like `clip_grad_norm_`."""
    require(max_norm > 0, f"max_norm must be above 0, not {max_norm}.")

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        factor = (max_norm / (global_norm(grads) + 1e-6)).clamp(max=1.0)
        if not (host_can_read(factor) and factor == 1):
            torch._foreach_mul_(list(grads.values()), factor)

    return Transform(lambda params: (), Gated(update_, changes_only_gradients=True))


def clip_by_value(limit: float) -> Transform:
    """Clamps each gradient element to ±`limit`."""
    require(limit > 0, f"limit must be above 0, not {limit}.")

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        torch._foreach_clamp_min_(list(grads.values()), -limit)
        torch._foreach_clamp_max_(list(grads.values()), limit)

    return Transform(lambda params: (), Gated(update_, changes_only_gradients=True))


def sgd(
    learning_rate: PerPattern, momentum: float = 0.9, weight_decay: PerPattern = 0.0, nesterov: bool = False
) -> Transform:
    """SGD with momentum.

    v ← momentum · v + g + weight_decay · θ, then θ ← θ - learning_rate · v.
    """
    require(0 <= momentum < 1, f"momentum must be from 0 to below 1, not {momentum}.")
    groups = ParameterGroups(learning_rate, weight_decay)

    def init(params: Params) -> Tree:
        groups.check(params)
        return {"momentum": zeros_like(params)} if momentum else {}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        found_inf = _found_inf(applied)
        for rate, decay, (weights, gradients, *velocity) in groups.of(params, grads, *state.values()):
            torch._fused_sgd_(
                weights, gradients, velocity[0] if velocity else [],
                lr=rate * lr_scale, weight_decay=decay, momentum=momentum, nesterov=nesterov,
                dampening=0.0, maximize=False, is_first_step=False, found_inf=found_inf,
            )  # fmt: skip

    return Transform(init, Gated(update_), dict(groups.rates))


def adam(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.0,
) -> Transform:
    """Adam. The decay is added to the gradient."""
    return _adam(torch._fused_adam_, ParameterGroups(learning_rate, weight_decay), betas, eps)


def adamw(
    learning_rate: PerPattern,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerPattern = 0.01,
) -> Transform:
    """Adam with decoupled decay: θ ← θ · (1 - learning_rate · weight_decay) before each update."""
    return _adam(torch._fused_adamw_, ParameterGroups(learning_rate, weight_decay), betas, eps)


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
        torch._foreach_mul_(moves, (lr / (1 - betas[0] ** counts[0].double())).float())
        torch._foreach_sub_(weights, moves)

    # This kernel ignores `found_inf`, so its update mustn't pass for a gated one.
    gated = _adam(kernel, ParameterGroups(learning_rate, weight_decay), betas, eps)
    return replace(gated, update_=partial(gated.update_))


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
        return {"square": zeros_like(params)}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float) -> None:
        for rate, decay, (weights, gradients, squares) in groups.of(params, grads, state["square"]):
            if decay:
                torch._foreach_add_(gradients, weights, alpha=decay)
            torch._foreach_mul_(squares, alpha)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - alpha)
            roots = torch._foreach_sqrt(squares)
            torch._foreach_add_(roots, eps)
            torch._foreach_addcdiv_(weights, gradients, roots, -rate * lr_scale)

    return Transform(init, update_, dict(groups.rates))


def clip_weights(limit: float) -> Transform:
    """Clamps each parameter to ±`limit`. It goes after the optimizer."""
    clip = clip_by_value(limit)

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        clamp_ = partial(clip.update_, grads, params, state, lr_scale)
        clamp_() if applied is None else update_if_(applied, params, clamp_)

    return Transform(clip.init, Gated(update_))


def lookahead(period: int = 5, alpha: float = 0.5) -> Transform:
    """Lookahead, which goes after an optimizer.

    After every `period` updates: slow ← slow + alpha · (θ - slow), then θ ← slow.
    """
    require_int("period", period)

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        fast, slow = list(params.values()), [state["slow"][name] for name in params]
        is_due = _counted_(state["count"], applied) % period == 0
        is_due = is_due if applied is None else is_due & applied
        lerp_if_(is_due, slow, fast, alpha)
        assign_if_(is_due, fast, slow)

    return Transform(lambda params: {"count": _counter(params), "slow": clone(params)}, Gated(update_))


class ParameterGroups:
    """Sorts parameters into groups that share a learning rate and a decay."""

    def __init__(self, learning_rate: PerPattern, weight_decay: PerPattern) -> None:
        self.rates = as_rules(learning_rate, "learning_rate")
        self._decays = as_rules(weight_decay, "weight_decay")
        self._sorted = cache(self._sort)

    def _sort(self, names: tuple[str, ...]) -> dict[tuple[float, float], list[str]]:
        rates = assign(self.rates, names, "learning_rate")
        decays = assign(self._decays, names, "weight_decay")
        groups = defaultdict(list)
        for name in names:
            groups[rates[name], decays[name]].append(name)
        return groups

    def check(self, params: Params) -> None:
        """Raises if a pattern matches no parameter, or a parameter no pattern."""
        self._sorted(tuple(params))

    def of(self, *trees: Params) -> Iterator[tuple[float, float, list[list[Tensor]]]]:
        """For each group: its rate, its decay, and its tensors from each tree."""
        for (rate, decay), names in self._sorted(tuple(trees[0])).items():
            yield rate, decay, [[tree[name] for name in names] for tree in trees]


def _adam(
    kernel: Callable[..., None], groups: ParameterGroups, betas: tuple[float, float], eps: float
) -> Transform:
    require(len(betas) == 2 and all(0 <= beta < 1 for beta in betas), f"betas {betas} must lie in [0, 1).")

    def init(params: Params) -> Tree:
        groups.check(params)
        return {"count": _counter(params), "mean": zeros_like(params), "square": zeros_like(params)}

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        count, found_inf = _counted_(state["count"], applied).float(), _found_inf(applied)
        for rate, decay, tensors in groups.of(params, grads, state["mean"], state["square"]):
            kernel(
                *tensors, [], [count] * len(tensors[0]),
                lr=rate * lr_scale, weight_decay=decay, beta1=betas[0], beta2=betas[1], eps=eps,
                amsgrad=False, maximize=False, found_inf=found_inf,
            )  # fmt: skip

    return Transform(init, Gated(update_), dict(groups.rates))


def _found_inf(applied: Tensor | None) -> Tensor | None:
    """The flag with which torch's fused optimizers skip an update."""
    return None if applied is None else (~applied).float()


def _counted_(count: Tensor, applied: Tensor | None) -> Tensor:
    return count.add_(1 if applied is None else applied)


def zeros_like(params: Params) -> Params:
    return {name: param.new_zeros(param.shape) for name, param in params.items()}


def _counter(params: Params) -> Tensor:
    return next(iter(params.values())).new_zeros((), dtype=torch.int64)
