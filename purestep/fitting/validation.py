"""Scores the validation data of `fit` in chunks, with the result that one batch of all of it would give.

A scalar that the user's function returns is traced to its terms: the sums and counts that it is made of. The
chunks' terms are then added up. Some examples are also scored both together and in two parts, which shows
how the terms combine, or that the scalar is no mean or sum at all.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.checks.batch_independence import BatchIndependentMode
from purestep.core.checks.scalar_losses import Term, TermTracer, signature_of
from purestep.core.checks.shard_equivalence import halve_batch
from purestep.core.checks.term_combination import (
    Combination,
    Part,
    as_floats,
    collapse_terms,
    combine_parts,
    find_readings,
    likeliest_readings,
    list_stated_terms,
    rounding_tolerance,
    sum_terms,
)
from purestep.core.keys import fold_in, key, seed_all_generators
from purestep.core.losses import Mean, WholeBatch
from purestep.core.shard_loss import LossFn, as_loss, is_scalar, squeeze_to_scalar, takes_step
from purestep.core.state import TrainState
from purestep.core.step import make_eval_step
from purestep.core.trees import Tree, map_tensors
from purestep.fitting.dataset_reader import DatasetReader
from purestep.runtime.devices import to_device
from purestep.task import Evaluation, Record, Scores
from purestep.task_setup import Setup
from purestep.utils.errors import UserError, require

MetricFn = Callable[..., Any]
ScoreFn = Callable[[Any], Mapping[str, Any] | float]

_TOLERANCE = 1e-3
_CONCLUSIVE_GAP = 20  # Two parts that differ by so many tolerances would show a score that is no mean.


class _Measurement(NamedTuple):
    """What the user's function gives for one chunk.

    Attributes:
        terms: the terms of each scalar, as floats.
        outputs: each example's outputs for `score_fn`, or None.
        finite_scalars: the metrics that are finite, even if they have counted nothing.
    """

    terms: dict[str, list[Term]]
    outputs: Tree = None
    finite_scalars: Collection[str] = ()


class _Chunk(NamedTuple):
    indices: range
    measurement: _Measurement


class _Target(NamedTuple):
    """A score to check, and the signature of its terms."""

    name: str
    signature: str


class _Finding(NamedTuple):
    """How a score's parts combine, and whether they have differed enough to be sure of that."""

    verdict: Combination
    is_conclusive: bool


