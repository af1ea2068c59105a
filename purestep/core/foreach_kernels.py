"""Keeps a step fast on a GPU: one kernel for a whole list of tensors, and no waiting for a value."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from purestep.core.fsdp.pieces import get_piece
from purestep.core.vmap_support import is_vmapped


def has_list_kernels() -> bool:
    """Returns whether `_foreach` and fused kernels can run. Under vmap and `torch.compile` they can't."""
    return not torch.compiler.is_compiling() and not is_vmapped()


def host_can_read(tensor: Tensor) -> bool:
    """Returns whether Python may branch on `tensor` without waiting for a device or breaking a graph."""
    return tensor.is_cpu and has_list_kernels()


def copy_all_(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copies each of the `values` into its tensor in `targets`, with one kernel for each dtype."""
    for group in group_by_dtype(list(map(get_piece, targets)), list(map(get_piece, values))):
        torch._foreach_copy_(*group)


def group_by_dtype(
    first: Sequence[Tensor], second: Sequence[Tensor]
) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Returns the equally long lists `first` and `second` as pairs of lists, one for each dtype in `first`.

    On a list of mixed dtypes, a `_foreach` function runs one kernel for each tensor.
    """
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for left, right in zip(first, second, strict=True):
        lefts, rights = groups[left.dtype]
        lefts.append(left)
        rights.append(right)
    return groups.values()
