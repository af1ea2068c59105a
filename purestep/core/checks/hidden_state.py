"""Names what changes from call to call in Python objects, such as a counter or a generator."""

import inspect
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from purestep.core.trees import leaf_digest

_MOST_DEPTH, _MOST_ITEMS, _MOST_ELEMENTS = 6, 200, 10_000


def find_changes(objects: Mapping[str, Any], action: Callable[[], object]) -> list[str]:
    """Calls `action`, and returns the paths of what it has changed inside the named `objects`."""
    before = _snapshot(objects)
    action()
    after = _snapshot(objects)
    changed = [path for path in after if before.get(path) != after[path]]
    # What lies inside a changed container says nothing new.
    containers = tuple(f"{path}{mark}" for path in changed for mark in ".[")
    return [path for path in changed if not path.startswith(containers)]


def _snapshot(objects: Mapping[str, Any]) -> dict[str, object]:
    """It goes breadth first, so that a value is named by its shortest path."""
    values, seen = {}, {}  # `seen` keeps each object alive, so that its id isn't used again.
    waiting = deque((name, value, _MOST_DEPTH) for name, value in objects.items())
    while waiting:
        path, value, depth = waiting.popleft()
        if (summary := _summarise(value)) is not None:
            values[path] = summary
        if depth and id(value) not in seen:
            seen[id(value)] = value
            waiting += [
                (own, member, depth - 1) for own, member in islice(_members(path, value), _MOST_ITEMS)
            ]
    return values


def _summarise(value: Any) -> object:
    if isinstance(value, int | float | str | itertools.count):
        return repr(value)
    if isinstance(value, torch.Generator):
        return leaf_digest(value.get_state())
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        return leaf_digest(value.detach().reshape(-1)[:_MOST_ELEMENTS])
    if isinstance(value, np.ndarray):
        return value.reshape(-1)[:_MOST_ELEMENTS].tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    if isinstance(value, random.Random):
        return hash(value.getstate())
    return len(value) if isinstance(value, list | dict | set | deque) else None


def _members(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        for prefix, module in value.named_modules(prefix=path):
            members = {name: x for name, x in vars(module).items() if name not in _MODULE_ATTRIBUTES}
            yield prefix, _Attributes(members | module._buffers)
    elif isinstance(value, _Attributes):
        yield from ((f"{path}.{name}", member) for name, member in value.members.items())
    elif isinstance(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            yield f"{path}[{key if isinstance(key, str | int) else index!r}]", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(islice(value, 8)))
    elif isinstance(value, partial):
        yield from ((path, part) for part in (value.func, *value.args))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield from ((type(value.__self__).__name__, value.__self__), (path, value.__func__))
    elif inspect.isfunction(value):
        yield from ((f"{value.__name__}.{name}", member) for name, member in vars(value).items())
        yield from ((x, value.__globals__[x]) for x in value.__code__.co_names if x in value.__globals__)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # It isn't assigned yet.
                continue
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from ((f"{path}.{name}", member) for name, member in getattr(value, "__dict__", {}).items())


class _Attributes:
    """Those of one module, without its submodules."""

    def __init__(self, members: dict[str, Any]) -> None:
        self.members = members


_MODULE_ATTRIBUTES = set(vars(nn.Module()))
