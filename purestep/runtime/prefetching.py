"""Builds batches ahead in worker processes, and moves them to the device."""

import gc
import logging
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from purestep.base.errors import UserError
from purestep.base.os_errors import explained
from purestep.base.user_code import users_error
from purestep.core.trees import Tree, map_tensors
from purestep.runtime.process_group import ProcessGroup
from purestep.runtime.signals import STOP_SIGNALS

log = logging.getLogger("purestep")

T = TypeVar("T")
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Prefetcher:
    """`workers` is the setting WORKERS."""

    group: ProcessGroup
    workers: int | None

    def worker_count(self) -> int:
        """By default, a GPU's part of the cores, less one for the training process."""
        if self.workers is not None or self.group.device.type != "cuda":
            return self.workers or 0
        cores = len(os.sched_getaffinity(0))
        neighbours = int(
            os.environ.get("LOCAL_WORLD_SIZE") or min(self.group.size, torch.cuda.device_count())
        )
        return max(1, min(_MOST_WORKERS, cores // neighbours - 1))

    def map(self, build: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        """`map(build, items)`, in forked workers if there are any."""
        workers, done = min(self.worker_count(), len(items)), 0
        if workers and len(items) > 1:
            try:
                for result in _from_workers(build, items, workers, self.group.device):
                    yield result
                    done += 1
            except RuntimeError as error:
                cause = str(error).strip().splitlines()[-1].rstrip(".")
                if self.workers is not None:
                    if not re.search("exited unexpectedly|unable to allocate shared memory", cause):
                        raise
                    raise UserError(
                        f"A data worker has failed: {cause}. That is usually for lack of memory, or of room "
                        "in /dev/shm. Lower WORKERS, which leaves the bits alone, and run the command again."
                    ) from None
                # Nobody has asked for these workers, and a task's batches may need CUDA, which they lack.
                log.warning(f"A worker failed, so batches are built without any, as with WORKERS=0: {cause}")
        yield from map(build, items[done:])


def _from_workers(
    build: Callable[[Any], T], items: Sequence[Any], workers: int, device: torch.device
) -> Iterator[T]:
    with warnings.catch_warnings():
        # The workers never touch jax, and how many to start is the user's decision.
        warnings.filterwarnings("ignore", "os.fork|This DataLoader will create")
        loader = DataLoader(
            _Built(build), batch_size=None, sampler=items, collate_fn=lambda built: built,
            num_workers=workers, multiprocessing_context="fork", worker_init_fn=_prepare_worker,
            pin_memory=device.type == "cuda", generator=torch.Generator(),
        )  # fmt: skip
        results: Any = iter(loader)
    # torch's SIGCHLD handler would raise in whatever code is running. Waiting for a batch notices it too.
    torch._C._remove_worker_pids(id(results))
    results._worker_pids_set = False
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:  # At exit Python would wait for ever for workers that ignore its SIGTERM.
        results._shutdown_workers()


class _Built(Dataset[Any]):
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self._build = build

    def __getitem__(self, item: Any) -> Any:
        try:
            result = self._build(item)
        except UserError as error:  # DataLoader would bury the message in a traceback.
            result = error
        except OSError as error:
            if users_error(error):
                raise
            result = UserError(explained(error))
        # The queue's own thread would drop a result that it can't pickle, and the run would wait for ever.
        try:
            return _Pickled(bytes(ForkingPickler.dumps(result)))
        except Exception as error:
            raise RuntimeError(f"A worker can't hand over its batch: {error}") from error


@dataclass(frozen=True)
class _Pickled:
    """Arrives in the other process as the object that it holds."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkingPickler.loads, (self.content,)


def _prepare_worker(worker: int) -> None:
    gc.freeze()  # Collecting the parent's CUDA objects would crash a forked process.
    # A signal to the whole job must leave the workers alive while the run finishes its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def to_device(tree: Tree, device: torch.device) -> Tree:
    """On CUDA the copies run from pinned memory on a stream of their own, beside the step before."""
    if device.type != "cuda":
        return map_tensors(lambda leaf: leaf.to(device), tree)
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)

    def moved(leaf: Tensor) -> Tensor:
        if not leaf.is_cpu:
            return leaf.to(device)
        with torch.cuda.stream(copying):
            copy = _pinned(leaf).to(device, non_blocking=True)
        copy.record_stream(computing)  # Or a later batch could take its memory while the step reads it.
        return copy

    tree = map_tensors(moved, tree)
    computing.wait_stream(copying)
    return tree


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pinned(tensor: Tensor) -> Tensor:
    """Unlike `pin_memory`, this also takes an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
