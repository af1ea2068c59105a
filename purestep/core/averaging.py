"""Keeps an average of the weights in `state.controls["average"]`, for `state.averaged()` to evaluate with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.conditional_updates import assign_if_, lerp_if_
from purestep.core.fsdp.pieces import get_piece
from purestep.core.memory import borrow_state
from purestep.core.run_lengths import Length, check_length, is_due, to_steps
from purestep.core.schedules import Schedule
from purestep.core.state import TrainState
from purestep.core.step import Metrics, StepFn, TrainStep, choose_step
from purestep.core.trees import Tree, clone
from purestep.utils.errors import require, require_int

_MOMENTS = ("running_mean", "running_var")
_UPDATE_COUNT = "num_batches_tracked"


@dataclass(frozen=True)
class Ema:
    """An exponential moving average of the weights.

    After every step from `start` on: `average ← decay · average + (1 - decay) · weights`. The first of those
    steps copies the weights.

    Attributes:
        decay: the share of the average that each step keeps, from 0 to below 1.
        start: the first step to average: a number of steps, a fraction of the run, or such as "2 epochs".

    Example:
        >>> import purestep
        >>> ema = purestep.Ema(decay=0.99, start=0.5)
        >>> ema.is_due(49, total_steps=100), ema.is_due(50, total_steps=100)
        (False, True)
    """

    decay: float = 0.999
    start: Length = 0

    def __post_init__(self) -> None:
        require(0 <= self.decay < 1, f"Ema.decay must be from 0 to below 1, not {self.decay}.")
        check_length("Ema.start", self.start)

    def is_due(self, step: int, total_steps: int) -> bool:
        """Returns whether the weights after `step` of `total_steps` go into the average."""
        return step >= to_steps(self.start, total_steps)

    def share_of_latest(self, count: Tensor) -> Tensor:
        """Returns the new weights' share, float32 [], in an average that has had `count` updates."""
        return torch.where(count > 0, 1 - self.decay, 1.0)


@dataclass(frozen=True)
class Swa:
    """Stochastic weight averaging (Izmailov and others, 2018): the plain mean of snapshots of the weights.

    With n snapshots so far: `average ← average + (weights - average) / (n + 1)`.

    Attributes:
        start: when the first snapshot is taken: a number of steps, a fraction of the run, or such as
            "2 epochs".
        every: the distance between snapshots, in the same units.
        lr_factor: if given, the schedule moves linearly to this fraction of the base rate, from `start` on.
        anneal: how long that move takes.
        refresh_batches: the number of training batches on which BatchNorm's statistics are measured again
            before each evaluation.

    Example:
        >>> import purestep
        >>> swa = purestep.Swa(start=0.75, every=10)
        >>> [step for step in range(1, 101) if swa.is_due(step, total_steps=100)]
        [75, 85, 95]
    """

    start: Length = 0.75
    every: Length = "1 epoch"
    lr_factor: float | None = None
    anneal: Length = 0.05
    refresh_batches: int = 50

    def __post_init__(self) -> None:
        check_length("Swa.start", self.start)
        check_length("Swa.every", self.every, zero=False)
        check_length("Swa.anneal", self.anneal)
        require_int("Swa.refresh_batches", self.refresh_batches, minimum=0)

    def is_due(self, step: int, total_steps: int) -> bool:
        """Returns whether the weights after `step` of `total_steps` go into the average."""
        start = to_steps(self.start, total_steps)
        return step == start or (step > start and is_due(step - start, self.every, total_steps))

    def share_of_latest(self, count: Tensor) -> Tensor:
        """Returns the new weights' share, float32 [], in an average that has had `count` updates."""
        return 1 / (count + 1)

    def wrap_schedule(self, before: Schedule) -> Schedule:
        """Returns the schedule that follows `before` until `start`, and then moves to `lr_factor`."""

        def schedule(step: int, total_steps: int | None) -> float:
            start = to_steps(self.start, total_steps)
            anneal = to_steps(self.anneal, total_steps)
            if self.lr_factor is None or step < start:
                return before(step, total_steps)
            progress = min(1.0, (step - start) / anneal) if anneal else 1.0
            return (1 - progress) * before(start, total_steps) + progress * self.lr_factor

        return schedule


