"""Looks inside objects that aren't pytrees, such as a key/value cache, for what they hide or change."""

import dataclasses
import functools
import inspect
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_OPAQUE = (Tensor, np.ndarray, str, bytes, type, logging.Logger)


def find_contents(value: object) -> dict[str, Any]:
    """Returns every tensor, array and plain value that `value` reaches through items and attributes, by path.

    Example:
        >>> from types import SimpleNamespace
        >>> find_contents(SimpleNamespace(sizes=[2, 3], name="a"))
        {'sizes/0': 2, 'sizes/1': 3, 'name': 'a'}
    """
    return dict(_walk(value, (), ()))


def _walk(value: Any, path: tuple[str, ...], parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    members = _get_members(value)
    if members is None:
        yield "/".join(path), value
    elif id(value) not in parents:
        for name, member in members.items():
            yield from _walk(member, (*path, str(name)), (*parents, id(value)))


def _get_members(value: Any) -> Mapping[Any, Any] | None:
    """Returns a value's items or attributes, or None if it has none that belong to it alone."""
    if isinstance(value, _OPAQUE) or inspect.ismodule(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        names = getattr(value, "_fields", range(len(value)))
        return dict(zip(names, value, strict=True))
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"__self__": value.__self__}
    if inspect.isfunction(value):
        return inspect.getclosurevars(value).nonlocals or None
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    members = {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)}
    members.update(getattr(value, "__dict__", {}))
    return members or None
