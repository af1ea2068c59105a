"""Builds batches ahead in worker processes, as many as fit into a budget of bytes."""

import gc
import logging
import os
import re
import signal
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from purestep.core.trees import list_tensors
from purestep.runtime.process_group import ProcessGroup
from purestep.runtime.shared_batches import SharedBatch, share_batch
from purestep.runtime.signals import STOP_SIGNALS
from purestep.utils.errors import UserError
from purestep.utils.os_errors import explain_os_error
from purestep.utils.user_code import find_error_in_user_code

log = logging.getLogger("purestep")

T = TypeVar("T")
_MOST_WORKERS = 16
# Batches vary, so the budget leaves room for them to be this much larger than the largest so far.
_GROWTH = 1.5


@dataclass(frozen=True)
class Prefetcher:
    """A `map` that works ahead in forked processes.

    Attributes:
        group: the run's processes.
        workers: the setting WORKERS. None chooses their number by the device.
        budget_mb: the setting `Experiment.prefetch_mb`, which limits the results that wait to be taken.

    Example:
        >>> prefetcher = Prefetcher(ProcessGroup(torch.device("cpu")), workers=0, budget_mb=100)
        >>> list(prefetcher.map(lambda step: 2 * step, range(3)))
        [0, 2, 4]
    """

    group: ProcessGroup
    workers: int | None
    budget_mb: int

    def worker_count(self) -> int:
        """Returns the number of workers. By default a CPU has none, and a GPU its share of the cores."""
        if self.workers is not None:
            return self.workers
        if self.group.device.type != "cuda":
            return 0
        cores = len(os.sched_getaffinity(0))
        return max(1, min(_MOST_WORKERS, cores // self.group.core_sharers - 1))  # One core is for training.

    def map(self, build: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        """Yields `build(item)` for each of the `items` in order, from forked workers if there are any."""
        done = 0
        if self.worker_count() and len(items) > 1:
            first = build(items[0])  # Its size tells how many fit into the budget.
            largest = _count_bytes(first)
            done = 1
            yield first
            del first
            try:
                for result in self._build_ahead(build, items[1:], largest):
                    yield result
                    done += 1
            except RuntimeError as error:
                self._give_up_workers(error)
        yield from map(build, items[done:])

    def _build_ahead(self, build: Callable[[Any], T], items: Sequence[Any], largest: int) -> Iterator[T]:
        """Yields the batches from workers, which start anew with fewer ahead if one is too large."""
        budget = self.budget_mb * 1_000_000
        done = 0
        while done < len(items):
            fitting = max(1, int(budget / (_GROWTH * max(1, largest))))
            workers = min(self.worker_count(), len(items) - done, fitting)
            per_worker = 2 if 2 * workers <= fitting else 1
            ahead = workers * per_worker
            batches = _run_workers(build, items[done:], workers, per_worker, self.group.device)
            with closing(batches):
                for batch in batches:
                    result = batch.open()  # An unusual tensor is fetched from its worker only now.
                    largest = max(largest, batch.size(), _count_bytes(result))
                    done += 1
                    if ahead > 1 and ahead * largest > budget:
                        batches.close()  # It ends this loop, and frees what was built ahead.
                    if isinstance(result, UserError):
                        raise result
                    yield result

    def _give_up_workers(self, error: RuntimeError) -> None:
        """Raises if the user has asked for the workers, of which one has failed with this error."""
        cause = str(error).strip().splitlines()[-1].rstrip(".")
        if self.workers is None:  # A task's batches may need CUDA, which a worker lacks.
            log.warning(f"A worker failed, so batches are built without any, as with WORKERS=0: {cause}")
        elif re.search("exited unexpectedly|unable to allocate shared memory", cause):
            raise UserError(
                f"A data worker has failed: {cause}. That is usually for lack of memory, or of room in "
                "/dev/shm. Lower WORKERS or Experiment.prefetch_mb, which leaves the bits alone, and run the "
                "command again."
            ) from None
        else:
            raise error


def _count_bytes(batch: Any) -> int:
    """Returns the number of bytes in the batch's dense tensors."""
    return sum(tensor.nbytes for tensor in list_tensors(batch) if tensor.layout == torch.strided)


def _run_workers(
    build: Callable[[Any], Any], items: Sequence[Any], workers: int, per_worker: int, device: torch.device
) -> Generator[SharedBatch, None, None]:
    """Yields the batches from so many `workers`, each of which builds up to `per_worker` ahead."""
    with warnings.catch_warnings():
        # The workers never touch jax, and how many to start is the user's decision.
        warnings.filterwarnings("ignore", "os.fork|This DataLoader will create")
        loader = DataLoader(
            _BatchBuilder(build), batch_size=None, sampler=items, collate_fn=lambda built: built,
            num_workers=workers, prefetch_factor=per_worker, multiprocessing_context="fork",
            worker_init_fn=_prepare_worker, pin_memory=device.type == "cuda", generator=torch.Generator(),
        )  # fmt: skip
        batches: Any = iter(loader)
    # torch's SIGCHLD handler would raise in whatever code is running. Waiting for a batch notices it too.
    torch._C._remove_worker_pids(id(batches))
    batches._worker_pids_set = False
    try:
        yield from batches
    finally:  # At exit Python would wait for ever for workers that ignore its SIGTERM.
        batches._shutdown_workers()


class _BatchBuilder(Dataset[SharedBatch]):
    """The data set that a worker indexes. An error that the user can put right is sent as the result."""

    def __init__(self, build: Callable[[Any], Any]) -> None:
        self._build = build

    def __getitem__(self, item: Any) -> SharedBatch:
        try:
            result = self._build(item)
        except UserError as error:  # DataLoader would bury the message in a traceback.
            result = error
        except OSError as error:
            if find_error_in_user_code(error):
                raise
            result = UserError(explain_os_error(error))
        # The queue's own thread would drop a result that it can't pickle, and the run would wait for ever.
        try:
            return share_batch(result)
        except Exception as error:
            raise RuntimeError(f"A worker can't hand over its batch: {error}") from error


def _prepare_worker(worker: int) -> None:
    gc.freeze()  # Collecting the parent's CUDA objects would crash a forked process.
    # A signal to the whole job must leave the workers alive while the run finishes its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
