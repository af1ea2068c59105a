"""Checks that the values of a batch's parts combine to the value of the whole, and finds out how.

The way in which a term is combined is its *reading*. Runs store these three:

- "own": a mean with the count that the term itself has, such as a number of tokens.
- "examples": a mean over the examples.
- "sum": a sum.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.checks.scalar_losses import Term, signature_of
from purestep.core.losses import Loss
from purestep.core.state import TrainState

# The readings that a term of each origin may have, the likeliest first.
_CANDIDATES = {
    "stated": ("own",),
    "mean": ("own", "examples", "sum"),
    "sum": ("sum", "examples"),
    "curved": ("examples",),
    "other": ("examples", "sum"),
}
# A difference counts as noise if it is within so many times the range of so many samples.
_NOISE_RANGES = 4
_NOISE_SAMPLES = 6

Part = tuple[list[Term], int]  # a part's terms as floats, and its number of examples
_TermInParts = Sequence[tuple[Term, int]]  # one term in each part, with the part's number of examples


class Combination(NamedTuple):
    """The best way to combine the parts' values that `find_readings` has found.

    Attributes:
        combines: whether it gives the value of the whole.
        readings: the reading of each term.
        whole: the value of the whole batch.
        combined: the value that the parts give with those readings.
        has_fixed_terms: False if the parts have other terms than the whole. Each then counts as one term.
    """

    combines: bool
    readings: list[str]
    whole: float
    combined: float
    has_fixed_terms: bool = True


def likeliest_readings(terms: Sequence[Term]) -> list[str]:
    """Returns the readings that the terms' last reductions suggest."""
    return [_CANDIDATES[term.origin][0] for term in terms]


def list_stated_terms(loss: Loss) -> list[Term]:
    """Returns the terms of a loss that gives its counts itself."""
    return [
        Term("stated", mean.total, mean.count, loss.weights.get(name, 1.0))
        for name, mean in loss.terms.items()
    ]


def as_floats(terms: Sequence[Term]) -> list[Term]:
    """Returns the terms with Python numbers in place of tensors."""
    return [Term(x.origin, _as_float(x.total), _as_float(x.count), _as_float(x.weight)) for x in terms]


def _as_float(number: Any) -> float:
    return float(number.detach() if isinstance(number, Tensor) else number)


def sum_terms(terms: Sequence[Term]) -> float:
    """Returns what terms of floats add up to. One that has counted nothing adds 0."""
    return sum(float(term.weight * term.total / term.count) for term in terms if term.count)


def collapse_terms(terms: Sequence[Term]) -> list[Term]:
    """Returns a single term of unknown origin that has the same value as the `terms`."""
    return [Term("other", sum_terms(terms))]


def combine_parts(parts: Sequence[Part], readings: Sequence[str]) -> float:
    """Returns the whole batch's value, from `parts` whose terms have these `readings`."""
    value = 0.0
    for index, reading in enumerate(readings):
        value += _combine_term([(terms[index], examples) for terms, examples in parts], reading)
    return value


def _combine_term(parts: _TermInParts, reading: str) -> float:
    if reading == "own":
        count = sum(float(term.count) for term, _ in parts)
        return math.fsum(float(term.weight * term.total) for term, _ in parts) / count if count else 0.0
    if reading == "sum":
        return sum(sum_terms([term]) for term, _ in parts)
    return sum(sum_terms([term]) * size for term, size in parts) / sum(size for _, size in parts)


def find_readings(
    whole: list[Term],
    parts: Sequence[Part],
    tolerance: float,
    measure_again: Callable[[int], list[Term]],
    weights_vary: bool = False,
    chosen: Mapping[str, list[str]] = {},
) -> Combination:
    """Finds the readings under which the parts of a batch give the value of the whole.

    Args:
        whole: the terms on the whole batch, as floats.
        parts: the terms on each part, as floats, with the part's number of examples.
        tolerance: the relative difference that rounding may cause.
        measure_again: returns the whole's terms with the random numbers of a seed. It is called only if the
            parts don't give the whole at first, to see whether noise explains that.
        weights_vary: whether a term that has a small weight now may have a large one later.
        chosen: readings by signature. For those signatures, no others are tried.

    Example:
        >>> from purestep.core.checks.scalar_losses import Term
        >>> parts = [([Term("other", 1.0)], 4), ([Term("other", 3.0)], 4)]
        >>> find_readings([Term("other", 4.0)], parts, 1e-4, lambda seed: []).readings
        ['sum']
    """
    has_fixed_terms = all(signature_of(terms) == signature_of(whole) for terms, _ in parts)
    if not has_fixed_terms:
        whole = collapse_terms(whole)
        parts = [(collapse_terms(terms), size) for terms, size in parts]
    find_within_noise = partial(
        _find_readings_within_noise, whole, parts, tolerance, weights_vary, chosen.get(signature_of(whole))
    )
    combination = find_within_noise([0.0] * len(whole))
    if not combination.combines:
        samples = [whole]
        for seed in range(1, _NOISE_SAMPLES):
            terms = measure_again(seed)
            samples.append(terms if has_fixed_terms else collapse_terms(terms))
        combination = find_within_noise(_estimate_noise(samples))
    return combination._replace(has_fixed_terms=has_fixed_terms)


