"""The Fréchet distance, against its formula."""

import numpy as np
import pytest
import scipy

from purestep.scoring.frechet import frechet_distance


def test_the_frechet_distance_follows_the_formula():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(50, 6)), rng.normal(1, 2, size=(70, 6))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert frechet_distance(first, second) == pytest.approx(expected)
