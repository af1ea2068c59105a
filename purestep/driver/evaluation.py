"""Runs an evaluation in fixed chunks, divided among the processes and scored once."""

import math
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from purestep.base.progress import Progress
from purestep.core.keys import derive_seed, fold_in, key, seeded_with_python_and_numpy
from purestep.core.state import TrainState
from purestep.core.trees import Tree
from purestep.runtime.prefetching import Prefetcher, to_device
from purestep.tasks.interface import Evaluation, Record, Sample, Scores

_SAMPLES = 4


class Evaluated(NamedTuple):
    records: list[Record]
    scores: Scores
    samples: list[Sample]
    figure: np.ndarray | None


class EvaluationInterrupted(Exception):
    """A process was asked to stop during the evaluation."""


def finite(scores: Scores) -> Scores:
    """For JSON, which has no NaN."""
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def format_scores(scores: Scores) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())


def evaluate(
    prefetcher: Prefetcher,
    size: int,
    evaluation: Evaluation,
    state: TrainState,
    should_stop: Callable[[], object] = bool,
) -> Evaluated:
    """Evaluates in chunks of `size` examples, with the same result on every process.

    If one process `should_stop`, all raise `EvaluationInterrupted`.
    """
    group, state = prefetcher.group, state.averaged()
    chunks = [range(start, min(start + size, evaluation.size)) for start in range(0, evaluation.size, size)]
    local = chunks[group.rank :: group.size]

    def build(chunk: range) -> Tree:
        with seeded_with_python_and_numpy(fold_in(key(0), "evaluation", chunk.start)):
            return evaluation.batch(chunk)

    results: dict[int, list[Record]] = {}
    with Progress("evaluating", len(local), "batches") as progress:
        for chunk, batch in zip(local, prefetcher.map(build, local), strict=True):
            if should_stop():
                break
            outputs = evaluation.eval_step(state, to_device(batch, group.device))
            results[chunk.start] = evaluation.records(chunk, outputs)
            progress.advance()
    merged = {start: records for each in group.gather(results) for start, records in each.items()}
    if len(merged) < len(chunks):
        raise EvaluationInterrupted
    records = list(chain.from_iterable(merged[chunk.start] for chunk in chunks))
    scores = group.from_rank_0(
        lambda: {name: float(value) for name, value in evaluation.score(records).items()}
    )
    shown = range(min(_SAMPLES, len(records)))
    samples = [evaluation.sample(i, records[i]) for i in shown] if evaluation.sample else []
    return Evaluated(records, scores, samples, evaluation.figure(records) if evaluation.figure else None)


def score_one_batch(evaluation: Evaluation, size: int, state: TrainState) -> Scores:
    """Of the weights in training, on up to `size` examples. Each step has its own, spread over the split."""
    stride = math.ceil(evaluation.size / size)
    indices = range(derive_seed("val_batch", int(state.step)) % stride, evaluation.size, stride)
    with seeded_with_python_and_numpy(fold_in(key(0), "evaluation", indices.start)):
        outputs = evaluation.eval_step(state, to_device(evaluation.batch(indices), state.device()))
        scores = evaluation.score(evaluation.records(indices, outputs))
    return {name: float(value) for name, value in scores.items()}
