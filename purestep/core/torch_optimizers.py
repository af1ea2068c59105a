"""Makes a `Transform` of a `torch.optim` optimizer, with all that it remembers in the `TrainState`.

A torch optimizer remembers values in one dictionary for each parameter, and one for each group. Here such a
dictionary's *owner* is the parameter's name, or "group 0" and so on. The transform's state has:

- "tensors" and "numbers": those values, by owner and then by name.
- "settings": a group's values as the user's function last gave them, to tell them from those a step changed.
- "count" and `MISSED`: the number of updates, and of those that each parameter has missed.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from purestep.core.checks.hidden_state import find_changes
from purestep.core.keys import fold_in, key, seeded
from purestep.core.memory import back_up_on_host
from purestep.core.transforms import MISSED, SkippableUpdate, Transform, count_missed_
from purestep.core.trees import Params, Tree, clone
from purestep.utils.errors import UserError, join_some, require

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class _Entry(NamedTuple):
    """One value that an optimizer remembers, as a tensor. Its `kind` is "tensors" or "numbers"."""

    kind: str
    owner: str
    name: str
    value: Tensor


def from_torch(make_optimizer: Callable[[Any], Optimizer], *, named: bool = False) -> Transform:
    """Returns any `torch.optim` optimizer that needs no closure as a `Transform`.

    Each update builds the optimizer anew and hands it its state, so that nothing is kept outside the
    `TrainState`. A schedule multiplies each group's "lr". On a GPU the host waits once in each step, to learn
    whether the update is skipped.

    Args:
        make_optimizer: gets the trained parameters as a list, and returns the optimizer.
        named: gives `make_optimizer` a dictionary by name instead, from which it can make groups.

    Example:
        >>> import torch, purestep
        >>> optimizer = purestep.from_torch(lambda params: torch.optim.Adagrad(params, lr=0.1))
        >>> params = {"w": torch.ones(2)}
        >>> grads = {"w": torch.tensor([5.0, -2.0])}
        >>> params, state = optimizer.update(params, grads, optimizer.init(params))
        >>> params["w"]
        tensor([0.9000, 1.1000])
    """

    def build_optimizer(params: Params, grads: Params) -> tuple[Optimizer, dict[str, nn.Parameter]]:
        aliases = {name: nn.Parameter(param.detach()) for name, param in params.items()}
        for name, alias in aliases.items():
            alias.grad = grads.get(name)
        optimizer = make_optimizer(aliases if named else list(aliases.values()))
        optimized_ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
        require(
            optimized_ids.issubset(map(id, aliases.values())),
            "from_torch needs an optimizer of the parameters that it passes to your function, and not of the "
            "model's own. To make groups by name, give it named=True.",
        )
        return optimizer, aliases

    def init(params: Params) -> Tree:
        optimizer, aliases = build_optimizer(params, {name: torch.ones_like(x) for name, x in params.items()})
        before_trial = clone({(x.owner, x.name): x.value for x in _list_entries(optimizer, aliases)})
        # torch makes its state in the first step. So one is taken and undone, to learn the state's shape.
        _take_trial_step(optimizer, params)
        state: Tree = {"tensors": {}, "numbers": {}, "settings": {}, MISSED: {}}
        state["count"] = torch.tensor(0, device="cpu")
        entries = deque(_list_entries(optimizer, aliases))
        optimizer.state.clear()
        while entries:  # Each tensor of the trial is freed as its zeros are made.
            kind, owner, name, value = entries.popleft()
            state[kind].setdefault(owner, {})[name] = torch.zeros_like(value)
            if owner not in params and (owner, name) in before_trial:
                state["settings"].setdefault(owner, {})[name] = before_trial[owner, name]
        return state

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        if applied is not None and not applied:
            return
        optimizer, aliases = build_optimizer(params, grads)
        settings = [
            x for x in _list_entries(optimizer, aliases) if x.name in state["settings"].get(x.owner, {})
        ]
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * lr_scale
        _load_state(optimizer, aliases, state)
        for _, owner, name, value in settings:
            state["settings"][owner][name].copy_(value)
        _take_step(optimizer, int(state["count"]))
        _store_state_(optimizer, aliases, state)
        state["count"].add_(1)
        count_missed_(state, params, grads, None)

    rates, settings = {}, {}
    with suppress(
        LookupError, ValueError
    ):  # The function may need the real parameters. These are for people.
        param = nn.Parameter(torch.zeros(1, 1))
        example = make_optimizer({"weight": param} if named else [param])
        (group,) = example.param_groups
        if group.get("lr") is not None:
            rates = {"*": float(group["lr"])}
        kind = type(example).__name__
        settings = {f"{kind}.{name}": repr(value) for name, value in group.items() if name != "params"}
    return Transform(init, SkippableUpdate(update_), rates, settings)


def _load_state(optimizer: Optimizer, params: dict[str, nn.Parameter], state: Tree) -> None:
    """Hands a new optimizer the values that the earlier updates have left in `state`."""
    count = int(state["count"])
    for owner, values in _get_dictionaries(optimizer, params).items():
        if count == state[MISSED].get(owner, 0):  # The owner's first update is still to come.
            continue
        for kind in ("tensors", "numbers"):
            for name, stored in state[kind].get(owner, {}).items():
                # A setting that no step has changed stays as it is given now, as in a fork.
                setting = state["settings"].get(owner, {}).get(name)
                if setting is None or not torch.equal(setting, stored):
                    values[name] = stored if kind == "tensors" else stored.item()


def _store_state_(optimizer: Optimizer, params: dict[str, nn.Parameter], state: Tree) -> None:
    """Writes what the optimizer remembers after its step into `state`."""
    for kind, owner, name, value in _list_entries(optimizer, params):
        stored = state[kind].get(owner, {}).get(name)
        if stored is None or (stored.shape, stored.dtype) != (value.shape, value.dtype):
            raise UserError(f"The optimizer's {name!r} has appeared, or changed its type, after step 1.")
        if stored is not value:
            stored.copy_(value)


def _take_trial_step(optimizer: Optimizer, params: Params) -> None:
    """Takes a step that leaves `params` as they are, and refuses an optimizer that a state can't hold."""
    try:
        with back_up_on_host(params.values()):
            changed = _find_changes_outside_state(optimizer)
    except TypeError as error:
        raise UserError(f"from_torch needs an optimizer that steps without a closure: {error}") from error
    require(
        not changed,
        f"The optimizer keeps {join_some(changed, 3)} outside its `state`, which would be lost. If it wraps "
        "another, give from_torch that one. For Lookahead, write chain([from_torch(...), lookahead()]).",
    )


