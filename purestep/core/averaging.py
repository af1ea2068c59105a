"""Weight averages, kept in `state.controls["average"]`. `state.averaged()` evaluates with them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.gating import assign_if_, lerp_if_
from purestep.core.lengths import Length, check_length, in_steps, is_due
from purestep.core.memory import borrowing
from purestep.core.schedules import Schedule
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep, choose_step
from purestep.core.trees import Tree, clone
from purestep.utils.errors import require, require_int


@dataclass(frozen=True)
class Ema:
    """An exponential moving average of the weights.

    After every step from `start` on: average ← decay · average + (1 - decay) · weights.
    """

    decay: float = 0.999
    start: Length = 0

    def __post_init__(self) -> None:
        require(0 <= self.decay < 1, f"Ema.decay must be from 0 to below 1, not {self.decay}.")
        check_length("Ema.start", self.start)

    def is_due(self, step: int, total_steps: int) -> bool:
        return step >= in_steps(self.start, total_steps)

    def weight(self, count: Tensor) -> Tensor:
        return torch.where(count > 0, 1 - self.decay, 1.0)


@dataclass(frozen=True)
class Swa:
    """Stochastic weight averaging: the mean of snapshots, one at `start` and then one after each `every`.

    With an `lr_factor`, the schedule then moves linearly to that fraction of the base rate, over `anneal`.
    Before each evaluation, BatchNorm's statistics are measured again on `refresh_batches` training batches.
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
        start = in_steps(self.start, total_steps)
        return step == start or (step > start and is_due(step - start, self.every, total_steps))

    def weight(self, count: Tensor) -> Tensor:
        return 1 / (count + 1)

    def scheduled(self, before: Schedule) -> Schedule:
        def schedule(step: int, total_steps: int | None) -> float:
            start, anneal = (in_steps(length, total_steps) for length in (self.start, self.anneal))
            if self.lr_factor is None or step < start:
                return before(step, total_steps)
            done = min(1.0, (step - start) / anneal) if anneal else 1.0
            return (1 - done) * before(start, total_steps) + done * self.lr_factor

        return schedule


def new_average(state: TrainState) -> Tree:
    """An empty weight average, for `state.controls["average"]`."""
    return {
        "count": state.first_nonfinite * 0,
        "params": clone(state.params),
        "buffers": clone(state.buffers),
    }


def averaging(train_step: Any, method: Ema | Swa, total_steps: int) -> TrainStep:
    """`train_step`, and then the update of a weight average, which `state.averaged()` evaluates with.

    The state must have one: `state.replace(controls={"average": new_average(state)})`.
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
        means, latest = average["params"] | average["buffers"], state.params | state.buffers
        floats = [name for name, mean in means.items() if mean.is_floating_point()]
        counters = [name for name, mean in means.items() if not mean.is_floating_point()]
        weight = method.weight(average["count"])
        lerp_if_(applied, [means[name] for name in floats], [latest[name] for name in floats], weight)
        assign_if_(applied, [means[name] for name in counters], [latest[name] for name in counters])
        average["count"].add_(applied)
        return state, metrics

    return TrainStep(step, getattr(train_step, "is_checked", False))


def with_refreshed_statistics(
    state: TrainState,
    model: nn.Module,
    train_step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]],
    batches: Iterable[Tree],
) -> TrainState:
    """Gives the average the mean of each BatchNorm's statistics over `batches`. Frozen layers keep theirs.

    They are read off ordinary steps, so that this works for any task: from running statistics of 0,
    k updates leave the batch's own, times 1 - (1 - momentum)^k.
    """
    average = state.controls["average"]
    momenta = {
        f"{name}.".lstrip("."): getattr(module, "momentum", None) or 1.0
        for name, module in model.named_modules()
    }
    momenta = {
        layer: momentum
        for layer, momentum in momenta.items()
        if f"{layer}num_batches_tracked" in state.buffers
    }
    if not momenta or not average["count"]:
        return state
    names = ("running_mean", "running_var", "num_batches_tracked")
    zeros = {
        layer + name: torch.zeros_like(state.buffers[layer + name]) for layer in momenta for name in names
    }
    probe = state.replace(params=average["params"], buffers=average["buffers"] | zeros)
    buffers, seen = clone(average["buffers"]), dict.fromkeys(momenta, 0)
    donating = choose_step(train_step, donate=True)
    for number, batch in enumerate(batches):
        with borrowing(probe) as borrowed:
            measured = clone(donating(borrowed.replace(step=torch.tensor(number)), batch)[0].buffers)
        for layer, momentum in momenta.items():
            if updates := int(measured[layer + names[2]]):
                seen[layer] += 1
                for name in (layer + names[0], layer + names[1]):
                    buffers[name].lerp_(measured[name] / (1 - (1 - momentum) ** updates), 1 / seen[layer])
    return state.replace(controls=state.controls | {"average": average | {"buffers": buffers}})
