"""Computes digests of tensors and of trees, by which runs are compared bit for bit."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from purestep.core.fsdp.owners import choose_owners, gather_on_owners
from purestep.core.fsdp.pieces import is_split
from purestep.core.tensor_bytes import raw_bytes
from purestep.core.trees import Tree, named_leaves
from purestep.utils.hashing import hash_parts, hash_text


def leaf_digest(tensor: Tensor) -> str:
    """Returns the SHA-256 of a tensor's dtype, shape and bits, in hex."""
    return hash_parts([f"{tensor.dtype}{list(tensor.shape)}".encode(), raw_bytes(tensor).data])


def digest_leaves(tree: Tree) -> dict[str, str]:
    """Returns the digest of each tensor in a tree, by the tensor's name in `named_leaves`."""
    return digest_tensors(named_leaves(tree))


def digest_tensors(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the digest of each of the `tensors`. If some are split, every process must make the call."""
    split = {name: tensor for name, tensor in tensors.items() if is_split(tensor)}
    of_split: dict[str, str] = {}
    if split:
        of_owned = {name: leaf_digest(whole) for name, whole in gather_on_owners(split, choose_owners(split))}
        by_process: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_process, of_owned)
        of_split = dict(ChainMap(*by_process))
    return {name: of_split.get(name) or leaf_digest(tensor) for name, tensor in tensors.items()}


def combined_digest(leaf_digests: Mapping[str, str]) -> str:
    """Returns one digest for named digests, whatever their order."""
    return hash_text("".join(f"{name} {digest}\n" for name, digest in sorted(leaf_digests.items())))


def tree_digest(tree: Tree) -> str:
    """Returns one SHA-256 over every leaf's name, dtype, shape and bits: the `state_digest` of a run.

    Args:
        tree: a `TrainState`, or any other tree of tensors. They may be on any device.

    Example:
        >>> import torch, purestep
        >>> purestep.tree_digest({"w": torch.zeros(2)}) == purestep.tree_digest({"w": torch.zeros(2)})
        True
        >>> purestep.tree_digest({"w": torch.zeros(2)}) == purestep.tree_digest({"w": -torch.zeros(2)})
        False
    """
    return combined_digest(digest_leaves(tree))
