"""Refuses a loss that switches a module's mode or a parameter's `requires_grad` once, and relies on that.

Each step starts from the model as it was given, since a state holds no such flags.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from purestep.core.attributes import name_attribute
from purestep.utils.errors import UserError, join_some

Switches = dict[tuple[str, str], bool]  # a flag's value, by the path of its owner and its name


def _read_switches(model: nn.Module) -> Switches:
    """Returns every module's `training` and every parameter's `requires_grad`."""
    modes = {(path, "training"): module.training for path, module in model.named_modules()}
    return modes | {(path, "requires_grad"): param.requires_grad for path, param in model.named_parameters()}


@contextmanager
def record_switches(model: nn.Module, changed: Switches) -> Iterator[None]:
    """Adds to `changed` the flags of `model` that the block leaves changed."""
    before = _read_switches(model)
    yield
    for flag, value in _read_switches(model).items():
        if before.get(flag, value) != value:
            changed[flag] = value


@contextmanager
def require_reset(model: nn.Module, earlier: Switches) -> Iterator[None]:
    """Gives `model` the flags that an `earlier` step has left, and raises unless the block sets them back."""
    for (path, name), value in earlier.items():
        owner = model.get_submodule(path) if name == "training" else model.get_parameter(path)
        setattr(owner, name, value)
    yield
    after = _read_switches(model)
    not_reset = [name_attribute(*flag) for flag in earlier if after[flag] == earlier[flag]]
    if not_reset:
        raise UserError(
            f"The loss has changed {join_some(not_reset, 3)} in the step before, and doesn't set it in this "
            "one. Each step starts from the model as it was given. So set it in every step, as in "
            "module.train(step < 100) or module.requires_grad_(step >= 100)."
        )
