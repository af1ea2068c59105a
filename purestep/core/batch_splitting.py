"""Splits a batch into shards along its examples, whatever containers it is made of."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from purestep.core.object_contents import find_contents
from purestep.core.shards import Sharded, shard_rows
from purestep.core.trees import Tree, unpack_node
from purestep.utils.errors import UserError, require

_CUT_IT_YOURSELF = "Cut it yourself, and pass Sharded([...])."
_AMBIGUOUS = f"A list in the batch may have one item for each example, or its items may. {_CUT_IT_YOURSELF}"


def split_batch(batch: Tree, local: range, shards: int, joined: bool = False) -> list[Tree]:
    """Returns this process's shards of a batch.

    Args:
        batch: the global batch, whose tensors [B, ...] and lists of B items are split along B. Or `Sharded`,
            whose shards are returned as they are.
        local: the indices of the shards to return.
        shards: the number of shards in the global batch.
        joined: returns the examples of those shards as one piece, unless the batch is `Sharded`.

    Raises:
        UserError: if the batch doesn't show for certain what its examples are.

    Example:
        >>> import torch
        >>> split_batch({"x": torch.arange(4), "names": ["a", "b", "c", "d"]}, range(2), 2)
        [{'x': tensor([0, 1]), 'names': ['a', 'b']}, {'x': tensor([2, 3]), 'names': ['c', 'd']}]
    """
    if isinstance(batch, Sharded):
        require(len(batch.shards) == len(local), f"Expected {len(local)} shards, not {len(batch.shards)}.")
        return batch.shards
    if shards == 1:
        return [batch]
    sizes, is_ragged = _guess_sizes(batch)
    require(
        len(sizes) == 1 and min(sizes) >= shards,
        f"To make {shards} shards, a batch's tensors need one first dimension of at least {shards}, "
        f"not {sorted(sizes)}. {_CUT_IT_YOURSELF}",
    )
    (size,) = sizes
    columns = _list_columns(batch)
    if not (is_ragged or any(map(_has_rows, columns))):
        # A list of images beside a list of their captions would be split inside the images.
        lengths_with_arrays = {len(column) for column in columns if _holds_arrays(column)}
        lengths_without = {len(column) for column in columns if not _holds_arrays(column)}
        require(lengths_with_arrays.isdisjoint(lengths_without), _AMBIGUOUS)

    def take_rows(value: Any, rows: range, is_top: bool = False) -> Any:
        if _has_rows(value) or (not is_top and _is_list_of_examples(value, size, is_ragged)):
            return value[rows.start : rows.stop] if len(value) == size else value
        node = unpack_node(value)
        if node:
            return node.rebuild([take_rows(child, rows) for child in node.children])
        if _holds_array_of_size(value, size):
            raise UserError(
                f"The batch holds a {type(value).__name__}, which can't be cut. {_CUT_IT_YOURSELF}"
            )
        return value

    row_ranges = [shard_rows(size, shard, shards) for shard in local]
    if joined:
        row_ranges = [range(row_ranges[0].start, row_ranges[-1].stop)]
    return [take_rows(batch, rows, is_top=True) for rows in row_ranges]


def shard_sizes(batch: Tree, local: range, shards: int) -> list[int | None]:
    """Returns the number of examples in each shard that `split_batch(batch, local, shards)` makes.

    The numbers are None if that doesn't split the batch itself.
    """
    if isinstance(batch, Sharded) or shards == 1:
        return [None] * len(local)
    sizes, _ = _guess_sizes(batch)
    return [len(shard_rows(min(sizes), shard, shards)) for shard in local]


def count_examples(batch: Tree) -> int | None:
    """Returns the number of examples in a batch, or None unless the batch shows it for certain.

    In a batch of only lists, a list's tensors may be examples or columns.
    """
    if isinstance(batch, dict) and _has_rows(batch.get("example")):  # A task's batch lists its examples.
        return len(batch["example"])
    sizes, is_ragged = _guess_sizes(batch)
    is_certain = is_ragged or any(map(_has_rows, _list_columns(batch)))
    return min(sizes) if len(sizes) == 1 and is_certain else None


def _list_columns(batch: Tree) -> list[Any]:
    """Returns the arrays that are in no list, and the outermost lists. The batch may be a list of columns."""

    def is_column(value: Any) -> bool:
        return _has_rows(value) or (value is not batch and _is_list(value))

    return list(_find_outermost(batch, is_column))


def _guess_sizes(batch: Tree) -> tuple[set[int], bool]:
    """Returns the candidates for the number of examples, and whether the batch is ragged.

    In a ragged batch, lists of tensors have one item for each example. That shows when the tensors' lengths
    disagree, as those of a detector's images and boxes do.
    """
    arrays = list(_find_outermost(batch, _has_rows))
    sizes = {len(array) for array in arrays if isinstance(array, Tensor)}
    if not sizes:
        sizes = {len(array) for array in arrays}
    if len(sizes) <= 1:
        return sizes, False
    column_sizes = {
        len(column)
        for column in _list_columns(batch)
        if isinstance(column, Tensor) or (_is_list(column) and _holds_arrays(column))
    }
    if len(column_sizes) == 1:
        return column_sizes, True
    return sizes, False


def _is_list_of_examples(value: Any, size: int, is_ragged: bool) -> bool:
    """Returns whether `value` is a list with one item for each of `size` examples. Raises if it's unclear."""
    if not _is_list(value) or len(value) != size:
        return False
    if is_ragged:
        return True
    # DataLoader turns each example's K strings into a list of K tuples, each with one string per example.
    is_transposed = isinstance(value, list) and all(type(x) is tuple and len(x) == size for x in value)
    require(not (is_transposed or _holds_array_of_size(value, size)), _AMBIGUOUS)
    return True


def _find_outermost(value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Yields the wanted nodes of a tree, without looking inside those."""
    if is_wanted(value):
        yield value
        return
    node = unpack_node(value)
    if node:
        for child in node.children:
            yield from _find_outermost(child, is_wanted)


def _holds_arrays(value: Any) -> bool:
    return any(map(_has_rows, find_contents(value).values()))


def _holds_array_of_size(value: Any, size: int) -> bool:
    return any(_has_rows(member) and len(member) == size for member in find_contents(value).values())


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple)
