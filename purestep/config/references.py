"""Follows a configuration's references from `Experiment` down, as gin will, without building anything.

That tells which bindings are used, by which stage, and with which arguments each part is called. A *built*
configuration is the one that `build_experiment` returns. Its modules are imported and registered.
"""

import inspect
import types
import typing
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from purestep.config import gin_registry
from purestep.config.expansion_limits import MAX_DEPTH, MAX_LINKS
from purestep.config.gin_syntax import Binding, Config, Key, Macro, Reference, fill_macros, find_links
from purestep.stage import Experiment, Stage
from purestep.utils.errors import UserError, did_you_mean, require

EXPERIMENT = gin_registry.selector_of(Experiment)
STAGE = gin_registry.selector_of(Stage)
STAGES = Key("", EXPERIMENT, "stages")
# How a message names each type whose values are checked.
_PLAIN_TYPES = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "text in quotes",
    type(None): "None",
}


class Route(NamedTuple):
    """One chain of bindings by which the experiment comes to a binding.

    Attributes:
        stage: the name of the stage that the chain passes through, or None if it passes through none.
        keys: the keys with full selectors, from the experiment's parameter down to the binding's own.
    """

    stage: str | None
    keys: tuple[Key, ...]


class _Read(NamedTuple):
    """A binding's key, and the scope in which gin reads the binding."""

    key: Key
    scope: str


def resolve_key(binding: Binding) -> Key:
    """Returns the binding's key with its full selector, so that two spellings of one part are equal."""
    if not binding.key.parameter:
        return binding.key
    return binding.key._replace(selector=gin_registry.resolve_selector(binding.key.selector, binding.where()))


def index_bindings(bindings: Iterable[Binding]) -> dict[Key, Binding]:
    """Returns the bindings in force by their resolved keys. A later one overrides an earlier one."""
    return {resolve_key(binding): binding for binding in bindings}


class ReferenceWalk:
    """A walk along references, which notes the bindings that it reads and checks their values.

    Attributes:
        bindings: the bindings in force, from `index_bindings`.
        used: the keys of those that the walk has read.
        arguments: for the scope and the full selector of each call, the key that binds each parameter.
        paths: for each time that a binding is read, the reads that have led there, and then its own.
    """

    def __init__(self, bindings: dict[Key, Binding]) -> None:
        self.bindings = bindings
        self.used: set[Key] = set()
        self.arguments: dict[tuple[str, str], dict[str, Key]] = {}
        self.paths: list[tuple[_Read, ...]] = []
        self._keys: dict[tuple[str, str], list[Key]] = defaultdict(list)  # by their scope and selector
        for key in bindings:
            self._keys[key.scope, key.selector].append(key)

    def follow_call(self, selector: str, scope: tuple[str, ...], path: tuple[_Read, ...] = ()) -> None:
        """Follows each argument of the part `selector`, which `path` has led to call in `scope`."""
        arguments = {}
        for depth in range(len(scope) + 1):  # A narrower scope overrides a wider one.
            for key in self._keys["/".join(scope[:depth]), selector]:
                arguments[key.parameter] = key
        self.arguments["/".join(scope), selector] = arguments
        for key in arguments.values():
            self.follow_binding(key, scope, path)
            self._check_argument(key)

    def follow_binding(self, key: Key, scope: tuple[str, ...], path: tuple[_Read, ...] = ()) -> None:
        """Follows each reference and macro in the binding of `key`, which `path` reads in `scope`."""
        binding = self.bindings[key]
        earlier_reads = [read for read in path if read.key == key]
        require(len(earlier_reads) < 2, f"{binding.where()}: {binding.key} refers to itself.")
        # Reading has checked the bindings in force, but `build_experiment` also walks overridden ones.
        require(
            len(path) <= 2 * MAX_DEPTH and len(self.paths) <= 2 * MAX_LINKS,
            f"{binding.where()}: {binding.key} is past the limit of {MAX_DEPTH} levels or of "
            f"{MAX_LINKS:,} uses of bindings.",
        )
        path = (*path, _Read(key, "/".join(scope)))
        self.used.add(key)
        self.paths.append(path)
        for link in find_links(binding.value):
            if isinstance(link, Reference):
                *written_scope, name = link.name.split("/")
                selector = gin_registry.resolve_selector(name, binding.where())
                self.follow_call(selector, tuple(written_scope) or scope, path)
            elif Key("", link.name) in self.bindings:
                # gin evaluates a macro in a scope that is named after it.
                self.follow_binding(Key("", link.name), tuple(link.name.split("/")), path)
            elif link.variable:
                # purestep's own parts write their settings into assets and messages, and send names to a hub.
                receiver = next(read.key for read in reversed(path) if read.key.parameter)
                require(
                    not gin_registry.is_built_in(receiver.selector),
                    f"{binding.where()}: %{link.name} is only for your own functions and classes.",
                )
            elif not gin_registry.is_constant(link.name):
                macros = (other.selector for other in self.bindings if not other.parameter)
                raise UserError(
                    f"{binding.where()}: the macro {link.name} has no value."
                    f"{did_you_mean(link.name, macros)} Bind {link.name}=VALUE."
                )

    def _check_argument(self, key: Key) -> None:
        """Raises if the part has no such parameter, or if a plain value hasn't the annotated type."""
        if key.selector not in gin_registry.registered:
            return
        binding = self.bindings[key]
        parameters = inspect.signature(gin_registry.registered[key.selector]).parameters
        if key.parameter not in parameters:
            require(
                any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()),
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


