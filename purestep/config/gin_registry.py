"""Makes plain functions and classes known to gin, so that the code itself needs no decorator."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import gin

from purestep.base.errors import UserError, did_you_mean
from purestep.base.moved import MOVED
from purestep.config.experiment import Experiment, Wandb
from purestep.core import scaler, schedules, transforms
from purestep.core.adapters import Adapters, Lora
from purestep.core.averaging import Ema, Swa
from purestep.core.feedback import EarlyStopping, Plateau
from purestep.tasks.interface import Stage, Weights

_BUILT_IN: list[Callable[..., Any]] = [
    Experiment, Stage, Weights, scaler.loss_scaler,
    schedules.constant, schedules.cosine, schedules.linear, schedules.multistep,
    transforms.adam, transforms.adamw, transforms.chain, transforms.clip_by_norm, transforms.clip_by_value,
    transforms.adamax, transforms.clip_weights, transforms.lookahead, transforms.rmsprop, transforms.sgd,
    Adapters, EarlyStopping, Ema, Lora, Plateau, Swa, Wandb,
]  # fmt: skip

# gin files may qualify a name with its module, so each part keeps the module that it was released in.
_RELEASED_MODULES = {now: released for released, now in MOVED.items()}
_RELEASED_MODULE_OF: dict[object, str] = {Wandb: "purestep.driver.writers"}

# These came after the first release. A user's part of the same name keeps that name to itself.
ADDED_NAMES = (
    "ExtractiveQa", "Lora", "Pretrained", "RandomVlm", "Vlm", "VlmCrossEntropy", "VlmPolicyGradient",
    "cider_d", "exact_match", "regex_match", "vqa_accuracy",
)  # fmt: skip

# gin has a `constant` of its own, and only a whole selector beats it.
_CONSTANT = functools.wraps(schedules.constant)(functools.partial(schedules.constant))
_CONSTANT.__module__ = None  # type: ignore[assignment]

# By full selector. What a user registered with gin's decorators is not among these.
registered: dict[str, Callable[..., Any]] = {}
# Those that an `Isolation` has set aside. They count unless the run's own modules define them.
program_constants: dict[str, Any] = {}


def selector_of(part: Callable[..., Any]) -> str:
    module = _RELEASED_MODULE_OF.get(part) or _RELEASED_MODULES.get(part.__module__, part.__module__)
    return f"{module}.{part.__name__}"


def parts_of(modules: Sequence[str]) -> list[Callable[..., Any]]:
    """The built-in parts, and each module's `__all__` or else its own public definitions."""
    parts = list(_BUILT_IN)
    for name in modules:
        try:
            with gin.config.interactive_mode():  # Another run's module may have had the same name.
                parts += _definitions(importlib.import_module(MOVED.get(name, name)))
        except ImportError as error:
            raise UserError(
                f"The gin file imports {name}, which failed: {error}. Your own module may lie beside the "
                "gin file, in the current folder or on PYTHONPATH."
            ) from error
    return parts


def selectors_of(module: str) -> set[str]:
    """Those that importing it has registered, also by gin's decorators."""
    decorated = (name for name, each in gin.config._REGISTRY.items() if each.wrapped.__module__ == module)
    return {*decorated, *map(selector_of, _definitions(importlib.import_module(MOVED.get(module, module))))}


def register(modules: Sequence[str], search_paths: Sequence[str] = ()) -> None:
    sys.path.extend(path for path in ("", *search_paths) if path not in sys.path)
    for part in parts_of(modules):
        selector = selector_of(part)
        if part is schedules.constant:
            selector, part = "constant", _CONSTANT
        if selector not in gin.config._REGISTRY or registered.get(selector, part) is not part:
            with gin.config.interactive_mode():
                gin.external_configurable(part, part.__name__, selector.rpartition(".")[0] or None)
            registered[selector] = part
    for name in ADDED_NAMES:
        selectors = gin.config._REGISTRY.matching_selectors(name)
        for selector in selectors if len(selectors) > 1 else ():
            if selector.startswith("purestep."):
                gin.config._REGISTRY.pop(selector)
                del registered[selector]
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
    matches = gin.config._REGISTRY.matching_selectors(selector)
    if len(matches) > 1:
        raise UserError(f"{where}: {selector} could be any of {', '.join(matches)}. Write one of these.")
    if not matches:
        known = (name.rpartition(".")[2] for name in registered)
        raise UserError(
            f"{where}: there is nothing named {selector} to configure.{did_you_mean(selector, known)}"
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
