"""Makes a `Transform` of a `torch.optim` optimizer, with all that it remembers in the `TrainState`."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from purestep.core.checks.hidden_state import find_changes
from purestep.core.keys import fold_in, key, seeded
from purestep.core.memory import keeping_values_on_host
from purestep.core.transforms import MISSED, Gated, Transform, count_missed_
from purestep.core.trees import Params, Tree, clone
from purestep.utils.errors import UserError, require, some

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def from_torch(make_optimizer: Callable[[Any], Optimizer], *, named: bool = False) -> Transform:
    """Any `torch.optim` optimizer that needs no closure, as in `from_torch(lambda p: NAdam(p, 1e-3))`.

    `make_optimizer` gets the trained parameters as a list or, if `named`, as a dictionary by name.
    Each update builds the optimizer anew and hands it its state, so that nothing is kept outside the
    `TrainState`. A schedule multiplies each group's "lr". On a GPU it makes the host wait once in each step,
    to learn whether the update is skipped.
    """

    def built(params: Params, grads: Params) -> tuple[Optimizer, dict[str, nn.Parameter]]:
        aliases = {name: nn.Parameter(param.detach()) for name, param in params.items()}
        for name, alias in aliases.items():
            alias.grad = grads.get(name)
        optimizer = make_optimizer(aliases if named else list(aliases.values()))
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        require(
            held <= set(map(id, aliases.values())),
            "from_torch needs an optimizer of the parameters that it passes to your function, and not of the "
            "model's own. To make groups by name, give it named=True.",
        )
        return optimizer, aliases

    def init(params: Params) -> Tree:
        """torch makes its state in the first step. So one is taken and undone, to learn the state's shape."""
        optimizer, aliases = built(params, {name: torch.ones_like(x) for name, x in params.items()})
        settings = clone({(owner, name): x for _, owner, name, x in _remembered(optimizer, aliases)})
        try:
            with keeping_values_on_host(params.values()):
                changed = _find_changes_outside_state(optimizer)
        except TypeError as error:
            raise UserError(f"from_torch needs an optimizer that steps without a closure: {error}") from error
        require(
            not changed,
            f"The optimizer keeps {some(changed, 3)} outside its `state`, which would be lost. If it wraps "
            "another, give from_torch that one. For Lookahead, write chain([from_torch(...), lookahead()]).",
        )
        state: Tree = {"tensors": {}, "numbers": {}, "settings": {}, MISSED: {}}
        state["count"] = torch.tensor(0, device="cpu")
        remembered = deque(_remembered(optimizer, aliases))
        optimizer.state.clear()
        while remembered:  # Each tensor of the trial is freed as its zeros are made.
            kind, owner, name, value = remembered.popleft()
            state[kind].setdefault(owner, {})[name] = torch.zeros_like(value)
            if owner not in params and (owner, name) in settings:
                state["settings"].setdefault(owner, {})[name] = settings[owner, name]
        return state

    def update_(params: Params, grads: Params, state: Tree, lr_scale: float, applied: Tensor | None) -> None:
        if applied is not None and not applied:
            return
        optimizer, aliases = built(params, grads)
        given = [x for x in _remembered(optimizer, aliases) if x[2] in state["settings"].get(x[1], {})]
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * lr_scale
        count = int(state["count"])
        for owner, values in _owners(optimizer, aliases).items():
            if count == state[MISSED].get(owner, 0):  # Its first update is still to come.
                continue
            for kind in ("tensors", "numbers"):
                for name, stored in state[kind].get(owner, {}).items():
                    # A setting that no step has changed stays as it is given now, as in a fork.
                    setting = state["settings"].get(owner, {}).get(name)
                    if setting is None or not torch.equal(setting, stored):
                        values[name] = stored if kind == "tensors" else stored.item()
        for _, owner, name, value in given:
            state["settings"][owner][name].copy_(value)
        _step(optimizer, count)
        for kind, owner, name, value in _remembered(optimizer, aliases):
            stored = state[kind].get(owner, {}).get(name)
            if stored is None or (stored.shape, stored.dtype) != (value.shape, value.dtype):
                raise UserError(f"The optimizer's {name!r} has appeared, or changed its type, after step 1.")
            if stored is not value:
                stored.copy_(value)
        state["count"].add_(1)
        count_missed_(state, params, grads, None)

    rates, settings = {}, {}
    with suppress(LookupError, ValueError):  # It may need the real parameters. These are only for people.
        param = nn.Parameter(torch.zeros(1, 1))
        example = make_optimizer({"weight": param} if named else [param])
        (group,) = example.param_groups
        rates = {"*": float(group["lr"])} if group.get("lr") is not None else {}
        settings = {
            f"{type(example).__name__}.{x}": repr(value) for x, value in group.items() if x != "params"
        }
    return Transform(init, Gated(update_), rates, settings)


def _find_changes_outside_state(optimizer: Optimizer) -> list[str]:
    """Takes a step, and returns what that has changed elsewhere than in `state` and `param_groups`."""

    def outside(owner: Optimizer) -> dict[str, Any]:
        shared = (optimizer.state, optimizer.param_groups)
        return {name: x for name, x in vars(owner).items() if not any(x is part for part in shared)}

    attributes = {
        name: SimpleNamespace(**outside(value)) if isinstance(value, Optimizer) else value
        for name, value in outside(optimizer).items()
        if not callable(value)
    }
    numbers = {name: value for name, value in attributes.items() if isinstance(value, int | float)}
    changed = find_changes(attributes, lambda: _step(optimizer, 0))
    return [name for name, value in numbers.items() if getattr(optimizer, name) != value] + changed


def _step(optimizer: Optimizer, count: int) -> None:
    device = optimizer.param_groups[0]["params"][0].device
    with seeded(fold_in(key(0), count), device):  # Some round stochastically.
        optimizer.step()


def _owners(optimizer: Optimizer, params: dict[str, nn.Parameter]) -> dict[str, dict[str, Any]]:
    """The dictionaries in which it remembers things: one for each parameter, and one for each group."""
    groups = {f"group {index}": group for index, group in enumerate(optimizer.param_groups)}
    return {name: optimizer.state[param] for name, param in params.items()} | groups


def _remembered(
    optimizer: Optimizer, params: dict[str, nn.Parameter]
) -> Iterator[tuple[str, str, str, Tensor]]:
    """Each value as a tensor, with its kind, owner and name.

    torch's own optimizers keep only settings in their groups. Others, such as Prodigy, also count there.
    """
    has_counters = not type(optimizer).__module__.startswith("torch.optim.")
    foreign = [name for name in optimizer.state if not isinstance(name, Tensor)]
    require(not foreign, f"The optimizer's `state` holds {some(foreign)}, which belongs to no parameter.")
    for owner, values in _owners(optimizer, params).items():
        for name, value in values.items():
            is_setting = owner not in params and (name == "lr" or not has_counters)
            if isinstance(value, Tensor) and not is_setting:
                yield "tensors", owner, name, value
            elif type(value) in _NUMBERS and not is_setting:
                yield "numbers", owner, name, torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
            elif owner in params and value is not None:
                raise UserError(
                    f"The optimizer's {name!r} is a {type(value).__name__}, not a tensor or a number."
                )
