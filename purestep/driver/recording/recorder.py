"""What training does around the loop's steps: it logs, ranks, saves, and stops on a signal or a NaN."""

import logging
import math
import shlex
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from purestep.core.lengths import is_due
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.trees import host_can_read
from purestep.driver.batches import Batch
from purestep.driver.callbacks import Callback, Logged
from purestep.driver.controls import has_ended, with_candidate
from purestep.driver.evaluation import (
    Evaluated,
    EvaluationInterrupted,
    finite,
    format_scores,
    score_one_batch,
)
from purestep.driver.failures import (
    StoppedAtNan,
    describe_futility,
    describe_nonfinite_scores,
    describe_nonfinite_step,
)
from purestep.driver.first_checks import check_first_launch, try_evaluation
from purestep.driver.job import Job
from purestep.driver.loop import Completed, Updated
from purestep.driver.metrics_logger import GROUPS_BEFORE_JUDGING, DataWatch, MetricsLogger
from purestep.driver.model_calls import CallRecorder
from purestep.driver.overview import list_parameters
from purestep.driver.run import Run
from purestep.driver.starts import Start
from purestep.driver.trials import build_batch, record_trial
from purestep.runtime.signals import Signals, stopped_by
from purestep.store.findings import write_findings
from purestep.store.fingerprints import Line, Views, state_checksum
from purestep.store.lineage import is_held_out
from purestep.store.saver import Saver
from purestep.store.writers import open_writers
from purestep.tasks.interface import Scores
from purestep.utils.errors import UserError
from purestep.utils.exits import Stopped
from purestep.utils.progress import Progress

log = logging.getLogger("purestep")

# A narrow terminal shows only the first few.
_FIRST_IN_PROGRESS_LINE = ("reward", "loss", "val_batch/loss")
_NOT_IN_PROGRESS_LINE = (
    "lr", "val/", "val_batch/", "skipped", "data_wait", "peak_memory", "examples_per",
    "grad_norm/", "weight_norm/",
)  # fmt: skip


