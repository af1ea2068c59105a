"""The Fréchet distance between two sets of vectors, each taken as a Gaussian."""

import math

import numpy as np


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """|μ₁ - μ₂|² + tr(Σ₁ + Σ₂ - 2 (Σ₁ Σ₂)^½), for [N, D] and [M, D]. As FID, it is the squared distance."""
    if min(len(first), len(second)) < 2 or not (np.isfinite(first).all() and np.isfinite(second).all()):
        return math.nan
    gap = first.mean(0, dtype=np.float64) - second.mean(0, dtype=np.float64)
    # With Σ = RᵀR, that root's trace is the sum of the singular values of R₁R₂ᵀ, also for a singular Σ.
    a, b = _root(first), _root(second)
    return float(gap @ gap + (a * a).sum() + (b * b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc"))


def _root(vectors: np.ndarray) -> np.ndarray:
    centred = vectors - vectors.mean(0, dtype=np.float64)
    return np.asarray(np.linalg.qr(centred / math.sqrt(len(vectors) - 1), mode="r"))