def walk_experiment(bindings: dict[Key, Binding]) -> ReferenceWalk:
    """Returns the finished walk from `Experiment` through the `bindings` in force."""
    walk = ReferenceWalk(bindings)
    walk.follow_call(EXPERIMENT, scope=())
    return walk


def walk_all(bindings: dict[Key, Binding]) -> ReferenceWalk:
    """Returns `walk_experiment(bindings)`, continued through the parts that have gin's own decorators.

    The user's code calls those itself, so no reference need lead to them.
    """
    walk = walk_experiment(bindings)
    for key in bindings:
        if key.parameter and key.selector not in gin_registry.registered:
            walk.follow_binding(key, tuple(name for name in key.scope.split("/") if name))
    return walk


def find_routes(built: Config, bindings: Sequence[Binding]) -> dict[Key, list[Route]]:
    """Returns every route by which a `built` configuration reads each of the `bindings`, by its key."""
    walk = walk_all(index_bindings(built.bindings))
    values = built.values()

    def find_stage_name(path: tuple[_Read, ...]) -> str | None:
        _, *calls = (read for read in path if read.key.parameter)
        if not calls or path[0].key != STAGES or calls[0].key.selector != STAGE:
            return None
        name_key = walk.arguments[calls[0].scope, STAGE].get("name")
        name = fill_macros(walk.bindings[name_key].value, values) if name_key else None
        return name if isinstance(name, str) else None

    routes = {}
    for binding in bindings:
        key = resolve_key(binding)
        routes[binding.key] = [
            Route(find_stage_name(path), tuple(read.key for read in path))
            for path in walk.paths
            if path[-1].key == key
        ]
    return routes


def list_arguments(built: Config) -> dict[Key, Any]:
    """Returns the arguments of each call that a `built` configuration makes, with their plain defaults.

    Each key has the call's scope and its full selector.
    """
    walk = walk_experiment(index_bindings(built.bindings))
    values = built.values()
    arguments: dict[Key, Any] = {}
    for (scope, selector), keys in walk.arguments.items():
        for name, default in gin_registry.defaults_of(selector).items():
            if _is_literal(default):
                arguments[Key(scope, selector, name)] = default
        for name, key in keys.items():
            arguments[Key(scope, selector, name)] = fill_macros(walk.bindings[key].value, values)
    return arguments


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return type(value) in _PLAIN_TYPES


def trim_for_prediction(built: Config) -> Config:
    """Returns a `built` configuration without the parameters that classes list in UNUSED_IN_PREDICTION.

    The bindings and the imports that served those alone go too. So an export doesn't need a reward's module.
    """
    in_force = index_bindings(built.bindings)
    kept = {
        key: binding
        for key, binding in in_force.items()
        if not gin_registry.is_listed_in("UNUSED_IN_PREDICTION", key)
    }
    before = walk_all(in_force)
    after = walk_all(kept)
    bindings = [binding for key, binding in kept.items() if key in after.used or key not in before.used]
    for binding in bindings:
        for link in find_links(binding.value):
            if isinstance(link, Macro) and not link.variable and Key("", link.name) not in kept:
                return Config(built.imports, bindings)  # Any module may have defined that constant.

    needed = {selector for _, selector in after.arguments}
    needed |= {resolve_key(binding).selector for binding in bindings}
    unneeded = {selector for _, selector in before.arguments} - needed
    imports = []
    for module in built.imports:
        selectors = gin_registry.selectors_of(module)
        if selectors & needed or not selectors & unneeded:
            imports.append(module)
    return Config(imports, bindings)
