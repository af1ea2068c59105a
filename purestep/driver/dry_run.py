"""Tries every stage for a few steps, and estimates what the whole run will take."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from purestep.core.digests import tree_digest
from purestep.core.run_lengths import list_intervals, to_steps
from purestep.core.state import TrainState
from purestep.core.trees import named_leaves
from purestep.driver.checkpoint_reading import read_nearest_checkpoint
from purestep.driver.job import Job
from purestep.driver.loop import run_steps
from purestep.driver.recording.recorder import StageRecorder
from purestep.driver.run import Run
from purestep.driver.stage_state import restore_state
from purestep.driver.start import start_stage
from purestep.runtime import environment
from purestep.runtime.signals import Signals
from purestep.stage import ResolvedStage, Stage

_WARM_UP_STEPS = 2
_TIMED_STEPS = 3


@dataclass(frozen=True)
class Estimate:
    """What one stage will take.

    Attributes:
        steps: the number of steps that it has to train.
        seconds_per_step: the median time of a step.
        seconds_per_evaluation: the time of one validation.
        seconds: the time of all its steps and evaluations.
        peak_memory_mb: the most memory that this process has used so far.
        checkpoint_mb: the size of a checkpoint, without the frozen weights.
        example: an example as the model gets it, if the task shows one.
    """

    steps: int
    seconds_per_step: float
    seconds_per_evaluation: float
    seconds: float
    peak_memory_mb: float
    checkpoint_mb: float
    example: str | None


def dry_run(run: Run, signals: Signals) -> dict[str, Estimate]:
    """Steps, saves and restores each stage, and returns an estimate for each by its name.

    Args:
        run: a run that `launch` has started in a scratch folder.
        signals: a signal stops the dry run.
    """
    run = replace(run, experiment=replace(run.experiment, wandb=None))
    return {stage.name: _estimate_stage(run, stage, signals) for stage in run.stages()}


def _estimate_stage(run: Run, stage: Stage, signals: Signals) -> Estimate:
    job, state, start = start_stage(run, stage)
    start = replace(start, manifest=replace(start.manifest, evaluation_due=False))
    last_step = min(job.stage.steps, start.step + _WARM_UP_STEPS)
    with StageRecorder(run, job, start, last_step, signals) as recorder:
        state = recorder.begin(state)
        for result in run_steps(job, state, last_step, signals=signals):
            state = result.state
            recorder.record(result)

    saved_digest = tree_digest(state)
    state = restore_state(run, job, read_nearest_checkpoint(run, stage, last_step), template=state)
    if tree_digest(state) != saved_digest:
        raise RuntimeError(f"Stage {stage.name}: the restored state differs from the saved one.")

    steps = job.stage.steps - start.step
    seconds_per_evaluation = _time_validation(job, state)
    seconds_per_step = _time_steps(job, state)
    return Estimate(
        steps=steps,
        seconds_per_step=seconds_per_step,
        seconds_per_evaluation=seconds_per_evaluation,
        seconds=steps * seconds_per_step + _count_evaluations(job.stage, steps) * seconds_per_evaluation,
        peak_memory_mb=environment.peak_memory_mb(run.group.device),
        checkpoint_mb=sum(
            leaf.numel() * leaf.dtype.itemsize for leaf in named_leaves(state.replace(frozen={})).values()
        )
        / 1e6,
        example=job.training.show_example() if job.training.show_example else None,
    )


def _count_evaluations(stage: ResolvedStage, steps: int) -> int:
    """Returns about how many evaluations so many steps bring, with the last one on the test split."""
    count = 1
    for interval in list_intervals(stage.eval_every):
        count += math.ceil(steps / max(1, to_steps(interval, stage.steps)))
    return count


def _time_steps(job: Job, state: TrainState) -> float:
    """Returns the median seconds of a few steps. They start at step 0, since a short stage may have ended."""
    times = [time.perf_counter()]
    for _ in run_steps(job, state.replace(step=torch.tensor(0)), _TIMED_STEPS, validates=False):
        if state.device().type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    durations = [later - earlier for earlier, later in pairwise(times)]
    return statistics.median(durations) if durations else 0.0


def _time_validation(job: Job, state: TrainState) -> float:
    started_at = time.perf_counter()
    if job.validation:
        job.evaluate(job.validation, state)
    return time.perf_counter() - started_at
