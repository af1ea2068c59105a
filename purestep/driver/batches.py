"""The training batches of this process, each with the fingerprints of its shards."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.checks.findings import Probe, StageChecks
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.shards import Sharded, shard_rows
from purestep.core.trees import Tree, named_leaves
from purestep.runtime.prefetching import Prefetcher
from purestep.runtime.transfer import to_device
from purestep.store.fingerprints import ShardFingerprint, batch_checksum, shard_fingerprint


class Batch(NamedTuple):
    step: int  # the step that it makes, counted from 1
    shards: Sharded
    fingerprints: list[ShardFingerprint]
    seconds_waited: float


def training_batches(
    prefetcher: Prefetcher,
    build_shard: Callable[[int, int], Tree],
    rng: Tensor | None,
    local_shards: range,
    steps: range,
) -> Iterator[Batch]:
    """The `local_shards` of each of `steps`, on the device. `build_shard` is the task's `Training.batch`.

    `rng` seeds the global generators, for code that has no generator of its own.
    """

    def build(step: int) -> tuple[list[Tree], list[ShardFingerprint]]:
        shards = []
        for shard in local_shards:
            with nullcontext() if rng is None else seeded_with_python_and_numpy(fold_in(rng, step, shard)):
                shards.append(build_shard(step - 1, shard))
        return shards, [shard_fingerprint(shard) for shard in shards]

    asked = time.perf_counter()
    for step, (shards, fingerprints) in zip(steps, prefetcher.map(build, steps), strict=True):
        on_device = Sharded(to_device(shards, prefetcher.group.device))
        yield Batch(step, on_device, fingerprints, time.perf_counter() - asked)
        asked = time.perf_counter()


def build_probes(
    checks: StageChecks,
    build_shard: Callable[[int, int], Tree],
    rng: Tensor,
    batch_size: int,
    shards: int,
    device: torch.device,
    step: int,
) -> Iterator[Probe]:
    """Yields a step's first two shards, joined and apart, if the task takes its examples from its `Setup`."""

    def build(shard: int) -> Tree:
        with seeded_with_python_and_numpy(fold_in(rng, step + 1, shard)):
            return build_shard(step, shard)

    parts = [(build(shard), len(shard_rows(batch_size, shard, shards))) for shard in (0, 1)]
    checks.joins_shards = True
    try:
        whole = build(0)
    except Exception:  # It may be written for the size of one shard.
        return
    finally:
        checks.joins_shards = False
    if batch_checksum(whole) != batch_checksum(parts[0][0]):
        yield to_device((whole, parts), device)


def find_bad_inputs(batch: Batch) -> tuple[list[str], list[int]]:
    """Returns the names of the batch's tensors that aren't finite, and the examples in which they aren't."""
    names, examples = [], []
    for shard, fingerprint in zip(batch.shards.shards, batch.fingerprints, strict=True):
        for name, leaf in named_leaves(shard).items():
            if has_nonfinite_values(leaf):
                names.append(name)
                if leaf.shape[:1] == (len(fingerprint.examples),):
                    rows = zip(fingerprint.examples, leaf, strict=True)
                    examples += [example for example, row in rows if has_nonfinite_values(row)]
    return sorted(set(names)), list(dict.fromkeys(examples))


def has_nonfinite_values(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.isfinite().all()
