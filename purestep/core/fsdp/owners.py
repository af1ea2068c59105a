"""Moves split tensors to and from an *owner*: the one process that needs a tensor whole, for a moment.

Every process must make the same calls. One tensor for each process moves at a time.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from purestep.core.fsdp.pieces import count_rows, get_piece
from purestep.core.lazy_tensors import materialize


def choose_owners(tensors: Mapping[str, Any]) -> dict[str, int]:
    """Returns a rank for each of some split `tensors`, so that all ranks get about as many bytes."""
    largest_first = sorted(tensors, key=lambda name: (-tensors[name].numel(), name))
    return {name: index % tensors[name].device_mesh.size() for index, name in enumerate(largest_first)}


def gather_on_owners(
    tensors: Mapping[str, Any], owners: Mapping[str, int], pieces: Mapping[str, Tensor] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and a whole copy of each tensor that this process owns. Iterate to the end.

    Args:
        tensors: split tensors, by name.
        owners: each one's rank.
        pieces: other pieces to gather in their place, such as those of their gradients.
    """
    for mesh, names in _plan_rounds(tensors, owners):
        own_name = names[mesh.get_local_rank()]
        sent = {
            name: as_bytes(pieces[name] if pieces else get_piece(tensors[name])) for name in names if name
        }
        received_sizes = _count_bytes(tensors[own_name]) if own_name else [0] * len(names)
        flat = torch.cat(list(sent.values()))
        received = flat.new_empty(sum(received_sizes))
        sent_sizes = [len(sent[name]) if name else 0 for name in names]
        dist.all_to_all_single(received, flat, received_sizes, sent_sizes, mesh.get_group())
        del flat
        if own_name:
            yield own_name, received.view(tensors[own_name].dtype).view(tensors[own_name].shape)


def fill_from_owners_(
    targets: Mapping[str, Any], sources: Mapping[str, Tensor], owners: Mapping[str, int]
) -> None:
    """Overwrites split tensors with the values that their owners have.

    Args:
        targets: the split tensors, by name.
        sources: whole tensors under the same names. Only a tensor's owner reads it, so it may be lazy.
        owners: each one's rank.
    """
    for mesh, names in _plan_rounds(targets, owners):
        own_name = names[mesh.get_local_rank()]
        pieces = [as_bytes(get_piece(targets[name])) for name in names if name]
        sent, sent_sizes = pieces[0].new_empty(0), [0] * len(names)
        if own_name:
            target = targets[own_name]
            sent = as_bytes(materialize(sources[own_name]).detach().to(sent.device, target.dtype))
            sent_sizes = _count_bytes(target)
        received_sizes = [get_piece(targets[name]).nbytes if name else 0 for name in names]
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, mesh.get_group())
        for piece, values in zip(pieces, received.split([len(piece) for piece in pieces]), strict=True):
            piece.copy_(values)


def _plan_rounds(
    tensors: Mapping[str, Any], owners: Mapping[str, int]
) -> Iterator[tuple[Any, tuple[str | None, ...]]]:
    """Yields for each exchange the mesh, and the name of each rank's tensor, or None."""
    if not tensors:
        return
    mesh = next(iter(tensors.values())).device_mesh
    largest_first = sorted(tensors, key=lambda name: (-tensors[name].numel(), name))
    by_rank = [[name for name in largest_first if owners[name] == rank] for rank in range(mesh.size())]
    for names in zip_longest(*by_rank):
        yield mesh, names


def _count_bytes(tensor: Any) -> list[int]:
    """Returns the size of each process's piece of a split tensor."""
    row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
    return [rows * row_bytes for rows in count_rows(tensor.shape[0], tensor.device_mesh.size())]


def as_bytes(tensor: Tensor) -> Tensor:
    """Returns a `tensor` as uint8 [bytes], which is a view if the tensor is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8)
