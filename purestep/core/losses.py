"""What a loss function returns: sums and counts, so that no mean of means is ever taken."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.trees import host_can_read


class Mean(NamedTuple):
    """A sum over examples or tokens, and how many there were. Both are scalars."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]  # hides tuple.count

    def value(self) -> Tensor:
        """total / count, or 0 if nothing was counted."""
        return self.total * reciprocal(torch.as_tensor(self.count, dtype=self.total.dtype))


class Loss(NamedTuple):
    """Named terms whose weighted means add up to the loss, and further means to log.

    A term without an entry in `weights` has weight 1.
    """

    terms: Mapping[str, Mean]
    metrics: Mapping[str, Mean] = {}
    weights: Mapping[str, float] = {}


class WholeBatch(NamedTuple):
    """A loss that compares the examples of the whole batch, as CLIP's does.

    `outputs` are tensors with a row for each example of the shard, alone or in a tuple or a dictionary.
    `loss` gets them with the rows of all shards and processes, and returns a scalar, a `Mean` or a `Loss`. It
    may also read parameters, such as a temperature.
    """

    outputs: Any
    loss: Callable[[Any], Any]


def reciprocal(count: Tensor) -> Tensor:
    """1 / count, or 0, so that an empty term adds nothing."""
    if host_can_read(count) and count.item() > 0:  # It is several times faster.
        return count.reciprocal()
    return torch.where(count > 0, 1 / count, 0)
