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
from purestep.driver import environment, starts
from purestep.driver.batches import training_batches
from purestep.driver.evaluation import evaluate
from purestep.driver.loop import train_stage
from purestep.driver.recompute import nearest_state
from purestep.driver.run import Job, Run, build_job
from purestep.driver.signals import Signals

_WARM_UP_STEPS, _TIMED_STEPS = 2, 3


@dataclass(frozen=True)
class Estimate:
    steps: int
    seconds_per_step: float
    seconds_per_evaluation: float
    seconds: float
    peak_memory_mb: float
    checkpoint_mb: float


def dry_run(run: Run, signals: Signals) -> dict[str, Estimate]:
    """`run` must lie in a scratch folder."""
    run, estimates = replace(run, experiment=replace(run.experiment, wandb=None)), {}
    for stage in run.stages():
        job, state = build_job(run, stage)
        state, start = starts.first_state(job, state)
        stage = job.stage
        steps = stage.steps - start.manifest.step
        start = replace(start, manifest=replace(start.manifest, evaluation_due=False))
        last_step = min(stage.steps, start.manifest.step + _WARM_UP_STEPS)
        state = train_stage(job, [state], start, last_step, signals)
        if tree_digest(nearest_state(job, state, last_step)[0]) != tree_digest(state):
            raise RuntimeError(f"Stage {stage.name}: the restored state differs from the saved one.")

        per_evaluation, per_step = _time_evaluation(job, state), _time_steps(job, state)
        evaluations = 1 + sum(
            math.ceil(steps / max(1, in_steps(each, stage.steps))) for each in intervals(stage.eval_every)
        )
        estimates[stage.name] = Estimate(
            steps=steps,
            seconds_per_step=per_step,
            seconds_per_evaluation=per_evaluation,
            seconds=steps * per_step + evaluations * per_evaluation,
            peak_memory_mb=environment.peak_memory_mb(run.group.device),
            checkpoint_mb=sum(leaf.nbytes for leaf in named_leaves(state).values()) / 1e6,
        )
    return estimates


def _time_steps(job: Job, state: TrainState) -> float:
    train_step = getattr(job.training.train_step, "donating", job.training.train_step)
    times, first = [time.perf_counter()], int(state.step) + 1
    for batch in training_batches(job, range(first, first + _TIMED_STEPS)):
        state, _ = train_step(state, batch.shards)
        if state.device().type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def _time_evaluation(job: Job, state: TrainState) -> float:
    started = time.perf_counter()
    if job.validation:
        evaluate(job.run, job.stage, job.validation, state)
    return time.perf_counter() - started
