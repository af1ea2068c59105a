"""Puts a module back as it was, and copies one without its memory."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from purestep.core.attributes import assignments_of, setting_attributes_aside


class Snapshot:
    """A model as it is now: its layers, hooks and attributes, and the memory that each tensor points to."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._assignments = model, list(assignments_of(model))
        containers: list[Any] = [vars(module) for module in model.modules()]
        containers += [
            x for table in containers for x in table.values() if type(x) in (dict, OrderedDict, list, set)
        ]
        self._containers = [(container, container.copy()) for container in containers]
        self._tensors = [
            (x, x.data, x.grad, x.requires_grad) for x in (*model.parameters(), *model.buffers()) if x.is_leaf
        ]

    def restore(self) -> None:
        """Makes the model that again. The containers stay the same objects, since a hook's handle has one."""
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, data, grad, requires_grad in self._tensors:
            tensor.grad = None
            tensor.data, tensor.grad, tensor.requires_grad = data, grad, requires_grad
        assignments_of(self._model)[:] = self._assignments


@contextmanager
def leaving_unchanged(model: nn.Module) -> Iterator[None]:
    """Afterwards the model is as it was, unless the block has written into one of its tensors."""
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def trying_out(model: nn.Module) -> Iterator[None]:
    """The block for passes that don't count. What they leave in the model stays there until it ends."""
    with leaving_unchanged(model), setting_attributes_aside(model, list(model.modules())):
        yield


def copy_structure(model: nn.Module) -> nn.Module:
    """Returns a deep copy whose parameters and buffers share their memory with the model's."""
    copies: dict[int, Any] = {id(x): nn.Parameter(x.data, x.requires_grad) for x in model.parameters()}
    attributes = (value for module in model.modules() for value in vars(module).values())
    copies |= {id(x): x.detach() for x in (*model.buffers(), *attributes) if isinstance(x, Tensor)}
    return copy.deepcopy(model, copies)
