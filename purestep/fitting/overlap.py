"""Tells which of `fit`'s validation examples are also among its training examples."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import optree
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from purestep.core.keys import key, seeded_with_python_and_numpy
from purestep.core.trees import raw_bytes, unpacked

_MOST_STORED = 20_000  # of a list or of tensors, whose examples cost nothing to read
_MOST_READ = 64  # of any other dataset


def digest_examples(dataset: Any, other: Any) -> list[list[str]]:
    """Returns `Task.example_digests` for a dataset. `other` is the one that it is compared with.

    Subsets of one dataset are compared by their indices. By content, only the first and the last examples
    of a large dataset are, since reading all would take an epoch.
    """
    (source, indices), (other_source, _) = _unwrap(dataset), _unwrap(other)
    name = f"{type(source).__name__} of {len(source)}"
    digests: list[list[str]] = [[f"{name}: {index}"] if source is other_source else [] for index in indices]
    is_stored = type(source) in (list, tuple, TensorDataset)
    if source is other_source and not is_stored:
        return digests
    half = (_MOST_STORED if is_stored else _MOST_READ) // 2
    with seeded_with_python_and_numpy(key(0)):
        for position in sorted({*range(len(indices))[:half], *range(len(indices))[-half:]}):
            digest = hashlib.sha256()
            for part in _contents(dataset[position]):
                digest.update(part)
            digests[position].append(digest.hexdigest()[:16])
    return digests


def _unwrap(dataset: Any) -> tuple[Any, list[int]]:
    """Returns the dataset that any `Subset`s choose from, and the indices that they choose."""
    indices = list(range(len(dataset)))
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return dataset, indices


def _contents(example: Any) -> Iterator[bytes | memoryview]:
    for leaf in optree.tree_leaves(example):
        if isinstance(leaf, Tensor):
            yield raw_bytes(leaf).data
        elif isinstance(leaf, np.ndarray | Image.Image):
            yield leaf.tobytes()
        elif node := unpacked(leaf):  # such as a `BatchEncoding` or a dataclass
            yield from _contents(node.children)
        else:
            yield ascii(leaf).encode()
        yield b"\0"
