"""Reads a shard's examples from the user's dataset, each with random numbers of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import TensorDataset, default_collate

from purestep.core.keys import host_generator_states, reseed
from purestep.core.trees import Tree


class Reader:
    """An example's augmentation mustn't depend on the sharding, so the generators are seeded for each.

    That takes longer than a small model's step. So it starts only once the dataset is seen to draw from them,
    which gives the same batches.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Tree]) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._only_stores = type(dataset) in (list, tuple, TensorDataset)
        self._draws = False
        self.may_draw = not (self._only_stores and collate_fn is default_collate)

    def __len__(self) -> int:
        return len(self._dataset)

    def read_shard(self, indices: Sequence[int], seed_of: Callable[[int], int]) -> dict[str, Any]:
        """Returns the collated `batch`, and the `indices` as `example`. The driver puts the generators back.

        `seed_of(row)` is the seed of the row's example. The collator goes on from the last one's.
        """
        return {"batch": self._collate_fn(self._read(indices, seed_of)), "example": torch.tensor(indices)}

    def _read(self, indices: Sequence[int], seed_of: Callable[[int], int]) -> list[Any]:
        if self._only_stores:
            if self.may_draw:
                reseed(seed_of(len(indices) - 1))
            return [self._dataset[index] for index in indices]
        if not self._draws:
            reseed(seed_of(len(indices) - 1))
            before, examples = host_generator_states(), [self._dataset[index] for index in indices]
            self._draws = host_generator_states() != before
            if not self._draws:
                return examples
        examples = []
        for row, index in enumerate(indices):
            reseed(seed_of(row))
            examples.append(self._dataset[index])
        return examples
