"""Lets the processes of a run share objects and add tensors."""

import importlib
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from purestep.core.fsdp.lockstep import Lockstep, start_gather
from purestep.core.fsdp.pieces import has_split_tensors
from purestep.core.shards import Reduce, pairwise_sum
from purestep.core.trees import Tree
from purestep.runtime.devices import choose_device
from purestep.runtime.rendezvous import TIMEOUT, connect, meet, slurm_variables
from purestep.runtime.shared_failure import explain_lost_peers, fail_together
from purestep.utils.errors import join_some, require
from purestep.utils.work_queue import use_store

T = TypeVar("T")

_BUCKET_BYTES = 1 << 23


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a run, as one of them sees them.

    Every process must make the same calls in the same order. Rank 0 does all the writing.

    Attributes:
        device: this process's device.
        rank: this process's number, from 0.
        size: the number of processes.
        tensor_group: the NCCL group. Python objects and CPU tensors go through gloo, the default group.
        core_sharers: the number of processes that may run on this one's cores, itself included.
        host_group: the gloo group of Python objects, if not the default one.
        background_group: a gloo group for another thread. See `for_background`.

    Example:
        >>> group = single_process_group("cpu")
        >>> group.gather(group.from_rank_0(lambda: "read once"))
        ['read once']
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    tensor_group: Any = None
    core_sharers: int = 1
    host_group: Any = None
    background_group: Any = None

    @property
    def is_rank_0(self) -> bool:
        """Whether this is the process that writes."""
        return self.rank == 0

    def barrier(self) -> None:
        """Waits until every process has come here."""
        if self.size > 1:
            dist.barrier(self.host_group)

    def from_rank_0(self, compute: Callable[[], T]) -> T:
        """Runs `compute` on rank 0 only, and gives every process the result."""
        box: list[Any] = [compute() if self.is_rank_0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Returns every process's `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def maximum(self, number: int) -> int:
        """Returns the largest `number` of any process."""
        if self.size == 1:
            return number
        box = torch.tensor(number)
        dist.all_reduce(box, dist.ReduceOp.MAX, self.host_group)
        return int(box)

    def broadcast_(self, tensors: list[Tensor]) -> None:
        """Overwrites each of the contiguous `tensors` with rank 0's."""
        if self.size == 1:
            return
        for tensor in tensors:
            if tensor.numel():
                group = self.tensor_group if tensor.is_cuda else None
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0, group)

    def for_background(self) -> "ProcessGroup":
        """Returns the same processes for a second thread, whose calls mustn't be paired with this one's."""
        return ProcessGroup(torch.device("cpu"), self.rank, self.size, host_group=self.background_group)

    @cached_property
    def lockstep(self) -> Lockstep:
        """The agreement that these processes keep in a stage with `fsdp`. There must be several."""
        from torch.distributed.device_mesh import DeviceMesh

        group: Any = self.tensor_group or dist.group.WORLD
        return Lockstep(DeviceMesh.from_group(group, self.device.type))

    def reduce(self, fsdp: bool = False) -> Reduce:
        """Returns what a step with or without `fsdp` needs to add its results across the processes."""
        if self.size == 1:
            return Reduce()
        if fsdp:
            return Reduce(self.rank, self.size, self._sum_in_lockstep_, lockstep=self.lockstep)
        return Reduce(self.rank, self.size, self._sum_, peers=self)

    def serve(self, state: Tree) -> AbstractContextManager[None]:
        """Returns `Lockstep.serve` for a `state` with split tensors, or else a block that does nothing."""
        return self.lockstep.serve(state) if has_split_tensors(state) else nullcontext()

    def start_sum_(self, flat: Tensor) -> "_OrderedSum":
        """Starts to overwrite `flat` [N] with its sum over the processes. Their number must divide N."""
        return _OrderedSum(flat, self.size, self.tensor_group)

    def _sum_(self, tensors: list[Tensor]) -> None:
        """Overwrites each tensor with its sum over the processes, which is added in one fixed order."""
        for bucket in _group_into_buckets(tensors):
            sizes = [tensor.numel() for tensor in bucket]
            padding = bucket[0].new_zeros(-sum(sizes) % self.size)
            flat = torch.cat([*(tensor.reshape(-1) for tensor in bucket), padding])
            pending = self.start_sum_(flat)
            pending.advance()
            pending.wait()
            parts = flat[: sum(sizes)].split(sizes)
            sums = [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)]
            torch._foreach_copy_(bucket, sums)

    def _sum_in_lockstep_(self, tensors: list[Tensor]) -> None:
        self.lockstep.meet("add up its results")
        self._sum_(tensors)


