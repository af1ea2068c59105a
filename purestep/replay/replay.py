"""Computes a run's past steps again, and checks them against its record."""

import logging
from dataclasses import dataclass, field, replace

from purestep.core.state import TrainState
from purestep.core.step import SAMPLES
from purestep.driver.checkpoint_reading import read_nearest_checkpoint
from purestep.driver.job import Job, build_job
from purestep.driver.loop import StepResult, run_steps
from purestep.driver.recording.metrics_log import gather_samples
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state, restore_state
from purestep.replay.mismatches import Mismatch, StageRecord, find_first_use_of_changed_data, step_back
from purestep.replay.nan_diagnosis import Diagnosis, diagnose, is_nonfinite
from purestep.replay.stored_run import (
    choose_recorded_stage,
    choose_recorded_step,
    find_changes_since_training,
    list_recorded_steps,
    turn_off_cuda_graphs,
)
from purestep.stage import Stage
from purestep.store.checkpoint_format import Manifest
from purestep.store.definition import Changes
from purestep.task import Record
from purestep.utils.errors import UserError, join_some
from purestep.utils.progress import Progress

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class ReplayResult:
    """What a replay has found. `purestep replay --json` prints these fields.

    Attributes:
        stage: the name of the last stage that was replayed.
        from_step: the step of the checkpoint that this stage's replay started from.
        step: the step that it was to end with.
        steps_recomputed: the number of steps that were computed again, in all stages.
        mismatch: the first difference from the record, if there is one.
        nonfinite: where the last step's NaN or infinity comes from, if it has one.
        samples: the texts that the last step has sampled, if it samples any.
    """

    stage: str
    from_step: int
    step: int
    steps_recomputed: int
    mismatch: Mismatch | None = None
    nonfinite: Diagnosis | None = None
    samples: list[Record] = field(default_factory=list)


def replay(run: Run, stage_name: str | None, step: int | None, all_steps: bool = False) -> ReplayResult:
    """Replays a run up to a step, from the checkpoint before it, and compares each step with its record.

    Args:
        run: a run from `open_for_replay`.
        stage_name: the stage. By default it is the last that has taken a step.
        step: the step to end with. By default it is the last that is on record, and then any change to the
            data counts, also where an earlier step read it.
        all_steps: whether to start from the stage's first checkpoint instead. Without a `stage_name`, the
            stages before it are replayed too.
    """
    stage = choose_recorded_stage(run, stage_name)
    changes = find_changes_since_training(run)
    if changes.data and step is None and run.folder.sources():
        mismatch = find_first_use_of_changed_data(run, changes.data)
        return ReplayResult(mismatch.stage, 0, mismatch.step or 0, 0, mismatch)

    earlier_steps = 0
    if all_steps and stage_name is None:
        for earlier_stage in run.stages_before(stage):
            result = _replay_stage(run, earlier_stage, None, all_steps, changes)[0]
            earlier_steps += result.steps_recomputed
            if result.mismatch:
                return replace(result, steps_recomputed=earlier_steps)
    result = _replay_stage(run, stage, step, all_steps, changes)[0]
    if not result.mismatch:
        _warn_of_changes(changes)
    return replace(result, steps_recomputed=earlier_steps + result.steps_recomputed)


def replay_to_state(run: Run) -> TrainState:
    """Replays every step of a `run` with one stage, and returns its last state.

    Raises:
        UserError: if a step differs from its record.
    """
    run = turn_off_cuda_graphs(run)
    (stage,) = run.stages()
    result, state = _replay_stage(run, stage, None, all_steps=True, changes=find_changes_since_training(run))
    if result.mismatch:
        raise UserError(result.mismatch.text())
    lines = [f"Identical, up to step {result.step}."]
    if result.nonfinite:
        lines += result.nonfinite.lines(result.step)
    log.info("\n".join(lines))
    return state


def _replay_stage(
    run: Run, stage: Stage, step: int | None, all_steps: bool, changes: Changes
) -> tuple[ReplayResult, TrainState]:
    """Returns what the replay of one stage has found, and the state that it has ended with."""
    last_step = choose_recorded_step(run, stage, step)
    job = build_job(run, stage)
    first_step = list_recorded_steps(run, stage).start if all_steps else last_step
    state, start = _restore_nearest_checkpoint(run, job, first_step - 1)
    record = StageRecord(run, job, start, changes)

    mismatch = None
    diagnosis = None
    samples = None
    steps_replayed = 0
    with Progress(f"replaying {stage.name}", last_step - start.step, "steps") as progress:
        for result in run_steps(job, state, last_step):
            state = result.state
            samples = result.metrics.get(SAMPLES)
            steps_replayed += 1
            progress.advance()
            if mismatch is None:
                mismatch = record.find_mismatch(result)
            else:  # After a difference in the numbers, the next checkpoint tells which leaves it has reached.
                mismatch = replace(mismatch, leaves=record.find_other_leaves(result))
            if mismatch and (mismatch.cause == "data" or mismatch.leaves):
                break
            # An fp16 overflow that the scaler has handled leaves the flag at 0.
            if result.batch.step == last_step and state.first_nonfinite and is_nonfinite(result.metrics):
                diagnosis = _diagnose_latest_step(run, job, result)

    samples = [] if mismatch or not isinstance(samples, list) else gather_samples(run, stage, samples)
    return ReplayResult(
        stage.name, start.step, last_step, steps_replayed, mismatch, diagnosis, samples
    ), state


def _diagnose_latest_step(run: Run, job: Job, result: StepResult) -> Diagnosis | None:
    if run.group.size > 1:
        log.warning(f"Step {result.batch.step} is NaN or infinite. To see where, replay it on one process.")
        return None
    with step_back(run, job, result.state) as state_before:
        return diagnose(job, state_before, result.batch)


def _restore_nearest_checkpoint(run: Run, job: Job, step: int) -> tuple[TrainState, Manifest]:
    template = build_first_state(run, job, as_template=True)
    checkpoint = read_nearest_checkpoint(run, job.stage, step)
    return restore_state(run, job, checkpoint, template), checkpoint.manifest


def _warn_of_changes(changes: Changes) -> None:
    if changes.data:
        log.warning(
            f"These steps don't read it, but the data has changed: {join_some(list(changes.data.values()))}."
        )
    if edits := changes.describe_edits():
        log.warning(f"These steps have the same bits, but the code has changed: {'; '.join(edits)}.")
