"""The dynamic loss scale that fp16 training needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from purestep.utils.errors import require, require_int


class LossScaler(NamedTuple):
    """Scalars. The scale halves on an overflow and doubles after `growth_interval` steps without one."""

    scale: Tensor
    good_steps: Tensor
    minimum: Tensor
    maximum: Tensor
    growth_interval: Tensor

    def handles_overflow(self) -> Tensor:
        """False once a dynamic scale has nowhere left to fall: then the gradient itself is bad."""
        return (self.scale > self.minimum) | (self.minimum == self.maximum)

    def adjusted(self, applied: Tensor, overflowed: Tensor) -> "LossScaler":
        good_steps = torch.where(overflowed, 0, self.good_steps + applied)
        grow = good_steps >= self.growth_interval
        scale = torch.where(overflowed, self.scale / 2, torch.where(grow, self.scale * 2, self.scale))
        return self._replace(
            scale=scale.clamp(self.minimum, self.maximum), good_steps=torch.where(grow, 0, good_steps)
        )


def loss_scaler(
    initial: float = 2.0**16,
    minimum: float = 1.0,
    maximum: float = 2.0**24,
    growth_interval: int = 2000,
    fixed: bool = False,
) -> LossScaler:
    """The loss scale for fp16.

    It starts at `initial` and, if `fixed`, stays there.
    """
    if fixed:
        minimum = maximum = initial
    require(
        0 < minimum <= initial <= maximum,
        f"The loss scale needs 0 < minimum <= initial <= maximum, not {minimum}, {initial} and {maximum}.",
    )
    require_int("growth_interval", growth_interval)
    scale, low, high = (torch.tensor(value, dtype=torch.float32) for value in (initial, minimum, maximum))
    return LossScaler(scale, torch.tensor(0), low, high, torch.tensor(growth_interval))
