"""Runs a step that the user has written, such as a GAN's, with the stage's precision and shards."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.attributes import set_attributes_aside
from purestep.core.checks.weight_writes import refuse_writes
from purestep.core.functional import use_mode
from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.losses import Mean
from purestep.core.model_parts import update_part
from purestep.core.shard_loss import LossFn, takes_step
from purestep.core.shards import Sharded
from purestep.core.state import TrainState
from purestep.core.step import Metrics, TrainStep
from purestep.core.transforms import Transform
from purestep.core.trees import Tree, clone
from purestep.core.weight_lending import WeightLender
from purestep.fitting.code_digests import get_name
from purestep.task_setup import Setup, replace_checks
from purestep.utils.errors import require

CustomStep = Callable[..., tuple[TrainState, Mapping[str, Any]]]


def wrap_custom_step(
    setup: Setup, model: nn.Module, custom_step: CustomStep, optimizers: Mapping[str, Transform]
) -> TrainStep:
    """Returns the driver's step. It counts the step, and undoes all of it if any update wasn't finite.

    Args:
        setup: the stage's setup.
        model: the user's model, which holds the latest weights while `custom_step` runs.
        custom_step: a function from `(state, batch, update)` or `(state, batch)` to the next state and its
            metrics.
        optimizers: an optimizer for each submodule, by its name. It is empty if one trains the whole model.
    """
    takes_update = len(inspect.signature(custom_step).parameters) > 2
    require(
        takes_update or setup.shards == 1,
        "With several shards or processes, train_step must take a third argument, `update`, and use it.",
    )
    usual_steps = _UsualSteps(setup, model, optimizers)
    held_weights = _HeldWeights(model)

    def step(before: TrainState, batch: Sharded, donate: bool) -> tuple[TrainState, Metrics]:
        updates: list[tuple[str | None, Metrics]] = []  # each update's part and metrics

        def update(
            state: TrainState, batch: Tree, loss_fn: LossFn, part: str | None = None
        ) -> tuple[TrainState, Metrics]:
            usual_step = usual_steps.get_step(loss_fn, part)
            turn = len(updates)
            shards = batch if isinstance(batch, Sharded) or setup.shards > 1 else Sharded([batch])
            held_weights.release()
            if part:
                state, metrics = update_part(part, usual_step, state, shards, turn)
            else:
                after, metrics = usual_step(state.replace(rng=fold_in(state.rng, "turn", turn)), shards)
                state = after.replace(step=state.step, rng=state.rng)
            updates.append((part, metrics))
            held_weights.hold(state)
            return state, metrics

        # The user's code gets copies, so that the step stays pure whatever that code writes to.
        shards = clone([shard["batch"] for shard in batch.shards])
        start = before.replace(params=clone(before.params), buffers=clone(before.buffers))
        arguments = [start, shards[0] if setup.shards == 1 else Sharded(shards)]
        if takes_update:
            arguments.append(update)
        with seed_all_generators(fold_in(before.rng, int(before.step), "own"), before.device()):
            held_weights.hold(start)
            try:
                result = custom_step(*arguments)
            finally:
                held_weights.release()
        require(
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], TrainState),
            "train_step must return the next state and a dictionary of metrics.",
        )
        after, users_metrics = result
        metrics = _join_metrics(updates, users_metrics)
        return _keep_or_undo(before, after, metrics, stops_at_nan=setup.stage.on_nonfinite == "stop")

    return TrainStep(step)


@dataclass
class _LatestLoss:
    """The loss that a usual step calls. One that is defined inside the user's step is new in every step."""

    function: LossFn


