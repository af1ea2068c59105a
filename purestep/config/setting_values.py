"""Lists a configuration's values by name, in the form in which they are stored, shown and compared.

A *setting* is a parameter by its name, such as "xe/adamw.learning_rate". Text for a user's own code may be a
secret, so it appears here only as a digest.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from purestep.config import gin_registry
from purestep.config.build import read_environment_variable
from purestep.config.gin_syntax import (
    Config,
    Key,
    Macro,
    Reference,
    fill_macros,
    find_links,
    part_name,
    render,
)
from purestep.config.references import list_arguments
from purestep.utils.reprs import hide_text, strip_addresses

_RESOLVED_AT_LAUNCH = ("Experiment.shards", "Experiment.threads")


def list_bound_values(config: Config, shards: int, threads: int) -> dict[str, str]:
    """Returns each bound parameter's value as text, with macros filled in. It imports no user's module.

    Args:
        config: any configuration, built or not.
        shards: the number of shards in force, which a configuration may leave open.
        threads: likewise, the number of threads.

    Example:
        >>> from purestep.config import gin_syntax
        >>> list_bound_values(gin_syntax.parse("RATE = 0.5\\nsgd.learning_rate = %RATE", "own.gin"), 2, 1)
        {'sgd.learning_rate': '0.5', 'SHARDS': '2', 'THREADS': '1'}
    """
    values = config.values()
    private_keys = find_private_keys(config)
    texts = {}
    for key, value in values.items():
        if key.parameter and str(key) not in _RESOLVED_AT_LAUNCH:
            text = render(fill_macros(value, values))
            texts[str(key)] = hide_text(text) if key in private_keys else text
    return texts | {"SHARDS": str(shards), "THREADS": str(threads)}


def list_effective_values(built: Config) -> dict[str, str]:
    """Returns the arguments of each call that a `built` configuration makes, with defaults and constants.

    A default may come from the environment, so all text for the user's own parts is hidden.
    """
    effective = {}
    for key, value in list_arguments(built).items():
        text = render(value)
        effective[short_name(key)] = text if gin_registry.is_built_in(key.selector) else hide_text(text)
    values = built.values()
    for link in find_links(list(values.values())):
        if isinstance(link, Macro) and Key("", link.name) not in values:
            value = (
                read_environment_variable(link) if link.variable else gin_registry.constant_value(link.name)
            )
            effective[f"%{link.name}"] = hide_text(strip_addresses(repr(value)))
    return {name: value for name, value in effective.items() if name not in _RESOLVED_AT_LAUNCH}


def short_name(key: Key) -> str:
    """Returns a key's name without the module of its part, such as "xe/adamw.learning_rate"."""
    return str(key._replace(selector=part_name(key.selector)))


def parameter_name(setting: str | Key) -> str:
    """Returns a setting's name without its scope and its module, such as "adamw.learning_rate"."""
    return ".".join(str(setting).rpartition("/")[2].split(".")[-2:])


def find_private_keys(config: Config) -> set[Key]:
    """Returns the keys of `config` whose texts may be secrets.

    Those are the parameters of the user's own functions, and of the user's classes that serve as rewards.
    """
    if not config.outside_imports():
        return set()
    values = config.values()
    reward_parts = _find_reward_parts(values)
    private_keys = set()
    for key in values:
        name = part_name(key.selector)
        is_class = name[:1].isupper()  # Only its name can tell, since its module mustn't be imported.
        may_hold_secret = key.parameter and (name in reward_parts or not is_class)
        if may_hold_secret and not is_built_in_parameter(name, key.parameter, config.imports):
            private_keys.add(key)
    return private_keys


def _find_reward_parts(values: dict[Key, Any]) -> set[str]:
    """Returns the names of the parts that a parameter `rewards` leads to, directly or through others."""
    names = set()
    waiting = [value for key, value in values.items() if key.parameter == "rewards"]
    while waiting:
        for link in find_links(fill_macros(waiting.pop(), values)):
            name = part_name(link.name)
            if isinstance(link, Reference) and name not in names:
                names.add(name)
                waiting += [value for key, value in values.items() if part_name(key.selector) == name]
    return names


def is_built_in_parameter(name: str, parameter: str, imports: Sequence[str]) -> bool:
    """Returns whether purestep has a part `name` with that `parameter`, given a configuration's `imports`."""
    part = gin_registry.built_in_parts(imports).get(name)
    return part is not None and parameter in inspect.signature(part).parameters


def is_mutable_on_resume(setting: str, imports: Sequence[str] = ()) -> bool:
    """Returns whether the setting's class lists it in MUTABLE_ON_RESUME.

    Args:
        setting: a name such as "Experiment.workers".
        imports: a configuration's imports. If no such class is registered, they may bring a built-in one.
    """
    selector, _, parameter = setting.rpartition("/")[2].rpartition(".")
    parts: list[Any] = [
        part for name, part in gin_registry.registered.items() if f".{name}".endswith(f".{selector}")
    ]
    if not parts:
        parts = [gin_registry.built_in_parts(imports).get(part_name(selector))]
    return any(parameter in getattr(part, "MUTABLE_ON_RESUME", ()) for part in parts)