def _estimate_noise(samples: list[list[Term]]) -> list[float]:
    """Returns how far each term may be off by chance. Samples with other terms than the first don't count."""
    comparable = [terms for terms in samples if len(terms) == len(samples[0])]
    noise = []
    for sampled_term in zip(*comparable, strict=True):
        values = [sum_terms([_switch_on(term)]) for term in sampled_term]
        noise.append(_NOISE_RANGES * (max(values) - min(values)))
    return noise


def _switch_on(term: Term) -> Term:
    """Returns the term with a weight of 1 in place of 0, since it may only be warming up."""
    return term if term.weight else term._replace(weight=1.0)


def _find_readings_within_noise(
    whole: list[Term],
    parts: Sequence[Part],
    tolerance: float,
    weights_vary: bool,
    chosen: list[str] | None,
    noise: list[float],
) -> Combination:
    """Works like `find_readings`, and lets each term be off by its `noise`."""
    whole = list(map(_switch_on, whole))
    parts = [(list(map(_switch_on, terms)), size) for terms, size in parts]
    readings = []
    total_spread = 0.0
    every_term_combines = True
    for index, term in enumerate(whole):
        value = sum_terms([term])
        in_parts = [(terms[index], size) for terms, size in parts]
        part_values = [sum_terms([part_term]) for part_term, _ in in_parts]
        # Parts that are nearly alike would hide that a root doesn't combine. Only equal ones do.
        spread = max(abs(x - value) for x in part_values) if term.origin == "curved" else 0.0
        total_spread += spread
        candidates = [chosen[index]] if chosen else _list_candidates(term, in_parts)
        errors = {reading: abs(_combine_term(in_parts, reading) - value) + spread for reading in candidates}
        # A mean of signed values may cancel, so the parts' values are a measure of its rounding too.
        margin = tolerance * max(abs(value), *map(abs, part_values)) + noise[index]
        fitting = [reading for reading, error in errors.items() if not error > margin]
        if fitting:
            readings.append(fitting[0])
        else:
            readings.append(min(errors, key=errors.__getitem__))
            every_term_combines = False

    value = sum_terms(whole)
    combined = combine_parts(parts, readings)
    scale = max(_sum_magnitudes(whole), *(_sum_magnitudes(terms) for terms, _ in parts))
    is_close = abs(combined - value) + total_spread <= tolerance * scale + sum(noise)
    combines = is_close and (every_term_combines or not weights_vary)
    # A value that isn't finite is for the step or the evaluation itself to report.
    return Combination(combines or not math.isfinite(value), readings, value, combined)


def _sum_magnitudes(terms: Sequence[Term]) -> float:
    return sum(abs(sum_terms([term])) for term in terms)


def _list_candidates(term: Term, in_parts: _TermInParts) -> list[str]:
    """Returns the readings to try for a term, the likeliest first."""
    candidates = list(_CANDIDATES[term.origin])
    if term.origin == "mean" and term.count and all(x.count == term.count for x, _ in in_parts):
        # The term divides by a constant, and not by a count.
        candidates.remove("own")
        candidates.append("own")
    if term.origin != "sum" and not all(sum_terms([x]) for x, _ in in_parts):
        # Beside a part of 0, a maximum would pass for a sum, and so would F1.
        candidates = [reading for reading in candidates if reading != "sum"]
    return candidates


def rounding_tolerance(state: TrainState, precision: str) -> float:
    """Returns the fraction of a loss that rounding may change, with this `state` and `precision`."""
    if precision != "fp32":
        return 2e-2
    if any(weight.dtype in (torch.bfloat16, torch.float16) for weight in state.weights().values()):
        return 2e-2
    # A GPU's convolutions round their inputs to 10 bits.
    return 1e-4 if state.device().type == "cpu" else 2e-3
