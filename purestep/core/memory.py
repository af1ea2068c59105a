"""Spares a device's memory, and says what to change if it still runs out."""

import gc
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor, nn

from purestep.core.state import TrainState
from purestep.utils.errors import UserError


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
        if not (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise UserError(f"The memory doesn't suffice for {what}. {advice}\n{error}") from None


def replace_memory_(tensor: Tensor, values: Tensor) -> None:
    """Gives the tensor new memory on its device, with `values` from the host. It lets go of the old first."""
    device = tensor.device
    tensor.data = tensor.new_empty(0)
    tensor.data = values.to(device, copy=True)


@contextmanager
def keeping_values_on_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Copies the tensors to the host, and after the block writes those values back into them."""
    originals = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, original in originals:
            tensor.detach().copy_(original)


@contextmanager
def waiting_on_host(model: nn.Module) -> Iterator[None]:
    """Moves a model's tensors off the GPU for the length of the block."""
    devices = [(x, x.device) for x in (*model.parameters(), *model.buffers()) if x.is_cuda]
    try:
        for tensor, _ in devices:
            tensor.data = tensor.data.cpu()
        yield
    except BaseException as error:
        cause = error if devices else None
        while cause:  # Its frames would keep the block's own model on the GPU.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        if devices:
            gc.collect()  # The block's own models have cycles, and may take the room that this one needs.
        for tensor, device in devices:
            tensor.data = tensor.data.to(device)


@contextmanager
def borrowing(state: TrainState) -> Iterator[TrainState]:
    """Gives an equal state in the same memory, for the block to overwrite. Then `state` is as it was.

    Its values wait on the host meanwhile, since a device may have no room for a second state. The frozen
    weights aren't copied, so those must stay as they are.
    """
    changing: Any = state.replace(frozen={})
    leaves, structure = optree.tree_flatten(changing)
    borrowed: Any = optree.tree_unflatten(structure, leaves)
    with keeping_values_on_host(leaves):
        yield borrowed.replace(frozen=state.frozen)