class Validation:
    """The validation of a run of `fit`.

    Args:
        setup: the stage's setup.
        model: the user's model.
        reader: reads the validation examples.
        function: the user's `metric_fn`, or else their loss.
        is_metric_fn: whether `function` is the `metric_fn`.
        score_fn: scores the outputs of `metric_fn` for all examples at once.
    """

    def __init__(
        self,
        setup: Setup,
        model: nn.Module,
        reader: DatasetReader,
        function: MetricFn | LossFn,
        is_metric_fn: bool,
        score_fn: ScoreFn | None,
    ) -> None:
        self._stage = setup.stage
        self._reader = reader
        self._function = function
        self._is_metric_fn = is_metric_fn
        self._score_fn = score_fn
        takes_each_chunk_as_it_is = self._stage.loss_per_shard and not is_metric_fn
        self._combines_chunks = len(reader) > self._stage.eval_batch_size and not takes_each_chunk_as_it_is
        self._steps = {
            precision: make_eval_step(model, self._measure, precision=precision)
            for precision in ("fp32", self._stage.precision)
        }
        # How the terms combine, by score and signature. Only conclusive findings are stored with the run.
        self._proven_readings = setup.internals.checks.findings.validation
        self._assumed_readings: dict[tuple[str, str], list[str]] = {}

    def as_evaluation(self) -> Evaluation:
        """Returns the validation in the form that the driver runs."""
        return Evaluation(
            len(self._reader), self._read, self._run_step, _make_records, self._score, check=self._check
        )

    def _read(self, indices: Sequence[int]) -> dict[str, Any]:
        return self._reader.read_shard(indices, indices.__getitem__)  # An example's seed is its index.

    def _run_step(
        self, state: TrainState, shard: dict[str, Any], precision: str | None = None
    ) -> _Measurement:
        return self._steps[precision or self._stage.precision](state, shard | {"step": int(state.step)})

    def _measure(self, model: nn.Module, shard: dict[str, Any]) -> _Measurement:
        tracer = TermTracer()
        keywords = {"step": shard["step"]} if takes_step(self._function) else {}
        with tracer if self._combines_chunks else nullcontext():
            result = self._function(model, shard["batch"], **keywords)
        if self._is_metric_fn:
            return self._measure_metrics(result, tracer)
        return _measure_loss(result, tracer, len(shard["example"]))

    def _measure_metrics(self, result: Any, tracer: TermTracer) -> _Measurement:
        """Splits the result of `metric_fn` into its scalars and each example's outputs."""
        terms, finite_scalars = {}, []
        outputs = result
        if isinstance(result, Mapping):
            for name, value in result.items():
                if isinstance(value, Mean):
                    terms[name] = as_floats([Term("stated", *value)])
                elif isinstance(value, int | float | np.number) or is_scalar(value):
                    scalar = value.item() if isinstance(value, np.number) else value
                    terms[name] = as_floats(tracer.terms_of(scalar))
                    if math.isfinite(scalar):
                        finite_scalars.append(name)
            outputs = {name: value for name, value in result.items() if name not in terms}
        if self._score_fn:
            return _Measurement(terms, map_tensors(_copy_to_host, outputs), finite_scalars)
        require(
            terms and not outputs,
            "metric_fn must return a dictionary whose values are each a scalar or a Mean(total, count). To "
            "return each example's outputs instead, also give score_fn, which scores all of them at once.",
        )
        return _Measurement(terms, None, finite_scalars)

    def _score(self, records: list[Record]) -> Scores:
        chunks = _list_chunks(records)
        scores = {}
        if self._score_fn:
            outputs = _join_outputs([chunk.measurement.outputs for chunk in chunks])
            scores = _call_score_fn(self._score_fn, outputs)
        for name in _list_scalars(chunks):
            scores.setdefault(name, self._combine_chunks(name, chunks))
        return scores

    def _combine_chunks(self, name: str, chunks: list[_Chunk]) -> float:
        """Returns a scalar's value on all examples, or NaN if it is a mean of nothing."""
        parts = self._list_parts(name, chunks)
        is_guarded = name == "loss" or name in chunks[0].measurement.finite_scalars
        if not is_guarded and not any(term.count for terms, _ in parts for term in terms):
            return math.nan
        first_terms, _ = parts[0]
        signature = signature_of(first_terms)
        readings = (
            self._proven_readings.get(name, {}).get(signature)
            or self._assumed_readings.get((name, signature))
            or likeliest_readings(first_terms)
        )
        return combine_parts(parts, readings)

    def _list_parts(self, name: str, chunks: list[_Chunk]) -> list[Part]:
        """Returns each chunk's terms of a scalar with its size. If those aren't alike, each chunk has one."""
        parts = [
            (chunk.measurement.terms[name], len(chunk.indices))
            for chunk in chunks
            if name in chunk.measurement.terms
        ]
        signatures = {signature_of(terms) for terms, _ in parts}
        if "other" in self._proven_readings.get(name, {}) or len(signatures) > 1:
            return [(collapse_terms(terms), size) for terms, size in parts]
        return parts

    def _check(self, state: TrainState, records: list[Record]) -> None:
        """Refuses a scalar whose chunks don't combine to the whole, such as F1.

        Before the first validation there are no records, and it takes examples from all over the dataset.
        """
        if not self._combines_chunks:
            return
        if not records:
            stride = math.ceil(len(self._reader) / max(2, self._stage.eval_batch_size))
            indices = range(0, len(self._reader), stride)
            middle = len(indices) // 2
            self._probe(state, indices[:middle], indices[middle:], target=None)
            return
        chunks = _list_chunks(records)
        for name in _list_scalars(chunks):
            first_terms, _ = self._list_parts(name, chunks)[0]
            signature = signature_of(first_terms)
            if "stated" not in signature and signature not in self._proven_readings.get(name, {}):
                self._check_extreme_chunks(state, chunks, _Target(name, signature))

    def _check_extreme_chunks(self, state: TrainState, chunks: list[_Chunk], target: _Target) -> None:
        """Probes halves of the two chunks whose scores differ most, and notes how they combine."""
        ranking = sorted(
            (sum_terms(chunk.measurement.terms[target.name]), chunk.indices.start, chunk.indices)
            for chunk in chunks
            if target.name in chunk.measurement.terms
        )
        lowest, highest = ranking[0][2], ranking[-1][2]
        half = max(1, min(len(lowest), len(highest)) // 2)
        findings = [
            self._probe(state, lowest[::stride][:half], highest[::stride][:half], target)
            for stride in (2, -2)
        ]
        for finding in findings:
            if finding is None:
                continue
            self._assumed_readings[target] = finding.verdict.readings
            if finding.is_conclusive:
                signature = target.signature if finding.verdict.has_fixed_terms else "other"
                self._proven_readings.setdefault(target.name, {})[signature] = finding.verdict.readings

    def _probe(
        self, state: TrainState, first: Sequence[int], second: Sequence[int], target: _Target | None
    ) -> _Finding | None:
        """Scores the examples `first` and `second` together and apart, and raises if a score differs.

        Without a `target` it checks every score. It returns the finding on the target, or None if the user's
        function can't run on these parts.
        """
        findings: dict[str, _Finding] = {}
        for precision in self._steps:
            with suppress(Exception):
                findings = self._compare_whole_with_parts(state, first, second, precision, target)
                break
        for name, finding in findings.items():
            if not finding.verdict.combines:
                raise UserError(self._describe_mismatch(name, finding.verdict))
        return findings.get(target.name) if target else None

    def _compare_whole_with_parts(
        self,
        state: TrainState,
        first: Sequence[int],
        second: Sequence[int],
        precision: str,
        target: _Target | None,
    ) -> dict[str, _Finding]:
        def read(indices: Sequence[int]) -> Tree:
            with seed_all_generators(fold_in(key(0), "evaluation", indices[0])):
                return to_device(self._read(indices), state.device())

        def measure(shard: Tree, seed: int = 0) -> dict[str, list[Term]]:
            with BatchIndependentMode():
                measurement = self._run_step(state.replace(rng=fold_in(state.rng, seed)), shard, precision)
            if target is None:
                return {
                    name: terms for name, terms in measurement.terms.items() if terms[0].origin != "stated"
                }
            terms = measurement.terms[target.name]
            return {target.name: collapse_terms(terms) if target.signature == "other" else terms}

        def measure_whole_again(name: str, seed: int) -> list[Term]:
            return measure(whole, seed)[name]

        whole = read([*first, *second])
        terms_of_whole = measure(whole)
        if not terms_of_whole:
            return {}
        tolerance = max(_TOLERANCE, rounding_tolerance(state, precision))
        # Halves share a collator's padding and random masks, which parts that are read apart don't.
        halves = halve_batch(whole) or [(read(indices), len(indices)) for indices in (first, second)]
        measured_halves = [(measure(half), size) for half, size in halves]
        findings = {}
        for name, terms in terms_of_whole.items():
            parts = [(terms_of_half[name], size) for terms_of_half, size in measured_halves]
            verdict = find_readings(terms, parts, tolerance, partial(measure_whole_again, name))
            a, b = (sum_terms(part_terms) for part_terms, _ in parts)
            findings[name] = _Finding(verdict, abs(a - b) > _CONCLUSIVE_GAP * tolerance * max(abs(a), abs(b)))
        return findings

    def _describe_mismatch(self, name: str, verdict: Combination) -> str:
        problem = (
            f"The validation score {name!r} depends on how the examples are cut into chunks of "
            f"{self._stage.eval_batch_size}: it is {verdict.whole:.6g} on some of them together, and "
            f"{verdict.combined:.6g} from their parts."
        )
        if self._is_metric_fn:
            return (
                f"{problem} For a score such as F1 or AUROC, let metric_fn return each example's outputs, "
                "and give score_fn, which scores all of them at once. For a mean over something else than "
                "examples, return Mean(total, count)."
            )
        return (
            f"{problem} If the loss is a mean over something else than examples, return Mean(total, count). "
            "If it compares examples with each other, return WholeBatch(outputs, loss). To take each "
            "chunk's loss as it is, say loss_per_shard=True."
        )


def _measure_loss(result: Any, tracer: TermTracer, examples: int) -> _Measurement:
    """Returns the terms of what a loss has returned for a chunk of so many examples."""
    result = squeeze_to_scalar(result)
    if is_scalar(result):
        return _Measurement({"loss": as_floats(tracer.terms_of(result))})
    if isinstance(result, WholeBatch):  # In validation, each chunk counts as a whole batch.
        result = result.loss(result.outputs)
        if is_scalar(result):
            result = Mean(result.double() * examples, examples)
    loss = as_loss(result)
    terms = {"loss": as_floats(list_stated_terms(loss))}
    for name, mean in {**loss.terms, **loss.metrics}.items():
        if name != "loss":
            terms[name] = as_floats([Term("stated", *mean)])
    return _Measurement(terms)


def _make_records(indices: range, measurement: _Measurement) -> list[Record]:
    """Returns a record for each example. The first carries the whole chunk's measurement."""
    records: list[Record] = [{"example": index} for index in indices]
    records[0]["_chunk"] = _Chunk(indices, measurement)
    return records


def _list_chunks(records: list[Record]) -> list[_Chunk]:
    return [record["_chunk"] for record in records if "_chunk" in record]


def _list_scalars(chunks: list[_Chunk]) -> list[str]:
    return list(dict.fromkeys(name for chunk in chunks for name in chunk.measurement.terms))


def _copy_to_host(tensor: Tensor) -> Tensor:
    """Returns a copy on the CPU. Half precision becomes float32, which NumPy and scikit-learn can read."""
    is_half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)


