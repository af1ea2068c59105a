"""Moves a batch to the device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from purestep.core.trees import Tree, map_tensors


def to_device(tree: Tree, device: torch.device) -> Tree:
    """On CUDA the copies run from pinned memory on a stream of their own, beside the step before."""
    if device.type != "cuda":
        return map_tensors(lambda leaf: leaf.to(device), tree)
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)

    def moved(leaf: Any) -> Any:
        # A PackedSequence keeps its batch sizes on the host.
        if isinstance(leaf, PackedSequence) or not leaf.is_cpu:
            return leaf.to(device)
        with torch.cuda.stream(copying):
            copy = _pinned(leaf).to(device, non_blocking=True)
        copy.record_stream(computing)  # Or a later batch could take its memory while the step reads it.
        return copy

    tree = map_tensors(moved, tree, whole=(PackedSequence,))
    computing.wait_stream(copying)
    return tree


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pinned(tensor: Tensor) -> Tensor:
    """Unlike `pin_memory`, this also takes an expanded tensor."""
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
