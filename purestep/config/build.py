"""Checks a configuration and builds its experiment.

gin is silent about a mistyped macro or scope. Following the references from `Experiment` finds them.
"""

import inspect
import os
import types
import typing
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import gin

from purestep.config import gin_registry
from purestep.config.expansion import MAX_DEPTH, MAX_LINKS
from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import (
    COMMAND_LINE,
    CONFIG_ROOT,
    Binding,
    Config,
    Key,
    Macro,
    Reference,
    links,
    map_leaves,
    require_few_bytes,
)
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError, did_you_mean, require

_EXPERIMENT, _STAGE = gin_registry.selector_of(Experiment), gin_registry.selector_of(Stage)
_Step = tuple[Key, str]  # a binding, and the scope in which it is read
_PLAIN_TYPES = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "text in quotes",
    type(None): "None",
}


def build(config: Config, search_paths: Sequence[str] = ()) -> tuple[Experiment, Config]:
    """The experiment, and the configuration without the bindings that it doesn't use."""
    require(
        Key("", "fit", "model") not in config.values(),
        "This run was made by purestep.fit, and needs its Python objects. To resume it, call fit again. To "
        "replay it, add replay=True.",
    )
    gin_registry.register(config.imports, search_paths)
    config = _used_part(config)
    # The run has to read its config.gin again, which may be longer than what was written.
    require_few_bytes(len(config.text().encode()), "Writing it as one file")
    gin.clear_config()
    try:
        gin.parse_config(_resolve_names(_with_bound_functions(config)).text())
        return gin.get_configurable(_EXPERIMENT)(), config
    except UserError as error:
        raise UserError(str(error).partition("\n  In call to configurable")[0]) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The configuration doesn't build: {error}") from error


def _resolve_names(config: Config) -> Config:
    """Writes out each selector, since gin can't choose between namesakes, and fills in `%env/NAME`."""
    values = config.values()

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Reference):
            *scope, name = leaf.name.split("/")
            return Reference("/".join([*scope, gin_registry.full_selector(name, f"@{name}")]), leaf.called)
        if isinstance(leaf, Macro) and leaf.variable and Key("", leaf.name) not in values:
            return environment_value(leaf)
        return leaf

    bindings = [
        binding._replace(key=_canonical(binding), value=map_leaves(resolve, binding.value))
        for binding in config.bindings
    ]
    return Config(config.imports, bindings)


def environment_value(macro: Macro) -> str:
    """Returns the text that `%env/NAME` stands for. No file of the run ever holds it."""
    name = str(macro.variable)
    require(
        name in os.environ, f"The configuration reads %{macro.name}. Set the environment variable {name}."
    )
    return os.environ[name]


def _with_bound_functions(config: Config) -> Config:
    """A class lists in CALLED_IN_STEP its parameters that take functions, which mustn't look into gin."""

    def bound(value: Any) -> Any:
        if isinstance(value, Reference) and not value.called:
            return Reference(gin_registry.bound(value.name), called=True)
        return list(map(bound, value)) if isinstance(value, list | tuple) else value

    values = config.values()
    return Config(
        config.imports,
        [
            each._replace(value=bound(fill_macros(each.value, values)))
            if _is_listed_in("CALLED_IN_STEP", _canonical(each))
            else each
            for each in config.bindings
        ],
    )


def _is_listed_in(attribute: str, key: Key) -> bool:
    return key.parameter in getattr(gin_registry.registered.get(key.selector), attribute, ())


def for_prediction(config: Config) -> Config:
    """A built `config` without what classes list in UNUSED_IN_PREDICTION, nor the imports for that alone."""
    latest = {_canonical(binding): binding for binding in config.bindings}
    kept = {key: each for key, each in latest.items() if not _is_listed_in("UNUSED_IN_PREDICTION", key)}
    before, after = _walked(latest), _walked(kept)
    bindings = [binding for key, binding in kept.items() if key in after.used or key not in before.used]
    linked = [link for binding in bindings for link in links(binding.value)]
    if any(
        isinstance(link, Macro) and not link.variable and Key("", link.name) not in kept for link in linked
    ):
        return Config(config.imports, bindings)  # Any module may have defined that constant.
    needed = {selector for _, selector in after.arguments} | {_canonical(each).selector for each in bindings}
    unneeded = {selector for _, selector in before.arguments} - needed

    def is_needed(module: str) -> bool:
        own = gin_registry.selectors_of(module)
        return bool(own & needed or not own & unneeded)

    return Config(list(filter(is_needed, config.imports)), bindings)


