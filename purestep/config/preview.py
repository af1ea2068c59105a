"""A stored configuration as plain objects, for reading it without importing or building anything."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from purestep.config.expansion import MAX_DEPTH
from purestep.config.gin_syntax import Config, Key, Macro, Reference
from purestep.utils.errors import require


def outline(config: Config) -> Any:
    """The experiment. Each call is an object whose attributes are the arguments that are bound."""
    values = config.values()

    def resolved(value: Any, scope: tuple[str, ...], calls: int) -> Any:
        if isinstance(value, Macro):
            return resolved(values.get(Key("", value.name)), tuple(value.name.split("/")), calls)
        if isinstance(value, list | tuple):
            return [resolved(item, scope, calls) for item in value]
        if not isinstance(value, Reference):
            return value
        # Reading has refused any other way to get this deep.
        require(calls <= MAX_DEPTH, f"In the stored configuration, @{value.name} refers to itself.")
        *own_scope, name = value.name.split("/")
        scope = tuple(own_scope) or scope
        arguments = {
            key.parameter: bound
            for depth in range(len(scope) + 1)
            for key, bound in values.items()
            if key.parameter and key.scope == "/".join(scope[:depth]) and _last(key.selector) == _last(name)
        }
        return SimpleNamespace(
            **{parameter: resolved(x, scope, calls + 1) for parameter, x in arguments.items()}
        )

    return resolved(Reference("Experiment", called=True), (), calls=0)


def walk_fields(value: Any) -> Iterator[tuple[Any, str]]:
    """Yields each object in an outline or in a built part, with the name of each of its fields."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from walk_fields(item)
    elif isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        for field, item in getattr(value, "__dict__", {}).items():
            yield value, field
            yield from walk_fields(item)


def _last(selector: str) -> str:
    return selector.rpartition(".")[2]
