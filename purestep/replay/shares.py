"""Ranks the examples or the sampled texts of a past step by their share of its gradient."""

import math
from dataclasses import replace

from purestep.core.gradient_shares import compute_whole_gradient, measure_shard_shares
from purestep.core.state import TrainState
from purestep.driver.batches import Batch
from purestep.driver.example_names import name_exactly
from purestep.driver.job import Job, build_job
from purestep.driver.run import Run
from purestep.task import Record
from purestep.utils.errors import UserError, require


def rank_by_share(run: Run, job: Job, state: TrainState, batch: Batch) -> list[Record]:
    """Returns what `PastStep.shares` holds.

    Args:
        run: an open run, in one process.
        job: the stage of the step.
        state: the state from before the step, which stays as it is.
        batch: the step's batch.
    """
    if job.training.shares:
        records = job.training.shares(state, batch.shards)
    else:
        records = _measure_each_example(run, job, state, batch)

    def rank(record: Record) -> tuple[bool, float]:
        if math.isfinite(record["share"]):
            return True, -record["share"]
        return math.isfinite(record["norm"]), 0.0  # No part has a share of a NaN, but one of them causes it.

    ranked = []
    for record in sorted(records, key=rank):
        numbers = {name: record[name] if math.isfinite(record[name]) else None for name in ("share", "norm")}
        ranked.append(
            record | {"example": name_exactly(job.training.example_name, record["example"]), **numbers}
        )
    return ranked


def _measure_each_example(run: Run, job: Job, state: TrainState, batch: Batch) -> list[Record]:
    """Differentiates each example as a shard of its own, and compares that with the step's own gradient."""
    stage = replace(job.stage, average=None, compile=False)  # An average would wrap the usual step.
    usual_step = build_job(run, stage, job.model).training.train_step
    whole = compute_whole_gradient(usual_step, state, batch.shards)

    # One example has no statistics of its own, so BatchNorm takes its running ones.
    statistics = {name: tensor for name, tensor in state.buffers.items() if name.endswith("running_mean")}
    buffers = {name: tensor for name, tensor in state.buffers.items() if name not in statistics}
    state = state.replace(buffers=buffers, frozen=state.frozen | statistics)
    split_run = replace(run, info=replace(run.info, shards=stage.batch_size), findings={})
    try:
        split_job = build_job(split_run, stage, job.model)
        split_batch = split_job.build_batch(batch.step)
        shares = measure_shard_shares(split_job.training.train_step, state, split_batch.shards, whole)
    except UserError as error:  # Its advice would be about the shards, which the user hasn't chosen here.
        raise UserError(
            f"The gradient of stage {stage.name} can't be split: its loss needs several examples at once."
        ) from error
    examples = [shard.examples for shard in split_batch.fingerprints]
    require(
        all(len(indices) == 1 for indices in examples),
        f"The batches of stage {stage.name} don't list their examples under the key 'example'.",
    )
    return [{"example": index} | share._asdict() for (index,), share in zip(examples, shares, strict=True)]
