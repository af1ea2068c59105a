"""A stored configuration as plain objects, for reading it without importing or building anything."""

from types import SimpleNamespace
from typing import Any

from purestep.config.gin_syntax import Config, Key, Macro, Reference


def outline(config: Config) -> Any:
    """The experiment. Each call is an object whose attributes are the arguments that are bound."""
    values = config.values()

    def resolved(value: Any, scope: tuple[str, ...]) -> Any:
        if isinstance(value, Macro):
            return resolved(values.get(Key("", value.name)), tuple(value.name.split("/")))
        if isinstance(value, list | tuple):
            return [resolved(item, scope) for item in value]
        if not isinstance(value, Reference):
            return value
        *own_scope, name = value.name.split("/")
        scope = tuple(own_scope) or scope
        arguments = {
            key.parameter: bound
            for depth in range(len(scope) + 1)
            for key, bound in values.items()
            if key.parameter and key.scope == "/".join(scope[:depth]) and _last(key.selector) == _last(name)
        }
        return SimpleNamespace(**{parameter: resolved(x, scope) for parameter, x in arguments.items()})

    return resolved(Reference("Experiment", called=True), ())


def _last(selector: str) -> str:
    return selector.rpartition(".")[2]
