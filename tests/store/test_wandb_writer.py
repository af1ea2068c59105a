"""A run's curves in Weights & Biases, which runs offline here."""

import json

from tests.commands import bind
from tests.support import TOY, cli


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
