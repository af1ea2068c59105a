"""Reads a shard's examples from the user's dataset, each with random numbers of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import TensorDataset, default_collate

from purestep.core.keys import host_generator_states, reseed
from purestep.core.trees import Tree


def is_plain_storage(dataset: Any) -> bool:
    """Returns whether `dataset` only hands out what it holds, so that reading runs no code of the user's."""
    return type(dataset) in (list, tuple, TensorDataset)


class DatasetReader:
    """A reader that seeds the global generators for each example, so augmentation is the same in any shard.

    Seeding takes longer than a small model's step. So it starts only once the dataset is seen to draw random
    numbers, which gives the same batches.

    Args:
        dataset: anything with a length and an item for each index.
        collate_fn: joins a shard's items.

    Attributes:
        may_draw: whether the dataset or the collator might draw random numbers.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Tree]) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._has_drawn = False
        self.may_draw = not (is_plain_storage(dataset) and collate_fn is default_collate)

    def __len__(self) -> int:
        return len(self._dataset)

    def read_shard(self, indices: Sequence[int], get_seed: Callable[[int], int]) -> dict[str, Any]:
        """Reads and collates some examples. The caller must put the global generators back.

        Args:
            indices: the examples' indices in the dataset.
            get_seed: gives an example's seed from its position among `indices`. The collator goes on from
                the last example's generators.

        Returns:
            The collated items as "batch", and the indices as "example", an int64 tensor of shape (B,).
        """
        items = self._read_items(indices, get_seed)
        return {"batch": self._collate_fn(items), "example": torch.tensor(indices)}

    def _read_items(self, indices: Sequence[int], get_seed: Callable[[int], int]) -> list[Any]:
        if is_plain_storage(self._dataset):
            if self.may_draw:
                reseed(get_seed(len(indices) - 1))
            return [self._dataset[index] for index in indices]
        if not self._has_drawn:
            reseed(get_seed(len(indices) - 1))
            states_before = host_generator_states()
            items = [self._dataset[index] for index in indices]
            self._has_drawn = host_generator_states() != states_before
            if not self._has_drawn:
                return items
        items = []
        for position, index in enumerate(indices):
            reseed(get_seed(position))
            items.append(self._dataset[index])
        return items
