"""Assigns the logical shards of a batch to processes, and adds their results in one fixed order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.foreach_kernels import group_by_dtype
from purestep.core.trees import Tree
from purestep.utils.errors import require


class Sharded(NamedTuple):
    """A batch that is already cut into this process's shards, each of which may have its own padding.

    Attributes:
        shards: one batch for each of this process's shards, as the loss function takes it.

    Example:
        >>> import torch, purestep
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = purestep.adam(1e-3)
        >>> def loss_fn(model, tokens):
        ...     outputs = model(tokens)
        ...     return purestep.Loss({"output": purestep.Mean(outputs.sum(), outputs.numel())})
        >>> train_step = purestep.make_train_step(model, loss_fn, optimizer, shards=2)
        >>> batch = purestep.Sharded([torch.ones(2, 3, 2), torch.ones(2, 5, 2)])  # 3 and 5 tokens long
        >>> state, metrics = train_step(purestep.init_state(model, optimizer), batch)
        >>> int(metrics["output"].count)
        16
    """

    shards: list[Tree]


@dataclass(frozen=True)
class Reduce:
    """The way in which one process reaches the others. The default is a process on its own.

    Attributes:
        rank: this process's number, from 0.
        processes: the number of processes.
        sum_: overwrites each tensor in a list with its sum over all processes. For the same bits with any
            number of processes, it must add in the order of the ranks, as `((0 + 1) + (2 + 3)) + ...`.

    Example:
        >>> import torch.distributed as dist, purestep
        >>> def sum_(tensors):  # Two processes can be added in only one order.
        ...     for tensor in tensors:
        ...         dist.all_reduce(tensor)
        >>> reduce = purestep.Reduce(rank=0, processes=2, sum_=sum_)
    """

    rank: int = 0
    processes: int = 1
    sum_: Callable[[list[Tensor]], None] = lambda tensors: None


def fitting_process_counts(shards: int) -> list[int]:
    """Returns the numbers of processes that can share this many `shards` with the same bits.

    Each process must hold a whole subtree of the sum: a power of two of the shards, or all of them.

    Example:
        >>> fitting_process_counts(12)
        [1, 3, 6, 12]
    """
    counts = {1}
    for exponent in range(shards.bit_length()):
        shards_per_process = 2**exponent
        if shards % shards_per_process == 0:
            counts.add(shards // shards_per_process)
    return sorted(counts)


def local_shards(shards: int, rank: int, processes: int) -> range:
    """Returns the indices of those of all `shards` that the process `rank` of `processes` computes."""
    fitting = fitting_process_counts(shards)
    require(
        processes in fitting,
        f"SHARDS={shards} can't be shared among {processes} processes with the same bits. "
        f"Process counts that fit: {', '.join(map(str, fitting))}.",
    )
    shards_per_process = shards // processes
    return range(rank * shards_per_process, (rank + 1) * shards_per_process)


def shard_rows(rows: int, shard: int, shards: int) -> range:
    """Returns the positions in a batch of `rows` examples that belong to number `shard` of its `shards`."""
    return range(rows * shard // shards, rows * (shard + 1) // shards)


def pairwise_sum(trees: Iterable[Tree]) -> Tree:
    """Returns the sum of N `trees` of tensors, added as `((0 + 1) + (2 + 3)) + ...`.

    The trees are overwritten. If they come from a generator, about log₂ N of them are alive at once.
    """
    partial_sums: list[Tree] = []

    def merge_last_two() -> None:
        right = optree.tree_leaves(partial_sums.pop())
        for group in group_by_dtype(optree.tree_leaves(partial_sums[-1]), right):
            torch._foreach_add_(*group)

    count = 0
    for tree in trees:
        partial_sums.append(tree)
        del tree  # Otherwise it would stay alive while the next one is computed.
        count += 1  # noqa: SIM113 (enumerate would hold on to the tree)
        while len(partial_sums) > count.bit_count():
            merge_last_two()
    while len(partial_sums) > 1:
        merge_last_two()
    return partial_sums[0]
