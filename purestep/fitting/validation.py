"""Scores the validation data of `fit` in chunks, with the result that one batch of all of it would give."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from purestep.core.checks.parts_and_whole import (
    HeldStill,
    Part,
    Verdict,
    as_floats,
    collapsed,
    combine,
    judge,
    likeliest_readings,
    rounding_tolerance,
    stated_terms,
    value_of,
)
from purestep.core.checks.scalar_losses import Term, TermTracer, signature_of
from purestep.core.checks.shard_equivalence import halve
from purestep.core.keys import fold_in, key, seeded_with_python_and_numpy
from purestep.core.losses import Mean, WholeBatch
from purestep.core.objective import LossFn, as_loss, is_scalar, squeezed, takes_step
from purestep.core.state import TrainState
from purestep.core.step import make_eval_step
from purestep.core.trees import Tree
from purestep.fitting.dataset_reader import Reader
from purestep.fitting.outputs import join_outputs, on_host, score_outputs
from purestep.runtime.transfer import to_device
from purestep.tasks.interface import Evaluation, Record, Scores, Setup
from purestep.utils.errors import UserError, require

MetricFn = Callable[..., Any]
ScoreFn = Callable[[Any], Mapping[str, Any] | float]

_TOLERANCE = 1e-3
_TELLING = 20  # Two parts that differ by so many tolerances would show a score that is no mean.


class Measured(NamedTuple):
    """What one chunk gives."""

    terms: dict[str, list[Term]]  # of each scalar, as floats
    outputs: Tree  # for `score_fn`, or None
    guarded: Collection[str] = ()  # the scalars that are finite even if they have counted nothing


class Validation:
    """`function` is the user's `metric_fn` if `has_metrics`, and otherwise their loss."""

    def __init__(
        self, setup: Setup, model: nn.Module, reader: Reader, function: MetricFn | LossFn, has_metrics: bool,
        score_fn: ScoreFn | None,
    ) -> None:  # fmt: skip
        self._setup, self._reader, self._function = setup, reader, function
        self._has_metrics, self._score_fn = has_metrics, score_fn
        stage = setup.stage
        self._is_cut = len(reader) > stage.eval_batch_size and not (stage.loss_per_shard and not has_metrics)
        self._steps = {
            x: make_eval_step(model, self._measure, precision=x) for x in ("fp32", stage.precision)
        }
        # By score and signature. Those that a telling probe has shown are stored with the run.
        self._shown, self._assumed = setup.checks.findings.validation, dict[tuple[str, str], list[str]]()

    def evaluation(self) -> Evaluation:
        return Evaluation(
            len(self._reader), self._read, self._step, _as_records, self._score, check=self._check
        )

    def _read(self, indices: Sequence[int]) -> dict[str, Any]:
        return self._reader.read_shard(indices, indices.__getitem__)

    def _step(self, state: TrainState, shard: dict[str, Any], precision: str | None = None) -> Measured:
        return self._steps[precision or self._setup.stage.precision](state, shard | {"step": int(state.step)})

    def _measure(self, model: nn.Module, shard: dict[str, Any]) -> Measured:
        tracer, options = TermTracer(), {"step": shard["step"]} if takes_step(self._function) else {}
        with tracer if self._is_cut else nullcontext():
            result = self._function(model, shard["batch"], **options)
        if self._has_metrics:
            return self._split_metrics(result, tracer)
        if is_scalar(result := squeezed(result)):
            return Measured({"loss": as_floats(tracer.terms_of(result))}, None)
        if isinstance(result, WholeBatch):  # A chunk is its batch.
            result = result.loss(result.outputs)
            result = (
                Mean(result.double() * len(shard["example"]), len(shard["example"]))
                if is_scalar(result)
                else result
            )
        loss = as_loss(result)
        terms = {name: [Term("stated", *mean)] for name, mean in {**loss.terms, **loss.metrics}.items()}
        terms = {"loss": stated_terms(loss)} | {name: own for name, own in terms.items() if name != "loss"}
        return Measured({name: as_floats(own) for name, own in terms.items()}, None)

    def _split_metrics(self, result: Any, tracer: TermTracer) -> Measured:
        terms, outputs, guarded = {}, result, []
        if isinstance(result, Mapping):
            for name, value in result.items():
                if isinstance(value, Mean):
                    terms[name] = as_floats([Term("stated", *value)])
                elif isinstance(value, int | float | np.number) or is_scalar(value):
                    value = value.item() if isinstance(value, np.number) else value
                    terms[name] = as_floats(tracer.terms_of(value))
                    if math.isfinite(value):
                        guarded.append(name)
            outputs = {name: value for name, value in result.items() if name not in terms}
        if self._score_fn:
            return Measured(terms, on_host(outputs), guarded)
        require(
            terms and not outputs,
            "metric_fn must return a dictionary whose values are each a scalar or a Mean(total, count). To "
            "return each example's outputs instead, also give score_fn, which scores all of them at once.",
        )
        return Measured(terms, None, guarded)

    def _score(self, records: list[Record]) -> Scores:
        chunks, scores = _list_chunks(records), {}
        if self._score_fn:
            scores = score_outputs(self._score_fn, join_outputs([measured.outputs for _, measured in chunks]))
        for name in dict.fromkeys(name for _, measured in chunks for name in measured.terms):
            parts = self._parts_of(name, chunks)
            terms = parts[0][0]
            signature = signature_of(terms)
            readings = self._shown.get(name, {}).get(signature) or self._assumed.get((name, signature))
            is_guarded = name == "loss" or name in chunks[0][1].guarded
            has_counted = is_guarded or any(term.count for terms, _ in parts for term in terms)
            scores.setdefault(
                name, combine(parts, readings or likeliest_readings(terms)) if has_counted else math.nan
            )
        return scores

    def _parts_of(self, name: str, chunks: list[tuple[range, Measured]]) -> list[Part]:
        """Returns each chunk's terms of a score, or if those aren't alike, each chunk's as one."""
        parts = [(measured.terms[name], len(chunk)) for chunk, measured in chunks if name in measured.terms]
        if "other" in self._shown.get(name, {}) or len({signature_of(terms) for terms, _ in parts}) > 1:
            return [(collapsed(terms), size) for terms, size in parts]
        return parts

    def _check(self, state: TrainState, records: list[Record]) -> None:
        """Refuses a scalar whose chunks don't combine to the whole, such as F1.

        It joins halves of the two chunks that differ most. Without records it takes examples from all over.
        """
        if not self._is_cut:
            return
        if not records:
            stride = math.ceil(len(self._reader) / max(2, self._setup.stage.eval_batch_size))
            indices = range(0, len(self._reader), stride)
            self._probe(state, indices[: len(indices) // 2], indices[len(indices) // 2 :], None)
            return
        chunks = _list_chunks(records)
        for name in dict.fromkeys(name for _, measured in chunks for name in measured.terms):
            signature = signature_of(self._parts_of(name, chunks)[0][0])
            if "stated" in signature or signature in self._shown.get(name, {}):
                continue
            ranked = sorted(
                (value_of(x.terms[name]), chunk.start, chunk) for chunk, x in chunks if name in x.terms
            )
            low, high = ranked[0][2], ranked[-1][2]
            half = max(1, min(len(low), len(high)) // 2)
            probes = [
                self._probe(state, low[x][:half], high[x][:half], (name, signature))
                for x in (slice(None, None, 2), slice(None, None, -2))
            ]
            for verdict, is_telling in filter(None, probes):
                self._assumed[name, signature] = verdict.readings
                if is_telling:
                    self._shown.setdefault(name, {})[signature if verdict.has_fixed_terms else "other"] = (
                        verdict.readings
                    )

    def _probe(
        self, state: TrainState, first: Sequence[int], second: Sequence[int], wanted: tuple[str, str] | None
    ) -> tuple[Verdict, bool] | None:
        """Compares some examples together with the same in two parts, and raises if a score differs.

        Returns the verdict on the `wanted` score and signature, and whether its parts differ enough to tell.
        Without one it checks every score. It returns None if the user's function can't run on these parts.
        """
        outcomes: dict[str, tuple[Verdict, bool]] = {}
        for precision in self._steps:
            with suppress(Exception):
                outcomes = self._compare(state, first, second, precision, wanted)
                break
        for name, (verdict, _) in outcomes.items():
            if not verdict.combines:
                raise UserError(self._describe_mismatch(name, verdict))
        return outcomes.get(wanted[0]) if wanted else None

    def _compare(
        self,
        state: TrainState,
        first: Sequence[int],
        second: Sequence[int],
        precision: str,
        wanted: tuple[str, str] | None,
    ) -> dict[str, tuple[Verdict, bool]]:
        def read(indices: Sequence[int]) -> Tree:
            with seeded_with_python_and_numpy(fold_in(key(0), "evaluation", indices[0])):
                return to_device(self._read(indices), state.device())

        def measure(shard: Tree, seed: int = 0) -> dict[str, list[Term]]:
            with HeldStill():
                terms = self._step(state.replace(rng=fold_in(state.rng, seed)), shard, precision).terms
            if wanted:
                return {wanted[0]: collapsed(terms[wanted[0]]) if wanted[1] == "other" else terms[wanted[0]]}
            return {name: own for name, own in terms.items() if own[0].origin != "stated"}

        whole = read([*first, *second])
        on_whole, outcomes = measure(whole), {}
        if not on_whole:
            return {}
        tolerance = max(_TOLERANCE, rounding_tolerance(state, precision))
        # Halves share a collator's padding and random masks, which parts that are read apart don't.
        pieces = halve(whole) or [(read(indices), len(indices)) for indices in (first, second)]
        on_parts = [(measure(piece), size) for piece, size in pieces]
        for name, terms in on_whole.items():
            parts = [(measured[name], size) for measured, size in on_parts]
            verdict = judge(terms, parts, tolerance, lambda seed, name=name: measure(whole, seed)[name])  # type: ignore[misc]
            one, other = (value_of(terms) for terms, _ in parts)
            outcomes[name] = verdict, abs(one - other) > _TELLING * tolerance * max(abs(one), abs(other))
        return outcomes

    def _describe_mismatch(self, name: str, verdict: Verdict) -> str:
        problem = (
            f"The validation score {name!r} depends on how the examples are cut into chunks of "
            f"{self._setup.stage.eval_batch_size}: it is {verdict.whole:.6g} on some of them together, and "
            f"{verdict.combined:.6g} from their parts."
        )
        if self._has_metrics:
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


def _as_records(indices: range, measured: Measured) -> list[Record]:
    """The first record of a chunk carries what all of it has given."""
    return [{"example": indices[0], "_chunk": (indices, measured)}, *({"example": x} for x in indices[1:])]


def _list_chunks(records: list[Record]) -> list[tuple[range, Measured]]:
    return [record["_chunk"] for record in records if "_chunk" in record]
