"""Puts a module back as it was, and copies a module without its memory."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from purestep.core.attributes import get_assignments, set_attributes_aside


class Snapshot:
    """A record of a model as it is now: its layers, hooks and attributes, and the memory of each tensor.

    It doesn't copy that memory, so it can't take back a write into a tensor.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._assignments = list(get_assignments(model))
        containers: list[Any] = [vars(module) for module in model.modules()]
        for module in model.modules():
            containers += [x for x in vars(module).values() if type(x) in (dict, OrderedDict, list, set)]
        self._containers = [(container, container.copy()) for container in containers]
        self._tensors = [
            (tensor, tensor.data, tensor.grad, tensor.requires_grad)
            for tensor in (*model.parameters(), *model.buffers())
            if tensor.is_leaf
        ]

    def restore(self) -> None:
        """Puts the model back as it was when the snapshot was made."""
        # The containers stay the same objects, since a hook's handle points to one.
        for container, content in self._containers:
            container.clear()
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)
        for tensor, data, grad, requires_grad in self._tensors:
            tensor.grad = None
            tensor.data = data
            tensor.grad = grad
            tensor.requires_grad = requires_grad
        get_assignments(self._model)[:] = self._assignments


@contextmanager
def restore_afterwards(model: nn.Module) -> Iterator[None]:
    """Puts `model` back as it was after the block, except for what the block has written into its tensors."""
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def isolate_trial(model: nn.Module) -> Iterator[None]:
    """Makes a block for passes that don't count. What they leave in `model` stays only until it ends."""
    with restore_afterwards(model), set_attributes_aside(model, list(model.modules())):
        yield


def copy_structure(model: nn.Module) -> nn.Module:
    """Returns a deep copy whose parameters and buffers share their memory with those of `model`."""
    copies: dict[int, Any] = {}  # by the original's id, as `deepcopy` takes them
    for param in model.parameters():
        copies[id(param)] = nn.Parameter(param.data, param.requires_grad)
    for buffer in model.buffers():
        copies[id(buffer)] = buffer.detach()
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor):
                copies[id(value)] = value.detach()
    return copy.deepcopy(model, copies)
