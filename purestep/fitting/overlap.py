"""Tells which of `fit`'s validation examples are also among its training examples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import optree
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from purestep.core.keys import key, seed_all_generators
from purestep.core.tensor_bytes import raw_bytes
from purestep.core.trees import unpack_node
from purestep.fitting.dataset_reader import is_plain_storage
from purestep.utils.hashing import hash_parts

# How many examples are compared by their content:
_MOST_STORED = 20_000  # of a list or of tensors, whose examples cost nothing to read
_MOST_READ = 64  # of any other dataset


def digest_examples(dataset: Any, other: Any) -> list[list[str]]:
    """Returns some digests for each example of `dataset`, one of which an equal example of `other` has too.

    Subsets of one dataset are compared by their indices. By content, only the first and the last examples
    of a large dataset are, since reading all would take an epoch.
    """
    parent, indices = _unwrap_subsets(dataset)
    other_parent, _ = _unwrap_subsets(other)
    digests: list[list[str]] = [[] for _ in indices]
    if parent is other_parent:
        name = f"{type(parent).__name__} of {len(parent)}"
        digests = [[f"{name}: {index}"] for index in indices]
        if not is_plain_storage(parent):
            return digests
    half = (_MOST_STORED if is_plain_storage(parent) else _MOST_READ) // 2
    positions = range(len(indices))
    with seed_all_generators(key(0)):
        for position in sorted({*positions[:half], *positions[-half:]}):
            digests[position].append(hash_parts(_serialize(dataset[position]), digits=16))
    return digests


def _unwrap_subsets(dataset: Any) -> tuple[Any, list[int]]:
    """Returns the dataset that any `Subset`s choose from, and the indices that they choose."""
    indices = list(range(len(dataset)))
    while type(dataset) is Subset:
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def _serialize(example: Any) -> Iterator[bytes | memoryview]:
    """Yields the bytes of everything that the example holds."""
    for leaf in optree.tree_leaves(example):
        if isinstance(leaf, Tensor):
            yield raw_bytes(leaf).data
        elif isinstance(leaf, np.ndarray | Image.Image):
            yield leaf.tobytes()
        elif node := unpack_node(leaf):  # such as a `BatchEncoding` or a dataclass
            yield from _serialize(node.children)
        else:
            yield ascii(leaf).encode()
        yield b"\0"