def routes(built: Config, chosen: Sequence[Binding]) -> dict[Key, list[tuple[str | None, tuple[Key, ...]]]]:
    """For each chosen binding, each chain of bindings that leads to it, with the name of its stage."""
    walk, values = _walked({_canonical(binding): binding for binding in built.bindings}), built.values()

    def stage_of(steps: tuple[_Step, ...]) -> str | None:
        _, *calls = (step for step in steps if step[0].parameter)
        if not calls or steps[0][0] != Key("", _EXPERIMENT, "stages") or calls[0][0].selector != _STAGE:
            return None
        key = walk.arguments[calls[0][1], _STAGE].get("name")
        name = fill_macros(walk.bindings[key].value, values) if key else None
        return name if isinstance(name, str) else None

    return {
        each.key: [
            (stage_of(steps), tuple(key for key, _ in steps))
            for steps in walk.routes
            if steps[-1][0] == _canonical(each)
        ]
        for each in chosen
    }


def arguments_in_force(built: Config) -> dict[Key, Any]:
    """Returns the arguments of each call that a built configuration makes, with their plain defaults.

    The keys have the call's scope and its full selector.
    """
    walk, values = _Walk({_canonical(binding): binding for binding in built.bindings}), built.values()
    walk.call(_EXPERIMENT, (), ())
    arguments: dict[Key, Any] = {}
    for (scope, selector), keys in walk.arguments.items():
        defaults = {n: x for n, x in gin_registry.defaults_of(selector).items() if _is_literal(x)}
        bound = {name: fill_macros(walk.bindings[key].value, values) for name, key in keys.items()}
        arguments |= {Key(scope, selector, name): value for name, value in (defaults | bound).items()}
    return arguments


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return type(value) in _PLAIN_TYPES


def fill_macros(value: Any, values: dict[Key, Any]) -> Any:
    """Returns the value with each macro that `values` binds replaced by what it stands for."""

    def fill(leaf: Any) -> Any:
        is_bound = isinstance(leaf, Macro) and Key("", leaf.name) in values
        return fill_macros(values[Key("", leaf.name)], values) if is_bound else leaf

    return map_leaves(fill, value)


def _canonical(binding: Binding) -> Key:
    key = binding.key
    return (
        key._replace(selector=gin_registry.full_selector(key.selector, binding.where()))
        if key.parameter
        else key
    )


def _used_part(config: Config) -> Config:
    latest = {_canonical(binding): binding for binding in config.bindings}
    require(
        Key("", _EXPERIMENT, "stages") in latest,
        "This configuration binds no Experiment.stages. Start from a file such as experiments/scst.gin.",
    )
    walk = _walked(latest)
    unused_by_file: dict[str, list[Key]] = defaultdict(list)
    for key, binding in latest.items():
        # What a shipped or stored file binds may well be overridden. What the user wrote must count.
        inherited = binding.file.startswith((str(CONFIG_ROOT / "gin"), str(CONFIG_ROOT / "experiments")))
        if key not in walk.used and not inherited:
            unused_by_file[binding.file].append(key)
    for file, keys in unused_by_file.items():
        if idle := _never_used(keys, file, config):
            binding, reason = latest[idle[0]], walk.why_unused(idle[0])
            raise UserError(f"{binding.where()}: {binding.key} has no effect. {reason}".strip())
    return Config(config.imports, [binding for key, binding in latest.items() if key in walk.used])


def _walked(bindings: dict[Key, Binding]) -> "_Walk":
    walk = _Walk(bindings)
    walk.call(_EXPERIMENT, (), ())
    for key in bindings:
        if key.parameter and key.selector not in gin_registry.registered:
            walk.follow(key, tuple(filter(None, key.scope.split("/"))), ())  # The user's code calls it.
    return walk


def _never_used(keys: list[Key], file: str, config: Config) -> list[Key]:
    """Returns a file's unused keys, without those that were in use until later files took their place."""
    end = max(index for index, binding in enumerate(config.bindings) if binding.file == file)
    if file == COMMAND_LINE or end == len(config.bindings) - 1:
        return keys
    walk = _Walk({_canonical(binding): binding for binding in config.bindings[: end + 1]})
    try:
        walk.call(_EXPERIMENT, (), ())
    except UserError:  # The file is a part that doesn't stand on its own.
        return []
    if Key("", _EXPERIMENT, "stages") not in walk.bindings:
        return []
    return [key for key in keys if key not in walk.used]


