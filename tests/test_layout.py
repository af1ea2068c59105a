import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

MAY_IMPORT = {
    "core": {"core"},
    "models": {"core", "models"},
    "data": {"core", "data"},
    "scoring": {"core", "scoring"},
    "tasks": {"core", "models", "data", "scoring", "tasks"},
    "driver": {"core", "data", "driver", "exits", "tasks.interface", "__version__"},
    "reports": {"core", "data", "driver", "reports", "scoring"},
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_point_down(layer):
    allowed = tuple(f"purestep.{name}" for name in MAY_IMPORT[layer])
    for file in (ROOT / "purestep" / layer).glob("*.py"):
        for name in imported(file):
            assert not name.startswith("purestep") or name.startswith(allowed), f"{file} imports {name}"
            assert layer == "driver" or name.split(".")[0] not in ("gin", "jax", "orbax", "clu"), file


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
