"""AUROC and average precision, from scikit-learn.

Where a score isn't defined, these functions return NaN, without an error or a warning.
"""

import math

import numpy as np


def auroc(values: np.ndarray, positive: np.ndarray) -> float:
    """Returns the chance that a positive example has a higher value than a negative one. A tie counts half.

    Args:
        values: float [examples], such as logits.
        positive: bool [examples].

    Returns:
        NaN if a value is NaN, or if there aren't both positive and negative examples.

    Example:
        >>> import numpy as np
        >>> auroc(np.array([0.1, 0.4, 0.35, 0.8]), np.array([False, False, True, True]))
        0.75
    """
    from sklearn.metrics import roc_auc_score  # It takes a second to import.

    pairs = int(positive.sum()) * int((~positive).sum())
    if not pairs or np.isnan(values).any():
        return math.nan
    # The area is a whole number of half pairs. Without this rounding, two equally good rankings could differ
    # in their last digit, and early stopping would take that for a gain.
    return round(roc_auc_score(positive, _rank(values)) * 2 * pairs) / (2 * pairs)


def average_precision(values: np.ndarray, positive: np.ndarray) -> float:
    """Returns the mean, over the positives, of the precision among all values that are at least as high.

    Args:
        values: float [examples], such as logits.
        positive: bool [examples]. Without any positive, the result is NaN.
    """
    from sklearn.metrics import precision_recall_curve

    if not positive.any():
        return math.nan
    # This is `average_precision_score`, added up as one precision for each positive. Weighting each by its
    # step in recall would move the last digit, which a replay compares.
    precisions, recalls, _ = precision_recall_curve(positive, _rank(values))
    positives_at_threshold = np.rint(-np.diff(recalls) * positive.sum()).astype(int)
    return float(np.repeat(precisions[:-1], positives_at_threshold).mean())


def mean_average_precision(values: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean of `average_precision` over the classes that have a positive, or NaN if none has.

    Args:
        values: float [examples, classes].
        labels: [examples, classes], with 1 for a positive, 0 for a negative, and -1 for what is ignored.
    """
    precisions = []
    for class_values, class_labels in zip(values.T, labels.T, strict=True):
        counts = class_labels >= 0
        if (class_labels > 0).any():
            precisions.append(average_precision(class_values[counts], class_labels[counts] > 0))
    return float(np.mean(precisions)) if precisions else math.nan


def _rank(values: np.ndarray) -> np.ndarray:
    """Returns integers with the order and the ties of the values, since scikit-learn refuses inf and NaN."""
    return np.unique(values, return_inverse=True)[1]
