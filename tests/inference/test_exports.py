import json
import os
import subprocess
import sys

import pytest

from tests import shrunken
from tests.commands import bind
from tests.support import cli, contents, refused, write_images


@pytest.fixture(scope="module")
def export_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    cli(*shrunken.arguments("scst_photos", folder), *bind("STEPS=2"), f"--workdir={folder / 'run'}")
    cli("export", folder / "run", folder / "model")
    write_images(folder / "new", 2)
    return folder


def test_an_export_loads_offline_without_orbax_or_jax(export_folder):
    code = """
import json, sys, purestep
model = purestep.load("model")
print(json.dumps([model.predict("new"), list(sys.modules)]))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=export_folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    records, modules = json.loads(printed)
    assert not {"jax", "orbax", "clu"} & set(modules)
    expected = cli("predict", export_folder / "run", export_folder / "new", "--json").json["predictions"]
    assert [record["caption"] for record in records] == [record["caption"] for record in expected]
    assert {"README.md", "preprocessing.json", "assets/tokenizer.model"} <= contents(
        export_folder / "model"
    ).keys()
    assert "assets/cider_frequencies.safetensors" not in contents(export_folder / "model")


def test_an_export_overwrites_nothing_and_notices_corruption(export_folder, tmp_path):
    assert "exists already" in refused("export", export_folder / "run", export_folder / "new")
    cli("export", export_folder / "run", tmp_path)
    weights, description = tmp_path / "model.safetensors", tmp_path / "export.json"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "is corrupt" in refused("predict", tmp_path, export_folder / "new")
    description.write_text(json.dumps({"format_version": 99}))
    assert "Upgrade purestep" in refused("predict", tmp_path, export_folder / "new")
