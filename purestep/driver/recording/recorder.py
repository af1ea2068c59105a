"""What training does around the loop's steps: it logs, ranks, saves, and stops on a signal or a NaN."""

import logging
import math
import shlex
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from purestep.core.foreach_kernels import host_can_read
from purestep.core.run_lengths import is_due
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch
from purestep.driver.controls import has_ended, observe_candidate
from purestep.driver.evaluation import EvaluationResult, format_scores, keep_finite_scores, score_one_batch
from purestep.driver.failures import (
    StoppedAtNan,
    describe_lack_of_learning,
    describe_nonfinite_scores,
    describe_nonfinite_step,
)
from purestep.driver.job import Job
from purestep.driver.loop import StepResult, Validation, validate
from purestep.driver.recording.call_recorder import CallRecorder
from purestep.driver.recording.callbacks import Callback, CallbackLog
from purestep.driver.recording.metrics_log import MetricsLogger
from purestep.driver.recording.overview import format_progress, tabulate_parameters
from purestep.driver.recording.training_warnings import GROUPS_BEFORE_JUDGING
from purestep.driver.run import Run
from purestep.driver.start import Start
from purestep.driver.startup_checks import check_before_first_step, try_evaluation
from purestep.driver.trial_steps import record_trial
from purestep.runtime.signals import Signals, make_stop_error
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import LeafViews, state_checksum
from purestep.store.lineage import is_held_out
from purestep.store.logs import Line
from purestep.store.metric_writers import Writer, open_writers
from purestep.store.run_folder import write_findings
from purestep.store.saver import PartsSaver, Saver
from purestep.task import Scores
from purestep.utils.errors import Stopped, UserError
from purestep.utils.progress import Progress

log = logging.getLogger("purestep")


