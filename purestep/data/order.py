"""Which example stands at each position of a step's batch. Nothing here reads earlier steps."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from purestep.core.keys import derive_seed
from purestep.utils.errors import require

_BATCHES_SORTED_TOGETHER = 50


class Visit(NamedTuple):
    """An example's index, and the generator for everything that is random about this use of it."""

    example: int
    rng: np.random.Generator


@dataclass(frozen=True, eq=False)
class Order:
    """How each epoch goes through the examples. By default it is a new permutation of all of them.

    Without `shuffle`, they come in their own order. With `weights`, one for each example, they are drawn with
    replacement, in proportion to those. With `lengths`, a batch holds examples of similar length. With
    `drop_last`, an epoch leaves out what doesn't fill a batch. Otherwise the next epoch fills that one.
    """

    shuffle: bool = True
    weights: Any = None
    lengths: Any = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        for name in ("weights", "lengths"):
            if (given := getattr(self, name)) is not None:
                values = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
                is_valid = (
                    values.ndim == 1 and np.isfinite(values).all() and (values >= 0).all() and values.any()
                )
                require(
                    is_valid, f"The {name} must be one finite number from 0 up for each example, not all 0."
                )
                require(self.shuffle, f"An order by {name} is random, so it can't go with shuffle=False.")
                object.__setattr__(self, name, values)

    def epoch_size(self, size: int, batch_size: int) -> int:
        """Returns how many of `size` examples an epoch reads."""
        for name, values in (("weights", self.weights), ("lengths", self.lengths)):
            if values is not None:
                require(len(values) == size, f"There are {len(values)} {name} for {size} examples.")
        if not self.drop_last:
            return size
        require(size >= batch_size, f"With drop_last, {size} examples don't fill a batch of {batch_size}.")
        return size - size % batch_size


SHUFFLED = Order()


@lru_cache(maxsize=4)
def _arrange_epoch(order: Order, seed: int, epoch: int, size: int, batch_size: int, head: int) -> np.ndarray:
    """Returns the epoch's examples, of which the first `head` complete a batch of the epoch before."""
    rng = np.random.default_rng(derive_seed(seed, "order", epoch))
    if order.weights is not None:
        examples = rng.choice(size, size, p=order.weights / order.weights.sum())
    else:
        examples = rng.permutation(size) if order.shuffle else np.arange(size)
    examples = examples[: order.epoch_size(size, batch_size)]
    if order.lengths is not None and (count := (len(examples) - head) // batch_size) > 0:
        # Sorting only a part at a time gives each example other neighbours in each epoch.
        whole_batches, window = (
            examples[head : head + count * batch_size],
            _BATCHES_SORTED_TOGETHER * batch_size,
        )
        for start in range(0, len(whole_batches), window):
            part = whole_batches[start : start + window]
            part[:] = part[np.argsort(order.lengths[part], kind="stable")]
        whole_batches[:] = whole_batches.reshape(count, batch_size)[rng.permutation(count)].reshape(-1)
    return examples


class Draw(NamedTuple):
    """Some positions in an endless row of epochs, so a batch may span two of them."""

    seed: int
    positions: range
    batch_start: int = 0  # the position at which their batch begins
    batch_size: int = 1

    def examples(self, size: int, order: Order = SHUFFLED) -> list[int]:
        """Returns the index of the example at each position."""
        epoch_size, examples = order.epoch_size(size, self.batch_size), list[int]()
        while len(examples) < len(self.positions):
            epoch, first = divmod(self.positions.start + len(examples), epoch_size)
            head = 0 if order.lengths is None else (self.batch_start - epoch * epoch_size) % self.batch_size
            arranged = _arrange_epoch(order, self.seed, epoch, size, self.batch_size, head)
            examples += arranged[first : first + len(self.positions) - len(examples)].tolist()
        return examples

    def rng(self, row: int) -> np.random.Generator:
        """Returns the generator of the `row`-th of the positions."""
        return np.random.default_rng(derive_seed(self.seed, "visit", self.positions[row]))

    def visits(self, size: int, order: Order = SHUFFLED) -> list[Visit]:
        """Returns each position's example with its generator."""
        return [Visit(example, self.rng(row)) for row, example in enumerate(self.examples(size, order))]
