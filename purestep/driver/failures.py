"""The ways in which a stage fails though no error is raised: it meets a NaN, or it learns nothing."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from purestep.core.state import TrainState
from purestep.driver.batches import find_bad_inputs
from purestep.driver.evaluation import Evaluated, find_nonfinite_examples
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trials import build_batch, fingerprint_batch
from purestep.store import logs
from purestep.store.run_folder import METRICS
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError, require, some
from purestep.utils.exits import Stopped


class StoppedAtNan(Stopped):
    """A step's loss or gradient was NaN or infinite.

    Attributes:
        problem: the message without the command that shows the cause.
    """

    def __init__(self, problem: str, command: str) -> None:
        super().__init__(f"{problem} To see the cause:\n  {command}", status=1)
        self.problem = problem


def describe_nonfinite_step(run: Run, job: Job, step: int) -> str:
    """Returns sentences that name the step and its examples. Every process must call it."""
    batch, name_of = build_batch(job, step), job.training.example_name
    text = f"The loss or the gradient of step {step} in stage {job.stage.name} is NaN or infinite."
    if culprits := list(chain(*run.group.gather(find_bad_inputs(batch)[1]))):
        return f"{text} The inputs already are, in the example(s) {some(list(map(name_of, culprits)), 16)}."
    if examples := fingerprint_batch(run, job, batch)["examples"]:
        return f"{text} Its examples are {some(list(map(name_of, examples)), 64)}."
    return text


def describe_nonfinite_scores(job: Job, state: TrainState, evaluated: Evaluated) -> str:
    """Returns the message for a validation that has no finite score."""
    assert job.validation is not None
    examples = find_nonfinite_examples(job.validation, job.stage.eval_batch_size, state, evaluated.records)
    cause = f"That begins with the validation example(s) {some(examples, 16)}, counted from 0."
    return (
        f"At step {int(state.step)} of stage {job.stage.name}, every validation score is NaN or infinite "
        f"({some(list(evaluated.scores))}), so no checkpoint could be picked. "
        f"{cause if examples else 'No single example is, so look at how the score is computed.'} "
        "The state is saved."
    )


def describe_futility(stage: Stage, step: int, values: Mapping[str, Any]) -> str:
    """Returns why a stage has learned nothing up to `step`. `values` are those of its latest log line."""
    problem = f"Stage {stage.name} has learned nothing up to step {step}:"
    if "no_signal" in values and not values.get("skipped"):
        rewards = f"Their mean is {values['reward']:g}" if "reward" in values else "All of them are None"
        return (
            f"{problem} the samples of each group have had equal rewards. {rewards}. Check that the reward "
            "suits the data, or raise the temperature or the number of samples."
        )
    if values.get("skipped"):
        return f"{problem} its updates were skipped, since their loss or gradient was NaN or infinite."
    return f"{problem} every gradient was 0. Check that its loss counts anything, and depends on the weights."


def require_progress(run: Run, job: Job, result: Mapping[str, Any]) -> None:
    """Raises if a stage that has ended has applied no update from its loss, or has had no finite score."""
    stage, step = job.stage, result["step"]
    if step == run.info.first_step(stage.name):
        return
    if not run.group.from_rank_0(lambda: run.checkpoints(stage).manifests()[0].has_learned):
        lines = run.group.from_rank_0(lambda: list(logs.lines_of(run.folder.path, METRICS, stage.name))[-1:])
        raise UserError(describe_futility(stage, step, lines[0] if lines else {}))
    require(
        result["best"] or not job.validation,
        f"The score that picks the best checkpoint of stage {stage.name} was NaN or infinite at every "
        "validation. Mend it, or choose another with Stage.metric. The last state is saved.",
    )