class _UsualSteps:
    """A usual step for each loss and part that the user's step names, each of which is built once."""

    def __init__(self, setup: Setup, model: nn.Module, optimizers: Mapping[str, Transform]) -> None:
        self._setup = setup
        self._model = model
        self._optimizers = optimizers
        self._steps: dict[tuple[str | None, object], tuple[TrainStep, _LatestLoss]] = {}

    def get_step(self, loss_fn: LossFn, part: str | None) -> TrainStep:
        """Returns the step that trains `part` on `loss_fn`. Losses with the same code share one."""
        _require_part(part, self._optimizers)
        code = getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))
        if (part, code) not in self._steps:
            latest = _LatestLoss(loss_fn)
            name = f"{part or 'model'}, {get_name(loss_fn)} {getattr(code, 'co_firstlineno', '')}"
            self._steps[part, code] = self._build_step(latest, part, name), latest
        step, latest = self._steps[part, code]
        latest.function = loss_fn
        return step

    def _build_step(self, latest: _LatestLoss, part: str | None, name: str) -> TrainStep:
        """Builds a step, whose checks the run stores under `name`."""

        def loss(model: nn.Module, batch: Tree) -> Any:
            return latest.function(model, batch)

        def loss_with_step(model: nn.Module, batch: Tree, step: int) -> Any:
            return latest.function(model, batch, step=step)

        checks = replace(self._setup.internals.checks, name=name, steps_built=0, probes=self._list_probes)
        return replace_checks(self._setup, checks).make_train_step(
            self._model,
            loss_with_step if takes_step(latest.function) else loss,
            optimizer=self._optimizers[part] if part else None,
        )

    def _list_probes(self, step: int) -> Any:
        """Yields the batches on which the driver checks a loss, without the indices of their examples."""
        for whole, parts in self._setup.internals.checks.probes(step):
            yield whole["batch"], [(shard["batch"], size) for shard, size in parts]


class _HeldWeights:
    """The loan of a state's weights to the model, which lets the user's step call that model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._lender = WeightLender(model)
        self._modules = list(model.modules())
        self._stack = ExitStack()

    def hold(self, state: TrainState) -> None:
        """Lends the weights. What the model writes, such as BatchNorm's statistics, goes into `state`."""
        weights = state.weights()

        def take_replaced_tensors() -> None:
            for tensors in (state.params, state.buffers):
                tensors.update({name: weights[name] for name in tensors})

        self._stack.callback(take_replaced_tensors)
        for scope in (
            refuse_writes(state.frozen, "Do that in a loss, where it becomes part of the update."),
            set_attributes_aside(self._model, self._modules),
            use_mode(self._model, True, state.frozen),
            self._lender.lend(weights),
        ):
            self._stack.enter_context(scope)

    def release(self) -> None:
        """Gives the model its previous tensors back."""
        self._stack.close()


def _require_part(part: str | None, parts: Collection[str]) -> None:
    if parts:
        require(part in parts, f"Tell update which part it trains, one of {list(parts)}, not {part!r}.")
    else:
        require(
            part is None, f"To update the part {part!r} alone, give fit a dictionary of optimizers by part."
        )


def _join_metrics(
    updates: list[tuple[str | None, Metrics]], users_metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the user's metrics, those of each part's last update, and the sums that a fingerprint takes."""
    metrics: dict[str, Any] = {}
    for part, update_metrics in updates:
        for name, value in update_metrics.items():
            metrics[f"{part}/{name}" if part else name] = value

    def stack_over_updates(name: str) -> Tensor:
        values: list[Any] = [update_metrics[name] for _, update_metrics in updates]
        return torch.stack(values)

    if updates:
        metrics["loss"] = stack_over_updates("loss").sum()
        metrics["grad_norm"] = stack_over_updates("grad_norm").sum()
        metrics["skipped"] = stack_over_updates("skipped").any()
    for name, value in users_metrics.items():
        require(
            isinstance(value, Mean | int | float) or (isinstance(value, Tensor) and value.ndim == 0),
            f"The metric {name!r} of train_step must be a scalar or a Mean(total, count).",
        )
        metrics[name] = value.detach() if isinstance(value, Tensor) else value
    return metrics


def _keep_or_undo(
    before: TrainState, after: TrainState, metrics: dict[str, Any], stops_at_nan: bool
) -> tuple[TrainState, Metrics]:
    """Counts the step on `after`, or on `before` if an update wasn't finite. On a GPU the host must wait."""
    step = before.step + 1
    loss = metrics.get("loss", 0.0)
    is_finite = bool(torch.as_tensor(loss.total if isinstance(loss, Mean) else loss).isfinite())
    # An overflow in fp16 is skipped too, but leaves the flag, and must lower the loss scale.
    has_failed = bool(metrics.get("skipped", False)) and bool(after.first_nonfinite)
    if is_finite and not has_failed and not (stops_at_nan and before.first_nonfinite):
        return after.replace(step=step), metrics
    first_nonfinite = before.first_nonfinite
    if not first_nonfinite:
        first_nonfinite = torch.full_like(first_nonfinite, int(step))
    skipped_state = before.replace(step=step, first_nonfinite=first_nonfinite)
    return skipped_state, metrics | {"skipped": torch.tensor(True)}
