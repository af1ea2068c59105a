"""Intervals and tests from resampling the examples. The seed is fixed, so that they repeat."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000


def resampled_means(statistics: np.ndarray) -> np.ndarray:
    """From [examples, ...] to [RESAMPLES, ...]."""
    rng, size = np.random.default_rng(0), len(statistics)
    return (
        np.stack(
            [
                np.bincount(rng.integers(size, size=size), minlength=size) @ statistics
                for _ in range(RESAMPLES)
            ]
        )
        / size
    )


def intervals(
    statistics: np.ndarray, scores_of: Callable[[np.ndarray], Mapping[str, float]]
) -> dict[str, list[float]]:
    """The central 95% of each score that follows from the mean of `statistics` [examples, K]."""
    drawn = [scores_of(means) for means in resampled_means(statistics)]
    return {name: np.percentile([each[name] for each in drawn], [2.5, 97.5]).tolist() for name in drawn[0]}


class PairedTest(NamedTuple):
    difference: float  # the second's mean less the first's
    low: float  # of the 95% interval
    high: float
    p: float  # two-sided
    examples: int


def paired_test(first: np.ndarray, second: np.ndarray) -> PairedTest:
    """On the same examples. p is how often resampling alone moves the difference as far as it is from 0."""
    gains = second - first
    observed, drawn = float(gains.mean()), resampled_means(gains)
    low, high = np.percentile(drawn, [2.5, 97.5]).tolist()
    as_far = int((abs(drawn - observed) >= abs(observed)).sum())
    return PairedTest(observed, low, high, (1 + as_far) / (1 + RESAMPLES), len(gains))
