"""What a stage writes as it goes: fingerprints, metrics.jsonl, and the points for each writer."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import Tensor

from purestep.core.losses import Mean
from purestep.core.shards import shard_rows
from purestep.core.step import SAMPLES, Metrics
from purestep.driver.batches import Batch
from purestep.driver.evaluation import EvaluationResult
from purestep.driver.recording.callbacks import CallbackLog
from purestep.driver.recording.training_warnings import DataWatch, RewardWatch
from purestep.driver.run import Run
from purestep.runtime import environment
from purestep.stage import ResolvedStage, Stage
from purestep.store import logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import ShardFingerprint, make_fingerprint
from purestep.store.logs import Line
from purestep.store.metric_writers import Point, Writer, add_group_names
from purestep.store.run_folder import FINGERPRINTS, METRICS
from purestep.task import Scores
from purestep.utils.writing import append

_GROUPS_KEPT = 8  # of a policy gradient's samples, at each log line


class _PendingStep(NamedTuple):
    step: int
    local_shards: list[ShardFingerprint]
    metrics: Metrics
    state_checksum: Line


class MetricsLogger:
    """The writer of a stage's two logs. Every process calls each method, and only rank 0 writes.

    Steps wait in a list until a `flush`, so that the host needn't wait for the device at each one.

    Args:
        run: the run that is training.
        stage: the stage that is training.
        writers: those that also get each log line, such as TensorBoard's.
        start: the checkpoint that the logs go on from. What they hold after it is dropped.

    Attributes:
        has_learned: whether any step that has been flushed, or any before `start`, has applied a gradient.
    """

    def __init__(self, run: Run, stage: ResolvedStage, writers: Sequence[Writer], start: Manifest) -> None:
        self._folder = run.folder
        self._group = run.group
        self._stage = stage
        self._writers = writers
        self._data_watch = DataWatch(run.prefetcher().worker_count())
        self._reward_watch = RewardWatch(stage, start.step)
        self._reduce = run.group.reduce(stage.fsdp)
        self._gather_samples = partial(gather_samples, run, stage)
        self._pending: list[_PendingStep] = []
        self._sums = dict(start.averages)  # each metric's total and count since the last line
        self._latest_values = dict(start.settings)  # of the metrics that aren't averaged
        self._samples: list[Line] | None = None  # of the latest step
        self.has_learned = start.has_learned

        # The span of steps whose speed the next line reports.
        self._span_started_at = time.perf_counter()
        self._span_steps = 0
        self._span_seconds_waited = 0.0
        if run.group.is_rank_0:
            logs.rewind(run.folder.path, stage.name, start)

    def add(self, batch: Batch, metrics: Metrics, state_checksum: Line) -> None:
        """Notes a step, without reading any of its tensors.

        Args:
            batch: the batch that the step has taken.
            metrics: what the step has returned.
            state_checksum: that of the state which the step started from.
        """
        samples = metrics.get(SAMPLES)
        if isinstance(samples, list):
            self._samples = samples[:_GROUPS_KEPT]
            metrics = metrics | {SAMPLES: []}
        self._pending.append(_PendingStep(batch.step, batch.fingerprints, metrics, state_checksum))
        self._span_steps += 1
        self._span_seconds_waited += batch.seconds_waited

    def flush(self, up_to: float = math.inf) -> None:
        """Writes the fingerprints of the waiting steps `up_to` one, and adds their metrics to the sums."""
        ready = [pending for pending in self._pending if pending.step <= up_to]
        del self._pending[: len(ready)]
        if not ready:
            return
        shards_by_process = self._group.gather([pending.local_shards for pending in ready])
        lines = []
        for index, (step, _, metrics, state_checksum) in enumerate(ready):
            shards = self._reduce.order_by_shard([process[index] for process in shards_by_process])
            lines.append(make_fingerprint(self._stage.name, step, shards, metrics, state_checksum))
            if not self.has_learned:
                self.has_learned = _has_applied_gradient(metrics)
            for name, value in metrics.items():
                if not isinstance(value, Mean | Tensor | list):
                    # A plain number, such as a learning rate, is a setting: its latest value counts.
                    self._latest_values[name] = value

        # Imported here, since it brings jax along, for which a run's first step shouldn't wait.
        from purestep.driver.recording.metric_sums import add_to_sums

        self._sums = add_to_sums(self._sums, [pending.metrics for pending in ready])
        self._append(FINGERPRINTS, lines)

    def pause(self) -> None:
        """Ends the span whose speed the next line reports, so that an evaluation doesn't count."""
        self.flush()
        if self._span_steps:
            seconds = time.perf_counter() - self._span_started_at
            self._data_watch.observe(seconds, self._span_seconds_waited)
            self._latest_values |= {
                "examples_per_second": self._span_steps * self._stage.batch_size / seconds,
                "data_wait_seconds": self._span_seconds_waited / self._span_steps,
                "peak_memory_mb": environment.peak_memory_mb(self._group.device),
            }
        self._span_steps = 0
        self._span_seconds_waited = 0.0

    def write_line(
        self,
        step: int,
        validation: EvaluationResult | None,
        val_batch_scores: Scores,
        callback_log: CallbackLog,
    ) -> dict[str, float]:
        """Logs the averages since the last line, and returns all the values of the new line.

        Args:
            step: the step that the line is for.
            validation: the result of this step's validation, if it had one.
            val_batch_scores: the scores on one validation batch, if the stage logs those.
            callback_log: what the callback has logged at this step.
        """
        self.pause()
        values = {name: total / count for name, (total, count) in sorted(self._sums.items()) if count}
        if self.has_learned:  # Or else the stage is about to be stopped for it.
            self._reward_watch.observe(step, values)
        values |= self._latest_values
        values |= {f"val_batch/{name}": score for name, score in val_batch_scores.items()}
        values |= callback_log.numbers
        if validation:
            values |= {f"val/{name}": score for name, score in validation.scores.items()}

        json_values = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._append(METRICS, [{"stage": self._stage.name, "step": step, **json_values}])
        self._write_samples(step)
        samples = validation.samples if validation else []
        figure = validation.figure if validation else None
        for writer in self._writers:
            writer.write(
                Point(step, add_group_names(values), samples, figure, callback_log.texts, callback_log.images)
            )

        self._sums = {}
        self._latest_values = {}
        self._span_started_at = time.perf_counter()
        return values

    def build_manifest(self, step: int) -> Manifest:
        """Returns a manifest for `step` that says where the logs stand. Call `flush` first."""
        return Manifest(
            step,
            log_sizes={name: (self._folder.path / name).stat().st_size for name in (METRICS, FINGERPRINTS)},
            averages=dict(self._sums),
            settings=dict(self._latest_values),
            has_learned=self.has_learned,
        )

    def _write_samples(self, step: int) -> None:
        """Writes some of the texts that the latest step has sampled, if it is a policy gradient's."""
        if self._samples is None:
            return
        samples = self._gather_samples(self._samples)[:_GROUPS_KEPT]
        if self._group.is_rank_0:
            folder = self._folder
            folder.write_json(folder.name_of(folder.sampled_file(self._stage.name, step)), samples)

    def _append(self, name: str, lines: Iterable[Line]) -> None:
        if self._group.is_rank_0:
            text = "".join(f"{json.dumps(line, separators=(',', ':'))}\n" for line in lines)
            append(self._folder.path / name, text.encode())


def gather_samples(run: Run, stage: Stage, groups: list[Line]) -> list[Line]:
    """Returns the sampled groups of all processes in the batch's order.

    Args:
        run: an open run.
        stage: the stage that has sampled.
        groups: the first of this process's groups, one for each of its examples.
    """
    if not run.is_sharded(stage):
        return list(chain(*run.group.gather(groups)))
    remaining = iter(groups)
    sizes = [len(shard_rows(stage.batch_size, shard, run.info.shards)) for shard in run.local_shards(stage)]
    return list(chain(*run.gather_by_shard(stage, [list(islice(remaining, size)) for size in sizes])))


def _has_applied_gradient(metrics: Metrics) -> bool:
    """Returns whether a step has applied a gradient, as far as its metrics tell."""
    values: dict[str, Any] = {name: x.value() if isinstance(x, Mean) else x for name, x in metrics.items()}
    has_signal = values.get("no_signal", 0) < 1  # A penalty may give a gradient where the rewards give none.
    return bool(has_signal and not values.get("skipped", False) and values.get("grad_norm", 1) > 0)
