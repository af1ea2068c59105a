"""Shows a stored configuration's experiment as plain objects, without importing or building anything."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from purestep.config.expansion_limits import MAX_DEPTH
from purestep.config.gin_syntax import Config, Key, Macro, Reference, part_name
from purestep.utils.errors import require


def preview_experiment(config: Config) -> Any:
    """Returns the experiment of `config`, with a `SimpleNamespace` of its bound arguments for each call.

    Defaults are missing, since only the imported parts know them.

    Example:
        >>> from purestep.config import gin_syntax
        >>> text = "Experiment.stages = [@xe/Stage()]\\nxe/Stage.steps = %STEPS\\nSTEPS = 5"
        >>> preview_experiment(gin_syntax.parse(text, "config.gin"))
        namespace(stages=[namespace(steps=5)])
    """
    values = config.values()

    def resolve(value: Any, scope: tuple[str, ...], calls: int) -> Any:
        if isinstance(value, Macro):
            return resolve(values.get(Key("", value.name)), tuple(value.name.split("/")), calls)
        if isinstance(value, list | tuple):
            return [resolve(item, scope, calls) for item in value]
        if not isinstance(value, Reference):
            return value
        # Reading has refused any other way to get this deep.
        require(calls <= MAX_DEPTH, f"In the stored configuration, @{value.name} refers to itself.")
        scope = tuple(value.name.split("/")[:-1]) or scope
        arguments = {}
        for depth in range(len(scope) + 1):  # A narrower scope overrides a wider one.
            for key, argument in values.items():
                is_in_scope = key.parameter and key.scope == "/".join(scope[:depth])
                if is_in_scope and part_name(key.selector) == part_name(value.name):
                    arguments[key.parameter] = argument
        return SimpleNamespace(
            **{parameter: resolve(argument, scope, calls + 1) for parameter, argument in arguments.items()}
        )

    return resolve(Reference("Experiment", called=True), (), calls=0)


def walk_fields(value: Any) -> Iterator[tuple[Any, str]]:
    """Yields each object inside `value`, a preview or a built part, with the name of each of its fields."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from walk_fields(item)
    elif isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        for field, item in getattr(value, "__dict__", {}).items():
            yield value, field
            yield from walk_fields(item)
