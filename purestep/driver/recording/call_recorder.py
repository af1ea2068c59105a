"""Records with each checkpoint what a user's own model computes, so that an edit to it shows without data."""

from torch import nn

from purestep.config.references import trim_for_prediction
from purestep.core.checks.model_calls import Call, keep_repeatable_calls, record_calls, repeat_calls
from purestep.core.state import TrainState
from purestep.driver.evaluation import build_chunk
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trial_steps import try_step
from purestep.runtime.devices import to_device
from purestep.task import Evaluation

_EXAMPLES = 2


def has_custom_model(run: Run) -> bool:
    """Returns whether the predictions of `run` use code from outside purestep, which an edit could change."""
    return bool(run.config.outside_imports() and trim_for_prediction(run.config).outside_imports())


def note_evaluation_calls(model: nn.Module, evaluation: Evaluation, state: TrainState) -> list[Call]:
    """Evaluates the first few examples of a split, and returns how the model was called for them.

    Args:
        model: the module that the evaluation runs.
        evaluation: the task's functions for the split.
        state: the state whose weights are used.
    """
    batch = to_device(build_chunk(evaluation, range(min(_EXAMPLES, evaluation.size))), state.device())
    with record_calls(model) as calls:
        evaluation.eval_step(state, batch)
    return calls


class CallRecorder:
    """A few calls of a user's model, found at a launch's first checkpoint and repeated at each later one.

    Args:
        run: the run that is training.
        job: the stage that is training.
    """

    def __init__(self, run: Run, job: Job) -> None:
        self._run = run
        self._job = job
        self._calls: list[Call] | None = None if has_custom_model(run) else []  # None until they are found

    def record(self, state: TrainState) -> list[Call]:
        """Returns the calls with their outputs for the weights of `state` that predictions would use.

        Every process must call it.
        """
        job = self._job
        if self._calls is None:
            all_calls = self._note_calls(state)
            self._calls = keep_repeatable_calls(job.model, state.averaged(), job.stage.precision, all_calls)
            return self._calls
        return repeat_calls(job.model, state.averaged(), job.stage.precision, self._calls)

    def _note_calls(self, state: TrainState) -> list[Call]:
        job = self._job
        if job.validation:
            return note_evaluation_calls(job.model, job.validation, state)
        if job.stage.compile or job.stage.cuda_graphs:  # Such a step doesn't run its modules one by one.
            return []
        with record_calls(job.model) as calls:
            try_step(self._run, job, state, job.build_batch(max(1, int(state.step))))
        return calls
