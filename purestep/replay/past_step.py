"""One past step of a run, to run again and to look inside."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from purestep.core.digests import tree_digest
from purestep.core.shards import Sharded
from purestep.core.state import TrainState, clone_sharing_frozen
from purestep.core.step import SAMPLES, Metrics, StepFn, TrainStep, choose_step
from purestep.core.trees import Tree, named_leaves
from purestep.driver.batches import Batch
from purestep.driver.job import Job, build_job
from purestep.driver.recorded_steps import read_step_after
from purestep.driver.run import Run, RunScope
from purestep.driver.stage_state import restore_state
from purestep.driver.step_comparison import compare_step
from purestep.replay.shares import rank_by_share
from purestep.replay.stored_run import (
    choose_recorded_stage,
    choose_recorded_step,
    choose_replay_device,
    find_changes_since_training,
    open_for_replay,
)
from purestep.replay.tracing.operators import checksum_tensor, record_operators
from purestep.replay.tracing.traces import Trace
from purestep.runtime import environment
from purestep.runtime.process_group import single_process_group
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import shard_fingerprint
from purestep.store.run_folder import FINGERPRINTS
from purestep.task import Record
from purestep.utils.errors import UserError, join_some, require

log = logging.getLogger("purestep")


class _Call(NamedTuple):
    train_step: StepFn
    state: TrainState
    batch: Sharded


class PastStep(_Call):
    """A step that a run has taken. It unpacks to `(train_step, state, batch)`.

    Attributes:
        train_step: the stage's step.
        state: the state from before the step.
        batch: the step's batch, with all its shards.
        examples: the names of the batch's examples, in order.
    """

    examples: list[str]
    _build_model: Callable[[], nn.Module]
    _draw_samples: Callable[[], list[Record]]
    _measure_shares: Callable[[], list[Record]]

    @cached_property
    def model(self) -> nn.Module:
        """The module that `train_step` runs, so its hooks are called. It has a copy of the weights."""
        return self._build_model()

    @cached_property
    def samples(self) -> list[Record]:
        """A policy gradient's texts: each "example" with "completions", each with a "text" and a "reward"."""
        return self._draw_samples()

    @cached_property
    def shares(self) -> list[Record]:
        """Each "example" with its "share" of the gradient and its part's "norm", the largest share first.

        A policy gradient has a record for each sampled "text" instead, with its "reward" too.
        """
        return self._measure_shares()


def past_step(
    run: str | Path,
    step: int,
    stage: str | None = None,
    data: str | Path | None = None,
    device: str | torch.device | None = None,
    trust_code: bool = False,
) -> PastStep:
    """Returns the `(train_step, state, batch)` that made one step of a stored run.

    The result also has the attributes `model`, with the weights from before the step, `examples`, the names
    of the batch's examples, `samples`, the texts that a policy gradient drew, with their rewards, and
    `shares`, which ranks the examples or those texts by their share of the gradient.

    The step runs with the run's thread count and deterministic algorithms, on which the bits depend. Outside
    it, those of your program stay as they are, and so do its gin configuration and its modules.

    Args:
        run: the run's folder.
        step: the step, counted from 1.
        stage: the name of the stage. By default it is the last that has taken a step.
        data: where the data lies, if not where the run had it.
        device: where to compute. By default a run that was trained on the CPU is opened there.
        trust_code: whether to import also modules that you haven't trained with or installed.

    Raises:
        UserError: if today's code and data don't give the step that the run has recorded.

    Example:
        >>> import tempfile, purestep
        >>> from purestep.main import main
        >>> with tempfile.TemporaryDirectory() as run:
        ...     flags = ["--gin_file=experiments/probe.gin", "--gin_bindings=Data.scenes=(64, 4, 4)"]
        ...     status = main([*flags, f"--workdir={run}", "--stop_after=3", "--json"])
        ...     train_step, state, batch = purestep.past_step(run, 2)
        {...}
        >>> new_state, metrics = train_step(state, batch)  # the same bits as in the run
        >>> int(state.step), int(new_state.step)
        (1, 2)
    """
    scope = RunScope(Path(run).expanduser())
    with scope.active():
        group = single_process_group(choose_replay_device(run, device))
        stored_run = open_for_replay(run, None if data is None else Path(data), group, trust_code=trust_code)
        return look_inside(stored_run, stage, step, partial(scope.active, stored_run), lambda model: model)


