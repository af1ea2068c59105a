"""The training batches of this process, each with the fingerprints of its shards."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.checks.findings import Probe, StageChecks
from purestep.core.keys import fold_in, seed_all_generators
from purestep.core.shards import Sharded, shard_rows
from purestep.core.trees import Tree, named_leaves
from purestep.runtime.devices import to_device
from purestep.runtime.prefetcher import Prefetcher
from purestep.store.fingerprints import ShardFingerprint, batch_checksum, shard_fingerprint

BuildShard = Callable[[int, int], Tree]  # a task's `Training.batch`, whose steps count from 0


class Batch(NamedTuple):
    """This process's part of the batch of one step.

    Attributes:
        step: the step that the batch makes, counted from 1.
        shards: this process's shards, on the device.
        fingerprints: the examples and the checksum of each of those shards.
        seconds_waited: how long training has waited for the batch.
    """

    step: int
    shards: Sharded
    fingerprints: list[ShardFingerprint]
    seconds_waited: float


def iterate_batches(
    prefetcher: Prefetcher, build_shard: BuildShard, rng: Tensor | None, local_shards: range, steps: range
) -> Iterator[Batch]:
    """Yields the batch of each step.

    Args:
        prefetcher: builds the batches ahead, in any workers that it has.
        build_shard: the task's `Training.batch`.
        rng: a key that seeds the global generators for each shard, for code without a generator of its own.
        local_shards: the shards that this process takes.
        steps: the steps, counted from 1.
    """

    def build(step: int) -> tuple[list[Tree], list[ShardFingerprint]]:
        shards = [_build_seeded_shard(build_shard, rng, step, shard) for shard in local_shards]
        return shards, [shard_fingerprint(shard) for shard in shards]

    asked_at = time.perf_counter()
    for step, (shards, fingerprints) in zip(steps, prefetcher.map(build, steps), strict=True):
        on_device = Sharded(to_device(shards, prefetcher.group.device))
        yield Batch(step, on_device, fingerprints, time.perf_counter() - asked_at)
        asked_at = time.perf_counter()


def _build_seeded_shard(build_shard: BuildShard, rng: Tensor | None, step: int, shard: int) -> Tree:
    """Returns one shard of a step that is counted from 1."""
    if rng is None:
        return build_shard(step - 1, shard)
    with seed_all_generators(fold_in(rng, step, shard)):
        return build_shard(step - 1, shard)


def build_probes(
    checks: StageChecks,
    build_shard: BuildShard,
    rng: Tensor,
    batch_size: int,
    shards: int,
    device: torch.device,
    step: int,
) -> Iterator[Probe]:
    """Yields a step's first two shards, joined and apart, by which the step checks its loss.

    It yields nothing unless the task takes its examples from its `Setup`, which alone can join two shards.

    Args:
        checks: those of the task's `Setup`.
        build_shard: the task's `Training.batch`.
        rng: a key that seeds the global generators for each shard.
        batch_size: the number of examples in all shards.
        shards: the number of shards.
        device: where the probe goes.
        step: the step, counted from 0.
    """

    def build(shard: int) -> Tree:
        return _build_seeded_shard(build_shard, rng, step + 1, shard)

    parts = [(build(shard), len(shard_rows(batch_size, shard, shards))) for shard in (0, 1)]
    checks.joins_shards = True
    try:
        joined = build(0)
    except Exception:  # The task may be written for the size of one shard.
        return
    finally:
        checks.joins_shards = False
    first_shard, _ = parts[0]
    if batch_checksum(joined) != batch_checksum(first_shard):
        yield to_device((joined, parts), device)


def find_bad_inputs(batch: Batch) -> tuple[list[str], list[int]]:
    """Returns the names of the tensors in `batch` that aren't finite, and the examples where they aren't."""
    names, examples = [], []
    for shard, fingerprint in zip(batch.shards.shards, batch.fingerprints, strict=True):
        for name, leaf in named_leaves(shard).items():
            if not has_nonfinite_values(leaf):
                continue
            names.append(name)
            has_row_for_each_example = leaf.shape[:1] == (len(fingerprint.examples),)
            if has_row_for_each_example:
                rows = zip(fingerprint.examples, leaf, strict=True)
                examples += [example for example, row in rows if has_nonfinite_values(row)]
    return sorted(set(names)), list(dict.fromkeys(examples))


def has_nonfinite_values(leaf: object) -> bool:
    """Returns whether `leaf` is a tensor that holds a NaN or an infinity."""
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.isfinite().all()
