"""Digests of the functions and the model that `fit` and `tune` are given.

A digest only tells when to look closely: after an edit, a resume computes recorded steps again, and judges
the edit by what they give now.

The digests are of bytecode, and of the values that it refers to, because source code would miss edits. In a
notebook or at the prompt a function has no file. And the same source computes something else once a global,
a closure's variable or `args.weight` has another value. Runs store these digests, so they must not change.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from purestep.core.digests import leaf_digest
from purestep.utils.hashing import hash_bytes
from purestep.utils.reprs import strip_addresses
from purestep.utils.user_code import is_user_file

# A function may refer to a whole dataset, so only the beginning of a large value counts.
_MOST_DEPTH = 6
_MOST_ITEMS = 50
_MOST_ELEMENTS = 10_000


def digest_code(function: Any) -> str:
    """Returns a digest of the code of `function`, and of the helpers and the values that it refers to."""
    return _digest_texts(_describe(function, _MOST_DEPTH, set()))


def digest_model(model: nn.Module) -> str:
    """Returns a digest of the `model`'s layers, their classes' code, and any Hugging Face configuration."""
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    config_texts = [config.to_json_string() for config in configs if hasattr(config, "to_json_string")]
    texts = [repr(model), *dict.fromkeys(config_texts)]
    seen: set[int] = set()
    for module_class in dict.fromkeys(map(type, model.modules())):
        texts += _describe(module_class, _MOST_DEPTH, seen)
    return _digest_texts(texts)


def get_name(value: Any) -> str:
    """Returns the name of `value` if that is a function, also inside a `partial`, or else of its class."""
    value = getattr(value, "func", value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _digest_texts(texts: Iterable[str]) -> str:
    return hash_bytes(strip_addresses("\n".join(texts)).encode(errors="replace"))


def _describe(value: Any, depth: int, seen: set[int]) -> Iterator[str]:
    """Yields texts that change with the value. `seen` has the ids of the objects described so far."""
    if value is None or isinstance(value, int | float | str | bytes):
        yield repr(value)
    elif isinstance(value, nn.Parameter):
        return  # A parameter changes when the user loads the trained weights.
    elif isinstance(value, Tensor):
        yield "sparse" if value.is_sparse else leaf_digest(value.detach().reshape(-1)[:_MOST_ELEMENTS])
    elif isinstance(value, np.ndarray):
        yield repr(value.reshape(-1)[:_MOST_ELEMENTS].tolist())
    elif depth > 0 and id(value) not in seen and not isinstance(value, ModuleType):
        seen.add(id(value))
        for part in islice(_list_parts(value), _MOST_ITEMS):
            yield from _describe(part, depth - 1, seen)


def _list_parts(value: Any) -> Iterator[Any]:
    """Yields what a container, a function, a class or another object is made of."""
    if isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, CodeType):  # The names of its variables and its line numbers don't count.
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):  # A set's order differs from process to process.
        yield from sorted(map(repr, islice(value, _MOST_ITEMS)))
    elif inspect.isfunction(value) or inspect.isclass(value):
        yield from _list_parts_of_definition(value)
    else:  # such as a criterion, or argparse's `args`
        fields = getattr(value, "__dict__", {})
        yield type(value)
        if isinstance(value, nn.Module):
            yield from (repr(value), fields.get("_buffers"))
        elif type(value).__name__.endswith("Namespace") or _is_defined_by_user(type(value)):
            yield from fields.values()


def _list_parts_of_definition(definition: Any) -> Iterator[Any]:
    """Yields what a function or a class is made of. Of a library's it yields only the name."""
    if not _is_defined_by_user(definition):
        yield definition.__qualname__
    elif inspect.isclass(definition):
        yield from (member for member in vars(definition).values() if inspect.isfunction(member))
        yield from definition.__bases__
    else:
        yield from (definition.__code__, definition.__defaults__, definition.__kwdefaults__)
        for cell in definition.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable isn't assigned yet.
                continue
        scope = definition.__globals__
        yield from (scope[name] for name in _list_global_names(definition.__code__) if name in scope)


def _list_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_global_names(constant)


def _is_defined_by_user(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__ or "")
    file = getattr(module, "__file__", None)
    return definition.__module__ != "builtins" and (file is None or is_user_file(file))
