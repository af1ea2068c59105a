"""What a launch checks early on, beside the step's own checks: that a stage repeats, and fits the memory."""

from collections.abc import Sequence
from dataclasses import replace

from purestep.core.checks.hidden_state import find_changes
from purestep.core.run_lengths import shortest_interval
from purestep.core.snapshots import isolate_trial
from purestep.core.state import TrainState
from purestep.driver.batches import Batch
from purestep.driver.evaluation import build_chunk, cut_into_chunks, evaluate_batch
from purestep.driver.job import Job, build_job
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state
from purestep.driver.trial_steps import fingerprint_batch, has_finite_results, try_step
from purestep.stage import ResolvedStage, Stage
from purestep.store.fingerprints import has_other_rewards_alone, results_of
from purestep.utils.errors import UserError, join_some, require

_ROUNDING = 1e-5
_WAY_OUT = (
    "No checkpoint holds that, so a resumed run would differ. Make it a function of the step, or draw from "
    "the global generators of torch, random or numpy.random, which are seeded. To give up exact repetition "
    "instead, say deterministic=False (in gin, Experiment.deterministic)."
)


def try_stages(run: Run, stages: Sequence[Stage]) -> None:
    """Builds later `stages` of `run`, so that their faults show at launch and not when their turn comes.

    On a GPU each also takes a step and an evaluation batch. The weights that they will start from aren't
    there yet, so what a step finds out here isn't kept.
    """
    for stage in stages:
        _try_stage(replace(run, findings={}), stage)


def _try_stage(run: Run, stage: Stage) -> None:
    job = build_job(run, stage)
    state = build_first_state(run, job, as_template=True)
    # A CPU's memory follows the lengths of sampled texts, which untrained weights would overstate.
    if run.group.device.type != "cpu":
        state, _ = job.take_step(state, job.build_batch(1), donate=True)
        try_evaluation(run, job, state)


def try_evaluation(run: Run, job: Job, state: TrainState, has_validated: bool = False) -> None:
    """Evaluates one batch of the validation split and, if the test split may have a larger one, that too.

    Args:
        run: the run that is training.
        job: one of its stages.
        state: any state of that stage.
        has_validated: whether the launch has been through the validation split already.
    """
    chunk_size, validation = job.stage.eval_batch_size, job.validation
    evaluations = []
    if not has_validated:
        evaluations.append(validation)
    # A CPU hardly ever refuses memory, so there a second batch would only cost time.
    if validation is None or (validation.size < chunk_size and run.group.device.type != "cpu"):
        evaluations.append(job.stage.task.evaluation(run.setup(job.stage), job.model, "test"))
    for evaluation in evaluations:
        if evaluation and evaluation.size:
            chunk = cut_into_chunks(evaluation, chunk_size)[0]
            evaluate_batch(evaluation, state, build_chunk(evaluation, chunk), len(chunk))


def check_before_first_step(run: Run, job: Job, state: TrainState) -> None:
    """Refuses a stage whose patience, batches or step would quietly mean something else than they say.

    Args:
        run: the run that is training.
        job: the stage that is about to start.
        state: its first state, which is the same afterwards.
    """
    _require_enough_patience(job.stage)
    if not run.experiment.deterministic:
        return
    batch = _build_repeatable_batch(run, job, int(state.step) + 1)
    # A step from `make_train_step` checks by itself that it repeats.
    if not getattr(job.training.train_step, "is_checked", False):
        _require_repeatable_step(run, job, state, batch)


def _require_enough_patience(stage: ResolvedStage) -> None:
    if stage.early_stopping is None or stage.early_stopping.evaluations() is not None:
        return
    patience = stage.early_stopping.steps(stage.eval_every, stage.steps)
    interval = shortest_interval(stage.eval_every, stage.steps)
    require(
        patience >= int(interval),
        f"EarlyStopping's patience is {patience} steps, but evaluations come only every "
        f"{float(interval):g}. To count evaluations, as Lightning and transformers do, give a patience such "
        "as '3 evaluations'.",
    )


def _build_repeatable_batch(run: Run, job: Job, step: int) -> Batch:
    """Builds the step's batch twice and returns it, or raises if the two differ."""
    first_fingerprint = fingerprint_batch(run, job, job.build_batch(step))
    batch = job.build_batch(step)
    if fingerprint_batch(run, job, batch) != first_fingerprint:
        changed_names = find_changes({"batch": job.training.batch}, lambda: job.build_batch(step))
        raise UserError(
            f"The batch of step {step} comes out otherwise each time, because "
            f"{_describe_cause(changed_names)}. {_WAY_OUT}"
        )
    return batch


def _require_repeatable_step(run: Run, job: Job, state: TrainState, batch: Batch) -> None:
    with isolate_trial(job.model):
        equal_batch = job.build_batch(batch.step)
        first = try_step(run, job, state, batch)
        second = try_step(run, job, state, equal_batch)
        if first == second or not has_finite_results(first) or has_other_rewards_alone(first, second, 0):
            return
        parts = {"train_step": job.training.train_step, "model": job.model}
        changed_names = find_changes(parts, lambda: try_step(run, job, state, job.build_batch(batch.step)))
    old, new = results_of(first), results_of(second)
    is_rounding = bool(old) and all(abs(old[name] - new[name]) <= _ROUNDING * abs(old[name]) for name in old)
    require(
        is_rounding and not changed_names,
        f"Step {batch.step} gives another result each time for the same state and batch, because "
        f"{_describe_cause(changed_names)}. {_WAY_OUT}",
    )


def _describe_cause(changed_names: list[str]) -> str:
    if changed_names:
        return f"it changes {join_some(changed_names, 3)}"
    return "it keeps a counter or a generator of its own"
