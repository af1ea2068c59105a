"""Scores of a ranking, exact also where values tie."""

import math

import numpy as np


def auroc(values: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive has a higher value than a negative, with a tie counting half.

    It is NaN unless there are both.
    """
    negatives = np.sort(values[~positive])
    if not len(negatives) or not positive.any() or np.isnan(values).any():
        return math.nan
    below, up_to = (np.searchsorted(negatives, values[positive], side).sum() for side in ("left", "right"))
    return float((below + up_to) / (2 * len(negatives) * positive.sum()))


def average_precision(values: np.ndarray, positive: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all values that are at least as high."""
    own, everything = np.sort(values[positive]), np.sort(values)
    hits, retrieved = (len(among) - np.searchsorted(among, own) for among in (own, everything))
    return float((hits / retrieved).mean())


def mean_average_precision(values: np.ndarray, labels: np.ndarray) -> float:
    """Over the classes that have a positive. Both are [examples, classes]; a label of -1 is ignored."""
    columns = zip(values.T, labels.T, strict=True)
    each = [average_precision(x[y >= 0], y[y >= 0] > 0) for x, y in columns if (y > 0).any()]
    return float(np.mean(each)) if each else math.nan
