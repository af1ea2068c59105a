"""Checks that the values of a batch's parts combine to the value of the whole, and finds out how.

A term is combined by one of three readings: as a mean with its "own" count, such as of tokens, as a mean
over the "examples", or as a "sum".
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purestep.core.checks.scalar_losses import Term, signature_of
from purestep.core.losses import Loss
from purestep.core.state import TrainState

_CANDIDATES = {
    "stated": ("own",),
    "mean": ("own", "examples", "sum"),
    "sum": ("sum", "examples"),
    "curved": ("examples",),
    "other": ("examples", "sum"),
}
_NOISY_SAMPLES, _RANGES = 6, 4  # A difference within so many ranges of so many samples counts as noise.

Part = tuple[list[Term], int]  # a part's terms as floats, and its number of examples


class Verdict(NamedTuple):
    combines: bool
    readings: list[str]
    whole: float
    combined: float
    has_fixed_terms: bool = True  # If not, the parts have other terms than the whole, and each counts as one.


def likeliest_readings(terms: Sequence[Term]) -> list[str]:
    """Returns the readings that the terms' last reductions suggest."""
    return [_CANDIDATES[term.origin][0] for term in terms]


def stated_terms(loss: Loss) -> list[Term]:
    """Returns the terms of a loss that gives its counts itself."""
    return [Term("stated", x.total, x.count, loss.weights.get(name, 1.0)) for name, x in loss.terms.items()]


def as_floats(terms: Sequence[Term]) -> list[Term]:
    """Returns the terms with Python numbers in place of tensors."""
    return [Term(term.origin, *(_as_float(x) for x in term[1:])) for term in terms]


def _as_float(number: Any) -> float:
    return float(number.detach() if isinstance(number, Tensor) else number)


def value_of(terms: Sequence[Term]) -> float:
    """Returns what terms of floats add up to. One that has counted nothing adds 0."""
    return sum(float(term.weight * term.total / term.count) for term in terms if term.count)


def collapsed(terms: Sequence[Term]) -> list[Term]:
    """Returns the one term of unknown origin that has the same value."""
    return [Term("other", value_of(terms))]


def combine(parts: Sequence[Part], readings: Sequence[str]) -> float:
    """Returns the whole batch's value, from parts whose terms have these readings."""
    value = 0.0
    for index, reading in enumerate(readings):
        value += _combine_term([(terms[index], examples) for terms, examples in parts], reading)
    return value


def _combine_term(parts: Sequence[tuple[Term, int]], reading: str) -> float:
    if reading == "own":
        count = sum(float(term.count) for term, _ in parts)
        return math.fsum(float(term.weight * term.total) for term, _ in parts) / count if count else 0.0
    if reading == "sum":
        return sum(value_of([term]) for term, _ in parts)
    return sum(value_of([term]) * size for term, size in parts) / sum(size for _, size in parts)


def judge(
    whole: list[Term],
    parts: Sequence[Part],
    tolerance: float,
    measure_again: Callable[[int], list[Term]],
    weights_vary: bool = False,
    chosen: Mapping[str, list[str]] = {},
) -> Verdict:
    """Finds the readings under which the parts give the whole, up to a relative `tolerance`.

    Args:
        measure_again: gives the whole's terms with the random numbers of a seed. It is called only if they
            don't.
        weights_vary: whether a term that has a small weight now may have a large one later.
        chosen: readings by signature, which are the only ones to try.
    """
    has_fixed_terms = all(signature_of(terms) == signature_of(whole) for terms, _ in parts)
    if not has_fixed_terms:
        whole, parts = collapsed(whole), [(collapsed(terms), size) for terms, size in parts]
    judge_within = partial(
        _judge_within, whole, parts, tolerance, weights_vary, chosen.get(signature_of(whole))
    )
    verdict = judge_within([0.0] * len(whole))
    if not verdict.combines:
        samples = [measure_again(seed) for seed in range(1, _NOISY_SAMPLES)]
        samples = [whole, *(terms if has_fixed_terms else collapsed(terms) for terms in samples)]
        values = [
            [value_of([_switched_on(x)]) for x in terms] for terms in samples if len(terms) == len(whole)
        ]
        verdict = judge_within(
            [_RANGES * (max(column) - min(column)) for column in zip(*values, strict=True)]
        )
    return verdict._replace(has_fixed_terms=has_fixed_terms)


