"""Hides tokens for masked language modelling."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_RANDOM_FRACTION = 0.1  # of the chosen groups, which get random tokens


class Masked(NamedTuple):
    """A text with some of its tokens hidden.

    Attributes:
        tokens: the text as the model gets it.
        positions: those of the chosen tokens, all of which are scored.
        targets: the tokens that stood at those positions.
    """

    tokens: list[int]
    positions: list[int]
    targets: list[int]


def mask_tokens(
    tokens: Sequence[int],
    chosen: Sequence[Sequence[int]],
    mask: int,
    ordinary: Sequence[int],
    rng: np.random.Generator,
    mask_fraction: float = 0.8,
) -> Masked:
    """Hides tokens as BERT does: each chosen group becomes masks, or random tokens (10%), or stays as it is.

    Args:
        tokens: the text.
        chosen: the positions to predict, in groups that are treated alike, such as the pieces of a word.
        mask: the mask token.
        ordinary: the tokens from which random ones are drawn.
        rng: the generator for this visit of the example.
        mask_fraction: the probability that a group becomes masks.

    Example:
        >>> import numpy as np
        >>> mask_tokens([7, 8, 9], [[1, 2]], 3, range(5, 10), np.random.default_rng(0), mask_fraction=1.0)
        Masked(tokens=[7, 3, 3], positions=[1, 2], targets=[8, 9])
    """
    changed = list(tokens)
    for group in chosen:
        draw = rng.random()
        for position in group:
            if draw < mask_fraction:
                changed[position] = mask
            elif draw < mask_fraction + _RANDOM_FRACTION:
                changed[position] = ordinary[int(rng.integers(len(ordinary)))]
    positions = [position for group in chosen for position in group]
    return Masked(changed, positions, [tokens[position] for position in positions])


def choose_words(
    words: Sequence[Sequence[int]], first: int, end: int, rng: np.random.Generator, fraction: float = 0.15
) -> list[range]:
    """Chooses whole words to hide, and returns the positions of each one's pieces.

    Args:
        words: the pieces of each word.
        first: the position of the first word's first piece.
        end: the position at which the text is cut off.
        rng: the generator for this visit of the example.
        fraction: the probability that a word is chosen.
    """
    starts = np.cumsum([first, *map(len, words)]).tolist()
    chosen = []
    for start, stop in pairwise(starts):
        is_chosen = rng.random() < fraction  # It is drawn for every word, also for one that is cut off.
        positions = range(start, min(stop, end))
        if is_chosen and positions:
            chosen.append(positions)
    return chosen
