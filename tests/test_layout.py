"""Holds the imports to the order of the packages in docs/architecture.md."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter

import pytest

from tests.support import ROOT

_INTERFACE = ["task", "stage", "task_setup"]
_DRIVER = ["core", "store", "config", "runtime", *_INTERFACE]
_TASKS = ["core", "models", "data", "scoring", "tasks.interface", *_INTERFACE]
_FAMILIES = ("captioning", "clip_lite", "extractive_qa", "generative", "vlbert")
# Besides itself and `utils`. A subpackage's own line counts for it, and not its parent's.
MAY_IMPORT = {
    "utils": [],
    "core": [],
    "core.checks": ["core"],
    "core.fsdp": ["core"],
    "core.graphs": ["core"],
    "models": ["core"],
    "models.pretrained": ["core", "models"],
    "scoring": ["core"],
    "data": ["core"],
    "data.formats": ["data.images", "data.containers", "data.tables"],
    "data.containers": ["data.images"],
    "data.text": ["data.tables"],
    **{f"data.{name}": [] for name in ("images", "tables", "scenes")},
    "tasks": [*_TASKS, "tasks"],
    "tasks.common": _TASKS,
    **{f"tasks.{name}": [*_TASKS, "tasks.common"] for name in _FAMILIES},
    "replay.tracing": ["core"],
    "runtime": ["core"],
    "config": ["core", *_INTERFACE],
    "store": ["core", "config", "runtime", "data.images", *_INTERFACE],
    "store.migrations": ["config", "data.images", *_INTERFACE],
    "driver": [*_DRIVER, "data.images"],
    "driver.recording": [*_DRIVER, "driver"],
    "driver.resume": [*_DRIVER, "driver"],
    "replay": [*_DRIVER, "driver", "replay.tracing"],
    "inference": [*_DRIVER, "driver", "data.formats"],
    "fitting": [*_DRIVER, "data.order", "driver", "replay"],
    "tuning": [*_DRIVER, "data.formats", "models.pretrained", "driver", "fitting", "inference"],
    "sweeps": [*_DRIVER, "driver"],
    "reports": ["store", "config", "runtime", "scoring"],
    "cli": [
        *_DRIVER,
        "data",
        "scoring",
        "driver",
        "replay",
        "inference",
        "reports",
        "sweeps",
        "replay.tracing",
        "tasks.generative",
    ],
}
ONLY_IMPORTED_BY = {"gin": "config", "orbax": "store", "clu": "driver.recording", "jax": None}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "purestep").rglob("*.py")
}


def list_imports(module):
    """Yields the modules that it imports anywhere, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in members)


def package_of(module):
    return ".".join(MODULES[module].relative_to(ROOT / "purestep").parent.parts)


@pytest.mark.parametrize("package", sorted(set(map(package_of, MODULES)) - {""}))
def test_a_package_has_one_job_and_imports_only_what_it_may(package):
    members = [module for module in MODULES if package_of(module) == package]
    assert ast.get_docstring(ast.parse(MODULES[f"purestep.{package}"].read_text()))
    allowed = tuple(f"purestep.{name}." for name in (package, "utils", *MAY_IMPORT[package]))
    for module in members:
        for name in list_imports(module):
            assert not name.startswith("purestep.") or f"{name}.".startswith(allowed), (
                f"{module} imports {name}"
            )
            assert ONLY_IMPORTED_BY.get(name.split(".")[0], package) == package, f"{module} imports {name}"


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: set(list_imports(module)) & MODULES.keys() for module in MODULES}
    # These two are only for types. The package loads its names on first use. And a setup holds a stage,
    # which holds a task, whose methods take a setup.
    graph["purestep"].remove("purestep.api")
    graph["purestep.task"].remove("purestep.task_setup")
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_no_two_files_share_a_name():
    """A command's file has that command's name, and so may repeat the name of what it calls."""
    files = [file for file in MODULES.values() if file.stem != "__init__" and file.parent.name != "cli"]
    assert [name for name, count in Counter(file.name for file in files).items() if count > 1] == []


def test_one_module_hashes():
    """Random keys have a hash of their own, and archives unpack with zlib."""
    hashing = {module for module in MODULES if {"hashlib", "zlib"} & set(list_imports(module))}
    assert hashing == {"purestep.utils.hashing", "purestep.core.keys", "purestep.utils.archives"}


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from purestep import *; import purestep.testing", {"gin", "jax", "purestep.driver"}),
        ("import purestep.main, purestep.cli.score, purestep.cli.inspect", {"torch", "jax"}),
    ],
)
def test_light_imports_stay_light(code, absent):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not absent & set(loaded.split())
