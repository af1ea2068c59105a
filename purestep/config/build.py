"""Checks a configuration and builds its experiment.

gin is silent about a mistyped macro or scope. Following the references from `Experiment` finds them.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import gin

from purestep.config import gin_registry
from purestep.config.gin_syntax import (
    COMMAND_LINE,
    CONFIG_ROOT,
    Config,
    Key,
    Macro,
    Reference,
    fill_macros,
    map_leaves,
    require_few_bytes,
)
from purestep.config.references import (
    EXPERIMENT,
    STAGES,
    ReferenceWalk,
    index_bindings,
    resolve_key,
    walk_all,
    walk_experiment,
)
from purestep.stage import Experiment
from purestep.utils.errors import UserError, did_you_mean, require


def build_experiment(config: Config, search_paths: Sequence[str] = ()) -> tuple[Experiment, Config]:
    """Imports a configuration's modules, checks its bindings, and builds its experiment.

    Args:
        config: the imports and the bindings, such as from `gin_syntax.read`.
        search_paths: further folders in which the imported modules may lie.

    Returns:
        The experiment, and the *built* configuration, which has only the bindings that the experiment uses.

    Raises:
        UserError: if a binding is mistaken, or if one that the user wrote has no effect.

    Example:
        >>> from purestep.config import gin_syntax
        >>> config = gin_syntax.read(["experiments/scst.gin"]).with_bindings(["SEED=7"])
        >>> experiment, built = build_experiment(config)
        >>> experiment.seed, [stage.name for stage in experiment.stages]
        (7, ['xe', 'scst'])
    """
    require(
        Key("", "fit", "model") not in config.values(),
        "This run was made by purestep.fit, and needs its Python objects. To resume it, call fit again. To "
        "replay it, add replay=True.",
    )
    gin_registry.register(config.imports, search_paths)
    config = _drop_unused_bindings(config)
    # The run has to read its config.gin again, which may be longer than what was written.
    require_few_bytes(len(config.text().encode()), "Writing it as one file")
    gin.clear_config()
    try:
        gin.parse_config(_resolve_names(_bind_step_functions(config)).text())
        return gin.get_configurable(EXPERIMENT)(), config
    except UserError as error:
        # gin appends the chain of calls to the message.
        raise UserError(str(error).partition("\n  In call to configurable")[0]) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The configuration doesn't build: {error}") from error


def read_environment_variable(macro: Macro) -> str:
    """Returns the text that the macro `%env/NAME` stands for. No file of the run ever holds that text."""
    name = str(macro.variable)
    require(
        name in os.environ, f"The configuration reads %{macro.name}. Set the environment variable {name}."
    )
    return os.environ[name]


def _resolve_names(config: Config) -> Config:
    """Writes out each selector, since gin can't choose between namesakes, and fills in `%env/NAME`."""
    values = config.values()

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Reference):
            *scope, name = leaf.name.split("/")
            selector = gin_registry.resolve_selector(name, f"@{name}")
            return Reference("/".join([*scope, selector]), leaf.called)
        if isinstance(leaf, Macro) and leaf.variable and Key("", leaf.name) not in values:
            return read_environment_variable(leaf)
        return leaf

    bindings = [
        binding._replace(key=resolve_key(binding), value=map_leaves(resolve, binding.value))
        for binding in config.bindings
    ]
    return Config(config.imports, bindings)


def _bind_step_functions(config: Config) -> Config:
    """Gives the functions that a step calls their bindings now, since a step mustn't look into gin.

    A class lists the parameters that take such functions in CALLED_IN_STEP.
    """

    def bind(value: Any) -> Any:
        if isinstance(value, Reference) and not value.called:
            return Reference(gin_registry.register_binder(value.name), called=True)
        if isinstance(value, list | tuple):
            return [bind(item) for item in value]
        return value

    values = config.values()
    bindings = []
    for binding in config.bindings:
        if gin_registry.is_listed_in("CALLED_IN_STEP", resolve_key(binding)):
            binding = binding._replace(value=bind(fill_macros(binding.value, values)))
        bindings.append(binding)
    return Config(config.imports, bindings)


def _drop_unused_bindings(config: Config) -> Config:
    """Returns the bindings that the experiment uses, and raises if one of the user's is not among them."""
    in_force = index_bindings(config.bindings)
    require(
        STAGES in in_force,
        "This configuration binds no Experiment.stages. Start from a file such as experiments/scst.gin.",
    )
    walk = walk_all(in_force)
    unused_by_file: dict[str, list[Key]] = defaultdict(list)
    for key, binding in in_force.items():
        # What a shipped or stored file binds may well be overridden. What the user wrote must count.
        is_shipped = binding.file.startswith((str(CONFIG_ROOT / "gin"), str(CONFIG_ROOT / "experiments")))
        if key not in walk.used and not is_shipped:
            unused_by_file[binding.file].append(key)
    for file, keys in unused_by_file.items():
        if never_used := _find_never_used(keys, file, config):
            binding = in_force[never_used[0]]
            reason = _explain_unused(never_used[0], walk)
            raise UserError(f"{binding.where()}: {binding.key} has no effect. {reason}".strip())
    return Config(config.imports, [binding for key, binding in in_force.items() if key in walk.used])


def _find_never_used(keys: list[Key], file: str, config: Config) -> list[Key]:
    """Returns a file's unused keys, without those that were in use until later files took their place."""
    last_index = max(index for index, binding in enumerate(config.bindings) if binding.file == file)
    if file == COMMAND_LINE or last_index == len(config.bindings) - 1:
        return keys
    up_to_file = index_bindings(config.bindings[: last_index + 1])
    try:
        walk = walk_experiment(up_to_file)
    except UserError:  # The file is a part that doesn't stand on its own.
        return []
    if STAGES not in up_to_file:
        return []
    return [key for key in keys if key not in walk.used]


def _explain_unused(key: Key, walk: ReferenceWalk) -> str:
    """Returns a sentence or two on why the walk never came to the binding of `key`."""
    if not key.parameter:
        macros = sorted(other.selector for other in walk.used if not other.parameter)
        return f"Nothing uses this macro.{did_you_mean(key.selector, macros)} In use: {', '.join(macros)}."
    name = key.selector.rpartition(".")[2]
    scopes = sorted(scope for scope, selector in walk.arguments if selector == key.selector)
    if not scopes:
        return f"This experiment doesn't use {name}."
    if key.scope and key.scope not in scopes:
        listed = ", ".join(scope or "none" for scope in scopes)
        return f"{name} isn't used in the scope {key.scope}. Its scopes: {listed}."
    overriding = sorted(
        str(walk.bindings[other].key)
        for other in walk.used
        if (other.selector, other.parameter) == (key.selector, key.parameter)
    )
    return f"Bind the ones that override it: {', '.join(overriding)}."
