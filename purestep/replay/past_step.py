"""One past step of a run, to run again and to look inside."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from purestep.core.shards import Sharded
from purestep.core.state import TrainState, clone_sharing_frozen
from purestep.core.step import SAMPLES, Metrics, TrainStep
from purestep.core.trees import Tree, named_leaves, tree_digest
from purestep.driver.batches import Batch
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state
from purestep.driver.judging import judge_step
from purestep.driver.recompute import state_at
from purestep.driver.run import Run, Scope
from purestep.driver.trials import build_batch, read_step_after
from purestep.replay.record import (
    changes_since_training,
    list_edits,
    open_for_replay,
    recorded_stage,
    recorded_step,
)
from purestep.replay.tracing.recording import record, tensor_hash
from purestep.replay.tracing.traces import Trace
from purestep.runtime import environment
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import shard_fingerprint
from purestep.store.run_folder import FINGERPRINTS
from purestep.tasks.interface import Record
from purestep.utils.errors import require, some

log = logging.getLogger("purestep")


class _Call(NamedTuple):
    train_step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]]
    state: TrainState
    batch: Sharded


class PastStep(_Call):
    """It unpacks to `(train_step, state, batch)`, and also has `examples`, `model` and `samples`."""

    examples: list[str]  # their names, in the order of the batch
    _model: Callable[[], nn.Module]
    _samples: Callable[[], list[Record]]

    @cached_property
    def model(self) -> nn.Module:
        """The module that `train_step` runs, so its hooks are called. It has a copy of the weights."""
        return self._model()

    @cached_property
    def samples(self) -> list[Record]:
        """Of a policy gradient: each "example" with its "completions", which have a "text" and a "reward"."""
        return self._samples()


def past_step(
    run: str | Path,
    step: int,
    stage: str | None = None,
    data: str | Path | None = None,
    device: str | torch.device | None = None,
    trust_code: bool = False,
) -> PastStep:
    """The `(train_step, state, batch)` that made `step`, counted from 1, of a stage: by default the last.

    The result also has the attributes `model`, with the weights from before the step, `examples`, the names
    of the batch's examples, and `samples`, the texts that a policy gradient drew, with their rewards.

    The step runs with the run's thread count and deterministic algorithms, on which the bits depend. Outside
    it, those of your program stay as they are, and so do its gin configuration and its modules.

    It raises a `UserError` if today's code and data don't give the step that the run has recorded. With
    `trust_code`, it also imports modules that you haven't trained with or installed.
    """
    scope = Scope(Path(run).expanduser())
    with scope.active():
        opened = open_for_replay(run, None if data is None else Path(data), device, trust_code=trust_code)
        return look_inside(opened, stage, step, partial(scope.active, opened), lambda model: model)


def look_inside(
    opened: Run,
    stage: str | None,
    step: int,
    scope: Callable[[], AbstractContextManager[object]],
    model_to_show: Callable[[nn.Module], nn.Module],
) -> PastStep:
    """Returns a past step of an open run.

    Args:
        scope: gives the block in which the run's code must run, once this call has returned.
        model_to_show: makes `PastStep.model` of the module that the step runs.
    """
    job, state, batch = _arguments(opened, stage, step)
    _require_as_recorded(opened, job, state, batch.step)
    training = job.training
    examples = [training.example_name(each) for shard in batch.fingerprints for each in shard.examples]

    def scoped_step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        train_step = training.train_step
        with scope():
            return (getattr(train_step, "donating", train_step) if donate else train_step)(state, batch)

    def checksums() -> object:
        return tree_digest(state.replace(frozen={})), list(map(shard_fingerprint, batch.shards.shards))

    def as_they_were() -> tuple[TrainState, Batch]:
        """By now the caller may have donated the state, or edited the batch."""
        if checksums() == first_checksums:
            return state, batch
        template = clone_sharing_frozen(state)  # `state` is the caller's.
        return state_at(opened, job, template, batch.step - 1), build_batch(job, batch.step)

    def model() -> nn.Module:
        with scope():
            weights, shown = as_they_were()[0].weights(), model_to_show(job.model)
        for name, tensor in [*shown.named_parameters(), *shown.named_buffers()]:
            tensor.data = weights.get(name, tensor.data).clone()
        return shown

    def samples() -> list[Record]:
        with scope():
            state, batch = as_they_were()
            if training.samples:
                return training.samples(state, batch.shards)
            found = training.train_step(state, batch.shards)[1].get(SAMPLES)
        return found if isinstance(found, list) else []

    past, first_checksums = PastStep(TrainStep(scoped_step), state, batch.shards), checksums()
    past.examples, past._model, past._samples = examples, model, samples
    return past


def _require_as_recorded(run: Run, job: Job, state: TrainState, step: int) -> None:
    changes, where = changes_since_training(run), f"step {step} of stage {job.stage.name}"
    recorded = read_step_after(run, job, Manifest(0), step - 1)
    require(recorded, f"{run.folder.path / FINGERPRINTS} has lost {where}, so it can't be checked.")
    assert recorded is not None
    verdict = judge_step(run, job, state, recorded, is_edited=bool(list_edits(changes)))
    causes = [*list_edits(changes), *changes.environment]
    if changes.data:
        causes.append(some(list(changes.data.values())))
    since = f" Since the run, {'; '.join(causes)}." if causes else ""
    require(
        not verdict.difference, f"This is not the {where} that the run took: {verdict.difference}.{since}"
    )
    require(
        verdict.has_same_batch or (changes.environment and not verdict.is_within_noise_alone),
        f"The batch of {where} can't be built again as the run had it: {verdict.inexact}.{since}",
    )
    checkpoints = run.checkpoints(job.stage).steps()
    require(
        not verdict.is_within_noise_alone or step - 1 in checkpoints,
        f"The state before {where} can't be computed again as the run had it: {verdict.inexact}.{since} "
        f"Take a step that follows a checkpoint. Those are at: {some(checkpoints, 20)}.",
    )
    if verdict.inexact:
        log.warning(f"Here {where} has other bits than in the run: {verdict.inexact}.{since}")


def trace_step(run: Run, stage: str | None, step: int | None) -> Trace:
    """By default, of the last step that the run has recorded."""
    job, state, batch = _arguments(run, stage, step)
    untraced = tree_digest(job.training.train_step(state, batch.shards)[0])  # Any checks run in this call.
    (after, _), operators = record(lambda: job.training.train_step(state, batch.shards))
    if tree_digest(after) != untraced:
        log.warning("Without the trace this step gives other bits: it is compiled, or isn't repeatable.")
    hashes = ({name: tensor_hash(leaf) for name, leaf in named_leaves(x).items()} for x in (state, after))
    described = environment.describe(run.group.device) | {"threads": str(run.info.threads)}
    checksum = "".join(shard.checksum for shard in batch.fingerprints)
    return Trace(job.stage.name, batch.step, described, checksum, next(hashes), next(hashes), operators)


def _arguments(run: Run, stage_name: str | None, step: int | None) -> tuple[Job, TrainState, Batch]:
    stage = recorded_stage(run, stage_name)
    step, job = recorded_step(run, stage, step), build_job(run, stage)
    batch = build_batch(job, step)
    return job, state_at(run, job, initial_state(run, job), step - 1), batch
