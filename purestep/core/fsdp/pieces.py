"""Says how a tensor is cut into pieces, and converts between a split tensor and this process's piece."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor

# A vectorised kernel rounds the elements after its last whole vector otherwise. If pieces begin at multiples
# of this, those are the same elements as in the whole tensor.
_ALIGNMENT = 64


def count_rows(rows: int, processes: int) -> list[int]:
    """Returns how many of a tensor's `rows` each of the `processes` holds.

    Example:
        >>> count_rows(10, 4)
        [3, 3, 3, 1]
    """
    most = math.ceil(rows / processes)
    return [max(0, min(most, rows - rank * most)) for rank in range(processes)]


def can_split(shape: Sequence[int], processes: int) -> bool:
    """Returns whether a weight of this `shape` is split among so many `processes`, or is whole on each."""
    if processes == 1 or not shape or 0 in shape:
        return False
    rows = count_rows(shape[0], processes)
    return rows[-1] > 0 and rows[0] * math.prod(shape[1:]) % _ALIGNMENT == 0


def is_split(value: object) -> bool:
    """Returns whether `value` is a DTensor. It spares other runs the import of that class."""
    return hasattr(value, "device_mesh")


def has_split_tensors(tree: Any) -> bool:
    """Returns whether any leaf of the `tree` is split."""
    return any(map(is_split, optree.tree_leaves(tree)))


def get_piece(tensor: Any) -> Any:
    """Returns this process's rows of a split `tensor`, in the same memory, and any other tensor as it is."""
    if not is_split(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def to_pieces(tree: Any) -> Any:
    """Returns the `tree` with this process's piece in place of each split tensor."""
    return optree.tree_map(get_piece, tree)


def wrap_piece(piece: Tensor, shape: Sequence[int], mesh: Any) -> Tensor:
    """Returns the split tensor of this `shape` on the `mesh`, of which this process holds that `piece`."""
    from torch.distributed.tensor import DTensor, Shard

    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    with torch.no_grad():
        return DTensor.from_local(piece, mesh, [Shard(0)], shape=torch.Size(shape), stride=strides)


def wrap_like_params(pieces: Any, params: Mapping[str, Any], earlier: Any = ()) -> Any:
    """Returns an optimizer's state with split tensors again, after it has been made or changed as pieces.

    Args:
        pieces: the state. A leaf is a piece if it lies under the name of a split parameter, and has the shape
            of that parameter's piece.
        params: the parameters, by name.
        earlier: split tensors that are used again if their pieces are among the leaves, which saves time.
    """
    known = {id(get_piece(leaf)): leaf for leaf in optree.tree_leaves(earlier)}

    def wrap(path: tuple[Any, ...], leaf: Tensor) -> Tensor:
        if id(leaf) in known:
            return known[id(leaf)]
        for param in map(params.get, path):
            if param is not None and is_split(param) and get_piece(param).shape == leaf.shape:
                return wrap_piece(leaf, param.shape, param.device_mesh)
        return leaf

    return optree.tree_map_with_path(wrap, pieces)
