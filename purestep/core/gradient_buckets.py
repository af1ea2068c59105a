"""Adds replicated gradients across the processes while the last shard's backward pass is still running.

The sum is elementwise, so neither the buckets nor their timing can change its bits.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.shards import Peers, PendingSum
from purestep.core.trees import Params

_BUCKET_BYTES = 1 << 24
# For so many bytes glibc asks the system for fresh pages each time, which costs more than their exchange.
_LARGE_BYTES = 1 << 25
_ALIGNMENT = 64  # Kernels may round otherwise on a gradient that doesn't start at a multiple of this.


class _Bucket(NamedTuple):
    """A vector of gradients of one dtype: where each starts in it, by name, and its length."""

    starts: dict[str, int]
    length: int


def _plan_buckets(params: Params, order: Sequence[str], processes: int) -> list[_Bucket]:
    buckets = []
    open_buckets: dict[torch.dtype, _Bucket] = defaultdict(lambda: _Bucket({}, 0))
    for name in order:
        param = params[name]
        starts, length = open_buckets[param.dtype]
        starts[name] = length
        length += param.numel() + -param.numel() % _ALIGNMENT
        open_buckets[param.dtype] = _Bucket(starts, length)
        if length * param.dtype.itemsize >= _BUCKET_BYTES:
            buckets.append(open_buckets.pop(param.dtype))
    return [_Bucket(starts, n + -n % processes) for starts, n in (*buckets, *open_buckets.values())]


def _has_views(vector: Tensor) -> bool:
    """Returns whether a part of `vector` is still in use, as a gradient is that an optimizer has kept."""
    owners = torch._C._storage_Use_Count(vector.untyped_storage()._cdata)
    return owners > 2  # The vector is one, and the storage's Python object another.


class BucketedSum:
    """The exchange of one step's gradients. Give each to `take` as it arrives, and then call `finish`.

    Args:
        params: the trained parameters, by name.
        order: their names, which must be in the same order on every process. A bucket leaves when it and all
            before it are full, so this should be the order in which their gradients arrive.
        earlier: the subtrees of this process's other shards, oldest first. Their gradients are used up.
        peers: the other processes.
        processes: their number, with this one.
        large_vectors: memory that the steps share, by the bucket's index. This step may add to it.

    Attributes:
        arrivals: the names of the gradients in the order in which they came.
    """

    def __init__(
        self,
        params: Params,
        order: Sequence[str],
        earlier: list[Params],
        peers: Peers,
        processes: int,
        large_vectors: dict[int, Tensor],
    ) -> None:
        self._params = params
        self._earlier = earlier
        self._peers = peers
        self._buckets = _plan_buckets(params, order, processes)
        self._bucket_indices = {name: i for i, bucket in enumerate(self._buckets) for name in bucket.starts}
        self._missing = [len(bucket.starts) for bucket in self._buckets]
        self._vectors: dict[int, Tensor] = {}
        self._large_vectors = large_vectors
        self._grads: Params = {}
        self._pending: list[PendingSum] = []
        self.arrivals: list[str] = []

    def take(self, name: str, grad: Tensor) -> None:
        """Adds the last shard's `grad` of the parameter `name` to the earlier ones. Sends what is full."""
        self.arrivals.append(name)
        if name not in self._grads:
            self._fill(name, grad.to_dense())

    def finish(self) -> Params | None:
        """Returns the sums, or None on all processes if a gradient came in parts and so left too early.

        A reentrant checkpoint does that to a weight which is also used outside it.
        """
        for name, param in self._params.items():
            if name not in self._grads:
                self._fill(name, param.new_zeros(()))
        self._pending[-1].advance()
        for pending in self._pending:
            pending.wait()
        has_repeats = len(set(self.arrivals)) < len(self.arrivals)
        return (
            None
            if self._peers.maximum(int(has_repeats))
            else {name: self._grads[name] for name in self._params}
        )

    @torch.no_grad()
    def _fill(self, name: str, grad: Tensor) -> None:
        index, param = self._bucket_indices[name], self._params[name]
        starts, length = self._buckets[index]
        if index not in self._vectors:  # What the padding holds is added up too, and never read.
            self._vectors[index] = self._allocate(index, param, length)
        total = self._vectors[index][starts[name] : starts[name] + param.numel()].view(param.shape)
        total.copy_(grad)
        for subtree in reversed(self._earlier):
            total += subtree.pop(name)
        self._grads[name] = total
        self._missing[index] -= 1
        while len(self._pending) < len(self._buckets) and not self._missing[len(self._pending)]:
            if self._pending:
                self._pending[-1].advance()
            self._pending.append(self._peers.start_sum_(self._vectors[len(self._pending)]))

    def _allocate(self, index: int, like: Tensor, length: int) -> Tensor:
        if not like.is_cpu or length * like.dtype.itemsize < _LARGE_BYTES:
            return like.new_empty(length)
        kept = self._large_vectors.get(index)
        if kept is None or (len(kept), kept.dtype) != (length, like.dtype) or _has_views(kept):
            self._large_vectors[index] = like.new_empty(length)
        return self._large_vectors[index]
