"""The ways in which a stage fails though no error is raised: it meets a NaN, or it learns nothing."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from purestep.core.state import TrainState
from purestep.driver.batches import find_bad_inputs
from purestep.driver.evaluation import EvaluationResult, find_nonfinite_examples
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.trial_steps import fingerprint_batch
from purestep.stage import Stage
from purestep.store import logs
from purestep.store.run_folder import METRICS
from purestep.utils.errors import Stopped, UserError, join_some, require


class StoppedAtNan(Stopped):
    """The stop of a run at a step whose loss or gradient was NaN or infinite.

    Attributes:
        problem: the message without the command that shows the cause.
    """

    def __init__(self, problem: str, command: str) -> None:
        super().__init__(f"{problem} To see the cause:\n  {command}", status=1)
        self.problem = problem


def describe_nonfinite_step(run: Run, job: Job, step: int) -> str:
    """Returns sentences that name a step and its examples. Every process must call it.

    Args:
        run: the run that is training.
        job: the stage that is training.
        step: the step whose loss or gradient wasn't finite.
    """
    batch = job.build_batch(step)
    text = f"The loss or the gradient of step {step} in stage {job.stage.name} is NaN or infinite."
    _, local_bad_examples = find_bad_inputs(batch)
    if bad_examples := list(chain(*run.group.gather(local_bad_examples))):
        names = [job.training.example_name(example) for example in bad_examples]
        return f"{text} The inputs already are, in the example(s) {join_some(names, 16)}."
    if examples := fingerprint_batch(run, job, batch)["examples"]:
        names = [job.training.example_name(example) for example in examples]
        return f"{text} Its examples are {join_some(names, 64)}."
    return text


def describe_nonfinite_scores(job: Job, state: TrainState, result: EvaluationResult) -> str:
    """Returns the message for a validation that has no finite score.

    Args:
        job: the stage that is training.
        state: the state that was validated.
        result: what the validation has given.
    """
    assert job.validation is not None
    examples = find_nonfinite_examples(job.validation, job.stage.eval_batch_size, state, result.records)
    if examples:
        cause = f"That begins with the validation example(s) {join_some(examples, 16)}, counted from 0."
    else:
        cause = "No single example is, so look at how the score is computed."
    return (
        f"At step {int(state.step)} of stage {job.stage.name}, every validation score is NaN or infinite "
        f"({join_some(list(result.scores))}), so no checkpoint could be picked. {cause} The state is saved."
    )


def describe_lack_of_learning(stage: Stage, step: int, values: Mapping[str, Any]) -> str:
    """Returns sentences that say why a stage has learned nothing.

    Args:
        stage: the stage that is training.
        step: the step that it has come to.
        values: those of its latest log line.
    """
    problem = f"Stage {stage.name} has learned nothing up to step {step}:"
    if values.get("skipped"):
        return f"{problem} its updates were skipped, since their loss or gradient was NaN or infinite."
    if "no_signal" in values:
        return (
            f"{problem} the samples of each group have had equal rewards. {advise_on_equal_rewards(values)}"
        )
    return f"{problem} every gradient was 0. Check that its loss counts anything, and depends on the weights."


def advise_on_equal_rewards(values: Mapping[str, Any]) -> str:
    """Returns sentences that give the mean reward among a log line's `values`, and say what to change."""
    mean = f"Their mean is {values['reward']:g}" if "reward" in values else "All of them are None"
    return f"{mean}. Check that the reward suits the data, or raise the temperature or the number of samples."


def require_progress(run: Run, job: Job, result: Mapping[str, Any]) -> None:
    """Raises if a stage has applied no update from its loss, or has had no finite score.

    Args:
        run: the run that is training.
        job: a stage that has ended.
        result: that stage's entry in result.json.
    """
    stage, step = job.stage, result["step"]
    if step == run.info.first_step(stage.name):
        return
    if not run.group.from_rank_0(lambda: run.checkpoints(stage).manifests()[0].has_learned):
        values = run.group.from_rank_0(lambda: _read_last_log_line(run, stage))
        raise UserError(describe_lack_of_learning(stage, step, values))
    require(
        result["best"] or not job.validation,
        f"The score that picks the best checkpoint of stage {stage.name} was NaN or infinite at every "
        "validation. Mend it, or choose another with Stage.metric. The last state is saved.",
    )


def _read_last_log_line(run: Run, stage: Stage) -> dict[str, Any]:
    lines = list(logs.lines_of(run.folder.path, METRICS, stage.name))
    return lines[-1] if lines else {}
