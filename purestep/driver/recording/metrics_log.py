"""What a stage writes as it goes: fingerprints, metrics.jsonl, and the points for each writer."""

import json
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from purestep.core.losses import Mean
from purestep.core.step import SAMPLES, Metrics
from purestep.driver.batches import Batch
from purestep.driver.callbacks import Logged
from purestep.driver.evaluation import Evaluated
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup
from purestep.store import logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import Line, ShardFingerprint, fingerprint
from purestep.store.run_folder import FINGERPRINTS, METRICS, RunFolder
from purestep.store.writers import Point, Writer, grouped
from purestep.tasks.interface import Scores, Stage
from purestep.utils.writing import append

log = logging.getLogger("purestep")

_SECONDS_BEFORE_WARNING = 20
GROUPS_BEFORE_JUDGING = 100
_NO_SIGNAL_FRACTION = 0.9  # of the groups. A rare lucky sample doesn't make a reward useful.
_ZERO_REWARD = 1e-6
_GROUPS_KEPT = 8


class DataWatch:
    """Warns once if a stage mostly waits for its batches."""

    def __init__(self, workers: int) -> None:
        self._workers, self._spans, self._seconds, self._waited, self._warned = workers, 0, 0.0, 0.0, False

    def observe(self, seconds: float, waited: float) -> None:
        """Takes the time between two log lines, and how much of it went to waiting."""
        self._spans += 1
        if self._warned or self._spans == 1:  # The first includes starting the workers.
            return
        self._seconds, self._waited = self._seconds + seconds, self._waited + waited
        if self._seconds >= _SECONDS_BEFORE_WARNING and self._waited > self._seconds / 2:
            self._warned = True
            log.warning(
                f"Training waits for data {self._waited / self._seconds:.0%} of the time. If there are cores "
                f"to spare, raise WORKERS, which is {self._workers}, and for very large batches "
                "Experiment.prefetch_mb. That leaves the bits alone."
            )


class RewardWatch:
    """Warns if a policy gradient has had nothing to learn from, for many groups or a whole stage.

    It watches for equal rewards within groups, and for a reward or one of its functions that stays at 0.
    """

    def __init__(self, stage: Stage, step: int) -> None:
        self._stage, self._step = stage, step
        self._since: dict[str, int] = {}  # the step from which each metric has shown nothing to learn from
        self._warned: set[str] = set()

    def observe(self, step: int, values: Mapping[str, float]) -> None:
        """Takes a log line."""
        if "no_signal" not in values:
            return
        functions = [name for name in values if name.startswith("reward/")]
        idle = ["no_signal"] * (values["no_signal"] >= _NO_SIGNAL_FRACTION)
        idle += [name for name in functions or ["reward"] if abs(values.get(name, 1)) < _ZERO_REWARD]
        self._since, self._step = {name: self._since.get(name, self._step) for name in idle}, step
        for name, since in self._since.items():
            steps = step - since
            is_long = steps * self._stage.batch_size >= GROUPS_BEFORE_JUDGING or steps == self._stage.steps
            if is_long and name not in self._warned:
                self._warned |= set(idle) if name == "no_signal" else {name}
                log.warning(f"For {steps} steps of stage {self._stage.name}, {_idle_reward(name, values)}")


def _idle_reward(name: str, values: Mapping[str, float]) -> str:
    if name != "no_signal":
        return f"{name} has stayed at 0. Check that it suits the data, and that the model can earn it."
    groups = "each group" if values[name] == 1 else "nearly every group"
    reward = f"Their mean is {values['reward']:g}" if "reward" in values else "All of them are None"
    return (
        f"the samples of {groups} have had equal rewards, which teach nothing. {reward}. Check that the "
        "reward suits the data, or raise the temperature or the number of samples."
    )


def _has_learned(metrics: Metrics) -> bool:
    """Returns whether the step has applied a gradient, as far as its metrics tell."""
    values: dict[str, Any] = {name: x.value() if isinstance(x, Mean) else x for name, x in metrics.items()}
    has_signal = values.get("no_signal", 0) < 1  # A penalty may give a gradient where the rewards give none.
    return bool(has_signal and not values.get("skipped", False) and values.get("grad_norm", 1) > 0)


