"""Assigns the logical shards of a batch to processes, and adds their results in one fixed order."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import optree
import torch
from torch import Tensor

from purestep.core.foreach_kernels import group_by_dtype
from purestep.core.fsdp.lockstep import Lockstep
from purestep.core.trees import Tree
from purestep.utils.errors import require

T = TypeVar("T")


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


class PendingSum(Protocol):
    """A sum across processes that is under way. Every process must make the same calls in the same order."""

    def advance(self) -> None:
        """Waits for the first half of the exchange, and starts the second."""

    def wait(self) -> None:
        """Waits until the tensor holds the sum."""


class Peers(Protocol):
    """What a step needs of the other processes in order to exchange gradients during its backward pass."""

    def start_sum_(self, flat: Tensor) -> PendingSum:
        """Starts to do what `Reduce.sum_` does to `flat`, a vector whose length the processes divide."""

    def gather(self, value: T) -> list[T]:
        """Returns every process's `value`, in rank order."""

    def maximum(self, number: int) -> int:
        """Returns the largest `number` of any process."""


@dataclass(frozen=True)
class Reduce:
    """The way in which one process reaches the others. The default is a process on its own.

    Attributes:
        rank: this process's number, from 0.
        processes: the number of processes.
        sum_: overwrites each tensor in a list with its sum over all processes. For the same bits with any
            number of processes, it must add in the order of the ranks, as `((0 + 1) + (2 + 3)) + ...`.
        peers: the driver's own, with which the sum begins during the backward pass. Leave it out.
        lockstep: the driver's own, for a stage with `fsdp`. Leave it out.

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
    peers: Peers | None = None
    lockstep: Lockstep | None = None

    def local_shards(self, shards: int) -> range:
        """Returns the indices of those of all `shards` that this process computes."""
        return local_shards(shards, self.rank, self.processes, is_interleaved=self.lockstep is not None)

    def order_by_shard(self, by_process: Sequence[Sequence[T]]) -> list[T]:
        """Returns the items of all shards in the batch's order, from those of each process (`by_process`)."""
        in_order: Any = zip(*by_process, strict=True) if self.lockstep else by_process
        return [item for items in in_order for item in items]

    def serve(self, state: Tree) -> AbstractContextManager[None]:
        """Returns `Lockstep.serve` for the `state`, or without `fsdp` a block that does nothing."""
        return self.lockstep.serve(state) if self.lockstep else nullcontext()


def fitting_process_counts(shards: int, is_interleaved: bool = False) -> list[int]:
    """Returns the numbers of processes that can share this many `shards` with the same bits.

    Each process must hold a whole subtree of the sum: a power of two of the shards, or all of them. If the
    sum `is_interleaved`, as with `fsdp`, all processes add up one shard each, and those must be a subtree.

    Example:
        >>> fitting_process_counts(12), fitting_process_counts(12, is_interleaved=True)
        ([1, 3, 6, 12], [1, 2, 4])
    """
    powers = [2**exponent for exponent in range(shards.bit_length()) if shards % 2**exponent == 0]
    return powers if is_interleaved else sorted({1, *(shards // power for power in powers)})


def local_shards(shards: int, rank: int, processes: int, is_interleaved: bool = False) -> range:
    """Returns the indices of the shards that one process computes.

    Args:
        shards: the number of shards in the global batch.
        rank: the process's number.
        processes: the number of processes.
        is_interleaved: whether the processes take the shards in turn, and not each a run of them.
    """
    fitting = fitting_process_counts(shards, is_interleaved)
    require(
        processes in fitting,
        f"SHARDS={shards} can't be shared among {processes} processes with the same bits. "
        f"Process counts that fit{' with fsdp' if is_interleaved else ''}: {', '.join(map(str, fitting))}.",
    )
    if is_interleaved:
        return range(rank, shards, processes)
    shards_per_process = shards // processes
    return range(rank * shards_per_process, (rank + 1) * shards_per_process)


def shard_rows(rows: int, shard: int, shards: int) -> range:
    """Returns the positions in a batch of `rows` examples that belong to number `shard` of its `shards`."""
    return range(rows * shard // shards, rows * (shard + 1) // shards)


def pairwise_sum(trees: Iterable[Tree]) -> Tree:
    """Returns the sum of N `trees` of tensors, added as `((0 + 1) + (2 + 3)) + ...`.

    The trees are overwritten. If they come from a generator, about log₂ N of them are alive at once.
    """
    return add_subtrees(sum_subtrees(trees))


def sum_subtrees(trees: Iterable[Tree]) -> list[Tree]:
    """Adds `trees` as far as `pairwise_sum` can while more may come, and returns the sums, oldest first."""
    sums: list[Tree] = []
    count = 0
    for tree in trees:
        sums.append(tree)
        del tree  # Otherwise it would stay alive while the next one is computed.
        count += 1  # noqa: SIM113 (enumerate would hold on to the tree)
        while len(sums) > count.bit_count():
            _merge_last_two_(sums)
    return sums


def add_subtrees(sums: list[Tree]) -> Tree:
    """Returns the total of the `sums` from `sum_subtrees`, which are added from the newest on and used up."""
    while len(sums) > 1:
        _merge_last_two_(sums)
    return sums.pop()


def _merge_last_two_(sums: list[Tree]) -> None:
    right = optree.tree_leaves(sums.pop())
    for group in group_by_dtype(optree.tree_leaves(sums[-1]), right):
        torch._foreach_add_(*group)
