"""Finishes a stage that has ended: scores its best checkpoint, and writes its result."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from purestep.core.memory import borrow_state
from purestep.core.state import TrainState
from purestep.driver.evaluation import EvaluationInterrupted, EvaluationResult, keep_finite_scores
from purestep.driver.failures import require_progress
from purestep.driver.job import Job
from purestep.driver.leaked_examples import build_evaluation
from purestep.driver.run import Run
from purestep.driver.stage_state import restore_state
from purestep.runtime.signals import Signals, make_stop_error
from purestep.store.evaluation_details import collect_details
from purestep.task import Evaluation

log = logging.getLogger("purestep")


def finish_stage(run: Run, job: Job, state: TrainState, signals: Signals) -> None:
    """Scores the stage's best checkpoint on the test split, and marks the stage as finished in result.json.

    Without a test split, the predictions for the validation split are kept instead. A stage that is already
    marked is left as it is.

    Args:
        run: the run that is training.
        job: the stage that has ended.
        state: the stage's last state, which is the same afterwards.
        signals: a signal stops the run, during the scoring or after it.
    """
    stage, group = job.stage, run.group
    result = group.from_rank_0(lambda: run.folder.results()[stage.name])
    if not result.get("finished"):
        require_progress(run, job, result)
        best_step = result["best"]["step"] if result["best"] else int(state.step)
        if int(state.step) < stage.steps:
            log.info(
                f"Stage {stage.name} stopped early at step {int(state.step)}. Its best is step {best_step}."
            )
        result |= _score_best_step(run, job, state, signals, best_step)
        if group.is_rank_0:
            run.folder.write_result(stage.name, result | {"finished": True})
    if signal := group.maximum(signals.received):
        raise make_stop_error(signal, f", after stage {stage.name}")


def _score_best_step(run: Run, job: Job, state: TrainState, signals: Signals, step: int) -> dict[str, Any]:
    """Returns the entries "samples", "test" and "untuned" of the stage's result, as far as it has them."""
    test = build_evaluation(run, job.stage, job.model, "test")
    split = "test" if test else "val"
    evaluation = test or job.validation
    if evaluation is None:
        return {}

    def score(step: int, details_file: Path) -> EvaluationResult:
        result = _evaluate_step(run, job, state, signals, evaluation, step)
        if run.group.is_rank_0:
            _write_predictions(run, job, evaluation, result, split, step, details_file)
        return result

    best = score(step, run.folder.details_file(job.stage.name))
    examples = len(evaluation.scored_examples())
    entries: dict[str, Any] = {"samples": [sample.line() for sample in best.samples if sample.text]}
    if test:
        entries["test"] = {"step": step, "examples": examples, "scores": keep_finite_scores(best.scores)}
    if run.starts_untuned(job.stage):
        scores = score(0, run.folder.untuned_details_file()).scores
        entries["untuned"] = {"split": split, "examples": examples, "scores": keep_finite_scores(scores)}
    return entries


def _evaluate_step(
    run: Run, job: Job, last_state: TrainState, signals: Signals, evaluation: Evaluation, step: int
) -> EvaluationResult:
    """Evaluates the state after `step`. An earlier state borrows the memory of `last_state` meanwhile."""
    try:
        with ExitStack() as stack:
            state = last_state
            if step != int(last_state.step):
                state = restore_state(run, job, step, template=stack.enter_context(borrow_state(last_state)))
            stack.enter_context(signals.defer())
            return job.evaluate(evaluation, state, lambda: signals.received)
    except EvaluationInterrupted:
        raise make_stop_error(run.group.maximum(signals.received)) from None


def _write_predictions(
    run: Run,
    job: Job,
    evaluation: Evaluation,
    result: EvaluationResult,
    split: str,
    step: int,
    details_file: Path,
) -> None:
    """Writes the predictions, and into `details_file` what a report shows of them."""
    folder = run.folder
    run.file_watch.require_unchanged()
    folder.write_json(
        folder.name_of(details_file), collect_details(evaluation, result.records, split, step), None
    )
    predictions_file = folder.predictions_file(job.stage.name, step, split, evaluation.file_format)
    folder.write_predictions(predictions_file, result.records)
