"""Rebuilds past steps from the nearest checkpoint. It writes nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from purestep.core.errors import require
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch, training_batches
from purestep.driver.checkpoint_format import Manifest
from purestep.driver.checkpoints import Loaded
from purestep.driver.evaluation import evaluate, is_evaluated, settled
from purestep.driver.run import Job, restored
from purestep.tasks.interface import Scores


class Recomputed(NamedTuple):
    before: TrainState
    batch: Batch
    metrics: Metrics
    scores: Scores | None
    after: TrainState  # after any feedback


def nearest_state(job: Job, template: TrainState, step: int) -> tuple[TrainState, Manifest]:
    """The newest whole checkpoint at or before `step`."""
    checkpoints = job.run.checkpoints(job.stage)
    loaded = checkpoints.read_latest(up_to=step) if job.run.group.is_lead else None
    require(
        loaded or not job.run.group.is_lead,
        f"{checkpoints.folder} holds no whole checkpoint at or before step {step}.",
    )
    return shared_state(job, template, loaded)


def shared_state(job: Job, template: TrainState, loaded: Loaded | None) -> tuple[TrainState, Manifest]:
    """The checkpoint that the lead has `loaded`, on every process."""
    group = job.run.group
    manifest = group.from_lead(lambda: loaded and loaded[1])
    assert manifest is not None
    state = restored(template, loaded and loaded[0], group, f"The checkpoint of step {manifest.step}")
    return state, manifest


def recompute(job: Job, state: TrainState, last_step: int, always_score: bool) -> Iterator[Recomputed]:
    """The steps after `state`. Unless told to `always_score`, it evaluates only where scores feed back."""
    stage, feed_back = job.stage, job.training.after_eval
    for batch in training_batches(job, range(int(state.step) + 1, last_step + 1)):
        after, metrics = job.training.train_step(state, batch.shards)
        scores, halted = None, stage.on_nonfinite == "stop" and bool(after.first_nonfinite)
        after = after if halted else settled(job, after)
        if job.validation and (always_score or feed_back) and is_evaluated(job, batch.step) and not halted:
            scores = evaluate(job.run, stage, job.validation, after).scores
            after = feed_back(after, scores) if feed_back else after
        yield Recomputed(state, batch, metrics, scores, after)
        state = after


def state_at(job: Job, template: TrainState, step: int) -> TrainState:
    state, _ = nearest_state(job, template, step)
    for recomputed in recompute(job, state, step, always_score=False):
        state = recomputed.after
    return state
