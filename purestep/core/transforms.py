"""What an optimizer is: a small transform that chains with others, as in Optax.

    optimizer = chain([clip_by_norm(10.0), sgd(0.1, momentum=0.9), lookahead()])

Each transform is written once, in place. The pure `update` copies its arguments and runs the same code, so
donating a state never changes the bits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import cast

import optree
import torch
from torch import Tensor

from purestep.core.conditional_updates import update_if_
from purestep.core.foreach_kernels import copy_all_, has_list_kernels, host_can_read
from purestep.core.fsdp.norms import compute_norms, distrust_kept_norms
from purestep.core.object_contents import find_contents
from purestep.core.patterns import PerPattern, assign_values, parse_rules
from purestep.core.trees import Params, Tree, clone, map_tensors
from purestep.utils.errors import UserError, require

# Under this key, an optimizer's state has a counter for each parameter that has missed an update.
MISSED = "missed"


@dataclass(frozen=True)
class Transform:
    """An optimizer, or one part of it such as clipping, as two functions.

    Attributes:
        init: `init(params)` returns the first state, as a tree of tensors.
        update_: `update_(params, grads, state, lr_scale)` works in place, and may overwrite the first three.
            `lr_scale` is the schedule's factor for this step.
        learning_rates: the rate before the schedule for each pattern of names, for the logs.
        settings: texts such as {"adamw.eps": "1e-08"}, by which `fit` names what differs from a stored run.

    Example:
        >>> import torch, purestep
        >>> def update_(params, grads, state, lr_scale):
        ...     for name, grad in grads.items():
        ...         params[name].sub_(0.1 * lr_scale * grad.sign())
        >>> sign_descent = purestep.Transform(init=lambda params: {}, update_=update_)
        >>> params = {"w": torch.ones(2)}
        >>> sign_descent.update(params, {"w": torch.tensor([5.0, -2.0])}, sign_descent.init(params))
        ({'w': tensor([0.9000, 1.1000])}, {})
    """

    init: Callable[[Params], Tree]
    update_: Callable[[Params, Params, Tree, float], None]
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)

    def update(
        self, params: Params, grads: Params, state: Tree, lr_scale: float = 1.0
    ) -> tuple[Params, Tree]:
        """Returns the new params and state, and leaves its arguments alone.

        Args:
            params: the parameters, by name.
            grads: a gradient of the same shape for each. A parameter without one stays as it is.
            state: the result of `init`, or of the previous update.
            lr_scale: multiplies every learning rate.
        """
        new_params = {name: _copy_contiguous(param) for name, param in params.items()}
        grads = {name: _copy_contiguous(grads[name]) for name in params if name in grads}
        state = clone(state)
        apply_if_(None, self, new_params, grads, state, lr_scale)
        return new_params, state


def _copy_contiguous(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class SkippableUpdate:
    """The `update_` of a built-in transform, which can skip itself and so needs no copy to fall back on.

    Attributes:
        run_: an `update_` with a fifth argument: bool [] that says whether to update, or None for always. It
            leaves alone the parameters that have no gradient.
        changes_only_gradients: True for clipping, which must come before the optimizer.
        skips_on_device: False if `run_` can't use the fifth argument. That is then always None.
    """

    run_: Callable[[Params, Params, Tree, float, Tensor | None], None]
    changes_only_gradients: bool = False
    skips_on_device: bool = True

    def __call__(self, params: Params, grads: Params, state: Tree, lr_scale: float) -> None:
        self.run_(params, grads, state, lr_scale, None)


def init_on_device(transform: Transform, params: Params) -> Tree:
    """Returns `transform.init(params)`. The state of a user's transform is moved to the params' device.

    A GPU decides by itself whether a step is skipped, and couldn't take back a change on the host.
    """
    state = transform.init(params)
    if isinstance(transform.update_, SkippableUpdate) or not params:
        return state
    device = next(iter(params.values())).device
    return map_tensors(lambda leaf: leaf.to(device), state)


def apply_if_(
    applied: Tensor | None, transform: Transform, params: Params, grads: Params, state: Tree, lr_scale: float
) -> None:
    """Calls `transform.update_`, unless the update is skipped.

    Args:
        applied: bool [], or None for True. If it is False, `params` and `state` stay as they are.
        transform: the optimizer.
        params: the parameters, which are overwritten.
        grads: their gradients, which may be overwritten. As in PyTorch, a parameter that has none stays as it
            is, and so does its part of the state.
        state: the optimizer's state, which is overwritten.
        lr_scale: multiplies every learning rate.
    """
    update_ = transform.update_
    is_built_in = isinstance(update_, SkippableUpdate)
    if not is_built_in:
        distrust_kept_norms(grads)

    def update_in_place_() -> None:
        with nullcontext() if is_built_in else _spare_unreached(params, grads, state):
            result = cast(Callable[..., object], update_)(params, grads, state, lr_scale)
            if result is not None:
                _refuse_new_values(result, (params, grads, state))

    if applied is None:
        update_in_place_()
    elif (
        isinstance(update_, SkippableUpdate)
        and update_.skips_on_device
        and has_list_kernels()
        and not host_can_read(applied)
    ):
        update_.run_(params, grads, state, lr_scale, applied)
    else:
        update_if_(applied, (params, state), update_in_place_)


@contextmanager
def _spare_unreached(params: Params, grads: Params, state: Tree) -> Iterator[None]:
    """Gives a user's transform zeros for the missing gradients, and takes back what it makes of those."""
    unreached = params.keys() - grads.keys()
    if not unreached:
        yield
        return

    def list_leaves() -> list[Tensor]:
        paths, leaves, _ = optree.tree_flatten_with_path((params, state))  # type: ignore[arg-type,var-annotated]
        return [leaf for path, leaf in zip(paths, leaves, strict=True) if unreached.intersection(path)]

    originals = clone(list_leaves())
    grads.update({name: torch.zeros_like(params[name]) for name in unreached})
    yield
    for name in unreached:
        del grads[name]
    copy_all_(list_leaves(), originals)


