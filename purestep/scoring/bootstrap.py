"""Intervals and tests from resampling the examples. The seed is fixed, so that they repeat."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000
_CENTRAL_95 = [2.5, 97.5]  # percentiles


def _resample_means(statistics: np.ndarray) -> np.ndarray:
    """Returns [RESAMPLES, ...]: each a mean of rows drawn with replacement from [examples, ...]."""
    rng = np.random.default_rng(0)
    examples = len(statistics)
    sums = []
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(rng.integers(examples, size=examples), minlength=examples)
        sums.append(times_drawn @ statistics)
    return np.stack(sums) / examples


def bootstrap_intervals(
    statistics: np.ndarray, scores_of: Callable[[np.ndarray], Mapping[str, float]]
) -> dict[str, list[float]]:
    """Returns each score's central 95% interval, as [low, high].

    Args:
        statistics: float [examples, columns].
        scores_of: gives the scores, by name, for the mean of each column.
    """
    resampled = [scores_of(means) for means in _resample_means(statistics)]
    return {
        name: np.percentile([scores[name] for scores in resampled], _CENTRAL_95).tolist()
        for name in resampled[0]
    }


class PairedTest(NamedTuple):
    """The comparison of two models on the same examples.

    Attributes:
        difference: the second's mean score less the first's.
        low: the lower end of that difference's 95% interval.
        high: the upper end.
        p: how often resampling alone moves the difference as far as it is from 0, in either direction.
        examples: the number of examples.
    """

    difference: float
    low: float
    high: float
    p: float
    examples: int


def run_paired_test(first: np.ndarray, second: np.ndarray) -> PairedTest:
    """Compares the `first` and the `second` model's scores for the same examples, both float [examples].

    Example:
        >>> import numpy as np
        >>> run_paired_test(np.array([0.0, 1.0, 0.0, 1.0]), np.array([1.0, 1.0, 0.0, 1.0])).difference
        0.25
    """
    gains = second - first
    observed = float(gains.mean())
    resampled = _resample_means(gains)
    low, high = np.percentile(resampled, _CENTRAL_95).tolist()
    as_far = int((abs(resampled - observed) >= abs(observed)).sum())
    return PairedTest(observed, low, high, (1 + as_far) / (1 + RESAMPLES), len(gains))
