"""Copies, names and digests of pytrees of tensors."""

import copy
import dataclasses
import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from purestep.core.vmapping import is_vmapped

Tree = Any
Params = dict[str, Tensor]
_NUMPY_DTYPES = (torch.float32, torch.int64, torch.float64, torch.uint8)


class Node(NamedTuple):
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]


def unpacked(value: Any) -> Node | None:
    """One level of a pytree, of a mapping such as `BatchEncoding`, or of a dataclass. None for a leaf."""
    if not optree.tree_is_leaf(value):
        children, metadata, _, unflatten = optree.tree_flatten_one_level(value)
        if type(value) is not dict:  # A dictionary keeps its order below.
            return Node(children, lambda new: unflatten(metadata, new))
    if isinstance(value, Mapping):
        names, children = list(value), list(value.values())
        if not isinstance(value, dict):
            return Node(children, lambda new: type(value)(dict(zip(names, new, strict=True))))  # type: ignore[call-arg]
        assign: Callable[[Any, Any, Any], None] = operator.setitem
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        children, assign = [getattr(value, name) for name in names], object.__setattr__
    else:
        return None

    def rebuild(new: list[Any]) -> Any:
        rebuilt = copy.copy(value)
        for name, child in zip(names, new, strict=True):
            assign(rebuilt, name, child)
        return rebuilt

    return Node(children, rebuild)


def map_tensors(function: Callable[[Any], Any], tree: Tree, whole: tuple[type, ...] = ()) -> Tree:
    """Returns the tree with `function` applied to each tensor, and to each node of a type in `whole`.

    It also reaches into the mappings and dataclasses that are leaves to optree.
    """

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, *whole)):
            return function(leaf)
        node = unpacked(leaf)
        return node.rebuild(map_tensors(function, node.children, whole)) if node else leaf

    return optree.tree_map(mapped, tree, is_leaf=(lambda node: isinstance(node, whole)) if whole else None)


def tensors_in(tree: Tree) -> list[Tensor]:
    """Returns the tensors that `map_tensors` reaches, in its order."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return tensors


def clone(tree: Tree) -> Tree:
    """A copy of every tensor. On a GPU it takes one kernel for each dtype, not one for each tensor."""
    if type(tree) is dict and not tree:
        return {}
    if not has_list_kernels():
        return map_tensors(torch.clone, tree)
    targets, sources = [], []

    def allocate(leaf: Tensor) -> Tensor:
        if host_can_read(leaf):
            return leaf.clone()
        sources.append(leaf)
        targets.append(torch.empty_like(leaf))
        return targets[-1]

    copied = map_tensors(allocate, tree)
    copy_all_(targets, sources)
    return copied


def copy_all_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for group in by_dtype(targets, sources):
        torch._foreach_copy_(*group)


def by_dtype(
    first: Sequence[Tensor], second: Sequence[Tensor]
) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Both lists, cut alike into groups of one dtype. On mixed lists, `_foreach` kernels run one by one."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for left, right in zip(first, second, strict=True):
        lefts, rights = groups[left.dtype]
        lefts.append(left)
        rights.append(right)
    return groups.values()


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Leaves in optree's order, under names such as `opt_state/0/momentum/linear.weight`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
    names = ["/".join(str(getattr(part, "field", part.entry)) for part in path) for path in accessors]
    if len(set(names)) < len(names):
        raise ValueError("Two leaves have the same name. Keep '/' out of dictionary keys.")
    return dict(zip(names, leaves, strict=True))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements from a tensor's first to its last in memory."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """The bits of a tensor of any dtype, as uint8 [N]. A contiguous CPU tensor isn't copied."""
    if tensor.dtype in _NUMPY_DTYPES and tensor.is_cpu and tensor.is_contiguous():
        return tensor.detach().numpy().reshape(-1).view(np.uint8)  # NumPy's views take less time to make.
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    # Empty and one-element tensors count as contiguous with any stride, which view() refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def leaf_digest(tensor: Tensor) -> str:
    """SHA-256 of dtype, shape and bits."""
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor).data)
    return digest.hexdigest()


def combined_digest(leaf_digests: Mapping[str, str]) -> str:
    lines = "".join(f"{name} {digest}\n" for name, digest in sorted(leaf_digests.items()))
    return hashlib.sha256(lines.encode()).hexdigest()


def tree_digest(tree: Tree) -> str:
    """One SHA-256 over every leaf's name, dtype, shape and bits: the `state_digest` of a run."""
    return combined_digest({name: leaf_digest(leaf) for name, leaf in named_leaves(tree).items()})


def host_can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on this tensor without waiting for a device or breaking a graph."""
    return tensor.is_cpu and has_list_kernels()


def has_list_kernels() -> bool:
    """False under vmap, which can't batch `_foreach` and fused kernels, and in a compiled region."""
    return not torch.compiler.is_compiling() and not is_vmapped()
