"""Runs an evaluation in fixed chunks, divided among the processes and scored once."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from purestep.core.checks.model_calls import OutputSamples, sample_outputs
from purestep.core.keys import derive_seed, fold_in, key, seed_all_generators
from purestep.core.memory import explain_lack_of_memory
from purestep.core.object_contents import find_contents
from purestep.core.state import TrainState
from purestep.core.trees import Tree
from purestep.runtime.devices import to_device
from purestep.runtime.prefetcher import Prefetcher
from purestep.store.fingerprints import batch_checksum
from purestep.task import Evaluation, Record, Sample, Scores
from purestep.utils.progress import Progress

_SAMPLES = 4
_FLIPPED_FRACTION = 0.05  # how far rounding may move a score, through the predictions that it tips
_SMALLER_CHUNKS = (
    "Lower Stage.eval_batch_size (for fit, eval_batch_size). A run that has a checkpoint trains on with "
    "another size only as a fork."
)


class EvaluationResult(NamedTuple):
    """What an evaluation has given.

    Attributes:
        records: one for each example, in order.
        scores: the scores by name.
        samples: the first few records, as people read them.
        figure: the task's picture of all records, uint8 [height, width, 3], if it draws one.
        first_outputs: some of the model's outputs for the first chunk.
        batch_checksums: a checksum of each chunk's batch.
    """

    records: list[Record]
    scores: Scores
    samples: list[Sample]
    figure: np.ndarray | None
    first_outputs: OutputSamples
    batch_checksums: list[str]


class _ChunkResult(NamedTuple):
    records: list[Record]
    batch_checksum: str
    outputs: OutputSamples  # Only the first chunk has any.


class EvaluationInterrupted(Exception):
    """A process was asked to stop during the evaluation."""


def evaluate(
    prefetcher: Prefetcher,
    chunk_size: int,
    evaluation: Evaluation,
    state: TrainState,
    should_stop: Callable[[], object] | None = None,
) -> EvaluationResult:
    """Evaluates a state, with the same result on every process.

    Args:
        prefetcher: builds the batches ahead, and knows the processes.
        chunk_size: the number of examples that are evaluated at once.
        evaluation: the task's functions for the split.
        state: the state to evaluate. If it has an average of its weights, that is used.
        should_stop: is asked before each chunk.

    Raises:
        EvaluationInterrupted: on every process, if one of them should stop.
    """
    state = state.averaged()
    chunks = _evaluate_chunks(
        prefetcher, cut_into_chunks(evaluation, chunk_size), evaluation, state, should_stop
    )
    records = [record for chunk in chunks for record in chunk.records]
    if evaluation.check:
        evaluation.check(state, records)
    scored_records = records
    if evaluation.scored is not None:
        scored_records = [records[index] for index in evaluation.scored]
    scores = prefetcher.group.from_rank_0(lambda: _compute_scores(evaluation, scored_records))

    samples = []
    if evaluation.sample:
        samples = [evaluation.sample(index, record) for index, record in enumerate(records[:_SAMPLES])]
    figure = evaluation.figure(records) if evaluation.figure else None
    first_outputs = chunks[0].outputs if chunks else []
    checksums = [chunk.batch_checksum for chunk in chunks]
    return EvaluationResult(records, scores, samples, figure, first_outputs, checksums)


def _evaluate_chunks(
    prefetcher: Prefetcher,
    chunks: list[range],
    evaluation: Evaluation,
    state: TrainState,
    should_stop: Callable[[], object] | None,
) -> list[_ChunkResult]:
    """Evaluates this process's share of the chunks, and returns the results of all of them in order."""
    group = prefetcher.group
    local_chunks = chunks[group.rank :: group.size]

    def build(chunk: range) -> tuple[Tree, str]:
        batch = build_chunk(evaluation, chunk)
        return batch, batch_checksum(batch)

    local_results: dict[int, _ChunkResult] = {}
    with group.serve(state), Progress("evaluating", len(local_chunks), "batches") as progress:
        for chunk, (batch, checksum) in zip(local_chunks, prefetcher.map(build, local_chunks), strict=True):
            if should_stop and should_stop():
                break
            outputs = evaluate_batch(evaluation, state, batch, len(chunk))
            sampled = sample_outputs(outputs) if chunk.start == 0 else []
            local_results[chunk.start] = _ChunkResult(evaluation.records(chunk, outputs), checksum, sampled)
            progress.advance()

    results: dict[int, _ChunkResult] = {}
    for process_results in group.gather(local_results):
        results |= process_results
    if len(results) < len(chunks):
        raise EvaluationInterrupted
    return [results[chunk.start] for chunk in chunks]


