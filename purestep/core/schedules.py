"""Learning-rate multipliers: a linear warm-up, then a shape.

A schedule maps (steps taken, total steps) to a factor. A point in the run is given either in steps
(an int) or as a share of the total (a float from 0 to 1).
"""

import math
from collections.abc import Callable, Sequence

from purestep.core.errors import require

Schedule = Callable[[int, int | None], float]


def in_steps(point: float, total_steps: int | None) -> int:
    _check(point)
    return point if isinstance(point, int) else round(point * _known(total_steps))


def constant(warmup: float = 0, warmup_from: float = 0.0) -> Schedule:
    """Rises from `warmup_from` to 1 over `warmup`, and stays there."""
    return _after_warmup(warmup, warmup_from, lambda step, start, total: 1.0)


def linear(warmup: float = 0, warmup_from: float = 0.0) -> Schedule:
    """After the warm-up W: (T - t) / (T - W)."""
    return _after_warmup(warmup, warmup_from, lambda step, start, total: 1 - _elapsed(step, start, total))


def cosine(warmup: float = 0, warmup_from: float = 0.0) -> Schedule:
    """After the warm-up W: cos²(π/2 · (t - W) / (T - W))."""

    def shape(step: int, start: int, total: int | None) -> float:
        return math.cos(math.pi / 2 * _elapsed(step, start, total)) ** 2

    return _after_warmup(warmup, warmup_from, shape)


def multistep(
    milestones: Sequence[float], gamma: float = 0.1, warmup: float = 0, warmup_from: float = 0.0
) -> Schedule:
    """After the warm-up: `gamma` to the power of the number of milestones reached."""
    for milestone in milestones:
        _check(milestone)

    def shape(step: int, start: int, total: int | None) -> float:
        return gamma ** sum(in_steps(milestone, total) <= step for milestone in milestones)

    return _after_warmup(warmup, warmup_from, shape)


def _after_warmup(warmup: float, first: float, shape: Callable[[int, int, int | None], float]) -> Schedule:
    _check(warmup)

    def schedule(step: int, total_steps: int | None) -> float:
        start = in_steps(warmup, total_steps)
        return first + (1 - first) * step / start if step < start else shape(step, start, total_steps)

    return schedule


def _elapsed(step: int, start: int, total_steps: int | None) -> float:
    return min(1.0, (step - start) / max(1, _known(total_steps) - start))


def _known(total_steps: int | None) -> int:
    require(total_steps, "This schedule depends on the run's length: pass total_steps to make_train_step.")
    assert total_steps is not None
    return total_steps


def _check(point: object) -> None:
    require(
        (isinstance(point, int) and point >= 0) or (isinstance(point, float) and 0 <= point <= 1),
        f"{point!r} is neither a number of steps (an int) nor a share of the run (a float from 0 to 1).",
    )
