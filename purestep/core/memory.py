"""Spares a device's memory, and says what to change if it still runs out."""

import gc
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch import Tensor, nn

from purestep.core.fsdp.pieces import get_piece
from purestep.core.lazy_tensors import materialize
from purestep.core.state import TrainState
from purestep.utils.errors import UserError


@contextmanager
def explain_lack_of_memory(what: str, advice: str) -> Iterator[None]:
    """Turns running out of memory in the block into a `UserError`.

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
    """Gives `tensor` new memory on its device, with `values` from the host. The old memory is freed first."""
    device = tensor.device
    tensor.data = tensor.new_empty(0)
    tensor.data = materialize(values).to(device, copy=True)


@contextmanager
def back_up_on_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Copies the `tensors` to the host, and after the block writes those values back into them."""
    backups = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, backup in backups:
            tensor.detach().copy_(backup)


@contextmanager
def park_on_host(model: nn.Module) -> Iterator[None]:
    """Moves a model's tensors off the GPU for the length of the block."""
    devices = [(x, x.device) for x in (*model.parameters(), *model.buffers()) if x.is_cuda]
    try:
        for tensor, _ in devices:
            tensor.data = tensor.data.cpu()
        yield
    except BaseException as error:
        if devices:
            _clear_frames(error)  # They would keep a model that the block has built on the GPU.
        raise
    finally:
        if devices:
            gc.collect()  # The block's models have cycles, and may take the room that this one needs.
        for tensor, device in devices:
            tensor.data = tensor.data.to(device)


def _clear_frames(error: BaseException | None) -> None:
    """Frees the local variables in the traceback of an error, and in those of its causes."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@contextmanager
def borrow_state(state: TrainState) -> Iterator[TrainState]:
    """Gives the block an equal state in the same memory, to overwrite. Afterwards `state` is as it was.

    The values wait on the host meanwhile, since a device may have no room for a second state. The frozen
    weights aren't copied, so the block must leave those as they are.
    """
    without_frozen: Any = state.replace(frozen={})
    leaves, structure = optree.tree_flatten(without_frozen)
    borrowed: Any = optree.tree_unflatten(structure, leaves)  # Its dictionaries are new.
    with back_up_on_host(map(get_piece, leaves)):
        yield borrowed.replace(frozen=state.frozen)