def _compute_scores(evaluation: Evaluation, records: list[Record]) -> Scores:
    return {name: float(value) for name, value in evaluation.score(records).items()}


def cut_into_chunks(evaluation: Evaluation, size: int) -> list[range]:
    """Returns the indices of the examples of `evaluation`, `size` at a time."""
    return [range(start, min(start + size, evaluation.size)) for start in range(0, evaluation.size, size)]


def build_chunk(evaluation: Evaluation, chunk: range) -> Tree:
    """Returns the batch of the examples of `evaluation` whose indices are in `chunk`, on the host."""
    with seed_all_generators(fold_in(key(0), "evaluation", chunk.start)):
        return evaluation.batch(chunk)


def evaluate_batch(evaluation: Evaluation, state: TrainState, batch: Tree, examples: int) -> Tree:
    """Returns the model's outputs for one batch.

    Args:
        evaluation: the task's functions for the split.
        state: the state whose weights are used, as they are.
        batch: the batch, still on the host.
        examples: the number of its examples, for the message if the memory runs out.
    """
    with explain_lack_of_memory(f"evaluating {examples} examples at once", _SMALLER_CHUNKS):
        return evaluation.eval_step(state, to_device(batch, state.device()))


def score_one_batch(evaluation: Evaluation, size: int, state: TrainState) -> Scores:
    """Scores the weights in training, and not their average, on a few examples.

    Args:
        evaluation: the task's functions for the split.
        size: the most examples to take. They are spread over the split, and each step takes others.
        state: the state to score.
    """
    stride = math.ceil(evaluation.size / size)
    indices = range(derive_seed("val_batch", int(state.step)) % stride, evaluation.size, stride)
    with seed_all_generators(fold_in(key(0), "evaluation", indices.start)):
        outputs = evaluate_batch(evaluation, state, evaluation.batch(indices), len(indices))
        return _compute_scores(evaluation, evaluation.records(indices, outputs))


def keep_finite_scores(scores: Scores) -> Scores:
    """Returns the `scores` that are finite. JSON can't hold the others."""
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def format_scores(scores: Scores) -> str:
    """Returns the `scores` as one line of text.

    Example:
        >>> from purestep.driver.evaluation import format_scores
        >>> format_scores({"loss": 0.5, "accuracy": 0.875})
        'loss 0.5000  accuracy 0.8750'
    """
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())


def find_other_score(recorded: Scores, validate: Callable[[], Scores], is_elsewhere: bool) -> str | None:
    """Validates again, and returns a phrase about the first score that isn't as recorded, if there is one.

    A score that differs from one call of `validate` to the next never was repeatable, and doesn't count.

    Args:
        recorded: the scores that the run has stored.
        validate: computes the scores now.
        is_elsewhere: whether this machine may round otherwise, which allows for a wider tolerance.
    """
    scores = validate()
    tolerance = _FLIPPED_FRACTION if is_elsewhere else 1e-9
    differing_names = [
        name
        for name in recorded
        if name in scores
        and not math.isclose(recorded[name], scores[name], rel_tol=tolerance, abs_tol=tolerance)
    ]
    if not differing_names:
        return None
    second_scores = validate()
    for name in differing_names:
        if second_scores.get(name) == scores[name]:
            return f"{name} is {recorded[name]!r} against {scores[name]!r}"
    return None


def find_nonfinite_examples(
    evaluation: Evaluation, chunk_size: int, state: TrainState, records: list[Record]
) -> list[int]:
    """Returns the examples whose records hold a NaN or an infinity, from the first chunk that has any.

    Args:
        evaluation: the task's functions for the split.
        chunk_size: the size of the chunks that it was evaluated in.
        state: the state that was evaluated.
        records: all the records of that evaluation.
    """

    def is_nonfinite_alone(example: int) -> bool:
        # A chunk's records may hold only its sums, so each example is evaluated on its own.
        chunk = range(example, example + 1)
        outputs = evaluate_batch(evaluation, state.averaged(), build_chunk(evaluation, chunk), 1)
        return _has_nonfinite_number(evaluation.records(chunk, outputs))

    for chunk in cut_into_chunks(evaluation, chunk_size):
        if _has_nonfinite_number(records[chunk.start : chunk.stop]):
            examples = []
            with suppress(Exception):  # A score may need several examples.
                examples = [example for example in chunk if is_nonfinite_alone(example)]
            return examples or list(chunk)
    return []


def _has_nonfinite_number(records: list[Record]) -> bool:
    for value in find_contents(records).values():
        if isinstance(value, Tensor):
            array = np.asarray(value.float().cpu())
        elif isinstance(value, float | np.ndarray):
            array = np.asarray(value)
        else:
            continue
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return True
    return False
