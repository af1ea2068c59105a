"""Joins the outputs of all shards for a loss over the whole batch, with the memory of one shard.

A first pass computes every shard's outputs without a gradient. In the second, each shard computes its own
again, puts them among the others, and differentiates the whole loss through its own rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.shards import Reduce
from purestep.core.trees import Tree, map_tensors, tensors_in
from purestep.utils.errors import UserError, require


class Gathered(NamedTuple):
    """Each tensor of a `WholeBatch`'s outputs with the rows of all shards, and where one shard's begin."""

    tensors: list[Tensor]
    first_rows: list[int]


def gather(outputs: Sequence[Tree], local: range, shards: int, reduce: Reduce) -> list[Gathered]:
    """Takes the outputs of this process's shards, and returns for each of them those of all."""
    by_shard = [tensors_in(shard_outputs) for shard_outputs in outputs]
    forms = {tuple(x.shape[1:] if x.ndim else None for x in tensors) for tensors in by_shard}
    require(
        len(forms) == 1 and by_shard[0] and None not in forms.pop(),
        "The outputs of a WholeBatch must be tensors whose shapes differ between shards only in their first "
        "dimension, which is that of the examples. Read a scalar, such as a temperature, in its loss.",
    )
    row_counts = torch.zeros(shards, len(by_shard[0]), dtype=torch.int64)
    row_counts[local.start : local.stop] = torch.tensor([list(map(len, tensors)) for tensors in by_shard])
    if reduce.processes > 1:
        row_counts = row_counts.to(by_shard[0][0].device)
        reduce.sum_([row_counts])
    starts, totals = (row_counts.cumsum(0) - row_counts).tolist(), row_counts.sum(0).tolist()

    # The other processes' rows are 0, so the sum over the processes joins them.
    joined = [x.new_zeros(total, *x.shape[1:]) for x, total in zip(by_shard[0], totals, strict=True)]
    for shard, tensors in zip(local, by_shard, strict=True):
        for whole, tensor, start in zip(joined, tensors, starts[shard], strict=True):
            whole[start : start + len(tensor)] += tensor.detach()
    reduce.sum_(joined)
    return [Gathered(joined, starts[shard]) for shard in local]


def with_live_rows(outputs: Tree, gathered: Gathered | None, shards: int) -> Tree:
    """Returns the whole batch's outputs, through which the gradient reaches this shard's `outputs`.

    Every shard computes the same loss, and the step averages them. That is right for a parameter which the
    loss itself reads. The rows are each in one shard alone, so their gradient is multiplied to make up for
    it.
    """
    if gathered is None:
        raise UserError("A loss that returns a WholeBatch must do so in every step.")
    places = zip(gathered.tensors, gathered.first_rows, strict=True)

    def join(rows: Tensor) -> Tensor:
        whole, start = next(places)
        if not rows.is_floating_point():
            return whole
        stop = start + len(rows)
        live = whole[start:stop] + shards * (rows - rows.detach())
        return torch.cat([whole[:start], live, whole[stop:]])

    return map_tensors(join, outputs)
