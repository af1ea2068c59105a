"""Runs an evaluation in fixed chunks, divided among the processes and scored once."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from purestep.core.checks.model_calls import Sampled, sample_outputs
from purestep.core.contents import contents
from purestep.core.keys import derive_seed, fold_in, key, seeded_with_python_and_numpy
from purestep.core.memory import explaining_lack_of_memory
from purestep.core.state import TrainState
from purestep.core.trees import Tree
from purestep.runtime.prefetching import Prefetcher
from purestep.runtime.transfer import to_device
from purestep.store.fingerprints import batch_checksum
from purestep.tasks.interface import Evaluation, Record, Sample, Scores
from purestep.utils.progress import Progress

_SAMPLES = 4
_FLIPPED_FRACTION = 0.05  # how far rounding may move a score, through the predictions that it tips
_SMALLER_CHUNKS = (
    "Lower Stage.eval_batch_size (for fit, eval_batch_size). A run that has a checkpoint trains on with "
    "another size only as a fork."
)


class Evaluated(NamedTuple):
    records: list[Record]
    scores: Scores
    samples: list[Sample]
    figure: np.ndarray | None
    first_outputs: Sampled  # some of the model's outputs for the first chunk
    batch_checksums: list[str]  # one for each chunk


class EvaluationInterrupted(Exception):
    """A process was asked to stop during the evaluation."""


def finite(scores: Scores) -> Scores:
    """For JSON, which has no NaN."""
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def format_scores(scores: Scores) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())


def cut_into_chunks(evaluation: Evaluation, size: int) -> list[range]:
    """Returns the indices of the examples, `size` at a time."""
    return [range(start, min(start + size, evaluation.size)) for start in range(0, evaluation.size, size)]


def build_chunk(evaluation: Evaluation, chunk: range) -> Tree:
    """Returns the batch of those examples, on the host."""
    with seeded_with_python_and_numpy(fold_in(key(0), "evaluation", chunk.start)):
        return evaluation.batch(chunk)


def evaluate_batch(evaluation: Evaluation, state: TrainState, batch: Tree, examples: int) -> Tree:
    """Returns the outputs for a batch of so many examples, which is still on the host."""
    with explaining_lack_of_memory(f"evaluating {examples} examples at once", _SMALLER_CHUNKS):
        return evaluation.eval_step(state, to_device(batch, state.device()))


def find_other_score(recorded: Scores, validate: Callable[[], Scores], is_elsewhere: bool) -> str | None:
    """Validates, and returns a phrase about the first score that isn't as `recorded`, if there is one.

    A score that differs from one call of `validate` to the next never was repeatable, and doesn't count.
    """
    scores, tolerance = validate(), _FLIPPED_FRACTION if is_elsewhere else 1e-9
    differing = [
        name
        for name in recorded
        if name in scores
        and not math.isclose(recorded[name], scores[name], rel_tol=tolerance, abs_tol=tolerance)
    ]
    again = validate() if differing else {}
    for name in differing:
        if again.get(name) == scores[name]:
            return f"{name} is {recorded[name]!r} against {scores[name]!r}"
    return None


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
    chunks = cut_into_chunks(evaluation, size)
    local = chunks[group.rank :: group.size]

    def build(chunk: range) -> tuple[Tree, str]:
        batch = build_chunk(evaluation, chunk)
        return batch, batch_checksum(batch)

    results: dict[int, tuple[list[Record], str, Sampled]] = {}
    with Progress("evaluating", len(local), "batches") as progress:
        for chunk, (batch, checksum) in zip(local, prefetcher.map(build, local), strict=True):
            if should_stop():
                break
            outputs = evaluate_batch(evaluation, state, batch, len(chunk))
            sampled = [] if chunk.start else sample_outputs(outputs)
            results[chunk.start] = evaluation.records(chunk, outputs), checksum, sampled
            progress.advance()
    merged = {start: result for gathered in group.gather(results) for start, result in gathered.items()}
    if len(merged) < len(chunks):
        raise EvaluationInterrupted
    records = list(chain.from_iterable(merged[chunk.start][0] for chunk in chunks))
    if evaluation.check:
        evaluation.check(state, records)
    scored = records if evaluation.scored is None else [records[index] for index in evaluation.scored]
    scores = group.from_rank_0(
        lambda: {name: float(value) for name, value in evaluation.score(scored).items()}
    )
    shown = range(min(_SAMPLES, len(records)))
    samples = [evaluation.sample(i, records[i]) for i in shown] if evaluation.sample else []
    figure = evaluation.figure(records) if evaluation.figure else None
    checksums = [merged[chunk.start][1] for chunk in chunks]
    return Evaluated(records, scores, samples, figure, merged[0][2] if chunks else [], checksums)


def score_one_batch(evaluation: Evaluation, size: int, state: TrainState) -> Scores:
    """Of the weights in training, on up to `size` examples. Each step has its own, spread over the split."""
    stride = math.ceil(evaluation.size / size)
    indices = range(derive_seed("val_batch", int(state.step)) % stride, evaluation.size, stride)
    with seeded_with_python_and_numpy(fold_in(key(0), "evaluation", indices.start)):
        outputs = evaluate_batch(evaluation, state, evaluation.batch(indices), len(indices))
        scores = evaluation.score(evaluation.records(indices, outputs))
    return {name: float(value) for name, value in scores.items()}


def find_nonfinite_examples(
    evaluation: Evaluation, size: int, state: TrainState, records: list[Record]
) -> list[int]:
    """Returns the examples whose records hold a NaN or an infinity, from the first chunk that has any."""

    def is_bad(values: object) -> bool:
        numbers = (x for x in contents(values).values() if isinstance(x, float | np.ndarray | Tensor))
        arrays = (np.asarray(x.float().cpu() if isinstance(x, Tensor) else x) for x in numbers)
        return any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in arrays)

    def is_bad_alone(example: int) -> bool:
        """A chunk's records may hold only its sums."""
        alone = range(example, example + 1)
        outputs = evaluate_batch(evaluation, state.averaged(), build_chunk(evaluation, alone), 1)
        return is_bad(evaluation.records(alone, outputs))

    for chunk in cut_into_chunks(evaluation, size):
        if is_bad(records[chunk.start : chunk.stop]):
            with suppress(Exception):  # A score may need several examples.
                return list(filter(is_bad_alone, chunk)) or list(chunk)
            return list(chunk)
    return []