def _refuse_new_values(result: object, arguments: Tree) -> None:
    """Raises if what an `update_` has returned holds tensors that weren't among its arguments."""
    if isinstance(result, Tensor) and result.ndim == 0:  # `clip_grad_norm_` returns the norm.
        return
    argument_ids = set(map(id, optree.tree_leaves(arguments)))
    require(
        all(id(x) in argument_ids for x in find_contents(result).values() if isinstance(x, Tensor)),
        "A Transform's update_ has returned new tensors, which would be lost. Unlike in Optax, it must "
        "overwrite the params, the gradients or its state in place, and return nothing.",
    )


def require_transform(optimizer: object) -> None:
    """Raises a `UserError` unless the optimizer is a `Transform`."""
    if isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(
            "A torch optimizer holds the model's own parameters. Give a function that makes one, as in "
            f"purestep.from_torch(lambda params: torch.optim.{type(optimizer).__name__}(params, ...))."
        )
    require(
        isinstance(optimizer, Transform), "Give an optimizer such as purestep.adamw(...) or from_torch(...)."
    )


def count_update_(count: Tensor, applied: Tensor | None) -> Tensor:
    """Adds 1 to `count`, int64 [], unless `applied` is False, and returns it."""
    return count.add_(1 if applied is None else applied)


def count_missed_(state: Tree, params: Params, grads: Params, applied: Tensor | None) -> None:
    """Counts this update in `state[MISSED]` for each of the `params` without `grads`, if it is `applied`."""
    if len(grads) < len(params):
        for name in params.keys() - grads.keys():
            if name not in state[MISSED]:
                state[MISSED][name] = torch.zeros_like(state["count"])
            count_update_(state[MISSED][name], applied)


