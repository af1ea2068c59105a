"""Chooses a process's device, and moves batches to it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from purestep.core.trees import Tree, map_tensors
from purestep.utils.errors import require


def choose_device(name: str | torch.device | None) -> torch.device:
    """Returns the device with this `name`, as from `--device`. By default it is a GPU if there is one."""
    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type != "cuda":
        return device
    require(
        torch.cuda.is_available(),
        f"The device is cuda, but torch {torch.__version__} sees no GPU. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or choose the device cpu.",
    )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def to_device(tree: Tree, device: torch.device) -> Tree:
    """Returns the `tree` with each tensor on `device`.

    On CUDA the copies run from pinned memory on a stream of their own, beside the step before.
    """
    if device.type != "cuda":
        return map_tensors(lambda leaf: leaf.to(device), tree)
    computing = torch.cuda.current_stream(device)
    copying = _copying_stream(device)

    def move(leaf: Any) -> Any:
        # A PackedSequence keeps its batch sizes on the host.
        if isinstance(leaf, PackedSequence) or not leaf.is_cpu:
            return leaf.to(device)
        with torch.cuda.stream(copying):
            copy = _pin(leaf).to(device, non_blocking=True)
        copy.record_stream(computing)  # Or a later batch could take its memory while the step reads it.
        return copy

    tree = map_tensors(move, tree, whole=(PackedSequence,))
    computing.wait_stream(copying)
    return tree


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pin(tensor: Tensor) -> Tensor:
    """Returns the tensor in pinned memory. Unlike `pin_memory`, this also takes an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
