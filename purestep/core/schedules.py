"""Learning-rate schedules, each of which is a warm-up and then a shape.

A schedule is a function of (steps taken, total steps) that returns the factor of every learning rate.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec

from torch.optim.lr_scheduler import ReduceLROnPlateau

from purestep.core.run_lengths import Length, check_length, require_total_steps, to_steps
from purestep.utils.errors import require, require_choice
from purestep.utils.reprs import settings_of

Schedule = Callable[[int, int | None], float]
P = ParamSpec("P")


def require_schedule(schedule: object) -> None:
    """Raises unless `schedule` is a schedule or None. For a torch scheduler it names the counterpart."""
    if schedule is None:
        return
    require(
        not callable(schedule) or "warmup" not in inspect.signature(schedule).parameters,
        "Call the schedule, with the brackets: schedule=purestep.cosine() (in gin, @cosine()).",
    )
    require(
        not isinstance(schedule, ReduceLROnPlateau),
        "In place of ReduceLROnPlateau, give plateau=purestep.Plateau(factor, patience).",
    )
    require(
        callable(schedule) and _takes_two_arguments(schedule),
        "A schedule is a function of (step, total_steps) that gives the factor of every learning rate. In "
        "place of a torch scheduler, give schedule=purestep.cosine(warmup), linear(warmup), constant(warmup) "
        "or multistep(milestones), or for a LambdaLR, schedule=lambda step, total_steps: ...",
    )


def _takes_two_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(0, 1)
    except TypeError:
        return False
    return True


def _record_settings(make: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Gives the schedule the attribute `settings`, by which `fit` names what differs from a stored run."""

    @wraps(make)
    def make_with_settings(*args: P.args, **kwargs: P.kwargs) -> Schedule:
        schedule = make(*args, **kwargs)
        vars(schedule)["settings"] = settings_of(make, args, kwargs)
        return schedule

    return make_with_settings


@_record_settings
def constant(warmup: Length = 0, warmup_from: float = 0.0, warmup_method: str = "linear") -> Schedule:
    """Returns a schedule that keeps the learning rates as they are, after a warm-up.

    Args:
        warmup: the length W of the warm-up: a number of steps, a fraction of the run, or such as "1 epoch".
        warmup_from: the factor at the start of the warm-up.
        warmup_method: "linear" rises from `warmup_from` to 1, and "constant" stays at `warmup_from`.

    Example:
        >>> import purestep
        >>> schedule = purestep.constant(warmup=10)
        >>> [round(schedule(step, 100), 2) for step in (0, 5, 10, 100)]
        [0.0, 0.5, 1.0, 1.0]
    """
    return _add_warmup(warmup, warmup_from, warmup_method, lambda step, start, total: 1.0)


@_record_settings
def linear(warmup: Length = 0, warmup_from: float = 0.0, warmup_method: str = "linear") -> Schedule:
    """Returns a schedule that falls linearly to 0, after a warm-up.

    With t of T steps taken, the factor after the warm-up is `(T - t) / (T - W)`.

    Args:
        warmup: the length W of the warm-up: a number of steps, a fraction of the run, or such as "1 epoch".
        warmup_from: the factor at the start of the warm-up.
        warmup_method: "linear" rises from `warmup_from` to 1, and "constant" stays at `warmup_from`.

    Example:
        >>> import purestep
        >>> schedule = purestep.linear(warmup=0.2)
        >>> [round(schedule(step, 100), 2) for step in (0, 10, 20, 60, 100)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

    def shape(step: int, start: int, total: int | None) -> float:
        return 1 - _compute_progress(step, start, total)

    return _add_warmup(warmup, warmup_from, warmup_method, shape)


@_record_settings
def cosine(warmup: Length = 0, warmup_from: float = 0.0, warmup_method: str = "linear") -> Schedule:
    """Returns a schedule that falls to 0 along a cosine, after a warm-up.

    With t of T steps taken, the factor after the warm-up is `cos²(π/2 · (t - W) / (T - W))`.

    Args:
        warmup: the length W of the warm-up: a number of steps, a fraction of the run, or such as "1 epoch".
        warmup_from: the factor at the start of the warm-up.
        warmup_method: "linear" rises from `warmup_from` to 1, and "constant" stays at `warmup_from`.

    Example:
        >>> import purestep
        >>> schedule = purestep.cosine()
        >>> [round(schedule(step, 100), 2) for step in (0, 25, 50, 75, 100)]
        [1.0, 0.85, 0.5, 0.15, 0.0]
    """

    def shape(step: int, start: int, total: int | None) -> float:
        return math.cos(math.pi / 2 * _compute_progress(step, start, total)) ** 2

    return _add_warmup(warmup, warmup_from, warmup_method, shape)


@_record_settings
def multistep(
    milestones: Sequence[Length],
    gamma: float = 0.1,
    warmup: Length = 0,
    warmup_from: float = 0.0,
    warmup_method: str = "linear",
) -> Schedule:
    """Returns a schedule that falls at fixed points, after a warm-up.

    With k milestones reached, the factor after the warm-up is `gamma^k`.

    Args:
        milestones: the points, in the same units as `warmup`.
        gamma: the factor that each milestone applies.
        warmup: the length W of the warm-up: a number of steps, a fraction of the run, or such as "1 epoch".
        warmup_from: the factor at the start of the warm-up.
        warmup_method: "linear" rises from `warmup_from` to 1, and "constant" stays at `warmup_from`.

    Example:
        >>> import purestep
        >>> schedule = purestep.multistep([0.5, 0.75])
        >>> [round(schedule(step, 100), 2) for step in (0, 49, 50, 75)]
        [1.0, 1.0, 0.1, 0.01]
    """
    for milestone in milestones:
        check_length("A milestone", milestone)

    def shape(step: int, start: int, total: int | None) -> float:
        reached = [milestone for milestone in milestones if to_steps(milestone, total) <= step]
        return gamma ** len(reached)

    return _add_warmup(warmup, warmup_from, warmup_method, shape)


def _add_warmup(
    warmup: Length, first: float, method: str, shape: Callable[[int, int, int | None], float]
) -> Schedule:
    """Returns the schedule that warms up from the factor `first`, and then follows `shape`.

    `shape` takes the steps taken, the step at which the warm-up has ended, and the total steps.
    """
    check_length("warmup", warmup)
    require_choice("warmup_method", method, ("linear", "constant"))
    require(
        method == "linear" or first > 0 or not warmup,
        f"A constant warm-up holds the rate at warmup_from, so at {first} nothing would be learnt until it "
        "ends. Give a warmup_from above 0.",
    )

    def schedule(step: int, total_steps: int | None) -> float:
        start = to_steps(warmup, total_steps)
        if step >= start:
            return shape(step, start, total_steps)
        if method == "constant":
            return first
        return first + (1 - first) * step / start

    return schedule


def _compute_progress(step: int, start: int, total_steps: int | None) -> float:
    """Returns the fraction of the steps from `start` to the end that have been taken."""
    return min(1.0, (step - start) / max(1, require_total_steps(total_steps) - start))
