"""Lowers the learning rate, or ends a stage, when a validation score stops improving.

Each control keeps its counters in `state.controls`, as float64 scalars on the CPU.
"""

import math
import re
from dataclasses import dataclass

import torch

from purestep.core.run_lengths import Length, check_length, list_due_steps, shortest_interval, to_steps
from purestep.core.trees import Params
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class Plateau:
    """A rule that multiplies every learning rate by `factor` when the validation score stops improving.

    It matches `torch.optim.lr_scheduler.ReduceLROnPlateau` with a relative `threshold`.

    Attributes:
        factor: multiplies the rates at each reduction. It lies above 0 and below 1.
        patience: the number of evaluations without a gain that are tolerated. One more reduces the rates.
        cooldown: the number of evaluations after a reduction that don't count towards `patience`.
        threshold: the fraction by which a score must beat the best one to count as a gain.
        min_factor: no rate falls below this fraction of what it would have been.
        metric: the score to follow. By default it is the one that picks the best checkpoint.

    Example:
        >>> import purestep
        >>> plateau = purestep.Plateau(factor=0.5, patience=1)
        >>> counters = plateau.init()
        >>> for accuracy in (0.7, 0.7, 0.7):
        ...     counters = plateau.observe(counters, accuracy)
        >>> float(counters["lr_factor"])
        0.5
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
        """Returns the counters before the first evaluation, for `state.controls["plateau"]`."""
        return _make_counters(lr_factor=1.0, best=-math.inf, waited=0, cooldown=0)

    def observe(self, counters: Params, score: float) -> Params:
        """Returns the `counters` after an evaluation. More must be better for `score`, so negate a loss."""
        lr_factor, best, waited, cooldown = (
            float(counters[name]) for name in ("lr_factor", "best", "waited", "cooldown")
        )
        if score > best * (1 + math.copysign(self.threshold, best)):
            best = score
            waited = 0
        else:
            waited += 1
        if cooldown:
            cooldown -= 1
            waited = 0
        if waited > self.patience:
            lr_factor = max(lr_factor * self.factor, self.min_factor)
            cooldown = self.cooldown
            waited = 0
        return _make_counters(lr_factor=lr_factor, best=best, waited=waited, cooldown=cooldown)


@dataclass(frozen=True)
class EarlyStopping:
    """A rule that ends the stage once its validation score has stopped improving.

    Attributes:
        patience: with a text such as "3 evaluations", the stage ends at the third evaluation in a row without
            a gain. With any other length, such as 1000 or "2 epochs", it ends at the first evaluation that
            comes more than that after the best one.

    Example:
        >>> import purestep
        >>> stopping = purestep.EarlyStopping("2 evaluations")
        >>> counters = stopping.init()
        >>> for step, accuracy in [(10, 0.7), (20, 0.6), (30, 0.7)]:
        ...     counters = stopping.observe(counters, accuracy, step)
        >>> stopping.has_stopped(counters, total_steps=100, eval_every=10)
        True
    """

    patience: Length

    def __post_init__(self) -> None:
        if self.evaluations() is None:
            check_length("EarlyStopping.patience, unless it is like '3 evaluations',", self.patience)

    def evaluations(self) -> int | None:
        """Returns the patience if it is given in evaluations, and otherwise None."""
        match = re.fullmatch(r"\s*([1-9]\d*)\s*evaluations?\s*", str(self.patience))
        return int(match[1]) if match else None

    def steps(self, eval_every: Length, total_steps: int) -> int:
        """Returns for about how many steps after the best one the stage goes on in any case.

        Args:
            eval_every: the interval between evaluations.
            total_steps: the stage's length.
        """
        evaluations = self.evaluations()
        if evaluations:
            return math.ceil(evaluations * shortest_interval(eval_every, total_steps)) - 1
        return to_steps(self.patience, total_steps)

    def init(self, step: int = 0) -> Params:
        """Returns the counters that start to wait at `step`, for `state.controls["early_stopping"]`."""
        return _make_counters(best=-math.inf, best_step=step, step=step)

    def observe(self, counters: Params, score: float, step: int) -> Params:
        """Returns the `counters` after an evaluation at `step`. More must be better for `score`."""
        if score > counters["best"]:
            return counters | _make_counters(best=score, best_step=step, step=step)
        return counters | _make_counters(step=step)

    def has_stopped(self, counters: Params, total_steps: int, eval_every: Length = 1) -> bool:
        """Returns whether the patience has run out.

        Args:
            counters: the result of the latest `observe`.
            total_steps: the stage's length.
            eval_every: the interval between evaluations.
        """
        best_step, latest_step = int(counters["best_step"]), int(counters["step"])
        evaluations = self.evaluations()
        if evaluations:
            return len(list_due_steps(eval_every, total_steps, best_step, latest_step)) >= evaluations
        return latest_step - best_step > to_steps(self.patience, total_steps)


def _make_counters(**values: float) -> Params:
    return {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in values.items()}
