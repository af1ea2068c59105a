"""Trains a run's stages one after another."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from purestep.core.keys import restoring_generators_once
from purestep.core.memory import borrowing
from purestep.core.state import TrainState
from purestep.driver import repair, starts
from purestep.driver.bookkeeping import StageBookkeeping
from purestep.driver.controls import has_ended
from purestep.driver.evaluation import Evaluated, EvaluationInterrupted, finite
from purestep.driver.failures import require_progress
from purestep.driver.first_checks import try_stages
from purestep.driver.held_out import build_evaluation, record_history
from purestep.driver.job import Job, build_job
from purestep.driver.job_states import initial_state
from purestep.driver.loop import run_steps
from purestep.driver.overview import describe_stage
from purestep.driver.recompute import starts_untuned, state_at
from purestep.driver.resuming import record_launch, resume
from purestep.driver.run import Run
from purestep.runtime import environment
from purestep.runtime.signals import Signals, stopped_by
from purestep.store.checkpoint_format import Manifest
from purestep.store.details import details
from purestep.tasks.interface import Evaluation, Stage
from purestep.utils.errors import require

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class Outcome:
    """`stages` are the entries of result.json."""

    workdir: str
    finished: bool
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)


def train(
    run: Run, signals: Signals, stop_after: int | None = None, after_stage: Callable[[], object] = bool
) -> tuple[Outcome, TrainState]:
    """Also returns the latest state. `after_stage` is called whenever a stage's result is written."""
    group, stages = run.group, run.stages()
    repair.rebuild_frozen_weights(run)
    first, loaded = starts.latest_checkpoint(run) if group.is_rank_0 else (0, None)
    first, is_resumed = group.gather((first, loaded is not None))[0]
    if is_resumed and environment.differs_in(run.info.environments[-1:], run.environment(), "device"):
        try_stages(run, stages[first + 1 :])
    resumed = [resume(run, stages[first], loaded)] if is_resumed else []
    del loaded
    record_history(run)
    if is_resumed:
        _repair_stages(run, first, resumed[0][2], has_ended(resumed[0][0].stage, resumed[0][1]), signals)
    else:
        if group.is_rank_0 and not run.is_new:  # Every checkpoint is corrupt, so it starts over.
            record_launch(run, stages[0].name, run.info.first_step(stages[0].name), None)
        try_stages(run, stages[1:])

    budget = math.inf if stop_after is None else stop_after
    for stage in stages[first:]:
        if resumed:
            job, state, manifest = resumed.pop()
            start = starts.Start(manifest, is_saved=True)
        else:
            job = build_job(run, stage)
            state, start = starts.first_state(run, job)
        last_step = int(min(job.stage.steps, start.manifest.step + budget))
        if last_step > start.manifest.step and not has_ended(job.stage, state):
            log.info(describe_stage(run, job, state))
        with (
            StageBookkeeping(run, job, start, last_step, signals) as bookkeeping,
            restoring_generators_once(),
        ):
            state = bookkeeping.begin(state)
            for event in run_steps(job, state, last_step, donate=True, validate=bookkeeping.validate):
                state = event.state
                bookkeeping.observe(event)
                del event  # The last one would keep this stage's state alive during the next.
                if bookkeeping.is_stopped:
                    break
        budget = 0 if bookkeeping.is_stopped else budget - (int(state.step) - start.manifest.step)
        if ended := has_ended(job.stage, state):
            _conclude(run, job, state, signals)
            after_stage()
        if not ended or budget == 0 or stage is stages[-1]:
            is_finished = ended and stage is stages[-1]
            return Outcome(str(run.folder.path), is_finished, group.from_rank_0(run.folder.results)), state
        del job, state, bookkeeping  # The next stage needs their memory.
    raise AssertionError("The last stage returns.")


def _repair_stages(run: Run, latest: int, manifest: Manifest, is_over: bool, signals: Signals) -> None:
    """Rebuilds what is corrupt in the stages up to the `latest`, which resumes from `manifest`."""
    stages = run.stages()
    for stage in stages[: latest + 1]:
        repair.rebuild_checkpoints(run, stage)
        run.group.from_rank_0(partial(repair.reopen_if_corrupt, run.folder, stage.name))
        if stage is not stages[latest]:
            _conclude_again(run, stage, signals)
    run.group.from_rank_0(lambda: starts.align_result(run.folder, stages[latest].name, manifest, is_over))


def _conclude_again(run: Run, stage: Stage, signals: Signals) -> None:
    """For an earlier stage, if result.json has lost it."""
    folder, checkpoints = run.folder, run.checkpoints(stage)
    if run.group.from_rank_0(lambda: folder.stored_results().get(stage.name, {}).get("finished")):
        return
    steps, job = run.group.from_rank_0(checkpoints.steps), build_job(run, stage)
    require(steps, f"The checkpoints of stage {stage.name} are gone from {folder.path}. Restore them.")
    run.group.from_rank_0(lambda: folder.write_result(stage.name, checkpoints.result()))
    _conclude(run, job, state_at(run, job, initial_state(run, job), steps[-1]), signals)


def _conclude(run: Run, job: Job, state: TrainState, signals: Signals) -> None:
    """Scores the stage's best checkpoint on the test split, and keeps some of its predictions."""
    stage, group = job.stage, run.group
    result = group.from_rank_0(lambda: run.folder.results()[stage.name])
    if not result.get("finished"):
        require_progress(run, job, result)
        step = result["best"]["step"] if result["best"] else int(state.step)
        if int(state.step) < stage.steps:
            log.info(f"Stage {stage.name} stopped early at step {int(state.step)}. Its best is step {step}.")
        test = build_evaluation(run, stage, job.model, "test")
        split, evaluation = ("test", test) if test else ("val", job.validation)
        if evaluation:
            score = partial(_score_step, run, job, state, signals, evaluation, split)
            evaluated = score(step, run.folder.details_file(stage.name))
            examples = len(evaluation.scored_examples())
            result["samples"] = [sample.line() for sample in evaluated.samples if sample.text]
            if test:
                result["test"] = {"step": step, "examples": examples, "scores": finite(evaluated.scores)}
            if starts_untuned(run, stage):
                scores = score(0, run.folder.untuned_details_file()).scores
                result["untuned"] = {"split": split, "examples": examples, "scores": finite(scores)}
        if group.is_rank_0:
            run.folder.write_result(stage.name, result | {"finished": True})
    if signal := group.maximum(signals.received):
        raise stopped_by(signal, f", after stage {stage.name}")


def _score_step(
    run: Run,
    job: Job,
    latest: TrainState,
    signals: Signals,
    evaluation: Evaluation,
    split: str,
    step: int,
    file: Path,
) -> Evaluated:
    """Writes the predictions, and into `file` what a report shows of them."""
    is_latest = step == int(latest.step)
    try:
        with ExitStack() as stack:
            state = latest if is_latest else state_at(run, job, stack.enter_context(borrowing(latest)), step)
            stack.enter_context(signals.deferred())
            evaluated = job.evaluate(evaluation, state, lambda: signals.received)
    except EvaluationInterrupted:
        raise stopped_by(run.group.maximum(signals.received)) from None
    if run.group.is_rank_0:
        run.file_watch.require_unchanged()
        run.folder.write_json(
            run.folder.name_of(file), details(evaluation, evaluated.records, split, step), None
        )
        predictions = run.folder.predictions_file(job.stage.name, step, split, evaluation.file_format)
        run.folder.write_predictions(predictions, evaluated.records)
    return evaluated
