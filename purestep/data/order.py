"""Which example stands at each position of a step's batch. Nothing here reads earlier steps."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from purestep.core.keys import derive_seed


class Visit(NamedTuple):
    """An example's index, and the generator for everything that is random about this use of it."""

    example: int
    rng: np.random.Generator


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


def visits(seed: int, size: int, positions: range) -> list[Visit]:
    """Positions count along an endless row of shuffled epochs, so a batch may span two of them."""
    return [
        Visit(
            int(_permutation(seed, position // size, size)[position % size]),
            np.random.default_rng(derive_seed(seed, "visit", position)),
        )
        for position in positions
    ]
