"""Makes plain functions and classes known to gin, so that the code itself needs no decorator.

A *part* is a function or a class that a gin file can configure. Its *full selector* is its name with its
module, such as "purestep.adamw".
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import gin

from purestep.config.gin_syntax import Key
from purestep.core import optimizers, scaler, schedules, transforms
from purestep.core.adapters import Adapters, Lora
from purestep.core.averaging import Ema, Swa
from purestep.core.validation_controls import EarlyStopping, Plateau
from purestep.stage import Experiment, Stage, Wandb, Weights
from purestep.utils.errors import UserError, did_you_mean
from purestep.utils.user_code import is_library

_BUILT_IN: list[Callable[..., Any]] = [
    Experiment, Stage, Weights, scaler.loss_scaler,
    schedules.constant, schedules.cosine, schedules.linear, schedules.multistep,
    optimizers.adam, optimizers.adamw, transforms.chain, optimizers.clip_by_norm, optimizers.clip_by_value,
    optimizers.adamax, optimizers.clip_weights, optimizers.lookahead, optimizers.rmsprop, optimizers.sgd,
    Adapters, EarlyStopping, Ema, Lora, Plateau, Swa, Wandb,
]  # fmt: skip

CATALOGUE = "purestep.tasks.catalogue"

# The parts by their full selectors. What a user registered with gin's decorators is not among these.
registered: dict[str, Callable[..., Any]] = {}
# The program's gin constants that an `Isolation` has set aside. They count unless the run defines them.
program_constants: dict[str, Any] = {}


def selector_of(part: Callable[..., Any]) -> str:
    """Returns a part's full selector. A built-in's is `purestep.NAME`, wherever its file is moved."""
    module = "purestep" if is_built_in(part.__module__) else part.__module__
    return f"{module}.{part.__name__}"


def is_built_in(name: str) -> bool:
    """Returns whether a full selector, or a module's name, is purestep's."""
    return name.partition(".")[0] == "purestep"


def built_in_parts(imports: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Returns purestep's parts by name, with the catalogue's if `imports` has one of purestep's modules."""
    modules = [CATALOGUE] if any(map(is_built_in, imports)) else []
    return {part.__name__: part for part in parts_of(modules)}


def parts_of(modules: Sequence[str]) -> list[Callable[..., Any]]:
    """Imports the `modules`, and returns their parts after the ones that are always there."""
    parts = list(_BUILT_IN)
    for name in modules:
        try:
            with gin.config.interactive_mode():  # Another run's module may have had the same name.
                parts += _list_definitions(importlib.import_module(name))
        except ImportError as error:
            raise UserError(
                f"The gin file imports {name}, which failed: {error}. Your own module may lie beside the "
                "gin file, in the current folder or on PYTHONPATH."
            ) from error
    return parts


def selectors_of(module: str) -> set[str]:
    """Returns the full selectors of a module's parts, with those that have gin's own decorators."""
    decorated = (name for name, entry in gin.config._REGISTRY.items() if entry.wrapped.__module__ == module)
    return {*decorated, *map(selector_of, _list_definitions(importlib.import_module(module)))}


def register(modules: Sequence[str], search_paths: Sequence[str] = ()) -> None:
    """Imports the modules, also from the current folder or from `search_paths`, and registers their parts."""
    if not all(map(is_library, modules)):  # Or a stranger's folder could serve a library's optional import.
        sys.path.extend(path for path in ("", *search_paths) if path not in sys.path)
    for part in parts_of(modules):
        selector = selector_of(part)
        if selector not in gin.config._REGISTRY or registered.get(selector, part) is not part:
            with gin.config.interactive_mode():
                gin.external_configurable(part, part.__name__, selector.rpartition(".")[0])
            registered[selector] = part
    for name, value in program_constants.items():
        if not is_constant(name):
            gin.constant(name, value)


def register_binder(reference: str) -> str:
    """Registers a part whose call gives the function `@reference` with its bindings filled in.

    gin would look the bindings up at each call, by when the scope, or even the configuration, is another.

    Returns:
        The new part's name, with the scope of `reference`.
    """
    *scope, name = reference.split("/")
    selector = resolve_selector(name, f"@{reference}")

    def bind() -> Callable[..., Any]:
        function = functools.partial(gin.config._REGISTRY[selector].wrapped, **gin.get_bindings(selector))
        function.__name__ = "/".join([*scope, selector.rpartition(".")[2]])  # type: ignore[attr-defined]
        return function

    binder = f"bind_{reference.encode().hex()}"
    with gin.config.interactive_mode():
        gin.external_configurable(bind, binder, "purestep")
    return "/".join([*scope, binder])


def _list_definitions(module: ModuleType) -> list[Any]:
    """Returns the functions and classes in a module's `__all__`, or else its own public ones."""
    public_names = [
        name
        for name, part in vars(module).items()
        if getattr(part, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    parts = (getattr(module, name) for name in getattr(module, "__all__", public_names))
    return [
        part
        for part in parts
        if (inspect.isclass(part) or inspect.isfunction(part)) and part.__name__.isidentifier()
    ]


def resolve_selector(selector: str, where: str) -> str:
    """Returns the full selector that a name stands for.

    A user's own part wins over purestep's, and that over gin's.

    Args:
        selector: a part's name, perhaps with some of its module's.
        where: the place at which it is written, for a message.
    """
    matches = gin.config._REGISTRY.matching_selectors(selector)
    for package in ("gin.", "purestep."):
        outside = [name for name in matches if not name.startswith(package)]
        if outside:
            matches = outside
    if len(matches) > 1:
        raise UserError(f"{where}: {selector} could be any of {', '.join(matches)}. Write one of these.")
    if not matches:
        known = [name.rpartition(".")[2] for name in registered]
        raise UserError(
            f"{where}: there is nothing named {selector} to configure."
            + did_you_mean(selector.rpartition(".")[2], known)
        )
    return matches[0]


def is_listed_in(attribute: str, key: Key) -> bool:
    """Returns whether the part of a resolved `key` lists the key's parameter in this class `attribute`."""
    return key.parameter in getattr(registered.get(key.selector), attribute, ())


def is_constant(name: str) -> bool:
    """Returns whether Python code has defined `name` with `gin.constant`."""
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def constant_value(name: str) -> Any:
    """Returns the value that `gin.constant` has given `name`."""
    return gin.config._CONSTANTS.get_match(name)


def defaults_of(selector: str) -> dict[str, Any]:
    """Returns the defaults of the part with this full selector, also if it has gin's own decorator."""
    parameters = inspect.signature(gin.config._REGISTRY[selector].wrapped).parameters
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
