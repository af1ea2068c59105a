"""AUROC and average precision: their definitions, and the inputs that scikit-learn would refuse."""

import math

import numpy as np
import pytest

from purestep.scoring.ranking import auroc, average_precision, mean_average_precision

pytestmark = pytest.mark.filterwarnings("error")


def assert_definitions_hold(values, positive):
    positives, negatives = values[positive, None], values[~positive]
    assert auroc(values, positive) == ((positives > negatives) + (positives == negatives) / 2).mean()
    precisions = [positive[values >= value].mean() for value in values[positive]]
    assert average_precision(values, positive) == pytest.approx(np.mean(precisions), abs=1e-12)


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_the_scores_follow_their_definitions_with_ties(levels):
    rng = np.random.default_rng(levels)
    assert_definitions_hold(rng.integers(levels, size=200) / levels, rng.random(200) < 0.3)


def test_infinite_values_are_ranked():
    values = np.array([-np.inf, -np.inf, 0.0, 1.0, np.inf, np.inf])
    assert_definitions_hold(values, np.array([True, False, False, True, True, False]))


def test_a_score_that_is_not_defined_is_nan():
    values, everything = np.array([0.1, 0.2]), np.array([True, True])
    assert math.isnan(auroc(values, everything))
    assert math.isnan(auroc(values, ~everything))
    assert math.isnan(auroc(np.array([0.1, np.nan]), np.array([True, False])))
    assert math.isnan(average_precision(values, ~everything))
    assert average_precision(values, everything) == average_precision(values[:1], everything[:1]) == 1


def test_the_mean_skips_ignored_labels_and_classes_without_a_positive():
    values = np.array([[0.9, 0.9, 0.5], [0.8, 0.1, 0.5], [0.1, 0.5, 0.5]])
    labels = np.array([[-1, 0, 0], [1, 0, -1], [0, 1, 0]])
    assert mean_average_precision(values, labels) == (1 + 1 / 2) / 2
    assert math.isnan(mean_average_precision(values, np.zeros_like(labels)))