class MetricsLogger:
    """Steps wait in a list until a `flush`, so that the host needn't wait for the device at each one.

    Every process calls each method, and only rank 0 writes. It continues the logs where `start` left them.
    """

    def __init__(
        self,
        folder: Path,
        group: ProcessGroup,
        stage: Stage,
        writers: Sequence[Writer],
        start: Manifest,
        data_watch: DataWatch,
    ) -> None:
        self._folder, self._group, self._stage = folder, group, stage
        self._writers, self._data_watch = writers, data_watch
        self._pending: list[tuple[int, list[ShardFingerprint], Metrics, Line]] = []
        self._sums = dict(start.averages)  # each metric's total and count since the last line
        self.has_learned = start.has_learned
        self._settings = dict(start.settings)
        self._reward_watch = RewardWatch(stage, start.step)
        self._samples: list[Line] | None = None  # of the latest step
        self._since, self._steps, self._waited = time.perf_counter(), 0, 0.0
        if group.is_rank_0:
            logs.rewind(folder, stage.name, start)

    def add(self, batch: Batch, metrics: Metrics, state_checksum: Line) -> None:
        if isinstance(samples := metrics.get(SAMPLES), list):
            self._samples, metrics = samples[:_GROUPS_KEPT], metrics | {SAMPLES: []}
        self._pending.append((batch.step, batch.fingerprints, metrics, state_checksum))
        self._steps += 1
        self._waited += batch.seconds_waited

    def flush(self, up_to: float = math.inf) -> None:
        """Writes the fingerprints of the waiting steps, and adds their metrics to the averages."""
        ready = [entry for entry in self._pending if entry[0] <= up_to]
        del self._pending[: len(ready)]
        if not ready:
            return
        by_process = self._group.gather([shards for _, shards, *_ in ready])
        lines = []
        for (step, _, metrics, state), *shards in zip(ready, *by_process, strict=True):
            lines.append(fingerprint(self._stage.name, step, list(chain(*shards)), metrics, state))
            self.has_learned = self.has_learned or _has_learned(metrics)
            for name, value in metrics.items():
                if not isinstance(value, Mean | Tensor | list):
                    # A plain number, such as a learning rate, is a setting: its latest value counts.
                    self._settings[name] = value
        # Here, since it brings jax along, for which a run's first step shouldn't wait.
        from purestep.driver.averages import add_to_sums

        self._sums = add_to_sums(self._sums, [metrics for _, _, metrics, _ in ready])
        self._append(FINGERPRINTS, lines)

    def pause(self) -> None:
        """Ends the span whose speed the next line reports, so that an evaluation doesn't count."""
        self.flush()
        if self._steps:
            seconds = time.perf_counter() - self._since
            self._data_watch.observe(seconds, self._waited)
            self._settings |= {
                "examples_per_second": self._steps * self._stage.batch_size / seconds,
                "data_wait_seconds": self._waited / self._steps,
                "peak_memory_mb": environment.peak_memory_mb(self._group.device),
            }
        self._steps, self._waited = 0, 0.0

    def write_line(
        self, step: int, evaluated: Evaluated | None, val_batch: Scores, logged: Logged
    ) -> dict[str, float]:
        """Logs the averages since the last line, with this step's scores and a callback's values."""
        self.pause()
        values = {name: total / count for name, (total, count) in sorted(self._sums.items()) if count}
        if self.has_learned:  # Or else the stage is about to be stopped for it.
            self._reward_watch.observe(step, values)
        values |= self._settings | {f"val_batch/{name}": score for name, score in val_batch.items()}
        values |= logged.numbers
        if evaluated:
            values |= {f"val/{name}": score for name, score in evaluated.scores.items()}
        as_json = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._append(METRICS, [{"stage": self._stage.name, "step": step, **as_json}])
        if self._samples is not None:
            samples = list(chain(*self._group.gather(self._samples)))[:_GROUPS_KEPT]
            if self._group.is_rank_0:
                folder = RunFolder(self._folder)
                folder.write_json(folder.name_of(folder.sampled_file(self._stage.name, step)), samples)
        shown = (evaluated.samples, evaluated.figure) if evaluated else ([], None)
        for writer in self._writers:
            writer.write(Point(step, grouped(values), *shown, logged.texts, logged.images))
        self._sums, self._settings, self._since = {}, {}, time.perf_counter()
        return values

    def manifest(self, step: int, best: Line | None, evaluation_due: bool = False) -> Manifest:
        """Where the logs stand. Call `flush` first."""
        sizes = {name: (self._folder / name).stat().st_size for name in (METRICS, FINGERPRINTS)}
        return Manifest(
            step,
            evaluation_due,
            best,
            sizes,
            dict(self._sums),
            dict(self._settings),
            has_learned=self.has_learned,
        )

    def _append(self, name: str, lines: Iterable[Line]) -> None:
        if self._group.is_rank_0:
            text = "".join(f"{json.dumps(line, separators=(',', ':'))}\n" for line in lines)
            append(self._folder / name, text.encode())
