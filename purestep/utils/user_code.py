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
def is_user_file(file: str | None) -> bool:
    """Returns whether `file` is a Python file that belongs neither to Python nor to a library."""
    if not file or not file.endswith(".py"):
        return False
    path = Path(file).resolve()
    folders = [Path(sysconfig.get_path("stdlib"))]
    for name in _LIBRARIES:
        if library_file := getattr(sys.modules.get(name), "__file__", None):
            folders.append(Path(library_file).parent)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not any(path.is_relative_to(folder.resolve()) for folder in folders)


def find_error_in_user_code(error: BaseException) -> BaseException | None:
    """Returns the first of `error` and the errors behind it that has passed through a user's code."""
    cause: BaseException | None = error
    while cause is not None:
        frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
        if any(is_user_file(frame.f_code.co_filename) for frame in frames):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def find_user_files(modules: Iterable[str]) -> dict[str, Path]:
    """Returns, by name, the files of the user's own `modules`, and of the user's modules that they import."""
    files: dict[str, Path] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name in files:
            continue
        file = find_module_file(name)
        if file and is_user_file(str(file)):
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
    """Returns whether the module `name` is part of Python, of purestep or of an installed package."""
    file = find_module_file(name)
    return file is not None and is_library_file(file)


def is_library_file(file: Path) -> bool:
    """Returns whether `file` lies where this Python keeps its libraries. A folder's name isn't enough."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in _FIRST_PATH if Path(entry).name in ("site-packages", "dist-packages")]
    folders.append(str(Path(__file__).parents[1]))  # purestep itself
    return any(file.is_relative_to(Path(folder).resolve()) for folder in folders)


def import_root(name: str, file: Path) -> Path:
    """Returns the folder on the search path in which the module `name` was found as `file`."""
    depth = name.count(".")
    if file.stem == "__init__":
        depth += 1
    return file.parents[min(depth, len(file.parents) - 1)]


def imported_names(name: str, file: Path) -> Iterator[str]:
    """Yields the package of the module `name`, and the names that its source in `file` imports anywhere."""
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    if package:
        yield package
    # Python will report these errors if the code is ever reached.
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
