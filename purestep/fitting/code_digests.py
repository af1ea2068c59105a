"""Digests of the code that `fit` is given, which in a notebook has no file.

They only tell when to look closely: a resume judges an edit by what a recorded step gives now.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from purestep.core.trees import leaf_digest
from purestep.utils.reprs import strip_addresses
from purestep.utils.user_code import is_users

_MOST_DEPTH, _MOST_ITEMS, _MOST_ELEMENTS = 6, 50, 10_000


def digest_code(function: Any) -> str:
    """Returns a digest of a function's code, and of the helpers and the values that it refers to."""
    return _digest(_describe(function, _MOST_DEPTH, set()))


def digest_model(model: nn.Module) -> str:
    """Returns a digest of the model's layers, their classes' code, and any Hugging Face configuration."""
    configs = (getattr(module, "config", None) for module in model.modules())
    texts = [repr(model), *dict.fromkeys(x.to_json_string() for x in configs if hasattr(x, "to_json_string"))]  # type: ignore[union-attr]
    seen: set[int] = set()
    for module_class in dict.fromkeys(map(type, model.modules())):
        texts += _describe(module_class, _MOST_DEPTH, seen)
    return _digest(iter(texts))


def name_of(part: Any) -> str:
    """Returns the name of a function, also inside a `partial`, or of an object's class."""
    part = getattr(part, "func", part)
    return getattr(part, "__qualname__", type(part).__qualname__)


def _digest(texts: Iterator[str]) -> str:
    return hashlib.sha256(strip_addresses("\n".join(texts)).encode(errors="replace")).hexdigest()


def _describe(value: Any, depth: int, seen: set[int]) -> Iterator[str]:
    """Yields texts that change with the value. Of a large one they cover the beginning."""
    if value is None or isinstance(value, int | float | str | bytes):
        yield repr(value)
    elif isinstance(value, nn.Parameter):
        return  # It changes when the user loads the trained weights.
    elif isinstance(value, Tensor):
        yield leaf_digest(value.detach().reshape(-1)[:_MOST_ELEMENTS]) if not value.is_sparse else "sparse"
    elif isinstance(value, np.ndarray):
        yield repr(value.reshape(-1)[:_MOST_ELEMENTS].tolist())
    elif depth and id(value) not in seen and not isinstance(value, ModuleType):
        seen.add(id(value))
        for part in islice(_parts_of(value), _MOST_ITEMS):
            yield from _describe(part, depth - 1, seen)


def _parts_of(value: Any) -> Iterator[Any]:
    if isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, CodeType):  # Without its names of variables and its line numbers.
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):  # Their order differs from process to process.
        yield from sorted(map(repr, islice(value, _MOST_ITEMS)))
    elif inspect.isfunction(value) or inspect.isclass(value):
        yield from _parts_of_definition(value)
    else:  # such as a criterion, or argparse's `args`
        fields = getattr(value, "__dict__", {})
        yield type(value)
        if isinstance(value, nn.Module):
            yield from (repr(value), fields.get("_buffers"))
        elif type(value).__name__.endswith("Namespace") or _is_users(type(value)):
            yield from fields.values()


def _parts_of_definition(definition: Any) -> Iterator[Any]:
    if not _is_users(definition):
        yield definition.__qualname__
    elif inspect.isclass(definition):
        yield from (member for member in vars(definition).values() if inspect.isfunction(member))
        yield from definition.__bases__
    else:
        yield from (definition.__code__, definition.__defaults__, definition.__kwdefaults__)
        for cell in definition.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # It isn't assigned yet.
                continue
        scope = definition.__globals__
        yield from (scope[name] for name in _global_names(definition.__code__) if name in scope)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_users(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__ or "")
    file = getattr(module, "__file__", None)
    return definition.__module__ != "builtins" and (file is None or is_users(file))
