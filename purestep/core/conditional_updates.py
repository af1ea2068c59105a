"""Changes tensors only if a boolean scalar is True, without making the host wait for that scalar."""

from collections.abc import Callable, Iterator, Sequence

import optree
import torch
from torch import Tensor

from purestep.core.foreach_kernels import copy_all_, group_by_dtype, has_list_kernels, host_can_read
from purestep.core.trees import Tree, clone

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTS = 8
_SMALLEST_PART_BYTES = 1 << 19


def assign_if_(condition: Tensor, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Gives each target the bits of its value if `condition` is True. A NaN that isn't chosen never leaks in.

    Args:
        condition: bool [].
        targets: the tensors to overwrite.
        values: for each target, a tensor of its shape and dtype.
    """
    if host_can_read(condition):
        if condition:
            copy_all_(targets, values)
    elif not has_list_kernels():
        for target, value in zip(targets, values, strict=True):
            target.copy_(torch.where(condition, value, target))
    else:
        for part in _split_by_bytes(targets):
            _select_bits_(condition, targets[part], values[part])


def _select_bits_(condition: Tensor, targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Overwrites the targets with the values if `condition` is True, in a few kernels for them all."""
    # torch has no `where` for lists of tensors. On the bits as integers, 0 · a + 1 · b is exact.
    for old, new in group_by_dtype([_as_integers(x) for x in targets], [_as_integers(x) for x in values]):
        torch._foreach_mul_(old, (~condition).to(old[0].dtype))
        torch._foreach_add_(old, torch._foreach_mul(new, condition.to(old[0].dtype)))


def lerp_if_(
    condition: Tensor, targets: Sequence[Tensor], ends: Sequence[Tensor], weight: Tensor | float
) -> None:
    """Sets `target ← target + weight · (end - target)` for each target, if `condition` is True.

    Args:
        condition: bool [].
        targets: the float tensors to overwrite.
        ends: for each target, a tensor of its shape and dtype.
        weight: a number, or float [].
    """
    weights = [weight.to(target.dtype) for target in targets] if isinstance(weight, Tensor) else weight
    if not has_list_kernels():
        assign_if_(condition, targets, torch._foreach_lerp(list(targets), list(ends), weights))
    elif not host_can_read(condition):
        for part in _split_by_bytes(targets):
            part_weights = weights[part] if isinstance(weights, list) else weights
            moved = torch._foreach_lerp(list(targets[part]), list(ends[part]), part_weights)
            _select_bits_(condition, targets[part], moved)
            del moved  # The next part needs its memory.
    elif condition:
        torch._foreach_lerp_(list(targets), list(ends), weights)


def update_if_(condition: Tensor, tree: Tree, update_: Callable[[], object]) -> None:
    """Lets any function change the leaves of a tree only if `condition` is True.

    On a GPU the function always runs, and a copy of the leaves is put back if the condition is False.

    Args:
        condition: bool [].
        tree: holds all the tensors that `update_` changes.
        update_: changes them in place.
    """
    if host_can_read(condition):
        if condition:
            update_()
        return
    paths, leaves, _ = optree.tree_flatten_with_path(tree)
    before = dict(zip(paths, clone(leaves), strict=True))
    update_()
    # The update may have put other tensors into a dictionary, or new counters, which start from 0.
    paths, leaves, _ = optree.tree_flatten_with_path(tree)
    originals = [
        before[path] if path in before else torch.zeros_like(leaf)
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    assign_if_(~condition, leaves, originals)


def _split_by_bytes(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Yields slices of the list, so that a temporary copy of one slice is small beside all the tensors."""
    limit = max(_SMALLEST_PART_BYTES, sum(tensor.nbytes for tensor in tensors) // _PARTS)
    start = size = 0
    for end, tensor in enumerate(tensors, 1):
        size += tensor.nbytes
        if size >= limit or end == len(tensors):
            yield slice(start, end)
            start = end
            size = 0


def _as_integers(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS_BY_SIZE[real.itemsize])
