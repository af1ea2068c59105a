"""Groups captions by meaning, so that a pair's negative can be a similar one."""

import warnings
from collections.abc import Sequence

import numpy as np

_WORD_DIRECTIONS = 128


def word_vectors(texts: Sequence[str]) -> np.ndarray:
    """Returns a vector for each of the `texts` without a model: TF-IDF, reduced to its main directions."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from threadpoolctl import threadpool_limits

    weights = TfidfVectorizer(token_pattern=r"\S+|^$", lowercase=False).fit_transform(texts)
    if weights.shape[1] <= _WORD_DIRECTIONS:
        return weights.toarray()
    with threadpool_limits(1):
        return TruncatedSVD(_WORD_DIRECTIONS, random_state=0).fit_transform(weights)


def cluster_vectors(vectors: np.ndarray, counts: Sequence[int], seed: int) -> np.ndarray:
    """Runs k-means on the directions of vectors, once for each number of clusters.

    Args:
        vectors: float [N, H], one for each caption.
        counts: the numbers of clusters.
        seed: decides the first centres.

    Returns:
        Each vector's cluster in each run, int32 [len(counts), N].
    """
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    # Several threads would add in any order. Fewer distinct captions than clusters leave some empty.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        labels = []
        for count in counts:
            k_means = KMeans(min(count, len(vectors)), max_iter=200, n_init=1, random_state=seed % 2**32)
            labels.append(k_means.fit_predict(directions))
    return np.stack(labels).astype(np.int32)
