"""Builds batches ahead of the loop, and stamps each with its examples and a checksum."""

import signal
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import optree
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from purestep.core.errors import UserError
from purestep.core.keys import fold_in, key, seeded
from purestep.core.shards import Sharded
from purestep.core.trees import Tree, map_tensors, raw_bytes
from purestep.driver.run import Job, Run
from purestep.driver.signals import STOP_SIGNALS

T = TypeVar("T")


class Stamp(NamedTuple):
    """What identifies one shard of a batch."""

    examples: list[int]
    checksum: str


class Batch(NamedTuple):
    step: int  # the step that it makes, counted from 1
    shards: Sharded
    stamps: list[Stamp]
    seconds_waited: float


def training_batches(job: Job, steps: range) -> Iterator[Batch]:
    """This process's shards for each of `steps`, on the device."""
    run, own = job.run, job.run.own_shards()
    rng = fold_in(key(run.experiment.seed), "batch", job.stage.name)

    def build(step: int) -> tuple[list[Tree], list[Stamp]]:
        shards = []
        for shard in own:
            with seeded(fold_in(rng, step, shard)):  # For transforms that take no generator.
                shards.append(job.training.batch(step - 1, shard))
        return shards, [_stamp(shard) for shard in shards]

    asked = time.perf_counter()
    for step, (shards, stamps) in zip(steps, prefetched(run, build, steps), strict=True):
        yield Batch(step, Sharded(to_device(shards, run.group.device)), stamps, time.perf_counter() - asked)
        asked = time.perf_counter()


def _stamp(shard: Tree) -> Stamp:
    checksum = 0
    for leaf in optree.tree_leaves(shard):
        if isinstance(leaf, Tensor):
            checksum = zlib.crc32(
                raw_bytes(leaf).data, zlib.crc32(repr(tuple(leaf.shape)).encode(), checksum)
            )
        else:
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    examples = shard["example"].tolist() if isinstance(shard, dict) and "example" in shard else []
    return Stamp(examples, f"{checksum:08x}")


def to_device(tree: Tree, device: torch.device) -> Tree:
    return (
        tree if device.type == "cpu" else map_tensors(lambda leaf: leaf.to(device, non_blocking=True), tree)
    )


def prefetched(run: Run, build: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """`map(build, items)`, in WORKERS forked processes if there are any."""
    if not run.experiment.workers or len(items) < 2:
        yield from map(build, items)
        return
    with warnings.catch_warnings():
        # The workers never touch jax, and how many to start is the user's decision.
        warnings.filterwarnings("ignore", "os.fork|This DataLoader will create")
        loader = DataLoader(
            _Built(build), batch_size=None, sampler=items, collate_fn=lambda built: built,
            num_workers=run.experiment.workers, multiprocessing_context="fork",
            worker_init_fn=_ignore_signals,
            pin_memory=run.group.device.type == "cuda", generator=torch.Generator(),
        )  # fmt: skip
        results: Any = iter(loader)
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
            return self._build(item)
        except UserError as error:  # DataLoader would bury the message in a traceback.
            return error


def _ignore_signals(worker: int) -> None:
    """A signal to the whole job must leave the workers alive while the run finishes its step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
