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

from purestep.core.digests import leaf_digest

# The search is bounded, since a loss may reach a whole data set.
_MOST_DEPTH = 6
_MOST_MEMBERS = 200
_MOST_LIST_ITEMS = 8
_MOST_ELEMENTS = 10_000
_ATTRIBUTES_OF_EVERY_MODULE = set(vars(nn.Module()))


class _ModuleAttributes:
    """The plain attributes and buffers of one module, without its submodules."""

    def __init__(self, module: nn.Module) -> None:
        attributes = {name: x for name, x in vars(module).items() if name not in _ATTRIBUTES_OF_EVERY_MODULE}
        self.members = attributes | module._buffers


def find_changes(objects: Mapping[str, Any], action: Callable[[], object]) -> list[str]:
    """Calls `action`, and returns the paths of what it has changed inside the named `objects`.

    Example:
        >>> cache = {"calls": 0, "size": 3}
        >>> find_changes({"cache": cache}, lambda: cache.update(calls=1))
        ["cache['calls']"]
    """
    before = _summarise_all(objects)
    action()
    after = _summarise_all(objects)
    changed = [path for path in after if before.get(path) != after[path]]
    # What lies inside a changed container says nothing new.
    prefixes = tuple(f"{path}{mark}" for path in changed for mark in ".[")
    return [path for path in changed if not path.startswith(prefixes)]


def _summarise_all(objects: Mapping[str, Any]) -> dict[str, object]:
    """Returns a summary of each value inside the objects, by the shortest path to that value."""
    summaries = {}
    seen = {}  # It keeps each object alive, so that the object's id isn't used again.
    waiting = deque((name, value, _MOST_DEPTH) for name, value in objects.items())
    while waiting:
        path, value, depth = waiting.popleft()
        summary = _summarise(value)
        if summary is not None:
            summaries[path] = summary
        if depth and id(value) not in seen:
            seen[id(value)] = value
            for member_path, member in islice(_list_members(path, value), _MOST_MEMBERS):
                waiting.append((member_path, member, depth - 1))
    return summaries


def _summarise(value: Any) -> object:
    """Returns something that changes when the value does, or None for a value that only has members."""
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
    if isinstance(value, list | dict | set | deque):
        return len(value)
    return None


def _list_members(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what the value at `path` holds or refers to, each with the path that a message would show."""
    if isinstance(value, nn.Module):
        for module_path, module in value.named_modules(prefix=path):
            yield module_path, _ModuleAttributes(module)
    elif isinstance(value, _ModuleAttributes):
        yield from _prefix_names(path, value.members)
    elif isinstance(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            shown_key = key if isinstance(key, str | int) else index
            yield f"{path}[{shown_key!r}]", item
    elif isinstance(value, list | tuple | deque):
        for index, item in enumerate(islice(value, _MOST_LIST_ITEMS)):
            yield f"{path}[{index}]", item
    elif isinstance(value, partial):
        for part in (value.func, *value.args):
            yield path, part
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield type(value.__self__).__name__, value.__self__
        yield path, value.__func__
    elif inspect.isfunction(value):
        yield from _list_function_members(value)
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from _prefix_names(path, getattr(value, "__dict__", {}))


def _list_function_members(function: Any) -> Iterator[tuple[str, Any]]:
    """Yields a function's attributes, the globals that it names, and the variables of its closure."""
    yield from _prefix_names(function.__name__, vars(function))
    for name in function.__code__.co_names:
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable isn't assigned yet.
            continue


def _prefix_names(path: str, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        yield f"{path}.{name}", value