class _Walk:
    """Follows references as gin will, noting the bindings that it reads, and checking their values."""

    def __init__(self, bindings: dict[Key, Binding]) -> None:
        self.bindings = bindings
        self.used: set[Key] = set()
        self.arguments: dict[tuple[str, str], dict[str, Key]] = {}  # by the scope and selector of a call
        self.routes: list[tuple[_Step, ...]] = []  # one for each time that a binding is read
        self._scopes: dict[str, set[str]] = {}
        self._keys: dict[tuple[str, str], list[Key]] = defaultdict(list)  # by their scope and selector
        for key in bindings:
            self._keys[key.scope, key.selector].append(key)

    def call(self, selector: str, scope: tuple[str, ...], path: tuple[_Step, ...]) -> None:
        self._scopes.setdefault(selector, set()).add("/".join(scope))
        outermost_first = ["/".join(scope[:depth]) for depth in range(len(scope) + 1)]
        arguments = {key.parameter: key for prefix in outermost_first for key in self._keys[prefix, selector]}
        self.arguments["/".join(scope), selector] = arguments
        for key in arguments.values():
            self.follow(key, scope, path)
            self._check(key)

    def follow(self, key: Key, scope: tuple[str, ...], path: tuple[_Step, ...]) -> None:
        binding = self.bindings[key]
        repeats = sum(key == earlier for earlier, _ in path)
        require(repeats < 2, f"{binding.where()}: {binding.key} refers to itself.")
        # Reading has checked the bindings in force, but `_never_used` also walks overridden ones.
        require(
            len(path) <= 2 * MAX_DEPTH and len(self.routes) <= 2 * MAX_LINKS,
            f"{binding.where()}: {binding.key} is past the limit of {MAX_DEPTH} levels or of "
            f"{MAX_LINKS:,} uses of bindings.",
        )
        path = (*path, (key, "/".join(scope)))
        self.used.add(key)
        self.routes.append(path)
        for link in links(binding.value):
            if isinstance(link, Reference):
                *own_scope, name = link.name.split("/")
                self.call(gin_registry.full_selector(name, binding.where()), tuple(own_scope) or scope, path)
            elif Key("", link.name) in self.bindings:
                # gin evaluates a macro in a scope that is named after it.
                self.follow(Key("", link.name), tuple(link.name.split("/")), path)
            elif link.variable:
                # purestep's own parts write their settings into assets and messages, and send names to a hub.
                receiver = next(key for key, _ in reversed(path) if key.parameter)
                require(
                    not gin_registry.is_built_in(receiver.selector),
                    f"{binding.where()}: %{link.name} is only for your own functions and classes.",
                )
            elif not gin_registry.is_constant(link.name):
                hint = did_you_mean(
                    link.name, (other.selector for other in self.bindings if not other.parameter)
                )
                raise UserError(
                    f"{binding.where()}: the macro {link.name} has no value.{hint} Bind {link.name}=VALUE."
                )

    def _check(self, key: Key) -> None:
        if key.selector not in gin_registry.registered:
            return
        binding, parameters = (
            self.bindings[key],
            inspect.signature(gin_registry.registered[key.selector]).parameters,
        )
        if key.parameter not in parameters:
            require(
                any(each.kind is each.VAR_KEYWORD for each in parameters.values()),
                f"{binding.where()}: {binding.key.selector} has no parameter {key.parameter}."
                f"{did_you_mean(key.parameter, parameters)} It has: {', '.join(parameters)}.",
            )
            return
        while isinstance(binding.value, Macro) and Key("", binding.value.name) in self.bindings:
            binding = self.bindings[Key("", binding.value.name)]
        annotation = parameters[key.parameter].annotation
        allowed = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else (annotation,)
        if all(kind in _PLAIN_TYPES for kind in allowed) and not isinstance(binding.value, Reference | Macro):
            require(
                type(binding.value) in allowed or (type(binding.value) is int and float in allowed),
                f"{binding.where()}: {binding.key} must be "
                f"{' or '.join(_PLAIN_TYPES[kind] for kind in allowed)}, "
                f"not {binding.value!r}.",
            )

    def why_unused(self, key: Key) -> str:
        if not key.parameter:
            macros = sorted(other.selector for other in self.used if not other.parameter)
            return (
                f"Nothing uses this macro.{did_you_mean(key.selector, macros)} In use: {', '.join(macros)}."
            )
        name = key.selector.rpartition(".")[2]
        if key.selector not in self._scopes:
            return f"This experiment doesn't use {name}."
        scopes = sorted(self._scopes[key.selector])
        if key.scope and key.scope not in scopes:
            listed = ", ".join(scope or "none" for scope in scopes)
            return f"{name} isn't used in the scope {key.scope}. Its scopes: {listed}."
        winners = sorted(str(self.bindings[other].key) for other in self.used if other[1:] == key[1:])
        return f"Bind the ones that override it: {', '.join(winners)}."
