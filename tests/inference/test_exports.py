import json
import os
import subprocess
import sys

import pytest

from tests import shrunken
from tests.commands import bind
from tests.support import TOY, cli, contents, refused, write_images


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    cli(*shrunken.arguments("scst_photos", folder), *bind("STEPS=2"), f"--workdir={folder / 'run'}")
    cli("export", folder / "run", folder / "model")
    write_images(folder / "new", 2)
    return folder


def test_an_export_loads_offline_without_orbax_or_jax(exported):
    code = """
import json, sys, purestep
model = purestep.load("model")
print(json.dumps([model.predict("new"), list(sys.modules)]))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=exported, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    records, modules = json.loads(printed)
    assert not {"jax", "orbax", "clu"} & set(modules)
    expected = cli("predict", exported / "run", exported / "new", "--json").json["predictions"]
    assert [record["caption"] for record in records] == [record["caption"] for record in expected]
    assert {"README.md", "preprocessing.json", "assets/tokenizer.model"} <= contents(
        exported / "model"
    ).keys()
    assert "assets/cider_frequencies.safetensors" not in contents(exported / "model")


def test_an_export_overwrites_nothing_and_notices_corruption(exported, tmp_path):
    assert "exists already" in refused("export", exported / "run", exported / "new")
    cli("export", exported / "run", tmp_path)
    weights, description = tmp_path / "model.safetensors", tmp_path / "export.json"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "is corrupt" in refused("predict", tmp_path, exported / "new")
    description.write_text(json.dumps({"format_version": 99}))
    assert "Upgrade purestep" in refused("predict", tmp_path, exported / "new")


def logged_to_wandb(file):
    """An offline run's history. Each record is a 7-byte header and a protocol buffer, in 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = file.read_bytes(), 7, b""
    while (place := place if -place % 32768 >= 7 else place + -place % 32768) < len(content):
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            record, parts = Record.FromString(parts), b""
            if record.HasField("history"):
                yield {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json)
                    for item in record.history.item
                }


def test_a_resumed_run_continues_its_wandb_curves(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    try:
        cli(
            TOY,
            *bind("Experiment.wandb=@Wandb()", "Wandb.mode='offline'"),
            f"--workdir={tmp_path / 'run'}",
            "--stop_after=5",
        )
        cli(f"--workdir={tmp_path / 'run'}")
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{(tmp_path / 'run/wandb/id.txt').read_text()}.wandb"] * 2
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    curve = [(row["fit/step"], row["fit/train/loss"]) for file in files for row in logged_to_wandb(file)]
    assert curve == [(line["step"], line["loss"]) for line in lines]


def test_a_wandb_run_of_the_users_own_stays_open_and_gets_none_of_ours(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    try:
        with wandb.init(mode="offline", dir=tmp_path) as users_run:
            cli(
                TOY,
                *bind("Experiment.wandb=@Wandb()", "Wandb.mode='offline'"),
                f"--workdir={tmp_path / 'run'}",
            )
            assert wandb.run is users_run
            wandb.log({"theirs": 1})
    finally:
        wandb.teardown()
    (theirs,), (ours,) = (tmp_path.glob(f"{x}wandb/offline-run-*/*.wandb") for x in ("", "run/"))
    assert [row.get("theirs") for row in logged_to_wandb(theirs)] == [1]
    assert [row["fit/step"] for row in logged_to_wandb(ours)] == [3, 4, 6, 8]
