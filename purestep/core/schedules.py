"""Learning-rate multipliers: a warm-up, then a shape.

A schedule maps (steps taken, total steps) to a factor. A point in the run is a `Length`.
A warm-up rises from `warmup_from` to 1 or, if `warmup_method` is "constant", stays at `warmup_from`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import ParamSpec

from torch.optim.lr_scheduler import ReduceLROnPlateau

from purestep.core.lengths import Length, check_length, in_steps, known
from purestep.utils.errors import require, require_choice
from purestep.utils.reprs import settings_of

Schedule = Callable[[int, int | None], float]
P = ParamSpec("P")


def require_schedule(schedule: object) -> None:
    """Raises unless `schedule` is one or None, and names the counterpart of a torch scheduler."""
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
        callable(schedule) and _takes_two(schedule),
        "A schedule is a function of (step, total_steps) that gives the factor of every learning rate. In "
        "place of a torch scheduler, give schedule=purestep.cosine(warmup), linear(warmup), constant(warmup) "
        "or multistep(milestones), or for a LambdaLR, schedule=lambda step, total_steps: ...",
    )


def _takes_two(function: Callable[..., object]) -> bool:
    with suppress(TypeError):
        inspect.signature(function).bind(0, 1)
        return True
    return False


def _noting_settings(make: Callable[P, Schedule]) -> Callable[P, Schedule]:
    """Gives the schedule the attribute `settings`, by which `fit` names what differs from a stored run."""

    @wraps(make)
    def noting(*args: P.args, **kwargs: P.kwargs) -> Schedule:
        schedule = make(*args, **kwargs)
        vars(schedule)["settings"] = settings_of(make, args, kwargs)
        return schedule

    return noting


@_noting_settings
def constant(warmup: Length = 0, warmup_from: float = 0.0, warmup_method: str = "linear") -> Schedule:
    """Rises from `warmup_from` to 1 over `warmup`, and stays there.

    In every schedule, `warmup_method="constant"` holds `warmup_from` throughout the warm-up instead.
    """
    return _after_warmup(warmup, warmup_from, warmup_method, lambda step, start, total: 1.0)


@_noting_settings
def linear(warmup: Length = 0, warmup_from: float = 0.0, warmup_method: str = "linear") -> Schedule:
    """A schedule that falls linearly to 0.

    After the warm-up W: (T - t) / (T - W).
    """
    return _after_warmup(
        warmup, warmup_from, warmup_method, lambda step, start, total: 1 - _elapsed(step, start, total)
    )


@_noting_settings
def cosine(warmup: Length = 0, warmup_from: float = 0.0, warmup_method: str = "linear") -> Schedule:
    """A schedule that falls to 0 along a cosine.

    After the warm-up W: cos²(π/2 · (t - W) / (T - W)).
    """

    def shape(step: int, start: int, total: int | None) -> float:
        return math.cos(math.pi / 2 * _elapsed(step, start, total)) ** 2

    return _after_warmup(warmup, warmup_from, warmup_method, shape)


@_noting_settings
def multistep(
    milestones: Sequence[Length],
    gamma: float = 0.1,
    warmup: Length = 0,
    warmup_from: float = 0.0,
    warmup_method: str = "linear",
) -> Schedule:
    """A schedule that falls in steps.

    After the warm-up: `gamma` to the power of the number of milestones reached.
    """
    for milestone in milestones:
        check_length("A milestone", milestone)

    def shape(step: int, start: int, total: int | None) -> float:
        return gamma ** sum(in_steps(milestone, total) <= step for milestone in milestones)

    return _after_warmup(warmup, warmup_from, warmup_method, shape)


def _after_warmup(
    warmup: Length, first: float, method: str, shape: Callable[[int, int, int | None], float]
) -> Schedule:
    check_length("warmup", warmup)
    require_choice("warmup_method", method, ("linear", "constant"))
    require(
        method == "linear" or first > 0 or not warmup,
        f"A constant warm-up holds the rate at warmup_from, so at {first} nothing would be learnt until it "
        "ends. Give a warmup_from above 0.",
    )

    def schedule(step: int, total_steps: int | None) -> float:
        start = in_steps(warmup, total_steps)
        if step >= start:
            return shape(step, start, total_steps)
        return first if method == "constant" else first + (1 - first) * step / start

    return schedule


def _elapsed(step: int, start: int, total_steps: int | None) -> float:
    return min(1.0, (step - start) / max(1, known(total_steps) - start))