class StageBookkeeping:
    """A context for training one stage up to `last_step`. Every process makes the same calls."""

    def __init__(self, run: Run, job: Job, start: Start, last_step: int, signals: Signals) -> None:
        self._job, self._start, self._last_step, self._signals = job, start, last_step, signals
        self._experiment, self._group, self._checkpoints = (
            run.experiment,
            run.group,
            run.checkpoints(job.stage),
        )
        self._data_watch = DataWatch(run.prefetcher().worker_count())
        self._best, self._ranking = start.manifest.best, start.manifest.ranking
        self._saved = (start.manifest.step, start.manifest.evaluation_due) if start.is_saved else None
        self._mark = run.folder.marks().get(job.stage.name, {}).get("val")
        self._signal, self._should_save, self._has_warned = 0, False, False
        self._checksum: Line = {}  # of the state that the next step starts from
        self._views: Views = {}
        self._run, self._calls = run, CallRecorder(run, job)
        self._first_step, self._callback = run.info.first_step(job.stage.name), Callback(run, job)
        self._batch: Batch | None = None  # of the latest step
        self._evaluations: dict[int, dict[str, Any]] = {}  # the latest, by its step, for its checkpoint
        self._metrics: Metrics = {}  # of the latest step
        self._evaluated: Evaluated | None = None  # until its line is written
        self.is_stopped = False  # by the stage's callback

    def __enter__(self) -> "StageBookkeeping":
        stage, folder, manifest = self._job.stage, self._checkpoints.run, self._start.manifest
        is_late = partial(self._experiment.is_late_checkpoint, stage=stage)
        with ExitStack() as stack:
            stack.enter_context(self._signals.deferred())
            first_step = manifest.step + (not manifest.evaluation_due)
            opened = open_writers(folder, stage.name, first_step, self._experiment.wandb)
            writers = stack.enter_context(opened) if self._group.is_rank_0 else []
            self._logger = MetricsLogger(folder.path, self._group, stage, writers, manifest, self._data_watch)
            self._saver = stack.enter_context(
                Saver(
                    self._checkpoints,
                    self._experiment.keep_checkpoints,
                    is_late,
                    self._run.file_watch.require_unchanged,
                )
            )
            self._progress = stack.enter_context(Progress(stage.name, stage.steps, "steps", manifest.step))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def begin(self, state: TrainState) -> TrainState:
        """Checks a stage that starts, runs an evaluation that is due, and saves the first state."""
        job, self._has_warned = self._job, bool(state.first_nonfinite)
        will_step = int(state.step) < self._last_step and not has_ended(job.stage, state)
        if will_step and int(state.step) == self._first_step:
            check_first_launch(self._run, job, state)
        if self._start.manifest.evaluation_due:
            has_trained = self._group.from_rank_0(self._checkpoints.steps)
            scores = self.validate(state)
            self._write_line(state)
            if has_trained:
                state = job.feed_back(state, scores)
            else:  # A stage's first state is a candidate for the best. Nothing is fed back.
                state = with_candidate(job.stage, state, scores)
        # A stage whose first step is refused leaves no checkpoint, so its settings can still be changed.
        is_postponed = will_step and not self._start.is_saved
        self._save(state, is_postponed=is_postponed)
        self._take_checksum(state)
        if not is_postponed:
            self._saver.wait()  # The first step overwrites the state.
        return state

    def observe(self, event: Updated | Completed) -> None:
        if isinstance(event, Updated):
            self._after_update(event)
        else:
            self._after_step(event)

    def _after_update(self, event: Updated) -> None:
        step, state = event.batch.step, event.state
        self._batch, self._metrics = event.batch, event.metrics
        self._saver.check()
        self._logger.add(event.batch, event.metrics, self._checksum)
        self._progress.advance()
        self._signal = self._group.maximum(self._signals.received)
        is_last = bool(self._signal) or step == self._last_step
        self._should_save = is_last or self._experiment.saves_at(step, self._job.stage)
        # On a GPU, reading the flag makes the host wait, so it is read only when something is written.
        is_written = self._should_save or self._logs_at(step) or self._job.validates_at(step)
        is_written |= self._follows_checkpoint(step)
        if is_written or host_can_read(state.first_nonfinite):
            self._check_finite(state)

    def _after_step(self, event: Completed) -> None:
        job, state, step = self._job, event.state, int(event.state.step)
        logged = self._callback(state, self._metrics, event.scores)
        self.is_stopped = logged.is_stopped
        if step == self._first_step + 1 and job.validation and job.validation.check:
            job.validation.check(state.averaged(), [])
        if step == self._start.manifest.step + 1:  # Before the first checkpoint fixes the settings.
            try_evaluation(self._run, job, state, has_validated=bool(self._evaluations))
        is_line = self._evaluated or self._logs_at(step) or logged.has_content()
        values = self._write_line(state, logged) if is_line else {}
        if self._follows_checkpoint(step):
            self._logger.flush()
        if step == self._start.manifest.step + 1:
            self._saver.wait()  # The first checkpoint was postponed until now.
            self._write_findings()
            self._progress.say(list_parameters(job, state))
        self._take_checksum(state)

        has_judged = (step - self._first_step) * job.stage.batch_size >= GROUPS_BEFORE_JUDGING
        is_futile = "no_signal" in values and has_judged and not self._logger.has_learned
        ends_launch = bool(self._signal) or step == self._last_step or self.is_stopped or is_futile
        is_over = has_ended(job.stage, state)
        if self._should_save or ends_launch or is_over:
            # The next step overwrites the state. It keeps its addresses, which CUDA graphs depend on.
            self._save(state, copy=not ends_launch)
        if ends_launch or is_over:
            self._record_trial(state, self._batch)
        if self._signal:
            self._stop_on_signal(step)
        if is_futile:
            self._stop(UserError(f"{describe_futility(job.stage, step, values)} Its state is saved."))

    def _follows_checkpoint(self, step: int) -> bool:
        """Returns whether a resume would need this step's fingerprint, if the run were killed now."""
        return self._saved is not None and step - self._saved[0] <= 2

    def _record_trial(self, state: TrainState, batch: Batch | None, evaluation_due: bool = False) -> None:
        """The checkpoint comes first, since a preempted job may not live through another step."""
        if batch is not None:
            self._saver.wait()
            record_trial(self._run, self._job, state, batch, evaluation_due)

    def validate(self, state: TrainState) -> Scores:
        """Scores the state. One that is among the best so far gets a checkpoint."""
        job, step = self._job, int(state.step)
        self._logger.pause()
        try:
            evaluated = job.evaluate(job.validation, state, lambda: self._signals.received)
        except EvaluationInterrupted:
            self._save(state, evaluation_due=True)
            self._record_trial(state, self._batch, evaluation_due=True)
            self._stop_on_signal(step)
        if evaluated.scores and not finite(evaluated.scores):
            self._save(state, evaluation_due=True)
            self._record_trial(state, self._batch, evaluation_due=True)
            self._stop(UserError(describe_nonfinite_scores(job, state, evaluated)))
        checksums = [] if self._run.has_sources else evaluated.batch_checksums
        self._evaluations = {step: {"outputs": evaluated.first_outputs, "batches": checksums}}
        rank = self._rank(step, evaluated.scores)
        self._should_save |= rank is not None
        examples = len(job.validation.scored_examples()) if job.validation else 0
        if rank == 0:
            self._best = {"step": step, "examples": examples, "scores": finite(evaluated.scores)}
        self._evaluated = evaluated
        scores = f"{format_scores(evaluated.scores)}  on {examples:,} examples"
        if not is_held_out(self._mark):
            scores += "  (not held out)"
        elif self._mark and "unchecked" in self._mark:
            scores += "  (unchecked)"
        self._progress.say(f"{job.stage.name} {step}  val  {scores}{'  (best)' * (rank == 0)}")
        return evaluated.scores

    def _rank(self, step: int, scores: Scores) -> int | None:
        """Enters the step among the best, and returns its index there. On a tie the later step wins."""
        score, kept = self._job.stage.signed_score(scores), self._experiment.keep_best
        index = sum(other > score for _, other in self._ranking)
        if not math.isfinite(score) or index >= kept:
            return None
        self._ranking = [*self._ranking[:index], (step, score), *self._ranking[index:]][:kept]
        return index

    def _logs_at(self, step: int) -> bool:
        return is_due(step, self._experiment.log_every, self._job.stage.steps)

    def _take_checksum(self, state: TrainState) -> None:
        if self._experiment.state_checksums and self._group.is_rank_0:
            self._checksum = state_checksum(state, self._views)

    def _write_line(self, state: TrainState, logged: Logged | None = None) -> dict[str, float]:
        job, val_batch = self._job, {}
        evaluated, self._evaluated = self._evaluated, None
        if job.validation and job.stage.log_val_batch:
            self._logger.pause()
            val_batch = score_one_batch(job.validation, job.stage.eval_batch_size, state)
        values = self._logger.write_line(int(state.step), evaluated, val_batch, logged or Logged())
        main = [name for name in _FIRST_IN_PROGRESS_LINE if name in values]
        shown = dict.fromkeys([*main, *(x for x in values if not x.startswith(_NOT_IN_PROGRESS_LINE))])
        self._progress.report("  ".join(f"{name} {values[name]:.4g}" for name in shown))
        return values

    def _save(
        self, state: TrainState, evaluation_due: bool = False, copy: bool = False, is_postponed: bool = False
    ) -> None:
        step = int(state.step)
        self._logger.flush(up_to=step)
        self._write_findings()
        if self._saved != (step, evaluation_due):
            calls, evaluation = self._calls.record(state), self._evaluations.get(step)
            if self._group.is_rank_0:
                manifest = self._logger.manifest(step, self._best, evaluation_due)
                manifest = replace(manifest, ranking=self._ranking, evaluation=evaluation, calls=calls)
                if is_postponed:
                    self._saver.save_later(state, manifest)
                else:
                    self._saver.save(state, manifest, copy)
        self._saved = (step, evaluation_due)

    def _write_findings(self) -> None:
        if self._group.is_rank_0:
            write_findings(self._run.folder, self._run.findings)

    def _check_finite(self, state: TrainState) -> None:
        if self._has_warned or not (step := int(state.first_nonfinite)):
            return
        stage, folder = self._job.stage, shlex.quote(str(self._checkpoints.run.path))
        problem = describe_nonfinite_step(self._run, self._job, step)
        command = f"purestep replay {folder} --stage={stage.name} --step={step}"
        if stage.on_nonfinite == "skip":
            self._has_warned = True
            log.warning(f"{problem} Such steps are skipped. To see the cause: {command}")
            return
        # Since that step, only the counter and the flag have changed.
        cleared = torch.zeros_like(state.first_nonfinite)
        before = state.replace(step=torch.tensor(step - 1), first_nonfinite=cleared)
        self._save(before)
        self._logger.flush(up_to=step)
        self._record_trial(before, build_batch(self._job, step - 1) if step > 1 else None)
        self._stop(StoppedAtNan(f"{problem} The state from before it is saved.", command))

    def _stop_on_signal(self, step: int) -> NoReturn:
        signal = self._group.maximum(self._signals.received)
        self._stop(stopped_by(signal, f", with stage {self._job.stage.name} saved at step {step}"))

    def _stop(self, reason: Stopped | UserError) -> NoReturn:
        """The first process to exit takes the others with it, so none may before the save has finished."""
        self._saver.wait()
        self._group.barrier()
        raise reason from None
