"""Takes a step as a trial: it gives the step's fingerprint, and leaves the state as it was.

A checkpoint holds the state after its step, so the step that follows it in the log can be computed again and
compared. Where a launch ends, no step follows. So the launch tries its last batch once more, from its last
checkpoint, and records that trial beside the checkpoint.
"""

import math

import torch

from purestep.core.memory import borrow_state
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.driver.batches import Batch
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.store import checkpoint_format
from purestep.store.fingerprints import make_fingerprint, results_of, state_checksum, state_entry
from purestep.store.logs import Line

LEAVES = "leaves"  # the entry of a trial's fingerprint with the checksum of the state that the step leaves


def try_step(run: Run, job: Job, state: TrainState, batch: Batch) -> Line:
    """Takes a step, and returns its fingerprint on every process.

    Args:
        run: an open run.
        job: one of its stages.
        state: the state to start from, which is the same afterwards. Its step needn't fit the batch's.
        batch: this process's shards.
    """
    with borrow_state(state) as borrowed:
        start = borrowed.replace(step=torch.full_like(state.step, batch.step - 1))
        new_state, metrics = job.take_step(start, batch, donate=True)
        line = fingerprint_step(run, job, batch, metrics)
        line[LEAVES] = state_entry(state_checksum(new_state))
        return run.group.from_rank_0(lambda: line)


def record_trial(run: Run, job: Job, state: TrainState, batch: Batch, evaluation_due: bool) -> None:
    """Tries a step, and writes its fingerprint into the checkpoint of the state that it starts from.

    Args:
        run: the run that is training.
        job: the stage that is training.
        state: a state whose checkpoint has been written.
        batch: the batch to try.
        evaluation_due: whether that checkpoint is the one from before its step's validation.
    """
    line = try_step(run, job, state, batch)
    if run.group.is_rank_0:
        checkpoint_format.write_trial(run.checkpoints(job.stage).path(int(state.step), evaluation_due), line)


def fingerprint_batch(run: Run, job: Job, batch: Batch) -> Line:
    """Returns the part of a step's fingerprint that its batch gives, with the shards of all processes.

    Args:
        run: an open run.
        job: one of its stages.
        batch: this process's shards.
    """
    all_shards = run.gather_by_shard(job.stage, batch.fingerprints)
    return make_fingerprint(job.stage.name, batch.step, all_shards, {})


def fingerprint_step(run: Run, job: Job, batch: Batch, metrics: Metrics) -> Line:
    """Returns a step's fingerprint, without a checksum of any state.

    Args:
        run: an open run.
        job: one of its stages.
        batch: this process's shards.
        metrics: what the step has returned for them.
    """
    return make_fingerprint(job.stage.name, batch.step, [], metrics) | fingerprint_batch(run, job, batch)


def has_finite_results(line: Line) -> bool:
    """Returns whether the loss and the gradient norm in the fingerprint `line` are finite."""
    return all(map(math.isfinite, results_of(line).values()))
