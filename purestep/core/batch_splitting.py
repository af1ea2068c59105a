"""Cuts a batch into shards along its examples, whatever containers it is made of."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from purestep.core.contents import contents
from purestep.core.shards import Sharded, shard_rows
from purestep.core.trees import Tree, unpacked
from purestep.utils.errors import UserError, require

_CUT_IT_YOURSELF = "Cut it yourself, and pass Sharded([...])."
_AMBIGUOUS = f"A list in the batch may have one item for each example, or its items may. {_CUT_IT_YOURSELF}"


def cut(batch: Tree, local: range, shards: int, joined: bool = False) -> list[Tree]:
    """This process's shards. A plain batch is the global one, and is cut along its first dimension.

    With `joined`, those of a plain batch come as one piece.
    """
    if isinstance(batch, Sharded):
        require(len(batch.shards) == len(local), f"Expected {len(local)} shards, not {len(batch.shards)}.")
        return batch.shards
    if shards == 1:
        return [batch]
    sizes, is_ragged = _sizes(batch)
    require(
        len(sizes) == 1 and min(sizes) >= shards,
        f"To make {shards} shards, a batch's tensors need one first dimension of at least {shards}, "
        f"not {sorted(sizes)}. {_CUT_IT_YOURSELF}",
    )
    (size,), columns = sizes, _columns(batch)
    if not (is_ragged or any(map(_has_rows, columns))):
        lengths = [{len(x) for x in columns if _holds_arrays(x) == kind} for kind in (True, False)]
        require(not lengths[0] & lengths[1], _AMBIGUOUS)  # such as a list of images beside their captions

    def part(value: Any, rows: range, is_top: bool = False) -> Any:
        if _has_rows(value) or (not is_top and _lists_examples(value, size, is_ragged)):
            return value[rows.start : rows.stop] if len(value) == size else value
        if node := unpacked(value):
            return node.rebuild([part(child, rows) for child in node.children])
        if any(_has_rows(each) and len(each) == size for each in contents(value).values()):
            raise UserError(
                f"The batch holds a {type(value).__name__}, which can't be cut. {_CUT_IT_YOURSELF}"
            )
        return value

    pieces = [shard_rows(size, shard, shards) for shard in local]
    if joined:
        pieces = [range(pieces[0].start, pieces[-1].stop)]
    return [part(batch, rows, is_top=True) for rows in pieces]


def shard_sizes(batch: Tree, local: range, shards: int) -> list[int | None]:
    """The number of examples in each shard that `cut` makes. None where it doesn't cut."""
    if isinstance(batch, Sharded) or shards == 1:
        return [None] * len(local)
    size = min(_sizes(batch)[0])
    return [len(shard_rows(size, shard, shards)) for shard in local]


def example_count(batch: Tree) -> int | None:
    """None unless the batch shows it for certain. A list's tensors may be examples or columns."""
    if isinstance(batch, dict) and _has_rows(batch.get("example")):  # A task's batch lists its examples.
        return len(batch["example"])
    sizes, is_ragged = _sizes(batch)
    is_certain = is_ragged or any(map(_has_rows, _columns(batch)))
    return min(sizes) if len(sizes) == 1 and is_certain else None


def _columns(batch: Tree) -> list[Any]:
    """The arrays that are in no list, and the outermost lists. The batch itself may be a list of columns."""
    return list(_found(batch, lambda value: _has_rows(value) or (value is not batch and _is_list(value))))


def _holds_arrays(value: Any) -> bool:
    return any(map(_has_rows, contents(value).values()))


def _sizes(batch: Tree) -> tuple[set[int], bool]:
    """The candidates for the number of examples, and whether lists of tensors have an item for each.

    They have if the tensors disagree, as a detector's images and boxes do.
    """
    arrays = list(_found(batch, _has_rows))
    sizes = {len(each) for each in arrays if isinstance(each, Tensor)} or set(map(len, arrays))
    if len(sizes) <= 1:
        return sizes, False
    columns = _columns(batch)
    outside = {len(each) for each in columns if isinstance(each, Tensor)}
    lists = {len(each) for each in columns if _is_list(each) and _holds_arrays(each)}
    return (outside | lists, True) if len(outside | lists) == 1 else (sizes, False)


def _lists_examples(value: Any, size: int, is_ragged: bool) -> bool:
    if not _is_list(value) or len(value) != size:
        return False
    if is_ragged:
        return True
    # DataLoader turns each example's K strings into a list of K tuples, each with one string per example.
    is_transposed = isinstance(value, list) and all(type(x) is tuple and len(x) == size for x in value)
    is_square = any(_has_rows(each) and len(each) == size for each in contents(value).values())
    require(not (is_transposed or is_square), _AMBIGUOUS)
    return True


def _found(value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    if is_wanted(value):
        yield value
    elif node := unpacked(value):
        for child in node.children:
            yield from _found(child, is_wanted)


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple)
