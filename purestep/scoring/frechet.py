"""The Fréchet distance between two sets of vectors, each taken as a Gaussian."""

import math

import numpy as np


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns |μ₁ - μ₂|² + tr(Σ₁ + Σ₂ - 2 (Σ₁ Σ₂)^½). As FID, it is the squared distance.

    Args:
        first: float [vectors, width].
        second: float [other vectors, width].

    Returns:
        NaN if a set has fewer than two vectors, or a value that isn't finite.
    """
    if min(len(first), len(second)) < 2 or not (np.isfinite(first).all() and np.isfinite(second).all()):
        return math.nan
    gap = first.mean(0, dtype=np.float64) - second.mean(0, dtype=np.float64)
    # With Σ = RᵀR, that root's trace is the sum of the singular values of R₁R₂ᵀ, also for a singular Σ.
    r1, r2 = _factor_covariance(first), _factor_covariance(second)
    return float(gap @ gap + (r1 * r1).sum() + (r2 * r2).sum() - 2 * np.linalg.norm(r1 @ r2.T, "nuc"))


def _factor_covariance(vectors: np.ndarray) -> np.ndarray:
    """Returns a matrix R for which RᵀR is the vectors' covariance."""
    centred = vectors - vectors.mean(0, dtype=np.float64)
    return np.asarray(np.linalg.qr(centred / math.sqrt(len(vectors) - 1), mode="r"))
