"""Runs an evaluation in fixed chunks, dealt out among the processes and scored once."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from purestep.core.state import TrainState
from purestep.data.progress import Progress
from purestep.driver.batches import prefetched, to_device
from purestep.driver.run import Run
from purestep.tasks.interface import Evaluation, Record, Sample, Scores, Stage

_SAMPLES = 4


class Evaluated(NamedTuple):
    records: list[Record]
    scores: Scores
    samples: list[Sample]


class CutShort(Exception):
    """A process was asked to stop during the evaluation."""


def evaluate(
    run: Run,
    stage: Stage,
    evaluation: Evaluation,
    state: TrainState,
    should_stop: Callable[[], object] = bool,
) -> Evaluated:
    """The same result on every process. If one `should_stop`, all raise `CutShort`."""
    group, size = run.group, stage.eval_batch_size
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
    return Evaluated(
        records, scores, [evaluation.sample(i, records[i]) for i in shown] if evaluation.sample else []
    )
