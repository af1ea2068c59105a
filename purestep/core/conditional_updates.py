"""Changes tensors only if a boolean scalar holds, without making the host wait for that scalar."""

from collections.abc import Callable, Iterator, Sequence

import optree
import torch
from torch import Tensor

from purestep.core.trees import Tree, by_dtype, clone, copy_all_, has_list_kernels, host_can_read

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PARTS, _SMALLEST_PART_BYTES = 8, 1 << 19


def assign_if_(condition: Tensor, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Gives each target the bits of its source if `condition` holds. The other's NaN never leaks in."""
    if host_can_read(condition):
        if condition:
            copy_all_(targets, sources)
    elif not has_list_kernels():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(torch.where(condition, source, target))
    else:
        for part in _cut_by_bytes(targets):
            _select_bits_(condition, targets[part], sources[part])


def _select_bits_(condition: Tensor, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Overwrites the targets with the sources if `condition` holds, in a few kernels for them all."""
    # torch has no `where` for lists of tensors. On the bits as integers, 0 · a + 1 · b is exact.
    for kept, taken in by_dtype([_as_integers(x) for x in targets], [_as_integers(x) for x in sources]):
        torch._foreach_mul_(kept, (~condition).to(kept[0].dtype))
        torch._foreach_add_(kept, torch._foreach_mul(taken, condition.to(kept[0].dtype)))


def lerp_if_(
    condition: Tensor, targets: Sequence[Tensor], ends: Sequence[Tensor], weight: Tensor | float
) -> None:
    """Moves each target towards its end by `weight`, if `condition` holds."""
    weights = [weight.to(target.dtype) for target in targets] if isinstance(weight, Tensor) else weight
    if not has_list_kernels():
        assign_if_(condition, targets, torch._foreach_lerp(list(targets), list(ends), weights))
    elif not host_can_read(condition):
        for part in _cut_by_bytes(targets):
            part_weights = weights[part] if isinstance(weights, list) else weights
            moved = torch._foreach_lerp(list(targets[part]), list(ends[part]), part_weights)
            _select_bits_(condition, targets[part], moved)
            del moved  # The next part needs its memory.
    elif condition:
        torch._foreach_lerp_(list(targets), list(ends), weights)


def update_if_(condition: Tensor, tree: Tree, update_: Callable[[], object]) -> None:
    """Lets any `update_` change the leaves of `tree` only if `condition` holds. On a GPU it copies them."""
    if host_can_read(condition):
        if condition:
            update_()
        return
    paths, leaves, _ = optree.tree_flatten_with_path(tree)
    before = dict(zip(paths, clone(leaves), strict=True))
    update_()
    # It may have put other tensors into a dictionary, or new counters, which start from 0.
    paths, leaves, _ = optree.tree_flatten_with_path(tree)
    originals = [
        before[x] if x in before else torch.zeros_like(leaf) for x, leaf in zip(paths, leaves, strict=True)
    ]
    assign_if_(~condition, leaves, originals)


def _cut_by_bytes(tensors: Sequence[Tensor]) -> Iterator[slice]:
    """Yields runs of the tensors, so that a temporary copy of one run is small beside them all."""
    limit = max(_SMALLEST_PART_BYTES, sum(tensor.nbytes for tensor in tensors) // _PARTS)
    start = size = 0
    for end, tensor in enumerate(tensors, 1):
        size += tensor.nbytes
        if size >= limit or end == len(tensors):
            yield slice(start, end)
            start, size = end, 0


def _as_integers(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])
