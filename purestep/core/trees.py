"""Names, digests and conditional updates for pytrees of tensors."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from purestep.core.vmapping import is_vmapped

Tree = Any
Params = dict[str, Tensor]


def map_tensors(function: Callable[[Tensor], Any], tree: Tree) -> Tree:
    return optree.tree_map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def clone(tree: Tree) -> Tree:
    return map_tensors(torch.clone, tree)


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Leaves in optree's order, under names such as `opt_state/0/momentum/linear.weight`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
    names = ["/".join(str(getattr(part, "field", part.entry)) for part in path) for path in accessors]
    if len(set(names)) < len(names):
        raise ValueError("Two leaves have the same name. Keep '/' out of dictionary keys.")
    return dict(zip(names, leaves, strict=True))


def raw_bytes(tensor: Tensor) -> np.ndarray:
    """The bits of a tensor of any dtype, as uint8 [N]. A contiguous CPU tensor isn't copied."""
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
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling() and not is_vmapped()


def update_if_(condition: Tensor, tree: Tree, update_: Callable[[], object]) -> None:
    """Lets `update_` change the leaves of `tree` only if the boolean scalar `condition` holds."""
    if host_can_read(condition):
        if condition:
            update_()
        return
    leaves = optree.tree_leaves(tree)
    before = [leaf.clone() for leaf in leaves]
    update_()
    for leaf, old in zip(leaves, before, strict=True):
        leaf.copy_(torch.where(condition, leaf, old))