class StageRecorder:
    """A context that writes a stage's logs and checkpoints. Every process makes the same calls.

    Call `begin` with the state to start from, and then `record` with each result of the loop. Either raises
    `Stopped` or a `UserError` if the run must end, once its state is saved. Inside the context, a signal
    waits for the next of these calls.

    Args:
        run: the run that is training.
        job: the stage that is training.
        start: the point at which this launch takes up the stage.
        last_step: the step at which this launch means to leave it.
        signals: the process's signals.

    Attributes:
        is_stopped: whether the stage's callback has asked to end the launch.
    """

    def __init__(self, run: Run, job: Job, start: Start, last_step: int, signals: Signals) -> None:
        self._run = run
        self._job = job
        self._start = start
        self._last_step = last_step
        self._signals = signals
        self._group = run.group
        self._first_step = run.info.first_step(job.stage.name)
        self._callback = Callback(run, job)
        self._call_recorder = CallRecorder(run, job)
        self._held_out_mark = run.folder.marks().get(job.stage.name, {}).get("val")

        self._best = start.manifest.best
        self._ranking = start.manifest.ranking
        # The step of the latest checkpoint, and whether that step's validation was still due.
        self._saved_at = (start.step, start.manifest.evaluation_due) if start.is_saved else None
        # What the latest validation adds to the checkpoint of its step, by that step.
        self._validation_entry: dict[int, dict[str, Any]] = {}
        self._last_batch: Batch | None = None
        self._state_checksum: Line = {}  # of the state that the next step starts from
        self._checksum_views: LeafViews = {}
        self._has_reported_nan = False
        self.is_stopped = False

    def __enter__(self) -> "StageRecorder":
        run, stage, manifest = self._run, self._job.stage, self._start.manifest
        with ExitStack() as stack:
            stack.enter_context(self._signals.defer())
            writers: list[Writer] = []
            if self._group.is_rank_0:
                first_new_step = manifest.step if manifest.evaluation_due else manifest.step + 1
                writers += stack.enter_context(
                    open_writers(run.folder, stage.name, first_new_step, run.experiment.wandb)
                )
            self._logger = MetricsLogger(run, stage, writers, manifest)
            make_saver: Any = partial(PartsSaver, run.group) if stage.fsdp else Saver
            saver = make_saver(
                run.checkpoints(stage),
                run.experiment.keep_checkpoints,
                partial(run.experiment.is_late_checkpoint, stage=stage),
                run.file_watch.require_unchanged,
            )
            self._saver: Saver = stack.enter_context(saver)
            self._progress = stack.enter_context(Progress(stage.name, stage.steps, "steps", manifest.step))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def begin(self, state: TrainState) -> TrainState:
        """Checks a stage that starts, runs a validation that is still due, and saves `state`.

        Returns:
            The state for the loop to start from, with any scores fed back.
        """
        self._has_reported_nan = bool(state.first_nonfinite)
        will_step = int(state.step) < self._last_step and not has_ended(self._job.stage, state)
        if will_step and int(state.step) == self._first_step:
            check_before_first_step(self._run, self._job, state)
        if self._start.manifest.evaluation_due:
            state = self._validate_start(state)
        # A stage whose first step is refused leaves no checkpoint, so its settings can still be changed.
        is_postponed = will_step and not self._start.is_saved
        self._save(state, is_postponed=is_postponed)
        self._take_checksum(state)
        if not is_postponed:
            self._saver.wait()  # The first step overwrites the state.
        return state

    def write_fingerprints(self, batch: Batch, metrics: Metrics) -> None:
        """Writes the fingerprints up to the step of `batch`, so that it replays if its validation crashes."""
        self._add_step(batch, metrics)
        self._logger.pause()

    def record(self, result: StepResult) -> None:
        """Logs the `result` of a step, saves its state if a checkpoint is due, and stops if the run must."""
        state, step, validation = result.state, result.batch.step, result.validation
        if not validation:  # Otherwise `write_fingerprints` has added it.
            self._add_step(result.batch, result.metrics)

        has_signal = bool(self._group.maximum(self._signals.received))
        is_last = has_signal or step == self._last_step
        should_save = is_last or self._run.experiment.saves_at(step, self._job.stage)
        # On a GPU, reading the flag makes the host wait, so it is read only when something is written.
        if should_save or self._writes_at(step) or host_can_read(state.first_nonfinite):
            self._check_finite(state)
        if validation:
            is_among_best = self._record_validation(state, validation)
            should_save = should_save or is_among_best

        values = self._log_step(result)
        self._take_checksum(state)

        is_futile = self._is_futile(step, values)
        ends_launch = is_last or self.is_stopped or is_futile
        is_final_state = ends_launch or has_ended(self._job.stage, state)
        if should_save or is_final_state:
            # The next step overwrites the state. It keeps its addresses, which CUDA graphs depend on.
            self._save(state, copy=not ends_launch)
        if is_final_state:
            self._record_trial(state, result.batch)
        if has_signal:
            self._stop_on_signal(step)
        if is_futile:
            problem = describe_lack_of_learning(self._job.stage, step, values)
            self._stop(UserError(f"{problem} Its state is saved."))

    # Logging

    def _add_step(self, batch: Batch, metrics: Metrics) -> None:
        self._last_batch = batch
        self._saver.check()
        self._logger.add(batch, metrics, self._state_checksum)
        self._progress.advance()

    def _log_step(self, result: StepResult) -> dict[str, float]:
        """Calls the callback, and writes a log line if one is due. Returns that line's values."""
        state, step, validation = result.state, result.batch.step, result.validation
        is_first_of_launch = step == self._start.step + 1
        callback_log = self._callback(state, result.metrics, validation.scores if validation else {})
        self.is_stopped = callback_log.is_stopped
        if is_first_of_launch:  # This comes before the first checkpoint, which fixes the settings.
            self._check_evaluations(state)

        values = {}
        if validation or self._logs_at(step) or callback_log.has_content():
            values = self._write_line(state, validation.result if validation else None, callback_log)
        if self._follows_checkpoint(step):
            self._logger.flush()
        if is_first_of_launch:
            self._saver.wait()  # The first checkpoint was postponed until now.
            self._write_findings()
            self._progress.say(tabulate_parameters(self._job, state))
        return values

    def _write_line(
        self, state: TrainState, validation: EvaluationResult | None, callback_log: CallbackLog
    ) -> dict[str, float]:
        job = self._job
        val_batch_scores = {}
        if job.validation and job.stage.log_val_batch:
            self._logger.pause()
            val_batch_scores = score_one_batch(job.validation, job.stage.eval_batch_size, state)
        values = self._logger.write_line(int(state.step), validation, val_batch_scores, callback_log)
        self._progress.report(format_progress(values))
        return values

    def _logs_at(self, step: int) -> bool:
        return is_due(step, self._run.experiment.log_every, self._job.stage.steps)

    def _writes_at(self, step: int) -> bool:
        return self._logs_at(step) or self._job.validates_at(step) or self._follows_checkpoint(step)

    def _follows_checkpoint(self, step: int) -> bool:
        """Returns whether a resume would need this step's fingerprint, if the run were killed now."""
        if self._saved_at is None:
            return False
        saved_step, _ = self._saved_at
        return step - saved_step <= 2

    def _take_checksum(self, state: TrainState) -> None:
        takes_part = self._group.is_rank_0 or self._run.is_sharded(self._job.stage)
        if self._run.experiment.state_checksums and takes_part:
            self._state_checksum = state_checksum(state, self._checksum_views)

    # Validations

    def _validate_start(self, state: TrainState) -> TrainState:
        """Validates a stage's first state, or one whose validation was cut short. Returns the new state."""
        job = self._job
        has_trained = self._group.from_rank_0(self._run.checkpoints(job.stage).steps)
        validation = validate(job, state, self._signals)
        self._record_validation(state, validation)
        self._write_line(state, validation.result, CallbackLog())
        if has_trained:
            return job.feed_back(state, validation.scores)
        # A stage's first state is a candidate for the best, but nothing else is fed back.
        return observe_candidate(job.stage, state, validation.scores)

    def _record_validation(self, state: TrainState, validation: Validation) -> bool:
        """Ranks and reports a validation, or stops if it failed. Returns whether it is among the best."""
        job, step = self._job, int(state.step)
        if validation.has_failed:
            self._stop_before_validation(state, validation)
        result = validation.result
        assert result is not None and job.validation is not None

        checksums = [] if self._run.has_sources else result.batch_checksums
        self._validation_entry = {step: {"outputs": result.first_outputs, "batches": checksums}}
        place = self._rank(step, result.scores)
        examples = len(job.validation.scored_examples())
        text = f"{job.stage.name} {step}  val  {format_scores(result.scores)}  on {examples:,} examples"
        if not is_held_out(self._held_out_mark):
            text += "  (not held out)"
        elif self._held_out_mark and "unchecked" in self._held_out_mark:
            text += "  (unchecked)"
        if place == 0:
            self._best = {"step": step, "examples": examples, "scores": keep_finite_scores(result.scores)}
            text += "  (best)"
        self._progress.say(text)
        return place is not None

    def _rank(self, step: int, scores: Scores) -> int | None:
        """Enters the step among the best, and returns its index there. On a tie the later step wins."""
        score = self._job.stage.signed_score(scores)
        keep_best = self._run.experiment.keep_best
        better_steps = [other_step for other_step, other_score in self._ranking if other_score > score]
        index = len(better_steps)
        if not math.isfinite(score) or index >= keep_best:
            return None
        self._ranking = [*self._ranking[:index], (step, score), *self._ranking[index:]][:keep_best]
        return index

    def _check_evaluations(self, state: TrainState) -> None:
        """Finds the faults of the stage's evaluations after the launch's first step, and not hours later."""
        job = self._job
        if int(state.step) == self._first_step + 1 and job.validation and job.validation.check:
            job.validation.check(state.averaged(), [])
        try_evaluation(self._run, job, state, has_validated=bool(self._validation_entry))

    # Checkpoints

    def _save(
        self, state: TrainState, evaluation_due: bool = False, copy: bool = False, is_postponed: bool = False
    ) -> None:
        """Writes the logs up to the state's step, and starts on its checkpoint unless that exists."""
        step = int(state.step)
        self._logger.flush(up_to=step)
        self._write_findings()
        if self._saved_at == (step, evaluation_due):
            return
        calls = self._call_recorder.record(state)
        if self._group.is_rank_0 or self._job.stage.fsdp:
            manifest = replace(
                self._logger.build_manifest(step) if self._group.is_rank_0 else Manifest(step),
                evaluation_due=evaluation_due,
                best=self._best,
                ranking=self._ranking,
                evaluation=self._validation_entry.get(step),
                calls=calls,
            )
            if is_postponed:
                self._saver.save_later(state, manifest)
            else:
                self._saver.save(state, manifest, copy)
        self._saved_at = (step, evaluation_due)

    def _write_findings(self) -> None:
        if self._group.is_rank_0:
            write_findings(self._run.folder, self._run.findings)

    def _record_trial(self, state: TrainState, batch: Batch, evaluation_due: bool = False) -> None:
        # The checkpoint comes first, since a preempted job may not live through a step. The trial makes its
        # own copy of the state, which would otherwise come on top of the saver's.
        self._saver.free_copy()
        record_trial(self._run, self._job, state, batch, evaluation_due)

    # Stopping

    def _is_futile(self, step: int, values: dict[str, float]) -> bool:
        """Returns whether a policy gradient has had enough groups, and has learned nothing from any."""
        groups = (step - self._first_step) * self._job.stage.batch_size
        return "no_signal" in values and groups >= GROUPS_BEFORE_JUDGING and not self._logger.has_learned

    def _check_finite(self, state: TrainState) -> None:
        """Warns or stops, as the stage says, if the loss or the gradient of a step wasn't finite."""
        if self._has_reported_nan:
            return
        step = int(state.first_nonfinite)
        if step == 0:
            return
        stage, folder = self._job.stage, shlex.quote(str(self._run.folder.path))
        problem = describe_nonfinite_step(self._run, self._job, step)
        command = f"purestep replay {folder} --stage={stage.name} --step={step}"
        if stage.on_nonfinite == "skip":
            self._has_reported_nan = True
            log.warning(f"{problem} Such steps are skipped. To see the cause: {command}")
            return

        # Since that step, only the counter and the flag have changed.
        cleared_flag = torch.zeros_like(state.first_nonfinite)
        state_before = state.replace(step=torch.tensor(step - 1), first_nonfinite=cleared_flag)
        self._save(state_before)
        self._logger.flush(up_to=step)
        if step > 1:
            self._record_trial(state_before, self._job.build_batch(step - 1))
        self._stop(StoppedAtNan(f"{problem} The state from before it is saved.", command))

    def _stop_before_validation(self, state: TrainState, validation: Validation) -> NoReturn:
        """Saves the state with its validation still due, so that a resume starts with that."""
        self._save(state, evaluation_due=True)
        if self._last_batch is not None:
            self._record_trial(state, self._last_batch, evaluation_due=True)
        if validation.result is None:
            self._stop_on_signal(int(state.step))
        self._stop(UserError(describe_nonfinite_scores(self._job, state, validation.result)))

    def _stop_on_signal(self, step: int) -> NoReturn:
        signal = self._group.maximum(self._signals.received)
        self._stop(make_stop_error(signal, f", with stage {self._job.stage.name} saved at step {step}"))

    def _stop(self, reason: Stopped | UserError) -> NoReturn:
        # The first process to exit takes the others with it, so none may before the save has finished.
        self._saver.wait()
        self._group.barrier()
        raise reason from None