def new_average(state: TrainState) -> Tree:
    """Returns a weight average that has had no update yet, for `state.controls["average"]`.

    Args:
        state: the state whose trained parameters and buffers are to be averaged.

    Returns:
        A dictionary with the "count" of updates, int64 [], and copies of the "params" and the "buffers".

    Example:
        >>> import torch, purestep
        >>> state = purestep.init_state(torch.nn.Linear(2, 1), purestep.adam(1e-3))
        >>> state = state.replace(controls={"average": purestep.new_average(state)})
        >>> state.controls["average"]["count"]
        tensor(0)
    """
    return {
        "count": state.first_nonfinite * 0,  # It has that counter's device and, under vmap, its batch.
        "params": clone(state.params),
        "buffers": clone(state.buffers),
    }


def averaging(train_step: Any, method: Ema | Swa, total_steps: int) -> TrainStep:
    """Returns a step that takes `train_step`, and then updates the state's weight average.

    `state.averaged()` evaluates with that average. A step that is skipped leaves it as it is.

    Args:
        train_step: any `(state, batch) -> (state, metrics)`. Its state must hold a `new_average`.
        method: says which steps go into the average, and with what share.
        total_steps: the length of the run, for a `method` whose lengths are fractions of it.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = purestep.adam(1e-3)
        >>> train_step = purestep.make_train_step(model, lambda model, x: model(x).mean(), optimizer)
        >>> train_step = purestep.averaging(train_step, purestep.Ema(0.9), total_steps=100)
        >>> state = purestep.init_state(model, optimizer)
        >>> state = state.replace(controls={"average": purestep.new_average(state)})
        >>> state, metrics = train_step(state, torch.ones(4, 2))
        >>> state.averaged().params is state.controls["average"]["params"]
        True
    """

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        require("average" in (state.controls or {}), "The state has no average. Give it a `new_average`.")
        state, metrics = choose_step(train_step, donate=donate)(state, batch)
        # Copied even where it doesn't change: a later step that donates would write into the old state's.
        average = state.controls["average"] if donate else clone(state.controls["average"])
        state = state.replace(controls=state.controls | {"average": average})
        if not method.is_due(int(state.step), total_steps):
            return state, metrics

        applied = ~torch.as_tensor(metrics.get("skipped", False), device=state.device())
        means = {name: get_piece(mean) for name, mean in (average["params"] | average["buffers"]).items()}
        latest = {name: get_piece(weight) for name, weight in (state.params | state.buffers).items()}
        floats = [name for name, mean in means.items() if mean.is_floating_point()]
        counters = [name for name, mean in means.items() if not mean.is_floating_point()]
        share = method.share_of_latest(average["count"])
        lerp_if_(applied, [means[name] for name in floats], [latest[name] for name in floats], share)
        assign_if_(applied, [means[name] for name in counters], [latest[name] for name in counters])
        average["count"].add_(applied)
        return state, metrics

    return TrainStep(step, getattr(train_step, "is_checked", False))


def refresh_statistics(
    state: TrainState, model: nn.Module, train_step: StepFn, batches: Iterable[Tree]
) -> TrainState:
    """Returns the state with BatchNorm's statistics in its weight average measured again.

    The statistics are read off ordinary steps, so that this works for any task: from running statistics of 0,
    k updates leave the batch's statistics times `1 - (1 - momentum)^k`. Frozen layers keep theirs.

    Args:
        state: a state that holds a weight average.
        model: gives each layer's momentum.
        train_step: the step to read the statistics off. Its updates of the parameters are dropped.
        batches: the training batches over which the statistics are averaged.
    """
    average = state.controls["average"]
    momenta = {}  # by the prefix of the names of a layer's buffers
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if prefix + _UPDATE_COUNT in state.buffers:
            momenta[prefix] = getattr(module, "momentum", None) or 1.0
    if not momenta or not average["count"]:
        return state

    zeros = {}
    for prefix in momenta:
        for name in (*_MOMENTS, _UPDATE_COUNT):
            zeros[prefix + name] = torch.zeros_like(state.buffers[prefix + name])
    start = state.replace(params=average["params"], buffers=average["buffers"] | zeros)
    buffers = clone(average["buffers"])
    batches_seen = dict.fromkeys(momenta, 0)
    donating_step = choose_step(train_step, donate=True)
    for number, batch in enumerate(batches):
        with borrow_state(start) as borrowed:
            measured = clone(donating_step(borrowed.replace(step=torch.tensor(number)), batch)[0].buffers)
        for prefix, momentum in momenta.items():
            updates = int(measured[prefix + _UPDATE_COUNT])
            if not updates:
                continue
            batches_seen[prefix] += 1
            for name in _MOMENTS:
                statistic = measured[prefix + name] / (1 - (1 - momentum) ** updates)
                buffers[prefix + name].lerp_(statistic, 1 / batches_seen[prefix])
    return state.replace(controls=state.controls | {"average": average | {"buffers": buffers}})