def look_inside(
    run: Run,
    stage: str | None,
    step: int,
    scope: Callable[[], AbstractContextManager[object]],
    model_to_show: Callable[[nn.Module], nn.Module],
) -> PastStep:
    """Returns a past step of an open run.

    Args:
        run: an open run.
        stage: the name of the stage. By default it is the last that has taken a step.
        step: the step, counted from 1.
        scope: gives the block in which the run's code must run, once this call has returned.
        model_to_show: makes `PastStep.model` of the module that the step runs.
    """
    job, state, batch = _restore_step(run, stage, step)
    _require_as_recorded(run, job, state, batch.step)
    training = job.training

    def take_step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        with scope():
            return choose_step(training.train_step, donate=donate)(state, batch)

    def digest_arguments() -> object:
        return tree_digest(state.replace(frozen={})), [
            shard_fingerprint(shard) for shard in batch.shards.shards
        ]

    original_digests = digest_arguments()

    def get_original_arguments() -> tuple[TrainState, Batch]:
        # By now the caller may have donated the state, or edited the batch.
        if digest_arguments() == original_digests:
            return state, batch
        template = clone_sharing_frozen(state)  # `state` is the caller's.
        return restore_state(run, job, batch.step - 1, template), job.build_batch(batch.step)

    def build_model() -> nn.Module:
        with scope():
            weights = get_original_arguments()[0].weights()
            model = model_to_show(job.model)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.data = weights.get(name, tensor.data).clone()
        return model

    def draw_samples() -> list[Record]:
        with scope():
            state, batch = get_original_arguments()
            if training.samples:
                return training.samples(state, batch.shards)
            _, metrics = training.train_step(state, batch.shards)
        samples = metrics.get(SAMPLES)
        return samples if isinstance(samples, list) else []

    def measure_shares() -> list[Record]:
        with scope():
            return rank_by_share(run, job, *get_original_arguments())

    past = PastStep(TrainStep(take_step), state, batch.shards)
    examples = [example for shard in batch.fingerprints for example in shard.examples]
    past.examples = [training.example_name(example) for example in examples]
    past._build_model = build_model
    past._draw_samples = draw_samples
    past._measure_shares = measure_shares
    return past


def rank_step(run: Run, stage: str, step: int) -> list[Record]:
    """Returns `PastStep.shares` for this `step` of the `stage` of an open `run`."""
    return rank_by_share(run, *_restore_step(run, stage, step))


def trace_step(run: Run, stage: str | None, step: int | None) -> Trace:
    """Takes a past step again, and returns hashes of what each of its operators reads and writes.

    Args:
        run: an open run.
        stage: the name of the stage. By default it is the last that has taken a step.
        step: the step, counted from 1. By default it is the last that is on record.
    """
    job, state, batch = _restore_step(run, stage, step)
    take_step = partial(job.training.train_step, state, batch.shards)
    untraced_digest = tree_digest(take_step()[0])  # Any checks of the step run in this call.
    (new_state, _), operators = record_operators(take_step)
    if tree_digest(new_state) != untraced_digest:
        log.warning("Without the trace this step gives other bits: it is compiled, or isn't repeatable.")
    machine = environment.describe(run.group.device) | {"threads": str(run.info.threads)}
    batch_checksum = "".join(shard.checksum for shard in batch.fingerprints)
    hashes_before, hashes_after = _hash_leaves(state), _hash_leaves(new_state)
    return Trace(job.stage.name, batch.step, machine, batch_checksum, hashes_before, hashes_after, operators)


def _hash_leaves(state: TrainState) -> dict[str, str]:
    return {name: checksum_tensor(leaf) for name, leaf in named_leaves(state).items()}


def _restore_step(run: Run, stage_name: str | None, step: int | None) -> tuple[Job, TrainState, Batch]:
    """Returns a recorded step's job, the state from before the step, and its batch."""
    stage = choose_recorded_stage(run, stage_name)
    step = choose_recorded_step(run, stage, step)
    job = build_job(run, stage)
    batch = job.build_batch(step)
    return job, restore_state(run, job, step - 1), batch


def _require_as_recorded(run: Run, job: Job, state: TrainState, step: int) -> None:
    """Takes the step once, and raises unless it is the one that the run took."""
    changes = find_changes_since_training(run)
    where = f"step {step} of stage {job.stage.name}"
    recorded = read_step_after(run, job, Manifest(0), step - 1)
    if not recorded:
        raise UserError(f"{run.folder.path / FINGERPRINTS} has lost {where}, so it can't be checked.")
    verdict = compare_step(run, job, state, recorded, is_edited=bool(changes.describe_edits()))

    causes = [*changes.describe_edits(), *changes.environment]
    if changes.data:
        causes.append(join_some(list(changes.data.values())))
    since = f" Since the run, {'; '.join(causes)}." if causes else ""
    require(
        not verdict.difference, f"This is not the {where} that the run took: {verdict.difference}.{since}"
    )
    require(
        verdict.has_same_batch or (changes.environment and not verdict.is_within_noise_alone),
        f"The batch of {where} can't be built again as the run had it: {verdict.inexact}.{since}",
    )
    checkpoint_steps = run.checkpoints(job.stage).steps()
    require(
        not verdict.is_within_noise_alone or step - 1 in checkpoint_steps,
        f"The state before {where} can't be computed again as the run had it: {verdict.inexact}.{since} "
        f"Take a step that follows a checkpoint. Those are at: {join_some(checkpoint_steps, 20)}.",
    )
    if verdict.inexact:
        log.warning(f"Here {where} has other bits than in the run: {verdict.inexact}.{since}")
