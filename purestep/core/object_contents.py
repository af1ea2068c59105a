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


def contents(value: object) -> dict[str, Any]:
    """By path, every tensor, array and plain value that `value` reaches through items and attributes."""
    return dict(_walk(value, (), ()))


def _walk(value: Any, path: tuple[str, ...], parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    members = _members(value)
    if members is None:
        yield "/".join(path), value
    elif id(value) not in parents:
        for name, member in members.items():
            yield from _walk(member, (*path, str(name)), (*parents, id(value)))


def _members(value: Any) -> Mapping[Any, Any] | None:
    """None for a value that has no inside, or only one that isn't its own."""
    if isinstance(value, _OPAQUE) or inspect.ismodule(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"__self__": value.__self__}
    if inspect.isfunction(value):
        return inspect.getclosurevars(value).nonlocals or None
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)}
    return (slots | dict(getattr(value, "__dict__", {}))) or None
