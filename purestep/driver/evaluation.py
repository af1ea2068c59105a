"""Runs an evaluation in fixed chunks, dealt out among the processes and scored once."""

import math
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from purestep.core.averaging import Swa, with_refreshed_statistics
from purestep.core.lengths import is_due
from purestep.core.state import TrainState
from purestep.data.progress import Progress
from purestep.driver.batches import prefetched, to_device, training_batches
from purestep.driver.run import Job, Run
from purestep.tasks.interface import Evaluation, Record, Sample, Scores, Stage

_SAMPLES = 4


class Evaluated(NamedTuple):
    records: list[Record]
    scores: Scores
    samples: list[Sample]
    figure: np.ndarray | None


class CutShort(Exception):
    """A process was asked to stop during the evaluation."""


def finite(scores: Scores) -> Scores:
    """For JSON, which has no NaN."""
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def is_evaluated(job: Job, step: int) -> bool:
    return job.validation is not None and is_due(step, job.stage.eval_every, job.stage.steps)


def settled(job: Job, state: TrainState) -> TrainState:
    """What a step's state becomes before it is evaluated, or ends the stage: SWA measures BatchNorm anew."""
    average, step = job.stage.average, int(state.step)
    if not isinstance(average, Swa) or not (is_evaluated(job, step) or step == job.stage.steps):
        return state
    batches = (batch.shards for batch in training_batches(job, range(1, average.refresh_batches + 1)))
    return with_refreshed_statistics(state, job.model, job.training.train_step, batches)


def evaluate(
    run: Run,
    stage: Stage,
    evaluation: Evaluation,
    state: TrainState,
    should_stop: Callable[[], object] = bool,
) -> Evaluated:
    """The same result on every process. If one `should_stop`, all raise `CutShort`."""
    group, size, state = run.group, stage.eval_batch_size, state.averaged()
    chunks = [range(start, min(start + size, evaluation.size)) for start in range(0, evaluation.size, size)]
    own = chunks[group.rank :: group.size]
    results: dict[int, list[Record]] = {}
    with Progress("evaluating", len(own), "batches") as progress:
        for chunk, batch in zip(own, prefetched(run, evaluation.batch, own), strict=True):
            if should_stop():
                break
            outputs = evaluation.eval_step(state, to_device(batch, group.device))
            results[chunk.start] = evaluation.records(chunk, outputs)
            progress.advance()
    merged = {start: records for each in group.gather(results) for start, records in each.items()}
    if len(merged) < len(chunks):
        raise CutShort
    records = list(chain.from_iterable(merged[chunk.start] for chunk in chunks))
    scores = group.from_lead(
        lambda: {name: float(value) for name, value in evaluation.score(records).items()}
    )
    shown = range(min(_SAMPLES, len(records)))
    samples = [evaluation.sample(i, records[i]) for i in shown] if evaluation.sample else []
    return Evaluated(records, scores, samples, evaluation.figure(records) if evaluation.figure else None)
