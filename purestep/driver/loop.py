"""The one loop, which both training and replay run: step, validate, feed the scores back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from purestep.core.averaging import Swa, with_refreshed_statistics
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch
from purestep.driver.controls import has_ended
from purestep.driver.job import Job
from purestep.tasks.interface import Scores


class Updated(NamedTuple):
    """The optimizer has taken a step, and nothing has been evaluated yet."""

    state: TrainState
    batch: Batch
    metrics: Metrics


class Completed(NamedTuple):
    """The step is over. This is the state that its checkpoint would hold."""

    state: TrainState
    scores: Scores | None


def run_steps(
    job: Job,
    state: TrainState,
    last_step: int,
    *,
    donate: bool,
    validate: Callable[[TrainState], Scores] | None,
) -> Iterator[Updated | Completed]:
    """Runs the steps after `state`, and writes nothing. With `donate`, each overwrites the state before."""
    if has_ended(job.stage, state):
        return
    for batch in job.batches(range(int(state.step) + 1, last_step + 1)):
        state, metrics = job.take_step(state, batch, donate)
        yield Updated(state, batch, metrics)

        scores, is_due = None, job.validates_at(batch.step)
        if (is_due or batch.step == job.stage.steps) and not _has_halted(job, state):
            state = _update_swa_batch_norm(job, state)
            if is_due and validate:
                scores = validate(state)
                state = job.feed_back(state, scores)
        yield Completed(state, scores)
        if has_ended(job.stage, state):
            return


def _has_halted(job: Job, state: TrainState) -> bool:
    """It makes the host wait for the GPU, so it isn't for every step."""
    return job.stage.on_nonfinite == "stop" and bool(state.first_nonfinite)


def _update_swa_batch_norm(job: Job, state: TrainState) -> TrainState:
    """The running statistics of the trained weights don't fit their average."""
    if not isinstance(job.stage.average, Swa):
        return state
    batches = (batch.shards for batch in job.batches(range(1, job.stage.average.refresh_batches + 1)))
    return with_refreshed_statistics(state, job.model, job.training.train_step, batches)
