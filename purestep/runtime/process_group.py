"""The processes of a run: how they share objects, add tensors, and fail together."""

import importlib
import json
import logging
import os
import re
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from purestep.core.shards import Reduce, pairwise_sum
from purestep.runtime.rendezvous import TIMEOUT, meet, slurm_variables
from purestep.utils import sharing
from purestep.utils.errors import UserError, require, some
from purestep.utils.exits import Stopped, exit_status, message_of

T = TypeVar("T")

_BUCKET_BYTES = 1 << 23
_POLL_SECONDS = 0.2
_LOST_CONTACT = "Lost contact with the other processes. The same command resumes."


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must make the same calls in the same order. Rank 0 does all the writing."""

    device: torch.device
    rank: int = 0
    size: int = 1
    tensor_group: Any = None  # NCCL. Python objects and CPU tensors go through gloo, the default group.
    core_sharers: int = 1  # the processes that may run on this one's cores, itself included

    @property
    def is_rank_0(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def from_rank_0(self, compute: Callable[[], T]) -> T:
        """Runs `compute` on rank 0 only, and gives every process the result."""
        box: list[Any] = [compute() if self.is_rank_0 else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def maximum(self, number: int) -> int:
        if self.size == 1:
            return number
        box = torch.tensor(number)
        dist.all_reduce(box, dist.ReduceOp.MAX)
        return int(box)

    def broadcast_(self, tensors: list[Tensor]) -> None:
        """Overwrites each contiguous tensor with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            if tensor.numel():
                group = self.tensor_group if tensor.is_cuda else None
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0, group)

    def reduce(self) -> Reduce:
        return Reduce(self.rank, self.size, self._sum_) if self.size > 1 else Reduce()

    def _sum_(self, tensors: list[Tensor]) -> None:
        for bucket in _buckets(tensors):
            sizes = [tensor.numel() for tensor in bucket]
            padding = bucket[0].new_zeros(-sum(sizes) % self.size)
            flat = torch.cat([*(tensor.reshape(-1) for tensor in bucket), padding])
            received = torch.empty_like(flat)
            # all_reduce adds in an order of its own. Here each process adds one slice, in ours.
            dist.all_to_all_single(received, flat, group=self.tensor_group)
            local_slice = pairwise_sum(received.view(self.size, -1).unbind())
            dist.all_gather(list(flat.view(self.size, -1).unbind()), local_slice, self.tensor_group)
            parts = flat[: sum(sizes)].split(sizes)
            torch._foreach_copy_(bucket, [part.view(t.shape) for part, t in zip(parts, bucket, strict=True)])


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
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


def chosen_device(name: str | torch.device | None) -> torch.device:
    """The device that `--device` names. By default it is CUDA if there is a GPU."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    require(
        torch.cuda.is_available(),
        f"The device is cuda, but torch {torch.__version__} sees no GPU. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or choose the device cpu.",
    )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def alone(device: str | torch.device | None = None) -> ProcessGroup:
    return ProcessGroup(chosen_device(device))


@contextmanager
def join(device_name: str | None = None) -> Iterator[ProcessGroup]:
    """The group that torchrun or srun has started, or this process on its own."""
    os.environ.update(slurm_variables(dict(os.environ)))
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield alone(device_name)
        return
    # Imported any later, it would keep the group alive, whose threads can then abort Python as it exits.
    importlib.import_module("torch.distributed.nn")
    store, rank, size = meet()
    _connect(store, rank, size)
    with _failing_together(store, rank, size), _explaining_lost_peers(), sharing.through(store):
        group = ProcessGroup(torch.device("cpu"), rank, size)
        if chosen_device(device_name).type == "cuda":
            # With --gpus-per-task, SLURM shows each process only its own device.
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
            _require_own_gpu(group, device)
            torch.cuda.set_device(device)
            nccl = dist.new_group(backend="nccl", timeout=TIMEOUT)
            group = ProcessGroup(device, rank, size, nccl, _count_core_sharers(group))
        if not group.is_rank_0:
            logging.getLogger("purestep").setLevel(logging.ERROR)
        yield group
        group.barrier()
    group.barrier()  # Rank 0 may hold the store, and must outlive the others' watch on it.
    dist.destroy_process_group()


def _connect(store: Any, rank: int, size: int) -> None:
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    except RuntimeError as error:
        if not re.search("connectFullMesh|Unable to find (address|interface)", str(error)):
            raise
        raise UserError(
            "The processes have met, but gloo can't connect them. It takes the address of the machine's own "
            "name, which others may not reach. On each machine, set GLOO_SOCKET_IFNAME to the network "
            f"interface that joins them, such as eth0.\n{error}"
        ) from None


def _count_core_sharers(group: ProcessGroup) -> int:
    """Returns how many processes may run on this one's cores, itself included.

    torchrun lets all processes of a machine use all its cores, while srun may give each its own.
    """
    machine, cores = socket.gethostname(), os.sched_getaffinity(0)
    others = group.gather((machine, cores))
    return sum(name == machine and not cores.isdisjoint(allowed) for name, allowed in others)


def _require_own_gpu(group: ProcessGroup, device: torch.device) -> None:
    """Counting wouldn't do, since with --gpus-per-task each process sees only its own."""
    gpus = group.gather(str(torch.cuda.get_device_properties(device).uuid))
    crowded = [rank for rank, gpu in enumerate(gpus) if gpus.count(gpu) > 1]
    require(
        not crowded,
        f"There are more processes on a machine than GPUs: ranks {some(crowded, 8)} would share some. Start "
        "fewer, or give --device=cpu.",
    )


@contextmanager
def _explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer|gloo/transport.*Broken pipe", str(error)):
            raise
        error.__traceback__ = None  # It may have passed through a user's step, which is not at fault.
        raise Stopped(_LOST_CONTACT, 1) from None


@contextmanager
def _failing_together(store: Any, rank: int, size: int) -> Iterator[None]:
    """The first failure goes into the store, where a thread in every process watches for it."""
    done = threading.Event()
    leaving = threading.Lock()

    def acknowledge() -> None:
        # The launcher kills the rest as soon as one process exits, so each waits for all to have spoken.
        with suppress(dist.DistError):
            store.add("acknowledged", 1)
            deadline = time.monotonic() + 3
            while store.add("acknowledged", 0) < size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 4)

    def leave(message: str, status: int) -> None:
        print(f"purestep (process {rank}): {message}", file=sys.stderr, flush=True)
        acknowledge()
        os._exit(status)  # The main thread may be waiting in a collective that will never complete.

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            try:
                failure = json.loads(store.get("failure")) if store.check(["failure"]) else None
            except dist.DistError:
                failure = [_LOST_CONTACT, 1]
            if failure and leaving.acquire(blocking=False):
                leave(*failure)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        leaving.acquire()
        expected = isinstance(error, UserError | Stopped | OSError)
        own = json.dumps(
            [f"process {rank} stopped: {message_of(error) if expected else repr(error)}", exit_status(error)]
        )
        first = own
        with suppress(dist.DistError):
            first = store.compare_set("failure", "", own).decode()
        if first != own:
            leave(*json.loads(first))
        acknowledge()
        raise
    finally:
        done.set()
        watcher.join()
