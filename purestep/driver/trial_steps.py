"""Computes a step without keeping its result, and finds the recorded steps to compare that with.

A checkpoint holds the state after its step, so the step that follows it in the log can be computed again.
Where a launch ends, none follows. So it then tries its last batch once more, from the checkpoint, and records
that trial.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import torch

from purestep.core.memory import borrowing
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.store import checkpoint_format, logs
from purestep.store.checkpoint_format import Manifest
from purestep.store.fingerprints import Line, fingerprint, read_lines, results_of, state_checksum, state_entry
from purestep.store.run_folder import FINGERPRINTS
from purestep.utils.errors import UserError

LEAVES = "leaves"  # the entry of a trial's fingerprint with the checksum of the state that the step leaves


class RecordedStep(NamedTuple):
    """The fingerprint of a step that starts from a checkpoint. It `is_kept` unless a resume discards it."""

    checkpoint: Manifest
    line: Line
    is_kept: bool


def build_batch(job: Job, step: int) -> Batch:
    """Returns this process's shards for a step, counted from 1."""
    (batch,) = job.batches(range(step, step + 1))
    return batch


def fingerprint_batch(run: Run, job: Job, batch: Batch) -> Line:
    """Returns the part of a step's fingerprint that its batch gives, with the shards of all processes."""
    return fingerprint(job.stage.name, batch.step, list(chain(*run.group.gather(batch.fingerprints))), {})


def fingerprint_step(run: Run, job: Job, batch: Batch, metrics: Metrics) -> Line:
    """Returns a step's fingerprint without a state's checksum."""
    return fingerprint(job.stage.name, batch.step, [], metrics) | fingerprint_batch(run, job, batch)


def try_step(run: Run, job: Job, state: TrainState, batch: Batch) -> Line:
    """Returns the fingerprint of a step on `batch`, on every process, and leaves `state` as it was."""
    with borrowing(state) as borrowed:
        start = borrowed.replace(step=torch.full_like(state.step, batch.step - 1))
        after, metrics = job.take_step(start, batch, donate=True)
        line = fingerprint_step(run, job, batch, metrics)
        return run.group.from_rank_0(lambda: line | {LEAVES: state_entry(state_checksum(after))})


def record_trial(run: Run, job: Job, state: TrainState, batch: Batch, evaluation_due: bool) -> None:
    """Tries `batch` from the state, whose checkpoint must be written by now, and adds the result to that."""
    line = try_step(run, job, state, batch)
    if run.group.is_rank_0:
        checkpoint_format.write_trial(run.checkpoints(job.stage).path(int(state.step), evaluation_due), line)


def find_recorded_steps(run: Run, job: Job) -> Iterator[RecordedStep]:
    """Yields the stage's steps that can be computed again from a checkpoint, the latest first.

    A step that wasn't finite tells nothing, and may be what an edit is meant to mend.
    """
    checkpoints = run.checkpoints(job.stage)
    manifests = checkpoints.manifests()
    for manifest in manifests:
        trial = checkpoint_format.read_trial(checkpoints.path(manifest.step, manifest.evaluation_due))
        if trial and is_finite(trial):
            yield RecordedStep(manifest, trial, is_kept=True)
        logged = None if manifest.evaluation_due else read_step_after(run, job, manifest, manifest.step)
        if logged and is_finite(logged):
            yield RecordedStep(manifest, logged, is_kept=manifest.step < manifests[0].step)


def read_steps_after(run: Run, job: Job, checkpoint: Manifest, step: int) -> Iterator[Line]:
    """Yields the logged fingerprints of the steps after `step`. It reads the log from `checkpoint` on."""
    if logs.fault(run.folder.path, FINGERPRINTS):
        return
    offset = checkpoint.log_sizes.get(FINGERPRINTS, 0)
    with suppress(UserError):  # The lines after the latest checkpoint have no checksum.
        for line in read_lines(run.folder.path / FINGERPRINTS, job.stage.name, offset):
            if line["step"] > step:
                yield line


def read_step_after(run: Run, job: Job, checkpoint: Manifest, step: int) -> Line | None:
    """Returns the logged fingerprint of the step after `step`, with the state that it leaves."""
    pair = list(islice(read_steps_after(run, job, checkpoint, step), 2))
    if not pair or pair[0]["step"] != step + 1:
        return None
    # The next line has the state that the step leaves, unless an evaluation has fed back in between.
    leaves = {} if job.validates_at(step + 1) or len(pair) < 2 else state_entry(pair[1])
    return pair[0] | {LEAVES: leaves}


def is_finite(line: Line) -> bool:
    """Returns whether the fingerprint's loss and gradient norm are."""
    return all(map(math.isfinite, results_of(line).values()))
