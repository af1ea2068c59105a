"""Optimizers as small transforms that chain, as in Optax, and that match `torch.optim`.

    optimizer = chain([clip_by_norm(10.0), sgd(0.1), lookahead()])

Each transform is written once, in place, on torch's fused or foreach kernels. The pure `update` copies its
arguments and runs the same code, so donating a state never changes the bits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from typing import ParamSpec, cast

import optree
import torch
from torch import Tensor

from purestep.base.errors import UserError, require, require_int
from purestep.base.reprs import settings_of
from purestep.core.contents import contents
from purestep.core.gating import assign_if_, lerp_if_, update_if_
from purestep.core.patterns import PerPattern, as_rules, assign
from purestep.core.trees import Params, Tree, clone, copy_all_, has_list_kernels, host_can_read

P = ParamSpec("P")
# A dictionary in an optimizer's state. It has a counter only for a parameter that has missed an update.
MISSED = "missed"


@dataclass(frozen=True)
class Transform:
    """An optimizer, or one part of it such as clipping, as two functions.

    `init(params)` returns its state. `update_(params, grads, state, lr_scale)` may overwrite all three.
    `learning_rates` maps each name pattern to its rate before the schedule, for the logs. By `settings`, such
    as {"adamw.eps": "1e-08"}, `fit` names what differs from a stored run.
    """

    init: Callable[[Params], Tree]
    update_: Callable[[Params, Params, Tree, float], None]
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)

    def update(
        self, params: Params, grads: Params, state: Tree, lr_scale: float = 1.0
    ) -> tuple[Params, Tree]:
        """Returns the new params and state, and leaves its arguments alone."""
        params, grads = (
            {x: tree[x].detach().clone(memory_format=torch.contiguous_format) for x in params if x in tree}
            for tree in (params, grads)
        )
        state = clone(state)
        apply_if_(None, self, params, grads, state, lr_scale)
        return params, state


@dataclass(frozen=True)
class Gated:
    """An `update_` that needs no copy of the weights to fall back on.

    `run_` takes a fifth argument: the boolean scalar that says whether to update, or None for always. Unless
    it `skips_on_device`, that is always None. It leaves alone the parameters that `grads` lacks.
    """

    run_: Callable[[Params, Params, Tree, float, Tensor | None], None]
    changes_only_gradients: bool = False
    skips_on_device: bool = True

    def __call__(self, params: Params, grads: Params, state: Tree, lr_scale: float) -> None:
        self.run_(params, grads, state, lr_scale, None)


def apply_if_(
    applied: Tensor | None, transform: Transform, params: Params, grads: Params, state: Tree, lr_scale: float
) -> None:
    """`transform.update_`, which leaves `params` and `state` as they are if the scalar `applied` is False.

    As in PyTorch, a parameter that has no entry in `grads` stays as it is, and so does its part of the state.
    """
    update_ = transform.update_

    def update_in_place_() -> None:
        with nullcontext() if isinstance(update_, Gated) else _sparing_unreached(params, grads, state):
            result = cast(Callable[..., object], update_)(params, grads, state, lr_scale)
            if result is not None:
                _refuse_new_values(result, (params, grads, state))

    is_gated = isinstance(update_, Gated) and update_.skips_on_device
    if applied is None:
        update_in_place_()
    elif is_gated and has_list_kernels() and not host_can_read(applied):
        cast(Gated, update_).run_(params, grads, state, lr_scale, applied)
    else:
        update_if_(applied, (params, state), update_in_place_)


@contextmanager
def _sparing_unreached(params: Params, grads: Params, state: Tree) -> Iterator[None]:
    """A user's transform gets zeros for the missing gradients, and what it makes of those is taken back."""
    unreached = params.keys() - grads.keys()

    def list_leaves() -> list[Tensor]:
        paths, leaves, _ = optree.tree_flatten_with_path((params, state))  # type: ignore[arg-type,var-annotated]
        return [leaf for path, leaf in zip(paths, leaves, strict=True) if unreached.intersection(path)]

    originals = clone(list_leaves()) if unreached else []
    grads.update({name: torch.zeros_like(params[name]) for name in unreached})
    yield
    for name in unreached:
        del grads[name]
    if unreached:
        copy_all_(list_leaves(), originals)


def require_transform(optimizer: object) -> None:
    """Raises unless the optimizer is one of purestep's."""
    if isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(
            "A torch optimizer holds the model's own parameters. Give a function that makes one, as in "
            f"purestep.from_torch(lambda params: torch.optim.{type(optimizer).__name__}(params, ...))."
        )
    require(
        isinstance(optimizer, Transform), "Give an optimizer such as purestep.adamw(...) or from_torch(...)."
    )


def count_missed_(state: Tree, params: Params, grads: Params, applied: Tensor | None) -> None:
    """Counts in `state[MISSED]` the updates that each parameter has had no gradient for."""
    if len(grads) < len(params):
        for name in params.keys() - grads.keys():
            if name not in state[MISSED]:
                state[MISSED][name] = torch.zeros_like(state["count"])
            _counted_(state[MISSED][name], applied)


def _noting_settings(make: Callable[P, Transform]) -> Callable[P, Transform]:
    @wraps(make)
    def noting(*args: P.args, **kwargs: P.kwargs) -> Transform:
        return replace(make(*args, **kwargs), settings=settings_of(make, args, kwargs))

    return noting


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
        {name: value for each in transforms for name, value in each.settings.items()},
    )


def global_norm(tensors: Params) -> Tensor:
    """The L2 norm of all elements. Sorting keeps its bits independent of the dictionary's order."""
    return torch.stack(torch._foreach_norm([tensors[name] for name in sorted(tensors)])).norm()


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
        return {"square": zeros_like(params)}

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
        """For each group: its rate, its decay, and its tensors from each tree, of the names that all have."""
        shortest = min(trees, key=len)
        for (rate, decay), members in self._sorted(tuple(trees[0])).items():
            if names := [name for name in members if name in shortest]:
                yield rate, decay, [[tree[name] for name in names] for tree in trees]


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
            "mean": zeros_like(params),
            "square": zeros_like(params),
            MISSED: {},
        }

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        count, found_inf = _counted_(state["count"], applied).float(), _found_inf(applied)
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


def _counted_(count: Tensor, applied: Tensor | None) -> Tensor:
    return count.add_(1 if applied is None else applied)


def zeros_like(params: Params) -> Params:
    return {name: param.new_zeros(param.shape) for name, param in params.items()}


def _counter(params: Params) -> Tensor:
    return next(iter(params.values())).new_zeros((), dtype=torch.int64)
