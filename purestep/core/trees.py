"""Maps, copies and names the tensors in a tree of dictionaries, lists, tuples and dataclasses."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from purestep.core.foreach_kernels import copy_all_, has_list_kernels, host_can_read

Tree = Any
Params = dict[str, Tensor]


class Node(NamedTuple):
    """One level of a tree.

    Attributes:
        children: the container's items.
        rebuild: returns a container of the same kind that holds other items.
    """

    children: list[Any]
    rebuild: Callable[[list[Any]], Any]


def unpack_node(value: Any) -> Node | None:
    """Returns one level of `value`, or None if that is a leaf.

    Besides pytrees, it opens mappings such as `BatchEncoding`, and dataclasses.
    """
    if not optree.tree_is_leaf(value):
        children, metadata, _, unflatten = optree.tree_flatten_one_level(value)
        if type(value) is not dict:  # optree sorts a dictionary's keys. The code below keeps their order.
            return Node(children, lambda new: unflatten(metadata, new))
    if isinstance(value, Mapping):
        names = list(value)
        children = list(value.values())
        if not isinstance(value, dict):
            return Node(children, lambda new: type(value)(dict(zip(names, new, strict=True))))  # type: ignore[call-arg]
        assign: Callable[[Any, Any, Any], None] = operator.setitem
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        children = [getattr(value, name) for name in names]
        assign = object.__setattr__
    else:
        return None

    def rebuild(new: list[Any]) -> Any:
        rebuilt = copy.copy(value)
        for name, child in zip(names, new, strict=True):
            assign(rebuilt, name, child)
        return rebuilt

    return Node(children, rebuild)


def map_tensors(function: Callable[[Any], Any], tree: Tree, whole: tuple[type, ...] = ()) -> Tree:
    """Returns the tree with `function` applied to each tensor. Other leaves stay as they are.

    Args:
        function: takes a tensor, and returns what takes its place.
        tree: any tree. Mappings and dataclasses are opened too, though they are leaves to optree.
        whole: types of nodes that `function` gets unopened.

    Example:
        >>> import torch
        >>> map_tensors(torch.neg, {"x": torch.ones(2), "name": "a"})
        {'x': tensor([-1., -1.]), 'name': 'a'}
    """

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, *whole)):
            return function(leaf)
        node = unpack_node(leaf)
        return node.rebuild(map_tensors(function, node.children, whole)) if node else leaf

    is_leaf = (lambda node: isinstance(node, whole)) if whole else None
    return optree.tree_map(map_leaf, tree, is_leaf=is_leaf)


def list_tensors(tree: Tree) -> list[Tensor]:
    """Returns the tensors of a tree, in the order in which `map_tensors` reaches them."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return tensors


def clone(tree: Tree) -> Tree:
    """Returns the tree with a copy of every tensor. On a GPU that takes only one kernel for each dtype."""
    if type(tree) is dict and not tree:
        return {}
    if not has_list_kernels():
        return map_tensors(torch.clone, tree)
    copies, originals = [], []

    def allocate(leaf: Tensor) -> Tensor:
        if host_can_read(leaf):
            return leaf.clone()
        originals.append(leaf)
        copies.append(torch.empty_like(leaf))
        return copies[-1]

    copied_tree = map_tensors(allocate, tree)
    copy_all_(copies, originals)
    return copied_tree


def named_leaves(tree: Tree) -> dict[str, Any]:
    """Returns a tree's leaves in optree's order, by names such as `opt_state/0/momentum/linear.weight`."""
    accessors, leaves, _ = optree.tree_flatten_with_accessor(tree)
    names = ["/".join(str(getattr(part, "field", part.entry)) for part in path) for path in accessors]
    if len(set(names)) < len(names):
        raise ValueError("Two leaves have the same name. Keep '/' out of dictionary keys.")
    return dict(zip(names, leaves, strict=True))
