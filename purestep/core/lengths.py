"""Lengths, points and intervals of a run.

Each is given in steps (an int), as a fraction of the run (a float from 0 to 1), or as a text such as
"3 epochs" or "50000 examples".
"""

import math
import re
from fractions import Fraction
from typing import Any

from purestep.utils.errors import UserError, require

Length = Any  # int, float or str

_WITH_UNIT = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?)\s*(step|epoch|example)s?\s*")


class Steps(int):
    """A run's number of steps, which also knows how many examples make a step and an epoch."""

    batch_size: int
    epoch: int | None
    fractions: set[float]  # the points and durations that have been measured by it, so far

    @staticmethod
    def of(
        length: Length, batch_size: int, epoch: int | None, cap: int | None = None, offset: int = 0
    ) -> "Steps":
        """`offset` is the number of examples that a fork has seen beyond its steps times `batch_size`."""

        def knowing(count: int) -> Steps:
            steps = Steps(count)
            steps.batch_size, steps.epoch, steps.fractions = batch_size, epoch, set()
            return steps

        count = _exactly(length, knowing(0))
        if isinstance(length, str) and "step" not in length:
            count -= Fraction(offset, batch_size)
        return knowing(max(1, min(math.ceil(count), cap or 1 << 62)))


def check_length(name: str, value: object, fraction: bool = True, zero: bool = True) -> None:
    match = _WITH_UNIT.fullmatch(value) if isinstance(value, str) else None
    amount: Any = float(match[1].replace("_", "")) if match else value
    valid = match or type(value) in (int, Steps) or (fraction and type(value) is float and value <= 1)
    require(
        valid and (amount > 0 or (zero and amount == 0)),
        f"{name} must be an integer number of steps{' above 0' * (not zero)}, "
        f"{'a fraction of the stage (a float up to 1), ' * fraction}or a text such as '3 epochs' or "
        f"'50000 examples', not {value!r}.",
    )


def in_steps(length: Length, total_steps: int | None) -> int:
    """Examples and epochs end with the first step by which all of them have been seen."""
    if isinstance(length, float) and isinstance(total_steps, Steps):
        total_steps.fractions.add(length)
    return math.ceil(_exactly(length, total_steps))


def is_due(step: int, interval: Length, total_steps: int) -> bool:
    """Whether `step` completes the interval, or one of a list of them. So does the last step."""
    return step == total_steps or completes(step, interval, total_steps)


def completes(step: int, interval: Length, total_steps: int) -> bool:
    """Whether `step` completes the interval, or one of a list of them."""
    periods = (_exactly(each, total_steps) for each in intervals(interval))
    return any(period <= 1 or step // period > (step - 1) // period for period in periods)


def list_due_steps(interval: Length, total_steps: int, after: int, last: int) -> list[int]:
    """Returns the steps that complete the interval, from the one `after` to the `last`, in order."""
    steps: set[int] = set()
    for period in (max(1, _exactly(each, total_steps)) for each in intervals(interval)):
        steps.update(math.ceil(number * period) for number in range(after // period + 1, last // period + 1))
    return sorted(steps)


def shortest_interval(interval: Length, total_steps: int) -> Fraction | int:
    """Returns the number of steps in the interval, or in the shortest of a list of them."""
    return max(1, min(_exactly(each, total_steps) for each in intervals(interval)))


def intervals(interval: Length) -> list[Length]:
    return list(interval) if isinstance(interval, list | tuple) else [interval]


def known(total_steps: int | None) -> int:
    if not total_steps:
        raise UserError("This schedule depends on the run's length: pass total_steps to make_train_step.")
    return total_steps


def _exactly(length: Length, total_steps: int | None) -> Fraction | int:
    if isinstance(length, int):
        return length
    if isinstance(length, float):
        return round(length * known(total_steps))
    match = _WITH_UNIT.fullmatch(length)
    assert match is not None
    amount, unit = Fraction(match[1].replace("_", "")), match[2]
    if unit == "step":
        return amount
    if not isinstance(total_steps, Steps):
        raise UserError(
            f"{length!r} needs the batch size, which only an experiment's stage knows. Give steps."
        )
    require(
        unit == "example" or total_steps.epoch,
        f"{length!r} needs the number of training examples, which this task doesn't give (Task.examples).",
    )
    return amount * ((total_steps.epoch or 0) if unit == "epoch" else 1) / total_steps.batch_size
