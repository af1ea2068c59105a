"""What a forward pass leaves in a module's plain attributes, such as a cached mask or an auxiliary loss."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from purestep.core.trees import tensors_in
from purestep.core.vmapping import is_vmapped

_ABSENT = object()


class Assignment(NamedTuple):
    """The forward pass has put `value` under `key` of a module's `table`, where `original` stood."""

    table: dict[str, Any]
    key: str
    original: Any
    value: Any


_SET_ASIDE: WeakKeyDictionary[nn.Module, list[Assignment]] = WeakKeyDictionary()
_IN_BLOCK: WeakSet[nn.Module] = WeakSet()


@contextmanager
def setting_attributes_aside(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    """Takes the tensors that the block assigns to the model's `modules` off them, and gives them to the next.

    So the user's model stays as it was, and can be copied and saved, while a cache is still filled only once.
    A module's other attributes go along with its tensors, since they may describe the cache. Without any they
    stay: one may say that a library has installed its hooks.
    """
    if torch.compiler.is_compiling() or model in _IN_BLOCK:
        yield
        return
    modules = [module for module in modules if isinstance(module._buffers, dict)]  # and not a scripted one
    tables = [table for module in modules for table in (vars(module), module._buffers)]
    originals = [table.copy() for table in tables]
    for table, key, original, value in _SET_ASIDE.get(model, ()):
        if table.get(key, _ABSENT) is original:  # Or the user has set it since.
            table[key] = value
    _IN_BLOCK.add(model)
    try:
        yield
    finally:
        _IN_BLOCK.discard(model)
        changes: dict[nn.Module, list[Assignment]] = defaultdict(list)
        for index, (table, before) in enumerate(zip(tables, originals, strict=True)):
            if len(table) != len(before) or not all(map(is_, table.values(), before.values())):
                keys = [key for key, value in table.items() if before.get(key, _ABSENT) is not value]
                changes[modules[index // 2]] += [
                    Assignment(table, x, before.get(x, _ABSENT), table[x]) for x in keys
                ]
        kept = []
        for module, assignments in changes.items():
            if tensors_in([assignment.value for assignment in assignments]):
                _take_back(assignments)
                kept += [] if _caches_weights(module) else assignments
        if not is_vmapped():  # Its tensors are of no use outside.
            _SET_ASIDE[model] = kept


def _take_back(assignments: list[Assignment]) -> None:
    for table, key, original, _ in assignments:
        if original is _ABSENT:
            del table[key]
        else:
            table[key] = original


def assignments_of(model: nn.Module) -> list[Assignment]:
    """Returns what is set aside for the model's next step. A change to the list reaches that step."""
    return _SET_ASIDE.setdefault(model, [])


def _caches_weights(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) or derives_weights(module)


def derives_weights(module: nn.Module) -> bool:
    """Whether a hook computes its weights into an attribute, as with `weight_norm` and pruning."""
    return any(type(x).__module__.startswith("torch.nn.utils.") for x in module._forward_pre_hooks.values())


def name_attribute(path: str, attribute: str) -> str:
    """Returns a name for messages, such as "model.encoder.training". The model's own `path` is empty."""
    return ".".join(filter(None, ("model", path, attribute)))
