"""Tells a user's own Python files from those of purestep and of installed libraries."""

import ast
import importlib.util
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

# These count as libraries also where they are installed from a checkout.
_LIBRARIES = ("purestep", "gin", "numpy", "peft", "timm", "torch", "torchvision", "transformers")
_FIRST_PATH = tuple(sys.path)  # before a run has added folders of its choice


@cache
def is_users(file: str | None) -> bool:
    if not file or not file.endswith(".py"):
        return False
    path = Path(file).resolve()
    loaded = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = [Path(sysconfig.get_path("stdlib")), *(Path(each).parent for each in loaded if each)]
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not any(path.is_relative_to(folder.resolve()) for folder in folders)


def users_error(error: BaseException) -> BaseException | None:
    """The first of `error` and the errors behind it that has passed through a user's code."""
    cause: BaseException | None = error
    while cause is not None:
        if any(is_users(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(cause.__traceback__)):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def users_files(modules: Iterable[str]) -> dict[str, Path]:
    """The files of those `modules` that are a user's, and of the user's modules that they import."""
    files: dict[str, Path] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in files and (file := find_module_file(name)) and is_users(str(file)):
            files[name] = file
            waiting += imported_names(name, file)
    return dict(sorted(files.items()))


def find_module_file(name: str) -> Path | None:
    """Returns the file that importing `name` would run, or has run. It imports nothing, not even a parent."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    else:
        top, *parts = name.split(".")
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return None
        for part in parts:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            spec = PathFinder.find_spec(part, folders)
        file = spec.origin if spec else None
    return Path(file).resolve() if file and Path(file).is_file() else None


def is_library(name: str) -> bool:
    """Returns whether the module is part of Python, of purestep or of an installed package."""
    file = find_module_file(name)
    return file is not None and is_library_file(file)


def is_library_file(file: Path) -> bool:
    """Returns whether the file lies where this Python keeps its libraries. A folder's name isn't enough."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in _FIRST_PATH if Path(entry).name in ("site-packages", "dist-packages")]
    return any(
        file.is_relative_to(Path(folder).resolve()) for folder in [*folders, str(Path(__file__).parents[1])]
    )


def import_root(name: str, file: Path) -> Path:
    """Returns the folder on the search path in which the module `name` was found as `file`."""
    return file.parents[min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]


def imported_names(name: str, file: Path) -> Iterator[str]:
    """Yields the names that the module's source imports anywhere, and that of its package."""
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    yield from filter(None, [package])
    with suppress(
        SyntaxError, ValueError, ImportError
    ):  # Python will report these if the code is ever reached.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
