"""Refuses a loss that switches a module's mode or a parameter's `requires_grad` once, and relies on that.

Each step starts from the model as it was given, since a state holds no such flags.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from purestep.core.attributes import name_attribute
from purestep.utils.errors import UserError, some

Switches = dict[tuple[str, str], bool]  # a flag's value, by the path of its owner and its own name


def read_switches(model: nn.Module) -> Switches:
    """Returns every module's `training` and every parameter's `requires_grad`."""
    modes = {(path, "training"): module.training for path, module in model.named_modules()}
    return modes | {(path, "requires_grad"): x.requires_grad for path, x in model.named_parameters()}


@contextmanager
def noting_switches(model: nn.Module, left: Switches) -> Iterator[None]:
    """Adds to `left` the flags that the block leaves changed."""
    before = read_switches(model)
    yield
    left.update({flag: x for flag, x in read_switches(model).items() if before.get(flag, x) != x})


@contextmanager
def requiring_reset(model: nn.Module, earlier: Switches) -> Iterator[None]:
    """Runs the block with the flags that an `earlier` step has left, and raises unless it sets them back."""
    for (path, name), value in earlier.items():
        setattr(model.get_submodule(path) if name == "training" else model.get_parameter(path), name, value)
    yield
    now = read_switches(model)
    if kept := [name_attribute(*flag) for flag in earlier if now[flag] == earlier[flag]]:
        raise UserError(
            f"The loss has changed {some(kept, 3)} in the step before, and doesn't set it in this one. Each "
            "step starts from the model as it was given. So set it in every step, as in "
            "module.train(step < 100) or module.requires_grad_(step >= 100)."
        )
