"""Runs a step of the user's own, such as a GAN's, with the stage's precision, shards and processes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.attributes import setting_attributes_aside
from purestep.core.functional import mode, refusing_writes
from purestep.core.holding import Holder
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.losses import Mean
from purestep.core.objective import LossFn, takes_step
from purestep.core.shards import Sharded
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep
from purestep.core.transforms import Transform
from purestep.core.trees import Tree, clone
from purestep.core.turns import update_part
from purestep.fitting.code_digests import name_of
from purestep.tasks.interface import Setup
from purestep.utils.errors import require

OwnStep = Callable[..., tuple[TrainState, Mapping[str, Any]]]


class _Updates:
    """Builds a usual step for each loss and part that the user's step names, and keeps it for later calls."""

    def __init__(self, setup: Setup, model: nn.Module, optimizers: Mapping[str, Transform]) -> None:
        self._setup, self._model, self._optimizers = setup, model, optimizers
        self._steps: dict[tuple[str | None, object], tuple[TrainStep, list[LossFn]]] = {}

    def step_for(self, loss_fn: LossFn, part: str | None) -> TrainStep:
        _require_part(part, self._optimizers)
        # A function that is defined inside the user's step is a new object each time, with the same code.
        code = getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))
        if (part, code) not in self._steps:
            latest = [loss_fn]
            self._steps[part, code] = self._build(latest, part, getattr(code, "co_firstlineno", "")), latest
        step, latest = self._steps[part, code]
        latest[0] = loss_fn
        return step

    def _build(self, latest: list[LossFn], part: str | None, line: object) -> TrainStep:
        def loss(model: nn.Module, batch: Tree) -> Any:
            return latest[0](model, batch)

        def loss_with_step(model: nn.Module, batch: Tree, step: int) -> Any:
            return latest[0](model, batch, step=step)

        setup, name = self._setup, f"{part or 'model'}, {name_of(latest[0])} {line}"
        checks = replace(setup.checks, name=name, steps_built=0, probes=self._list_probes)
        return replace(setup, checks=checks).make_train_step(
            self._model,
            loss_with_step if takes_step(latest[0]) else loss,
            optimizer=self._optimizers[part] if part else None,
        )

    def _list_probes(self, step: int) -> Any:
        for whole, parts in self._setup.checks.probes(step):
            yield whole["batch"], [(shard["batch"], size) for shard, size in parts]


class _HeldWeights:
    """Lets the user's step call the model, which holds the weights of the latest state meanwhile."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._holder, self._modules = model, Holder(model), list(model.modules())
        self._stack = ExitStack()

    def hold(self, state: TrainState) -> None:
        """What the model's code writes, such as BatchNorm's statistics, goes into `state`."""
        weights = state.weights()

        def take_replaced_tensors() -> None:
            for table in (state.params, state.buffers):
                table.update({name: weights[name] for name in table})

        self._stack.callback(take_replaced_tensors)
        for scope in (
            refusing_writes(state.frozen, "Do that in a loss, where it becomes part of the update."),
            setting_attributes_aside(self._model, self._modules),
            mode(self._model, True, state.frozen),
            self._holder.holding(weights),
        ):
            self._stack.enter_context(scope)

    def release(self) -> None:
        self._stack.close()


def _require_part(part: str | None, parts: Collection[str]) -> None:
    if parts:
        require(part in parts, f"Tell update which part it trains, one of {list(parts)}, not {part!r}.")
    else:
        require(
            part is None, f"To update the part {part!r} alone, give fit a dictionary of optimizers by part."
        )


def wrap_own_step(
    setup: Setup, model: nn.Module, own_step: OwnStep, optimizers: Mapping[str, Transform]
) -> TrainStep:
    """Returns the driver's step. It counts the step, and undoes all of it if any update wasn't finite.

    Args:
        own_step: `(state, batch, update)` or `(state, batch)`, to the next state and its metrics.
        optimizers: by part, if the model has several.
    """
    takes_update = len(inspect.signature(own_step).parameters) > 2
    require(
        takes_update or setup.shards == 1,
        "With several shards or processes, train_step must take a third argument, `update`, and use it.",
    )
    updates, held = _Updates(setup, model, optimizers), _HeldWeights(model)

    def step(before: TrainState, batch: Sharded, donate: bool) -> tuple[TrainState, Metrics]:
        reports: list[tuple[str | None, Metrics]] = []

        def update(
            state: TrainState, batch: Tree, loss_fn: LossFn, part: str | None = None
        ) -> tuple[TrainState, Metrics]:
            usual, turn = updates.step_for(loss_fn, part), len(reports)
            shards = batch if isinstance(batch, Sharded) or setup.shards > 1 else Sharded([batch])
            held.release()
            if part:
                state, metrics = update_part(part, usual, state, shards, turn)
            else:
                after, metrics = usual(state.replace(rng=fold_in(state.rng, "turn", turn)), shards)
                state = after.replace(step=state.step, rng=state.rng)
            reports.append((part, metrics))
            held.hold(state)
            return state, metrics

        given = clone([shard["batch"] for shard in batch.shards])
        start = before.replace(params=clone(before.params), buffers=clone(before.buffers))
        arguments = (start, given[0] if setup.shards == 1 else Sharded(given), *[update] * takes_update)
        with seeded_with_python_and_numpy(fold_in(before.rng, int(before.step), "own"), before.device()):
            held.hold(start)
            try:
                result = own_step(*arguments)
            finally:
                held.release()
        require(
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState),
            "train_step must return the next state and a dictionary of metrics.",
        )
        after, metrics = result[0], _join_metrics(reports, result[1])
        return _all_or_nothing(before, after, metrics, setup.stage.on_nonfinite == "stop")

    return TrainStep(step)


def _join_metrics(reports: list[tuple[str | None, Metrics]], returned: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the user's metrics, those of each part's last update, and the sums that a fingerprint takes."""
    metrics: dict[str, Any] = {}
    for part, report in reports:
        metrics |= {f"{part}/{name}" if part else name: value for name, value in report.items()}
    if reports:
        columns: dict[str, Any] = {
            name: [x[name] for _, x in reports] for name in ("loss", "grad_norm", "skipped")
        }
        metrics |= {name: torch.stack(columns[name]).sum() for name in ("loss", "grad_norm")}
        metrics["skipped"] = torch.stack(columns["skipped"]).any()
    for name, value in returned.items():
        require(
            isinstance(value, Mean | int | float) or (isinstance(value, Tensor) and value.ndim == 0),
            f"The metric {name!r} of train_step must be a scalar or a Mean(total, count).",
        )
        metrics[name] = value.detach() if isinstance(value, Tensor) else value
    return metrics


def _all_or_nothing(
    before: TrainState, after: TrainState, metrics: dict[str, Any], halts: bool
) -> tuple[TrainState, Metrics]:
    """On a GPU it makes the host wait."""
    step, loss = before.step + 1, metrics.get("loss", 0.0)
    is_finite = bool(torch.as_tensor(loss.total if isinstance(loss, Mean) else loss).isfinite())
    # An overflow in fp16 is skipped too, but leaves the flag, and must lower the loss scale.
    has_failed = bool(metrics.get("skipped", False)) and bool(after.first_nonfinite)
    if is_finite and not has_failed and not (halts and before.first_nonfinite):
        return after.replace(step=step), metrics
    first = (
        before.first_nonfinite
        if before.first_nonfinite
        else torch.full_like(before.first_nonfinite, int(step))
    )
    return before.replace(step=step, first_nonfinite=first), metrics | {"skipped": torch.tensor(True)}