def chain(transforms: Sequence[Transform]) -> Transform:
    """Returns the optimizer that applies several transforms, one after the other.

    Args:
        transforms: in the order in which they apply. Clipping of the gradients goes before the optimizer, and
            `lookahead` and `clip_weights` go after it.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.chain([purestep.clip_by_value(1.0), purestep.sgd(0.1, momentum=0)])
        >>> params = {"w": torch.ones(2)}
        >>> params, state = optimizer.update(params, {"w": torch.tensor([0.5, 30.0])}, optimizer.init(params))
        >>> params["w"]
        tensor([0.9500, 0.9000])
    """
    _require_clipping_first(transforms)

    def init(params: Params) -> Tree:
        return tuple(init_on_device(transform, params) for transform in transforms)

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        for transform, transform_state in zip(transforms, state, strict=True):
            apply_if_(applied, transform, params, grads, transform_state, lr_scale)
            distrust_kept_norms(grads)

    learning_rates: dict[str, float] = {}
    settings: dict[str, str] = {}
    for transform in transforms:
        learning_rates.update(transform.learning_rates)
        settings.update(transform.settings)
    update = SkippableUpdate(update_, changes_only_gradients=all(map(_is_clipping, transforms)))
    return Transform(init, update, learning_rates, settings)


def _is_clipping(transform: Transform) -> bool:
    return isinstance(transform.update_, SkippableUpdate) and transform.update_.changes_only_gradients


def _require_clipping_first(transforms: Sequence[Transform]) -> None:
    """Raises if gradients are clipped after the last transform that reads them."""
    readers = [
        index
        for index, transform in enumerate(transforms)
        # A user's transform might read the gradients, even if it has no learning rate.
        if transform.learning_rates or not isinstance(transform.update_, SkippableUpdate)
    ]
    if readers:
        require(
            not any(map(_is_clipping, list(transforms)[readers[-1] :])),
            "In this chain, clipping comes after the optimizer and has no effect. Put it first.",
        )


def global_norm(tensors: Params) -> Tensor:
    """Returns the L2 norm of all elements of the `tensors`, as float []."""
    return torch.stack(compute_norms(tensors)).norm()


class ParameterGroups:
    """The groups of parameters that share a learning rate and a decay, like torch's `param_groups`.

    Args:
        learning_rate: a number, or (pattern, number) pairs of which the first match counts.
        weight_decay: the same for the decay.

    Attributes:
        rates: the learning rates as (pattern, number) pairs.

    Example:
        >>> import torch
        >>> groups = ParameterGroups(0.1, weight_decay=[("bias", 0), ("*", 0.01)])
        >>> list(groups.of({"weight": torch.ones(1), "bias": torch.zeros(1)}))
        [(0.1, 0.01, [[tensor([1.])]]), (0.1, 0.0, [[tensor([0.])]])]
    """

    def __init__(self, learning_rate: PerPattern, weight_decay: PerPattern) -> None:
        self.rates = parse_rules(learning_rate, "learning_rate")
        self._decays = parse_rules(weight_decay, "weight_decay")
        self._get_groups = cache(self._group_names)

    def _group_names(self, names: tuple[str, ...]) -> dict[tuple[float, float], list[str]]:
        rates = assign_values(self.rates, names, "learning_rate")
        decays = assign_values(self._decays, names, "weight_decay")
        groups = defaultdict(list)
        for name in names:
            groups[rates[name], decays[name]].append(name)
        return groups

    def check(self, params: Params) -> None:
        """Raises if a pattern matches none of the `params`, or one of those matches no pattern."""
        self._get_groups(tuple(params))

    def of(self, *trees: Params) -> Iterator[tuple[float, float, list[list[Tensor]]]]:
        """Yields for each group its rate, its decay, and one list of its tensors from each dictionary.

        Each group has one dtype, as a GPU's fused kernels need.

        Args:
            trees: dictionaries by the parameters' names, the parameters first. A name that the shortest lacks
                is left out, as that of a parameter without a gradient is.
        """
        params = trees[0]
        shortest = min(trees, key=len)
        for (rate, decay), members in self._get_groups(tuple(params)).items():
            names_by_dtype = defaultdict(list)
            for name in members:
                if name in shortest:
                    names_by_dtype[params[name].dtype].append(name)
            for names in names_by_dtype.values():
                yield rate, decay, [[tree[name] for name in names] for tree in trees]