def _switched_on(term: Term) -> Term:
    """A term of weight 0 may be warming up, so it is judged as if it had a weight of 1."""
    return term if term.weight else term._replace(weight=1.0)


def _judge_within(
    whole: list[Term],
    parts: Sequence[Part],
    tolerance: float,
    weights_vary: bool,
    chosen: list[str] | None,
    noise: list[float],
) -> Verdict:
    whole = list(map(_switched_on, whole))
    parts = [(list(map(_switched_on, terms)), size) for terms, size in parts]
    readings, unevenness, each_combines = [], 0.0, True
    for index, term in enumerate(whole):
        pieces, value = [(terms[index], size) for terms, size in parts], value_of([term])
        # Parts that are nearly alike would hide that a root doesn't combine. Only equal ones do.
        uneven = (
            max(abs(value_of([piece]) - value) for piece, _ in pieces) if term.origin == "curved" else 0.0
        )
        candidates = [chosen[index]] if chosen else _list_candidates(term, pieces)
        errors = {reading: abs(_combine_term(pieces, reading) - value) + uneven for reading in candidates}
        # A mean of signed values may cancel, so the parts' values are a measure of its rounding too.
        margin = tolerance * max(abs(value), *(abs(value_of([piece])) for piece, _ in pieces)) + noise[index]
        fitting = [reading for reading, error in errors.items() if not error > margin]
        readings.append(fitting[0] if fitting else min(errors, key=errors.__getitem__))
        unevenness, each_combines = unevenness + uneven, each_combines and bool(fitting)
    value, combined = value_of(whole), combine(parts, readings)
    scale = max(sum(abs(value_of([term])) for term in terms) for terms in (whole, *(x for x, _ in parts)))
    is_close = abs(combined - value) + unevenness <= tolerance * scale + sum(noise)
    combines = is_close and (each_combines or not weights_vary)
    # A value that isn't finite is reported by whoever meets it in earnest.
    return Verdict(combines or not math.isfinite(value), readings, value, combined)


def _list_candidates(term: Term, pieces: Sequence[tuple[Term, int]]) -> list[str]:
    """Returns the readings to try for a term, the likeliest first."""
    candidates = list(_CANDIDATES[term.origin])
    if term.origin == "mean" and term.count and all(piece.count == term.count for piece, _ in pieces):
        candidates.sort(key=lambda reading: reading == "own")  # It divides by a constant, and not by a count.
    if term.origin != "sum" and not all(value_of([piece]) for piece, _ in pieces):
        # Beside a part of 0, a maximum would pass for a sum, and so would F1.
        candidates = [reading for reading in candidates if reading != "sum"]
    return candidates


def rounding_tolerance(state: TrainState, precision: str) -> float:
    """Returns by what fraction a loss may differ between two batch sizes for rounding alone."""
    if precision != "fp32" or any(
        x.dtype in (torch.bfloat16, torch.float16) for x in state.weights().values()
    ):
        return 2e-2
    # A GPU's convolutions round their inputs to 10 bits.
    return 1e-4 if state.device().type == "cpu" else 2e-3


class HeldStill(TorchFunctionMode):
    """Takes out what makes an example's result depend on its batch by design: randomness, and BatchNorm."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func is F.batch_norm:
            inputs, mean, variance = args[:3]
            if mean is None:
                mean, variance = inputs.new_zeros(inputs.shape[1]), inputs.new_ones(inputs.shape[1])
            return func(inputs, mean, variance, *args[3:], **(kwargs | {"training": False}))
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if func is F.multi_head_attention_forward:
            kwargs["training"] = False
        elif func is F.scaled_dot_product_attention:
            args, kwargs = (*args[:4], *[0.0][: len(args[4:])], *args[5:]), _without(kwargs, "dropout_p")
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            args = [0.0 if isinstance(x, float) else x for x in args]  # The only float is the dropout's rate.
        result = func(*args, **kwargs)
        if name in ("rand", "rand_like", "randn", "randn_like", "uniform_", "normal_"):
            result.detach().fill_(0.5)
        elif name in ("bernoulli", "bernoulli_", "exponential_"):
            result.detach().fill_(1)
        elif name == "random_":
            result.fill_(args[1] if len(args) > 2 and args[1] > 0 else 0)
        elif name in ("randint", "randint_like"):
            bounds = [x for x in (*args, kwargs.get("high")) if isinstance(x, int)]
            result.fill_(bounds[-1] - 1)
        elif name == "randperm":
            result.copy_(result.sort().values)
        return result


def _without(arguments: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key != name}
