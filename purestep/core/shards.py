"""Logical shards of a batch, and the fixed order in which their results are added."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.trees import Tree, by_dtype
from purestep.utils.errors import require


class Sharded(NamedTuple):
    """A batch that is already cut into this process's shards, each with its own padding."""

    shards: list[Tree]


@dataclass(frozen=True)
class Reduce:
    """How one of `processes` processes reaches the others. The default is a process on its own.

    `sum_` overwrites each tensor with the `pairwise_sum` of all processes' tensors, in rank order.
    """

    rank: int = 0
    processes: int = 1
    sum_: Callable[[list[Tensor]], None] = lambda tensors: None


def fitting_process_counts(shards: int) -> list[int]:
    """Each process must hold a whole subtree of the sum: a power of two of the shards, or all."""
    return sorted({1} | {shards >> bit for bit in range(shards.bit_length()) if shards % (1 << bit) == 0})


def local_shards(shards: int, rank: int, processes: int) -> range:
    fitting = fitting_process_counts(shards)
    require(
        processes in fitting,
        f"SHARDS={shards} can't be shared among {processes} processes with the same bits. "
        f"Process counts that fit: {', '.join(map(str, fitting))}.",
    )
    each = shards // processes
    return range(rank * each, (rank + 1) * each)


def shard_rows(rows: int, shard: int, shards: int) -> range:
    """The positions in a batch of `rows` examples that belong to one shard."""
    return range(rows * shard // shards, rows * (shard + 1) // shards)


def pairwise_sum(trees: Iterable[Tree]) -> Tree:
    """Adds trees as ((0 + 1) + (2 + 3)) + ..., overwriting them, with log₂ N of them alive at once."""
    partial_sums: list[Tree] = []

    def merge_last_two() -> None:
        right = optree.tree_leaves(partial_sums.pop())
        for group in by_dtype(optree.tree_leaves(partial_sums[-1]), right):
            torch._foreach_add_(*group)

    count = 0
    for tree in trees:
        partial_sums.append(tree)
        del tree  # Or it would stay alive while the next one is computed.
        count += 1
        while len(partial_sums) > count.bit_count():
            merge_last_two()
    while len(partial_sums) > 1:
        merge_last_two()
    return partial_sums[0]
