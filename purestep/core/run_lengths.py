"""Converts the lengths, points and intervals of a run into steps.

Each is given in steps (an int), as a fraction of the run (a float from 0 to 1), or as a text such as
"3 epochs" or "50000 examples". An interval may also be a list of those.
"""

import math
import re
from fractions import Fraction
from typing import Any

from purestep.utils.errors import UserError

Length = Any  # int, float or str

_WITH_UNIT = re.compile(r"\s*(\d[\d_]*(?:\.\d+)?)\s*(step|epoch|example)s?\s*")
_NO_CAP = 1 << 62


class Steps(int):
    """A run's number of steps, which also knows how many examples make a step and an epoch.

    Attributes:
        batch_size: the number of examples in a step.
        epoch: the number of examples in an epoch, or None if the task doesn't give it.
        fractions: the fractions of the run that `to_steps` has converted with this number so far.
    """

    batch_size: int
    epoch: int | None
    fractions: set[float]

    @staticmethod
    def of(
        length: Length, batch_size: int, epoch: int | None, cap: int | None = None, offset: int = 0
    ) -> "Steps":
        """Returns the number of steps in a run of this length. It is at least 1.

        Args:
            length: a number of steps, or a text such as "3 epochs".
            batch_size: the number of examples in a step.
            epoch: the number of examples in an epoch, if it is known.
            cap: the most steps to take.
            offset: the number of examples that a fork has seen beyond its steps times `batch_size`.

        Example:
            >>> Steps.of("2 epochs", batch_size=8, epoch=100)
            25
        """

        def make_steps(count: int) -> Steps:
            steps = Steps(count)
            steps.batch_size = batch_size
            steps.epoch = epoch
            steps.fractions = set()
            return steps

        count = _to_exact_steps(length, make_steps(0))
        if isinstance(length, str) and "step" not in length:
            count -= Fraction(offset, batch_size)
        return make_steps(max(1, min(math.ceil(count), cap or _NO_CAP)))


def check_length(name: str, value: object, fraction: bool = True, zero: bool = True) -> None:
    """Raises a `UserError` unless a setting is a valid length.

    Args:
        name: what the message calls the setting.
        value: the setting.
        fraction: whether it may be a fraction of the run.
        zero: whether it may be 0.
    """
    match = _WITH_UNIT.fullmatch(value) if isinstance(value, str) else None
    amount: Any = float(match[1].replace("_", "")) if match else value
    has_valid_form = (
        match or type(value) in (int, Steps) or (fraction and type(value) is float and value <= 1)
    )
    if has_valid_form and (amount > 0 or (zero and amount == 0)):
        return
    forms = ["an integer number of steps" if zero else "an integer number of steps above 0"]
    if fraction:
        forms.append("a fraction of the stage (a float up to 1)")
    raise UserError(
        f"{name} must be {', '.join(forms)}, or a text such as '3 epochs' or '50000 examples', not {value!r}."
    )


def to_steps(length: Length, total_steps: int | None) -> int:
    """Returns a length as a whole number of steps.

    Args:
        length: steps, a fraction, or a text. Examples and epochs end with the first step by which all of them
            have been seen.
        total_steps: the run's length. A fraction needs it, and examples and epochs need it to be a `Steps`.

    Example:
        >>> to_steps(0.1, total_steps=200)
        20
    """
    if isinstance(length, float) and isinstance(total_steps, Steps):
        total_steps.fractions.add(length)
    return math.ceil(_to_exact_steps(length, total_steps))


def is_due(step: int, interval: Length, total_steps: int) -> bool:
    """Returns whether `step` completes the `interval`, or is the last of `total_steps`."""
    return step == total_steps or completes_interval(step, interval, total_steps)


def completes_interval(step: int, interval: Length, total_steps: int) -> bool:
    """Returns whether `step` of `total_steps` completes the `interval`, or one of a list of intervals."""
    for length in list_intervals(interval):
        period = _to_exact_steps(length, total_steps)
        if period <= 1 or step // period > (step - 1) // period:
            return True
    return False


def list_due_steps(interval: Length, total_steps: int, after: int, last: int) -> list[int]:
    """Returns the steps in a stretch of the run that complete an interval, in order.

    Args:
        interval: an interval, or a list of them.
        total_steps: the run's length.
        after: the step just before the stretch.
        last: the stretch's last step.
    """
    steps: set[int] = set()
    for length in list_intervals(interval):
        period = max(1, _to_exact_steps(length, total_steps))
        steps.update(math.ceil(number * period) for number in range(after // period + 1, last // period + 1))
    return sorted(steps)


def shortest_interval(interval: Length, total_steps: int) -> Fraction | int:
    """Returns how many of the `total_steps` are in the `interval`, or in the shortest of a list of them."""
    return max(1, min(_to_exact_steps(length, total_steps) for length in list_intervals(interval)))


def list_intervals(interval: Length) -> list[Length]:
    """Returns an `interval`, which may be one length or several, as a list of lengths."""
    return list(interval) if isinstance(interval, list | tuple) else [interval]


def require_total_steps(total_steps: int | None) -> int:
    """Returns `total_steps`, or raises a `UserError` if the run's length wasn't given."""
    if not total_steps:
        raise UserError("This schedule depends on the run's length: pass total_steps to make_train_step.")
    return total_steps


def _to_exact_steps(length: Length, total_steps: int | None) -> Fraction | int:
    """Returns a length in steps. Examples and epochs aren't rounded, so that an interval doesn't drift."""
    if isinstance(length, int):
        return length
    if isinstance(length, float):
        return round(length * require_total_steps(total_steps))
    match = _WITH_UNIT.fullmatch(length)
    assert match is not None
    amount = Fraction(match[1].replace("_", ""))
    unit = match[2]
    if unit == "step":
        return amount
    if not isinstance(total_steps, Steps):
        raise UserError(
            f"{length!r} needs the batch size, which only an experiment's stage knows. Give steps."
        )
    if unit == "example":
        return amount / total_steps.batch_size
    if not total_steps.epoch:
        raise UserError(
            f"{length!r} needs the number of training examples, which this task doesn't give (Task.examples)."
        )
    return amount * total_steps.epoch / total_steps.batch_size