def _find_changes_outside_state(optimizer: Optimizer) -> list[str]:
    """Takes a step, and returns what that has changed elsewhere than in `state` and `param_groups`."""

    def get_other_attributes(owner: Optimizer) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(owner).items()
            if value is not optimizer.state and value is not optimizer.param_groups
        }

    attributes = {}
    for name, value in get_other_attributes(optimizer).items():
        if callable(value):
            continue
        is_wrapped = isinstance(value, Optimizer)
        attributes[name] = SimpleNamespace(**get_other_attributes(value)) if is_wrapped else value
    numbers = {name: value for name, value in attributes.items() if isinstance(value, int | float)}
    changed = find_changes(attributes, lambda: _take_step(optimizer, 0))
    return [name for name, value in numbers.items() if getattr(optimizer, name) != value] + changed


def _take_step(optimizer: Optimizer, count: int) -> None:
    device = optimizer.param_groups[0]["params"][0].device
    with seeded(fold_in(key(0), count), device):  # Some optimizers round stochastically.
        optimizer.step()


def _get_dictionaries(optimizer: Optimizer, params: dict[str, nn.Parameter]) -> dict[str, dict[str, Any]]:
    """Returns the dictionaries in which the optimizer remembers values, by owner."""
    groups = {f"group {index}": group for index, group in enumerate(optimizer.param_groups)}
    return {name: optimizer.state[param] for name, param in params.items()} | groups


def _list_entries(optimizer: Optimizer, params: dict[str, nn.Parameter]) -> Iterator[_Entry]:
    """Yields each value that the optimizer remembers.

    torch's optimizers keep only settings in their groups. Others, such as Prodigy, also count there.
    """
    has_counters = not type(optimizer).__module__.startswith("torch.optim.")
    foreign = [name for name in optimizer.state if not isinstance(name, Tensor)]
    require(
        not foreign, f"The optimizer's `state` holds {join_some(foreign)}, which belongs to no parameter."
    )
    for owner, values in _get_dictionaries(optimizer, params).items():
        for name, value in values.items():
            if owner not in params and (name == "lr" or not has_counters):
                continue
            if isinstance(value, Tensor):
                yield _Entry("tensors", owner, name, value)
            elif type(value) in _NUMBER_DTYPES:
                number = torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
                yield _Entry("numbers", owner, name, number)
            elif owner in params and value is not None:
                raise UserError(
                    f"The optimizer's {name!r} is a {type(value).__name__}, not a tensor or a number."
                )
