"""What an optimizer is: a small transform that chains with others, as in Optax.

    optimizer = chain([clip_by_norm(10.0), sgd(0.1), lookahead()])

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

from purestep.core.contents import contents
from purestep.core.gating import update_if_
from purestep.core.patterns import PerPattern, as_rules, assign
from purestep.core.trees import Params, Tree, clone, copy_all_, has_list_kernels, host_can_read, map_tensors
from purestep.utils.errors import UserError, require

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


def init_on_device(transform: Transform, params: Params) -> Tree:
    """Returns `transform.init(params)`. For a user's own transform, it is moved to the params' device.

    A GPU decides by itself whether a step is skipped, and couldn't take back a change on the host.
    """
    state = transform.init(params)
    if isinstance(transform.update_, Gated) or not params:
        return state
    device = next(iter(params.values())).device
    return map_tensors(lambda leaf: leaf.to(device), state)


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


def count_update_(count: Tensor, applied: Tensor | None) -> Tensor:
    """Adds 1 to the counter unless the update is skipped, and returns it."""
    return count.add_(1 if applied is None else applied)


def count_missed_(state: Tree, params: Params, grads: Params, applied: Tensor | None) -> None:
    """Counts in `state[MISSED]` the updates that each parameter has had no gradient for."""
    if len(grads) < len(params):
        for name in params.keys() - grads.keys():
            if name not in state[MISSED]:
                state[MISSED][name] = torch.zeros_like(state["count"])
            count_update_(state[MISSED][name], applied)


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
        lambda params: tuple(init_on_device(each, params) for each in transforms),
        Gated(update_, all(is_clipping)),
        rates,
        {name: value for each in transforms for name, value in each.settings.items()},
    )


def global_norm(tensors: Params) -> Tensor:
    """The L2 norm of all elements. Sorting keeps its bits independent of the dictionary's order."""
    return torch.stack(torch._foreach_norm([tensors[name] for name in sorted(tensors)])).norm()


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
        """For each group: its rate, its decay, and its tensors from each tree, of the names that all have.

        The first tree has the parameters. Each group has one dtype, as a GPU's fused kernels need.
        """
        params, shortest = trees[0], min(trees, key=len)
        for (rate, decay), members in self._sorted(tuple(params)).items():
            names_by_dtype = defaultdict(list)
            for name in members:
                if name in shortest:
                    names_by_dtype[params[name].dtype].append(name)
            for names in names_by_dtype.values():
                yield rate, decay, [[tree[name] for name in names] for tree in trees]
