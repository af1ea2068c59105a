"""Spares a device's memory, and says what to change if it still runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor

from purestep.base.errors import UserError
from purestep.core.state import TrainState


@contextmanager
def explaining_lack_of_memory(what: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into a `UserError`.

    Args:
        what: what the block needs the memory for, such as "evaluating 64 examples at once".
        advice: a sentence that names the settings to change.
    """
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"The memory doesn't suffice for {what}. {advice}\n{error}") from None


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def replace_memory_(tensor: Tensor, values: Tensor) -> None:
    """Gives the tensor new memory on its device, with `values` from the host. It lets go of the old first."""
    device = tensor.device
    tensor.data = tensor.new_empty(0)
    tensor.data = values.to(device, copy=True)


@contextmanager
def borrowing(state: TrainState) -> Iterator[TrainState]:
    """Gives an equal state in the same memory, for the block to overwrite. Then `state` is as it was.

    Its values wait on the host meanwhile, since a device may have no room for a second state. The frozen
    weights aren't copied, so those must stay as they are.
    """
    changing: Any = state.replace(frozen={})
    leaves, structure = optree.tree_flatten(changing)
    originals = [leaf.detach().to("cpu", copy=True) for leaf in leaves]
    borrowed: Any = optree.tree_unflatten(structure, leaves)
    try:
        yield borrowed.replace(frozen=state.frozen)
    finally:
        for leaf, original in zip(leaves, originals, strict=True):
            leaf.detach().copy_(original)
