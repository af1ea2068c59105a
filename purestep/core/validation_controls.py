"""Controls that follow a validation score. Their counters are leaves of `state.controls`, on the CPU.

`observe` takes the score with its sign chosen so that more is better.
"""

import math
import re
from dataclasses import dataclass

import torch

from purestep.core.lengths import Length, check_length, in_steps, list_due_steps, shortest_interval
from purestep.core.trees import Params
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class Plateau:
    """Multiplies every learning rate by `factor` after more than `patience` evaluations without a gain.

    It matches `torch.optim.lr_scheduler.ReduceLROnPlateau` with a relative `threshold`. No rate falls
    below `min_factor` of what it would have been. `metric` defaults to the one that picks the best.
    """

    factor: float = 0.1
    patience: int = 1
    cooldown: int = 0
    threshold: float = 1e-4
    min_factor: float = 0.0
    metric: str | None = None

    def __post_init__(self) -> None:
        require(0 < self.factor < 1, f"Plateau.factor must be above 0 and below 1, not {self.factor}.")
        require_int("Plateau.patience", self.patience, minimum=0)
        require_int("Plateau.cooldown", self.cooldown, minimum=0)

    def init(self) -> Params:
        return _scalars(lr_factor=1.0, best=-math.inf, waited=0, cooldown=0)

    def observe(self, counters: Params, score: float) -> Params:
        factor, best, waited, cooldown = (
            float(counters[name]) for name in ("lr_factor", "best", "waited", "cooldown")
        )
        if score > best * (1 + math.copysign(self.threshold, best)):
            best, waited = score, 0
        else:
            waited += 1
        if cooldown:
            cooldown, waited = cooldown - 1, 0
        if waited > self.patience:
            factor, cooldown, waited = max(factor * self.factor, self.min_factor), self.cooldown, 0
        return _scalars(lr_factor=factor, best=best, waited=waited, cooldown=cooldown)


@dataclass(frozen=True)
class EarlyStopping:
    """Ends the stage once its validation score has stopped improving.

    With a `patience` such as "3 evaluations", that is at the third evaluation in a row without a gain. With
    any other length, it is at the first evaluation that comes more than that after the best one.
    """

    patience: Length

    def __post_init__(self) -> None:
        if self.evaluations() is None:
            check_length("EarlyStopping.patience, unless it is like '3 evaluations',", self.patience)

    def evaluations(self) -> int | None:
        """Returns the patience if it is given in evaluations."""
        match = re.fullmatch(r"\s*([1-9]\d*)\s*evaluations?\s*", str(self.patience))
        return int(match[1]) if match else None

    def steps(self, eval_every: Length, total_steps: int) -> int:
        """Returns for about how many steps after the best one the stage goes on in any case."""
        if evaluations := self.evaluations():
            return math.ceil(evaluations * shortest_interval(eval_every, total_steps)) - 1
        return in_steps(self.patience, total_steps)

    def init(self, step: int = 0) -> Params:
        return _scalars(best=-math.inf, best_step=step, step=step)

    def observe(self, counters: Params, score: float, step: int) -> Params:
        return (
            counters
            | _scalars(step=step)
            | (_scalars(best=score, best_step=step) if score > counters["best"] else {})
        )

    def has_stopped(self, counters: Params, total_steps: int, eval_every: Length = 1) -> bool:
        best, latest = int(counters["best_step"]), int(counters["step"])
        if evaluations := self.evaluations():
            return len(list_due_steps(eval_every, total_steps, best, latest)) >= evaluations
        return latest - best > in_steps(self.patience, total_steps)


def _scalars(**values: float) -> Params:
    return {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in values.items()}
