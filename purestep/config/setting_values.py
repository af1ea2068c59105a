"""Lists a configuration's values by name, in the form in which they are stored, shown and compared.

Text for a user's own code may be a secret, so it appears there only as a digest.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from purestep.config import gin_registry
from purestep.config.config import arguments_in_force, environment_value, fill_macros
from purestep.config.gin_syntax import Config, Key, Macro, Reference, links, render
from purestep.utils.private import hide_text
from purestep.utils.reprs import strip_addresses

_RESOLVED_AT_LAUNCH = ("Experiment.shards", "Experiment.threads")


def bound_values(config: Config, shards: int, threads: int) -> dict[str, str]:
    """Returns each bound parameter's value, with macros filled in. It imports no module of the user's.

    `shards` and `threads` are the values in force, which a configuration may leave open.
    """
    values, private = config.values(), find_private_keys(config)
    bound = {}
    for key, value in values.items():
        if key.parameter and str(key) not in _RESOLVED_AT_LAUNCH:
            text = render(fill_macros(value, values))
            bound[str(key)] = hide_text(text) if key in private else text
    return bound | {"SHARDS": str(shards), "THREADS": str(threads)}


def effective_values(built: Config) -> dict[str, str]:
    """Returns the arguments of each call that a built configuration makes, defaults and constants included.

    A default may come from the environment, so all text for the user's own parts is hidden.
    """
    effective = {}
    for key, value in arguments_in_force(built).items():
        text = render(value)
        effective[short_name(key)] = text if gin_registry.is_built_in(key.selector) else hide_text(text)
    values = built.values()
    for link in (link for value in values.values() for link in links(value)):
        if isinstance(link, Macro) and Key("", link.name) not in values:
            value = environment_value(link) if link.variable else gin_registry.constant_value(link.name)
            effective[f"%{link.name}"] = hide_text(strip_addresses(repr(value)))
    return {name: value for name, value in effective.items() if name not in _RESOLVED_AT_LAUNCH}


def short_name(key: Key) -> str:
    """Returns a key's name without the module of its part, such as "xe/adamw.learning_rate"."""
    return str(key._replace(selector=_part_name(key.selector)))


def parameter_name(setting: str) -> str:
    """Returns a setting's name without its scope and its module, such as "adamw.learning_rate"."""
    return ".".join(setting.rpartition("/")[2].split(".")[-2:])


def find_private_keys(config: Config) -> set[Key]:
    """Returns the parameters of the user's own functions, and of the user's classes that serve as rewards."""
    if not config.outside_imports():
        return set()
    values, reward_parts = config.values(), set[str]()
    waiting = [value for key, value in values.items() if key.parameter == "rewards"]
    while waiting:
        for link in links(fill_macros(waiting.pop(), values)):
            if isinstance(link, Reference) and (name := _part_name(link.name)) not in reward_parts:
                reward_parts.add(name)
                waiting += [value for key, value in values.items() if _part_name(key.selector) == name]

    private = set()
    for key in values:
        name = _part_name(key.selector)
        is_class = name[:1].isupper()  # Only its name can tell, since its module mustn't be imported.
        may_hold_key = key.parameter and (name in reward_parts or not is_class)
        if may_hold_key and not is_built_in_parameter(name, key.parameter, config.imports):
            private.add(key)
    return private


def is_built_in_parameter(part_name: str, parameter: str, imports: Sequence[str]) -> bool:
    """Returns whether purestep has such a part with such a parameter, given a configuration's `imports`."""
    part = gin_registry.built_in_parts(imports).get(part_name)
    return part is not None and parameter in inspect.signature(part).parameters


def is_mutable_on_resume(setting: str, imports: Sequence[str] = ()) -> bool:
    """Returns whether the setting's class lists it in MUTABLE_ON_RESUME.

    That class is one that is registered, or else a built-in one that `imports` would bring.
    """
    selector, _, parameter = setting.rpartition("/")[2].rpartition(".")
    owners: list[Any] = [
        part for full, part in gin_registry.registered.items() if f".{full}".endswith(f".{selector}")
    ]
    owners = owners or [gin_registry.built_in_parts(imports).get(_part_name(selector))]
    return any(parameter in getattr(owner, "MUTABLE_ON_RESUME", ()) for owner in owners)


def _part_name(selector: str) -> str:
    return selector.rpartition("/")[2].rpartition(".")[2]