def _join_outputs(chunks: Sequence[Any]) -> Any:
    """Joins the chunks' tensors, arrays or lists, which may lie in a dictionary or a tuple.

    Tensors whose other dimensions differ, as padded ones do, become a list of rows.
    """
    first = chunks[0]
    if isinstance(first, Mapping):
        return {name: _join_outputs([chunk[name] for chunk in chunks]) for name in first}
    column_types = (Tensor, np.ndarray, list, Mapping)
    if isinstance(first, tuple) and all(isinstance(item, column_types) for item in first):
        return tuple(_join_outputs(column) for column in zip(*chunks, strict=True))
    if isinstance(first, Tensor | np.ndarray):
        require(
            all(chunk.ndim for chunk in chunks),
            "metric_fn has returned a scalar in place of each example's outputs. A squeeze() does that to a "
            "chunk of one example: give it a dimension.",
        )
        if len({chunk.shape[1:] for chunk in chunks}) == 1:
            return torch.cat(list(chunks)) if isinstance(first, Tensor) else np.concatenate(chunks)
    elif not isinstance(first, list | tuple):
        raise UserError(
            "For score_fn, metric_fn must return tensors or lists with an entry for each example, alone or "
            f"in a dictionary or a tuple, not a {type(first).__name__}."
        )
    return [row for chunk in chunks for row in chunk]


def _call_score_fn(score_fn: ScoreFn, outputs: Any) -> Scores:
    """Returns the user's scores as floats. A number alone is called "score"."""
    result = score_fn(outputs)
    scores = result if isinstance(result, Mapping) else {"score": result}
    try:
        return {name: float(value) for name, value in scores.items()}
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"score_fn must return a number or a dictionary of numbers, not {result!r:.200}."
        ) from None
