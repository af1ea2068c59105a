"""Records with each checkpoint what a user's own model computes, so that an edit to it shows without data."""

from torch import nn

from purestep.config import config
from purestep.core.checks.model_calls import Call, keep_repeatable_calls, noting_calls, repeat_calls
from purestep.core.state import TrainState
from purestep.driver.evaluation import build_chunk
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trials import build_batch, try_step
from purestep.runtime.transfer import to_device
from purestep.tasks.interface import Evaluation

_EXAMPLES = 2


def has_own_model(run: Run) -> bool:
    """Returns whether predictions run code from outside purestep, which an edit could change."""
    return bool(run.config.outside_imports() and config.for_prediction(run.config).outside_imports())


def note_evaluation_calls(model: nn.Module, evaluation: Evaluation, state: TrainState) -> list[Call]:
    """Returns how the model is called when its first few examples are evaluated."""
    batch = to_device(build_chunk(evaluation, range(min(_EXAMPLES, evaluation.size))), state.device())
    with noting_calls(model) as calls:
        evaluation.eval_step(state, batch)
    return calls


class CallRecorder:
    """Finds a model's calls at its first checkpoint, and repeats them at each. Every process takes part."""

    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._job = run, job
        self._calls: list[Call] | None = None if has_own_model(run) else []

    def record(self, state: TrainState) -> list[Call]:
        """Returns the calls with their outputs, for the weights that predictions would use."""
        job = self._job
        if self._calls is None:
            noted = self._note_calls(state)
            self._calls = keep_repeatable_calls(job.model, state.averaged(), job.stage.precision, noted)
            return self._calls
        return repeat_calls(job.model, state.averaged(), job.stage.precision, self._calls)

    def _note_calls(self, state: TrainState) -> list[Call]:
        job = self._job
        if job.validation:
            return note_evaluation_calls(job.model, job.validation, state)
        if job.stage.compile or job.stage.cuda_graphs:  # Such a step doesn't run its modules one by one.
            return []
        with noting_calls(job.model) as calls:
            try_step(self._run, job, state, build_batch(job, max(1, int(state.step))))
        return calls
