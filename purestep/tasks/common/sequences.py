"""Pads sequences of tokens into a tensor, and picks positions out of a model's outputs.

Shapes: B examples, T tokens, M chosen positions, H width.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def pad_rows(rows: Sequence[Sequence[int]], fill: int, length: int = 1) -> Tensor:
    """Returns sequences of different lengths as one tensor, int64 [B, T].

    Args:
        rows: B sequences of integers.
        fill: the value that follows each sequence's end.
        length: the least T. A longer sequence makes T longer, and is never cut.

    Example:
        >>> from purestep.tasks.common.sequences import pad_rows
        >>> pad_rows([[5, 6], [7]], fill=0, length=3).tolist()
        [[5, 6, 0], [7, 0, 0]]
    """
    table = np.full((len(rows), max(length, *map(len, rows))), fill)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


def gather_positions(outputs: Tensor, positions: Tensor) -> Tensor:
    """Returns the vectors [B, M, H] that `outputs` [B, T, H] has at `positions`, int64 [B, M]."""
    return outputs.gather(1, positions[..., None].expand(-1, -1, outputs.shape[2]))
