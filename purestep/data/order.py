"""Says which example stands at each position of a step's batch. Nothing here reads earlier steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from purestep.core.keys import derive_seed
from purestep.utils.errors import require

_BATCHES_SORTED_TOGETHER = 50


class Visit(NamedTuple):
    """One use of an example.

    Attributes:
        example: the example's index.
        rng: the generator for everything that is random about this use, such as its augmentation.
    """

    example: int
    rng: np.random.Generator


@dataclass(frozen=True, eq=False)
class Order:
    """How each epoch goes through the examples. By default it is a new permutation of all of them.

    Attributes:
        shuffle: if False, the examples come in their own order.
        weights: one number for each example. Examples are then drawn with replacement, in that proportion.
        lengths: one number for each example. A batch then holds examples of similar length.
        drop_last: whether an epoch leaves out what doesn't fill a batch. Otherwise the next epoch fills it.

    Example:
        >>> Order(drop_last=True).epoch_size(size=10, batch_size=4)
        8
    """

    shuffle: bool = True
    weights: Any = None
    lengths: Any = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        for name in ("weights", "lengths"):
            numbers = getattr(self, name)
            if numbers is None:
                continue
            values = np.array(numbers.tolist() if hasattr(numbers, "tolist") else numbers, np.float64)
            is_valid = values.ndim == 1 and np.isfinite(values).all() and (values >= 0).all() and values.any()
            require(is_valid, f"The {name} must be one finite number from 0 up for each example, not all 0.")
            require(self.shuffle, f"An order by {name} is random, so it can't go with shuffle=False.")
            object.__setattr__(self, name, values)

    def epoch_size(self, size: int, batch_size: int) -> int:
        """Returns how many of `size` examples an epoch reads with this `batch_size`."""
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
    batch_count = (len(examples) - head) // batch_size
    if order.lengths is None or batch_count <= 0:
        return examples

    whole_batches = examples[head : head + batch_count * batch_size]  # This view writes into `examples`.
    # Sorting only a part at a time gives each example other neighbours in each epoch.
    window = _BATCHES_SORTED_TOGETHER * batch_size
    for start in range(0, len(whole_batches), window):
        part = whole_batches[start : start + window]
        part[:] = part[np.argsort(order.lengths[part], kind="stable")]
    batches = whole_batches.reshape(batch_count, batch_size)
    whole_batches[:] = batches[rng.permutation(batch_count)].reshape(-1)
    return examples


class Draw(NamedTuple):
    """Some positions in an endless sequence of epochs. A batch may span two epochs.

    Attributes:
        seed: seeds the order of each epoch, and the generator of each position.
        positions: the positions, such as those of one shard of a batch.
        batch_start: the position at which their batch begins.
        batch_size: the size of that whole batch.
        find_left_out: gives the indices of the examples that mustn't be used, for the size of the data set.

    Example:
        >>> Draw(seed=0, positions=range(3, 7)).examples(5, Order(shuffle=False))
        [3, 4, 0, 1]
    """

    seed: int
    positions: range
    batch_start: int = 0
    batch_size: int = 1
    find_left_out: Callable[[int], frozenset[int]] | None = None

    def examples(self, size: int, order: Order = SHUFFLED) -> list[int]:
        """Returns the index of the example at each position, if `size` examples come in this `order`."""
        epoch_size = order.epoch_size(size, self.batch_size)
        left_out = self.find_left_out(size) if self.find_left_out else frozenset()
        examples: list[int] = []
        while len(examples) < len(self.positions):
            epoch, first = divmod(self.positions.start + len(examples), epoch_size)
            head = 0 if order.lengths is None else (self.batch_start - epoch * epoch_size) % self.batch_size
            arranged = _arrange_epoch(order, self.seed, epoch, size, self.batch_size, head)
            for example in arranged[first : first + len(self.positions) - len(examples)].tolist():
                if example in left_out:
                    example = self._choose_stand_in(len(examples), arranged, left_out)
                examples.append(example)
        return examples

    def _choose_stand_in(self, row: int, epoch: np.ndarray, left_out: frozenset[int]) -> int:
        """Returns a random one of the epoch's other examples, so that all other positions keep theirs."""
        others = epoch[~np.isin(epoch, list(left_out))]
        require(len(others), "Stage.leave_out leaves no example to train on.")
        return int(others[derive_seed(self.seed, "stand-in", self.positions[row]) % len(others)])

    def rng(self, row: int) -> np.random.Generator:
        """Returns the generator of the `row`-th of the positions."""
        return np.random.default_rng(derive_seed(self.seed, "visit", self.positions[row]))

    def visits(self, size: int, order: Order = SHUFFLED) -> list[Visit]:
        """Returns each position's example with its generator, if `size` examples come in this `order`."""
        return [Visit(example, self.rng(row)) for row, example in enumerate(self.examples(size, order))]
