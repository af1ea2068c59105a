"""What a first launch checks beside the step's own checks: that a stage repeats, and fits the memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from purestep.core.checks.hidden_state import find_changes
from purestep.core.lengths import shortest_interval
from purestep.core.snapshots import trying_out
from purestep.core.state import TrainState
from purestep.driver.evaluation import build_chunk, cut_into_chunks, evaluate_batch
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state
from purestep.driver.run import Run
from purestep.driver.trials import build_batch, fingerprint_batch, is_finite, try_step
from purestep.store.fingerprints import has_other_rewards_alone, results_of
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError, require, some

_ROUNDING = 1e-5
_WAY_OUT = (
    "No checkpoint holds that, so a resumed run would differ. Make it a function of the step, or draw from "
    "the global generators of torch, random or numpy.random, which are seeded. To give up exact repetition "
    "instead, say deterministic=False (in gin, Experiment.deterministic)."
)


def try_stages(run: Run, stages: Sequence[Stage]) -> None:
    """Builds each stage, and on a GPU takes a step and an evaluation batch, to find faults at launch.

    The weights that they will start from aren't there yet, so what a step finds out here isn't kept.
    """
    for stage in stages:
        _try_stage(replace(run, findings={}), stage)


def _try_stage(run: Run, stage: Stage) -> None:
    job = build_job(run, stage)
    state = initial_state(run, job)
    # A CPU's memory follows the lengths of sampled texts, which untrained weights would overstate.
    if run.group.device.type != "cpu":
        state, _ = job.take_step(state, build_batch(job, 1), donate=True)
        try_evaluation(run, job, state)


def try_evaluation(run: Run, job: Job, state: TrainState, has_validated: bool = False) -> None:
    """Evaluates one batch of the validation split and, if it may have a larger one, of the test split."""
    size, validation = job.stage.eval_batch_size, job.validation
    evaluations = [] if has_validated else [validation]
    # A CPU hardly ever refuses memory, so there a second batch would only cost time.
    if validation is None or (validation.size < size and run.group.device.type != "cpu"):
        evaluations.append(job.stage.task.evaluation(run.setup(job.stage), job.model, "test"))
    for evaluation in evaluations:
        if evaluation and evaluation.size:
            chunk = cut_into_chunks(evaluation, size)[0]
            evaluate_batch(evaluation, state, build_chunk(evaluation, chunk), len(chunk))


def check_first_launch(run: Run, job: Job, state: TrainState) -> None:
    """Refuses a stage whose patience, batches or step would quietly mean something else than they say."""
    _require_enough_patience(job)
    if not run.experiment.deterministic:
        return
    step = int(state.step) + 1
    build = partial(build_batch, job, step)
    if fingerprint_batch(run, job, build()) != fingerprint_batch(run, job, batch := build()):
        cause = _describe_cause(find_changes({"batch": job.training.batch}, build))
        raise UserError(
            f"The batch of step {step} comes out otherwise each time, because {cause}. {_WAY_OUT}"
        )
    if getattr(job.training.train_step, "is_checked", False):
        return

    with trying_out(job.model):
        first, second = (try_step(run, job, state, step_batch) for step_batch in (batch, build()))
        if first == second or not is_finite(first) or has_other_rewards_alone(first, second, 0):
            return
        parts = {"train_step": job.training.train_step, "model": job.model}
        changed = find_changes(parts, lambda: try_step(run, job, state, build()))
    old, new = results_of(first), results_of(second)
    is_rounding = old and all(abs(old[name] - new[name]) <= _ROUNDING * abs(old[name]) for name in old)
    require(
        is_rounding and not changed,
        f"Step {step} gives another result each time for the same state and batch, because "
        f"{_describe_cause(changed)}. {_WAY_OUT}",
    )


def _describe_cause(changed: list[str]) -> str:
    return f"it changes {some(changed, 3)}" if changed else "it keeps a counter or a generator of its own"


def _require_enough_patience(job: Job) -> None:
    stage = job.stage
    if stage.early_stopping is None or stage.early_stopping.evaluations() is not None:
        return
    patience, interval = (
        stage.early_stopping.steps(stage.eval_every, stage.steps),
        shortest_interval(stage.eval_every, stage.steps),
    )
    require(
        patience >= int(interval),
        f"EarlyStopping's patience is {patience} steps, but evaluations come only every "
        f"{float(interval):g}. To count evaluations, as Lightning and transformers do, give a patience such "
        "as '3 evaluations'.",
    )