class _OrderedSum:
    """A `PendingSum` of the vector `flat` over so many `processes` of a torch `group`.

    `all_reduce` adds in an order of its own. Here each process gets one slice from all, adds those in ours,
    and hands the result back. Only two numbers have the same sum in any order.
    """

    def __init__(self, flat: Tensor, processes: int, group: Any) -> None:
        self._flat = flat
        self._processes = processes
        self._group = group
        self._received: Tensor | None = None
        self._works: list[Any]
        if processes == 2 and flat.dtype in (torch.float32, torch.float64):
            self._works = [dist.all_reduce(flat, group=group, async_op=True)]
        else:
            self._received = torch.empty_like(flat)
            self._works = [dist.all_to_all_single(self._received, flat, group=group, async_op=True)]

    def advance(self) -> None:
        if self._received is not None:
            self.wait()
            local_sum = pairwise_sum(self._received.view(self._processes, -1).unbind())
            self._received = None
            self._works = start_gather(self._flat, local_sum, self._group)

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._works = []


def _group_into_buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yields lists of tensors of one dtype, each large enough to be worth a collective."""
    by_dtype = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for members in by_dtype.values():
        bucket, size = [], 0
        for tensor in members:
            bucket.append(tensor)
            size += tensor.nbytes
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if size:
            yield bucket


def single_process_group(device: str | torch.device | None = None) -> ProcessGroup:
    """Returns the group of this process alone, on `device`. By default that is a GPU if there is one."""
    return ProcessGroup(choose_device(device))


@contextmanager
def join_processes(device_name: str | None = None) -> Iterator[ProcessGroup]:
    """Gives a `with` block the group that torchrun or srun has started, or else this process on its own.

    Args:
        device_name: "cpu" or "cuda". By default it is a GPU if there is one. Each process takes its own.

    Example:
        >>> with join_processes("cpu") as group:
        ...     group.rank, group.size
        (0, 1)
    """
    os.environ.update(slurm_variables(dict(os.environ)))
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield single_process_group(device_name)
        return
    # Imported any later, it would keep the group alive, whose threads can then abort Python as it exits.
    importlib.import_module("torch.distributed.nn")
    store, rank, size = meet()
    connect(store, rank, size)
    with fail_together(store, rank, size), explain_lost_peers(), use_store(store):
        background = dist.new_group(backend="gloo", timeout=TIMEOUT)
        group = ProcessGroup(torch.device("cpu"), rank, size, background_group=background)
        if choose_device(device_name).type == "cuda":
            # With --gpus-per-task, SLURM shows each process only its own device.
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
            _require_own_gpu(group, device)
            torch.cuda.set_device(device)
            nccl = dist.new_group(backend="nccl", timeout=TIMEOUT)
            group = replace(group, device=device, tensor_group=nccl, core_sharers=_count_core_sharers(group))
        if not group.is_rank_0:
            logging.getLogger("purestep").setLevel(logging.ERROR)
        yield group
        group.barrier()
    group.barrier()  # Rank 0 may hold the store, and must outlive the others' watch on it.
    dist.destroy_process_group()


def _count_core_sharers(group: ProcessGroup) -> int:
    """Returns how many processes may run on this one's cores, itself included.

    torchrun lets all processes of a machine use all its cores, while srun may give each its own.
    """
    machine = socket.gethostname()
    cores = os.sched_getaffinity(0)
    others = group.gather((machine, cores))
    return len([name for name, allowed in others if name == machine and not cores.isdisjoint(allowed)])


def _require_own_gpu(group: ProcessGroup, device: torch.device) -> None:
    """Refuses processes that share a GPU. With --gpus-per-task each sees only one, so counting won't do."""
    gpus = group.gather(str(torch.cuda.get_device_properties(device).uuid))
    crowded = [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]
    require(
        not crowded,
        f"There are more processes on a machine than GPUs: ranks {join_some(crowded, 8)} would share some. "
        "Start fewer, or give --device=cpu.",
    )
