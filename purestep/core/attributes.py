"""Handles what a forward pass leaves in a module's attributes, such as a cached mask or an auxiliary loss."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from purestep.core.trees import list_tensors
from purestep.core.vmap_support import is_vmapped

_ABSENT = object()


class Assignment(NamedTuple):
    """A value that the forward pass has assigned to an attribute of a module.

    Attributes:
        table: the module's `__dict__`, or its dictionary of buffers.
        key: the attribute's name.
        original: what the attribute held before.
        value: what the forward pass has assigned.
    """

    table: dict[str, Any]
    key: str
    original: Any
    value: Any


_SET_ASIDE: WeakKeyDictionary[nn.Module, list[Assignment]] = WeakKeyDictionary()
_MODELS_IN_BLOCK: WeakSet[nn.Module] = WeakSet()


@contextmanager
def set_attributes_aside(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    """Takes the tensors that the block assigns to attributes off the model, and keeps them for the next.

    So the user's model stays as it was, and can be copied and saved, while a cache is still filled only once.
    A module's other new attributes go along with its tensors, since they may describe the cache. In a module
    that got no tensor they stay: such an attribute may say that a library has installed its hooks.

    Args:
        model: the model that the block runs.
        modules: `list(model.modules())`, which a step makes only once.
    """
    if torch.compiler.is_compiling() or model in _MODELS_IN_BLOCK:
        yield
        return
    tables = [
        (module, table, table.copy())
        for module in modules
        if isinstance(module._buffers, dict)  # A scripted module's isn't.
        for table in (vars(module), module._buffers)
    ]
    for table, key, original, value in _SET_ASIDE.get(model, ()):
        if table.get(key, _ABSENT) is original:  # Otherwise the user has set it since.
            table[key] = value
    _MODELS_IN_BLOCK.add(model)
    try:
        yield
    finally:
        _MODELS_IN_BLOCK.discard(model)
        changes: dict[nn.Module, list[Assignment]] = defaultdict(list)
        for module, table, before in tables:
            if len(table) != len(before) or not all(map(is_, table.values(), before.values())):
                changes[module] += _list_assignments(table, before)
        kept = []
        for module, assignments in changes.items():
            if list_tensors([assignment.value for assignment in assignments]):
                _undo(assignments)
                if not _caches_weights(module):
                    kept += assignments
        if not is_vmapped():  # vmap's tensors are of no use outside of it.
            _SET_ASIDE[model] = kept


def _list_assignments(table: dict[str, Any], before: dict[str, Any]) -> list[Assignment]:
    return [
        Assignment(table, key, before.get(key, _ABSENT), value)
        for key, value in table.items()
        if before.get(key, _ABSENT) is not value
    ]


def _undo(assignments: list[Assignment]) -> None:
    for table, key, original, _ in assignments:
        if original is _ABSENT:
            del table[key]
        else:
            table[key] = original


def get_assignments(model: nn.Module) -> list[Assignment]:
    """Returns what is set aside for the model's next step. A change to the list reaches that step."""
    return _SET_ASIDE.setdefault(model, [])


def _caches_weights(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) or derives_weights(module)


def derives_weights(module: nn.Module) -> bool:
    """Returns whether a hook computes the module's weights, as with `weight_norm` and pruning."""
    hooks = module._forward_pre_hooks.values()
    return any(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def name_attribute(path: str, attribute: str) -> str:
    """Returns a name such as "model.encoder.training" for an `attribute` of the submodule at `path`."""
    return f"model.{path}.{attribute}" if path else f"model.{attribute}"
