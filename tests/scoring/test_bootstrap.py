"""Intervals and paired tests, against SciPy's."""

import numpy as np
import pytest
import scipy

from purestep.scoring.bootstrap import bootstrap_intervals, run_paired_test


def test_the_bootstrap_agrees_with_the_t_distribution():
    rng = np.random.default_rng(0)
    first = rng.normal(size=400)
    second = first + rng.normal(0.03, 0.3, size=400)
    ours, theirs = run_paired_test(first, second), scipy.stats.ttest_rel(second, first)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval()), abs=0.004)
    assert ours.p == pytest.approx(theirs.pvalue, abs=0.04)
    assert run_paired_test(first, first).p == 1
    expected = scipy.stats.ttest_1samp(first, 0).confidence_interval()
    assert bootstrap_intervals(first[:, None], lambda means: {"x": means[0]})["x"] == pytest.approx(
        tuple(expected), abs=0.015
    )
