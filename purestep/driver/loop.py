"""The one loop, which both training and replay run: step, validate, feed the scores back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from purestep.core.averaging import Swa, refresh_statistics
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch
from purestep.driver.controls import has_ended
from purestep.driver.evaluation import EvaluationInterrupted, EvaluationResult, keep_finite_scores
from purestep.driver.job import Job
from purestep.runtime.signals import Signals
from purestep.task import Scores


@dataclass(frozen=True)
class Validation:
    """One pass over a stage's validation split.

    Attributes:
        result: the records and the scores, or None if a signal has cut the pass short.
        has_failed: whether training must stop here, with this validation still due.
    """

    result: EvaluationResult | None
    has_failed: bool = False

    @property
    def scores(self) -> Scores:
        """The scores by name. There are none if the pass was cut short."""
        return self.result.scores if self.result else {}


class StepResult(NamedTuple):
    """A step that is over.

    Attributes:
        state: the state that the step's checkpoint would hold, with any scores fed back.
        batch: the batch that the step has taken.
        metrics: what the step has returned beside the state.
        validation: the validation after the step, if there was one.
    """

    state: TrainState
    batch: Batch
    metrics: Metrics
    validation: Validation | None


def run_steps(
    job: Job,
    state: TrainState,
    last_step: int,
    *,
    donate: bool = True,
    validates: bool = True,
    signals: Signals | None = None,
    before_validation: Callable[[Batch, Metrics], None] | None = None,
) -> Iterator[StepResult]:
    """Takes the steps after `state`, and yields each one's result. It writes nothing.

    Args:
        job: the stage to step.
        state: the state to start from.
        last_step: the step to end with, unless the stage stops early or a validation fails.
        donate: whether each step overwrites the state before it, also `state` itself.
        validates: whether to run the validations that are due.
        signals: those of a launch that trains. Only with them can a validation fail: see `validate`.
        before_validation: gets a step's batch and metrics early, since its validation may crash.
    """
    if has_ended(job.stage, state):
        return
    for batch in job.batches(range(int(state.step) + 1, last_step + 1)):
        validation = None
        state, metrics = job.take_step(state, batch, donate)

        is_due = job.validates_at(batch.step)
        if (is_due or batch.step == job.stage.steps) and not _has_halted(job, state):
            state = _update_swa_batch_norm(job, state)
            if is_due and validates:
                if before_validation:
                    before_validation(batch, metrics)
                validation = validate(job, state, signals)
                if not validation.has_failed:
                    state = job.feed_back(state, validation.scores)

        yield StepResult(state, batch, metrics, validation)
        if has_ended(job.stage, state) or (validation and validation.has_failed):
            return


def replay_steps(job: Job, state: TrainState, last_step: int, *, donate: bool = True) -> Iterator[StepResult]:
    """Calls `run_steps` for steps that were taken before, and validates only if the scores feed back.

    Args:
        job: the stage to step.
        state: the state to start from.
        last_step: the step to end with.
        donate: whether each step overwrites the state before it.
    """
    return run_steps(job, state, last_step, donate=donate, validates=job.training.after_eval is not None)


def validate(job: Job, state: TrainState, signals: Signals | None = None) -> Validation:
    """Scores a state on the validation split.

    Args:
        job: a stage that has a validation split.
        state: the state to score.
        signals: those of a launch that trains. The validation then fails if a signal comes, or if none of its
            scores is finite. Without them, as in a replay, it takes the scores as they are.
    """
    if signals is None:
        return Validation(job.evaluate(job.validation, state))
    try:
        result = job.evaluate(job.validation, state, lambda: signals.received)
    except EvaluationInterrupted:
        return Validation(None, has_failed=True)
    has_only_nonfinite_scores = bool(result.scores) and not keep_finite_scores(result.scores)
    return Validation(result, has_failed=has_only_nonfinite_scores)


def _has_halted(job: Job, state: TrainState) -> bool:
    """Returns whether a NaN has stopped the stage. The host waits for the GPU here, so ask it rarely."""
    return job.stage.on_nonfinite == "stop" and bool(state.first_nonfinite)


def _update_swa_batch_norm(job: Job, state: TrainState) -> TrainState:
    """Returns the state with statistics for SWA's average, which those of the trained weights don't fit."""
    if not isinstance(job.stage.average, Swa):
        return state
    batches = (batch.shards for batch in job.batches(range(1, job.stage.average.refresh_batches + 1)))
    return refresh_statistics(state, job.model, job.training.train_step, batches)
