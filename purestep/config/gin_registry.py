"""Makes plain functions and classes known to gin, so that the code itself needs no decorator."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import gin

from purestep.config.experiment import Experiment, Wandb
from purestep.core import optimizers, scaler, schedules, transforms
from purestep.core.adapters import Adapters, Lora
from purestep.core.averaging import Ema, Swa
from purestep.core.feedback import EarlyStopping, Plateau
from purestep.tasks.interface import Stage, Weights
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

# By full selector. What a user registered with gin's decorators is not among these.
registered: dict[str, Callable[..., Any]] = {}
# Those that an `Isolation` has set aside. They count unless the run's own modules define them.
program_constants: dict[str, Any] = {}


def selector_of(part: Callable[..., Any]) -> str:
    """Returns the full gin name. A built-in's is `purestep.NAME`, wherever its file is moved."""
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
    """The built-in parts, and each module's `__all__` or else its own public definitions."""
    parts = list(_BUILT_IN)
    for name in modules:
        try:
            with gin.config.interactive_mode():  # Another run's module may have had the same name.
                parts += _definitions(importlib.import_module(name))
        except ImportError as error:
            raise UserError(
                f"The gin file imports {name}, which failed: {error}. Your own module may lie beside the "
                "gin file, in the current folder or on PYTHONPATH."
            ) from error
    return parts


def selectors_of(module: str) -> set[str]:
    """Those that importing it has registered, also by gin's decorators."""
    decorated = (name for name, each in gin.config._REGISTRY.items() if each.wrapped.__module__ == module)
    return {*decorated, *map(selector_of, _definitions(importlib.import_module(module)))}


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


def bound(reference: str) -> str:
    """A reference to call, which gives the function `@reference` with its bindings filled in.

    gin would look them up at each call, by when the scope, or even the configuration, is another.
    """
    *scope, name = reference.split("/")
    selector = full_selector(name, f"@{reference}")

    def bind() -> Callable[..., Any]:
        function = functools.partial(gin.config._REGISTRY[selector].wrapped, **gin.get_bindings(selector))
        function.__name__ = "/".join([*scope, selector.rpartition(".")[2]])  # type: ignore[attr-defined]
        return function

    binder = f"bind_{reference.encode().hex()}"
    with gin.config.interactive_mode():
        gin.external_configurable(bind, binder, "purestep")
    return "/".join([*scope, binder])


def _definitions(module: ModuleType) -> list[Any]:
    own = [
        name
        for name, part in vars(module).items()
        if getattr(part, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    parts = (getattr(module, name) for name in getattr(module, "__all__", own))
    return [
        part
        for part in parts
        if (inspect.isclass(part) or inspect.isfunction(part)) and part.__name__.isidentifier()
    ]


def full_selector(selector: str, where: str) -> str:
    """Returns the part that a name stands for. A user's own wins over purestep's, and that over gin's."""
    matches = gin.config._REGISTRY.matching_selectors(selector)
    for package in ("gin.", "purestep."):
        matches = [name for name in matches if not name.startswith(package)] or matches
    if len(matches) > 1:
        raise UserError(f"{where}: {selector} could be any of {', '.join(matches)}. Write one of these.")
    if not matches:
        known = [name.rpartition(".")[2] for name in registered]
        raise UserError(
            f"{where}: there is nothing named {selector} to configure."
            + did_you_mean(selector.rpartition(".")[2], known)
        )
    return matches[0]


def is_constant(name: str) -> bool:
    return bool(gin.config._CONSTANTS.matching_selectors(name))


def constant_value(name: str) -> Any:
    return gin.config._CONSTANTS.get_match(name)


def defaults_of(selector: str) -> dict[str, Any]:
    """Also of what a user has registered with gin's decorators."""
    parameters = inspect.signature(gin.config._REGISTRY[selector].wrapped).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}
