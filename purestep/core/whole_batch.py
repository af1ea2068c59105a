"""Joins the outputs of all shards for a `WholeBatch` loss, with the memory of one shard.

A first pass computes every shard's outputs without a gradient. In the second, each shard computes its outputs
again, puts them among the others, and differentiates the whole loss through its rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purestep.core.shards import Reduce
from purestep.core.trees import Tree, list_tensors, map_tensors
from purestep.utils.errors import UserError, require


class GatheredOutputs(NamedTuple):
    """The outputs of all shards, as one shard needs them.

    Attributes:
        tensors: each tensor of a `WholeBatch`'s outputs, with the rows of all shards.
        first_rows: for each tensor, the row at which this shard's part begins.
    """

    tensors: list[Tensor]
    first_rows: list[int]


def gather_outputs(
    outputs: Sequence[Tree], local: range, shards: int, reduce: Reduce
) -> list[GatheredOutputs]:
    """Returns for each of this process's shards the outputs of all processes' shards.

    Args:
        outputs: for each of this process's shards, a tree of tensors [rows, ...].
        local: those shards' indices in the global batch.
        shards: the number of shards in the global batch.
        reduce: adds tensors across processes.
    """
    by_shard = [list_tensors(shard_outputs) for shard_outputs in outputs]
    row_shapes = {_list_row_shapes(tensors) for tensors in by_shard}
    require(
        len(row_shapes) == 1 and by_shard[0] and None not in row_shapes.pop(),
        "The outputs of a WholeBatch must be tensors whose shapes differ between shards only in their first "
        "dimension, which is that of the examples. Read a scalar, such as a temperature, in its loss.",
    )
    row_counts = torch.zeros(shards, len(by_shard[0]), dtype=torch.int64)
    row_counts[list(local)] = torch.tensor([list(map(len, tensors)) for tensors in by_shard])
    if reduce.processes > 1:
        row_counts = row_counts.to(by_shard[0][0].device)
        reduce.sum_([row_counts])
    first_rows = (row_counts.cumsum(0) - row_counts).tolist()
    total_rows = row_counts.sum(0).tolist()

    # The other processes' rows are 0, so the sum over the processes joins them.
    joined = [x.new_zeros(rows, *x.shape[1:]) for x, rows in zip(by_shard[0], total_rows, strict=True)]
    for shard, tensors in zip(local, by_shard, strict=True):
        for whole, tensor, start in zip(joined, tensors, first_rows[shard], strict=True):
            whole[start : start + len(tensor)] += tensor.detach()
    reduce.sum_(joined)
    return [GatheredOutputs(joined, first_rows[shard]) for shard in local]


def _list_row_shapes(tensors: list[Tensor]) -> tuple[torch.Size | None, ...]:
    """Returns the shape of one row of each tensor, or None for a scalar."""
    return tuple(tensor.shape[1:] if tensor.ndim else None for tensor in tensors)


def insert_shard_outputs(outputs: Tree, gathered: GatheredOutputs | None, shards: int) -> Tree:
    """Returns the whole batch's outputs, through which the gradient reaches one shard's.

    Every shard computes the same loss, and the step averages them. That is right for a parameter which the
    loss itself reads. But each row is in one shard alone, so its gradient is multiplied by `shards`.

    Args:
        outputs: the shard's outputs, with a gradient.
        gathered: what `gather_outputs` has returned for the shard.
        shards: the number of shards in the global batch.
    """
    if gathered is None:
        raise UserError("A loss that returns a WholeBatch must do so in every step.")
    places = zip(gathered.tensors, gathered.first_rows, strict=True)

    def insert(rows: Tensor) -> Tensor:
        whole, start = next(places)
        if not rows.is_floating_point():
            return whole
        stop = start + len(rows)
        with_gradient = whole[start:stop] + shards * (rows - rows.detach())
        return torch.cat([whole[:start], with_gradient, whole[stop:]])

    return map_tensors(insert, outputs)
