"""Tries every stage for a few steps, and estimates what the whole run will take."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from purestep.core.lengths import in_steps, intervals
from purestep.core.state import TrainState
from purestep.core.trees import named_leaves, tree_digest
from purestep.driver import starts
from purestep.driver.bookkeeping import StageBookkeeping
from purestep.driver.job import Job, build_job
from purestep.driver.loop import Updated, run_steps
from purestep.driver.recompute import nearest_state
from purestep.driver.run import Run
from purestep.runtime import environment
from purestep.runtime.signals import Signals

_WARM_UP_STEPS, _TIMED_STEPS = 2, 3


@dataclass(frozen=True)
class Estimate:
    steps: int
    seconds_per_step: float
    seconds_per_evaluation: float
    seconds: float
    peak_memory_mb: float
    checkpoint_mb: float
    example: str | None  # as the model gets it, if the task shows one


def dry_run(run: Run, signals: Signals) -> dict[str, Estimate]:
    """`run` must lie in a scratch folder."""
    run = replace(run, experiment=replace(run.experiment, wandb=None))
    return {stage.name: _estimate(run, build_job(run, stage), signals) for stage in run.stages()}


def _estimate(run: Run, job: Job, signals: Signals) -> Estimate:
    stage, (state, start) = job.stage, starts.first_state(run, job)
    steps = stage.steps - start.manifest.step
    start = replace(start, manifest=replace(start.manifest, evaluation_due=False))
    last_step = min(stage.steps, start.manifest.step + _WARM_UP_STEPS)
    with StageBookkeeping(run, job, start, last_step, signals) as bookkeeping:
        state = bookkeeping.begin(state)
        for event in run_steps(job, state, last_step, donate=True, validate=bookkeeping.validate):
            state = event.state
            bookkeeping.observe(event)
    saved_digest = tree_digest(state)
    state, _ = nearest_state(run, job, state, last_step)
    if tree_digest(state) != saved_digest:
        raise RuntimeError(f"Stage {stage.name}: the restored state differs from the saved one.")

    per_evaluation, per_step = _time_evaluation(job, state), _time_steps(job, state)
    evaluations = 1 + sum(
        math.ceil(steps / max(1, in_steps(each, stage.steps))) for each in intervals(stage.eval_every)
    )
    return Estimate(
        steps=steps,
        seconds_per_step=per_step,
        seconds_per_evaluation=per_evaluation,
        seconds=steps * per_step + evaluations * per_evaluation,
        peak_memory_mb=environment.peak_memory_mb(run.group.device),
        checkpoint_mb=sum(leaf.nbytes for leaf in named_leaves(state.replace(frozen={})).values()) / 1e6,
        example=job.training.show_example() if job.training.show_example else None,
    )


def _time_steps(job: Job, state: TrainState) -> float:
    """From step 0 on, since a short stage may have ended by now."""
    times, state = [time.perf_counter()], state.replace(step=torch.tensor(0))
    for event in run_steps(job, state, _TIMED_STEPS, donate=True, validate=None):
        if isinstance(event, Updated):
            if state.device().type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())
    return statistics.median([later - earlier for earlier, later in pairwise(times)] or [0.0])


def _time_evaluation(job: Job, state: TrainState) -> float:
    started = time.perf_counter()
    if job.validation:
        job.evaluate(job.validation, state)
    return time.perf_counter() - started
