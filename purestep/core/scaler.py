"""The dynamic loss scale that fp16 training needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from purestep.utils.errors import require, require_int


class LossScaler(NamedTuple):
    """The loss scale and its settings. `loss_scaler` makes one.

    Attributes:
        scale: float32 [], the factor of the loss.
        good_steps: int64 [], the number of updates since the scale last halved or doubled.
        minimum: float32 [], the smallest scale.
        maximum: float32 [], the largest scale.
        growth_interval: int64 [], the number of good steps after which the scale doubles.
    """

    scale: Tensor
    good_steps: Tensor
    minimum: Tensor
    maximum: Tensor
    growth_interval: Tensor

    def handles_overflow(self) -> Tensor:
        """Returns bool [], False once a dynamic scale can't fall further: then the gradient is bad."""
        return (self.scale > self.minimum) | (self.minimum == self.maximum)

    def adjust(self, applied: Tensor, overflowed: Tensor) -> "LossScaler":
        """Returns the scaler after a step that was `applied`, or that `overflowed`. Both are bool []."""
        good_steps = torch.where(overflowed, 0, self.good_steps + applied)
        grows = good_steps >= self.growth_interval
        scale = torch.where(overflowed, self.scale / 2, torch.where(grows, self.scale * 2, self.scale))
        return self._replace(
            scale=scale.clamp(self.minimum, self.maximum), good_steps=torch.where(grows, 0, good_steps)
        )


def loss_scaler(
    initial: float = 2.0**16,
    minimum: float = 1.0,
    maximum: float = 2.0**24,
    growth_interval: int = 2000,
    fixed: bool = False,
) -> LossScaler:
    """Returns the loss scale for fp16, which keeps small gradients from rounding to 0.

    A step whose gradient overflows is skipped, and halves the scale.

    Args:
        initial: the scale at the first step.
        minimum: the smallest scale. An overflow at this scale counts as a step that isn't finite.
        maximum: the largest scale.
        growth_interval: the number of steps without an overflow after which the scale doubles.
        fixed: keeps the scale at `initial`.

    Example:
        >>> import torch, purestep
        >>> scaler = purestep.loss_scaler(initial=1024)
        >>> purestep.init_state(torch.nn.Linear(2, 1), purestep.adam(1e-3), scaler=scaler).scaler.scale
        tensor(1024.)
    """
    if fixed:
        minimum = maximum = initial
    require(
        0 < minimum <= initial <= maximum,
        f"The loss scale needs 0 < minimum <= initial <= maximum, not {minimum}, {initial} and {maximum}.",
    )
    require_int("growth_interval", growth_interval)
    return LossScaler(
        scale=torch.tensor(initial, dtype=torch.float32),
        good_steps=torch.tensor(0),
        minimum=torch.tensor(minimum, dtype=torch.float32),
        maximum=torch.tensor(maximum, dtype=torch.float32),
        growth_interval=torch.tensor(growth_interval),
    )
