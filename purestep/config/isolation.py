"""Gives a run its own gin state and modules inside a user's program, and leaves the program's alone."""

import copy
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import gin
from gin.selector_map import SelectorMap

from purestep.config import gin_registry
from purestep.utils.user_code import is_user_file

# gin keeps all that it knows in these globals, and has no public way to set them aside.
_GIN_GLOBALS = (
    "_REGISTRY", "_INVERSE_REGISTRY", "_RENAMED_SELECTORS", "_CONSTANTS",
    "_CONFIG", "_OPERATIVE_CONFIG", "_IMPORTS", "_SINGLETONS", "_CONFIG_IS_LOCKED", "_INTERACTIVE_MODE",
)  # fmt: skip


class Isolation:
    """A run's own gin state, modules and search path. It starts as a copy of the program's.

    Args:
        folders: where the run's own modules lie.

    Example:
        >>> import gin
        >>> with Isolation().activate():
        ...     gin.constant("RUNS_OWN", 1)
        >>> gin_registry.is_constant("RUNS_OWN")
        False
    """

    def __init__(self, folders: Sequence[str] = ()) -> None:
        self._folders = list(folders)
        self._is_active = False
        self._globals = {(gin.config, name): _copy_global(getattr(gin.config, name)) for name in _GIN_GLOBALS}
        self._globals[gin_registry, "registered"] = dict(gin_registry.registered)
        self._modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()
        self._shadowed = {name for name in list(sys.modules) if self._is_shadowed(name)}
        self._globals[gin.config, "_CONFIG_IS_LOCKED"] = False
        # The run's namesakes of those modules will define the same constants, which gin refuses to replace.
        constants = self._globals[gin.config, "_CONSTANTS"]
        withheld = []
        if self._shadowed:
            withheld = [name for name, _ in constants.items() if not name.startswith("gin.")]
        self._globals[gin_registry, "program_constants"] = {name: constants.pop(name) for name in withheld}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Puts the run's state in the place of the program's, for the length of a `with` block.

        The user's modules that are imported meanwhile belong to the run, and leave `sys.modules` again.
        """
        if self._is_active:
            yield
            return
        path = list(sys.path)
        names = self._shadowed | self._modules.keys()
        hidden = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        known = set(sys.modules)
        sys.modules.update(self._modules)
        # A file beside the gin file mustn't take the place of a library.
        libraries = [entry for entry in path if not is_user_file(f"{entry or '.'}/module.py")]
        sys.path[:] = dict.fromkeys([*libraries, *self._folders, *path])
        self._swap_globals()
        self._is_active = True
        try:
            yield
        finally:
            self._is_active = False
            self._swap_globals()
            sys.path[:] = path
            new = [name for name in sys.modules.keys() - known if _is_users_module(name)]
            self._modules = {name: sys.modules.pop(name) for name in new}
            sys.modules.update(hidden)

    def _swap_globals(self) -> None:
        for (module, name), value in self._globals.items():
            self._globals[module, name] = getattr(module, name)
            setattr(module, name, value)

    def _is_shadowed(self, name: str) -> bool:
        """Returns whether the run's folders have another module than the program's of this name."""
        top = name.partition(".")[0]
        file = _file_of(top)
        if top == "__main__" or not file or not is_user_file(file):
            return False
        spec = PathFinder.find_spec(top, self._folders)
        return bool(spec and spec.origin and Path(spec.origin).resolve() != Path(file).resolve())


def _file_of(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__")  # Lazy modules import on getattr.


def _is_users_module(name: str) -> bool:
    return is_user_file(_file_of(name)) and is_user_file(_file_of(name.partition(".")[0]) or _file_of(name))


def _copy_global(value: Any) -> Any:
    if not isinstance(value, SelectorMap):
        return copy.copy(value)
    copied = SelectorMap()  # Its own `copy` shares the branches of its tree.
    for selector, item in value.items():
        copied[selector] = item
    return copied
