"""Data that an earlier release read as Windows-1252 keeps that encoding. Other data doesn't get it."""

import json

import pytest

from tests.commands import bind
from tests.support import cli, refused, write_csv_data

FLAGS = [
    "--gin_file=experiments/scst.gin",
    *bind("STEPS=2", "BATCH_SIZE=2", "Experiment.stages=[@xe/Stage()]"),
    *bind("Decoder.width=16", "Decoder.heads=2", "Decoder.layers=1", "Decoder.mlp_width=16"),
    *bind("SmallCnn.widths=(4, 8, 8)"),
    *bind("Captioner.max_length=20", "Augmentation.flip=0.5"),  # as the releases had them
]


def write_data(folder, encoding, count=4):
    file = write_csv_data(folder, count, 2, 2) / "captions.csv"
    file.write_text(file.read_text().replace("red", "rosé").replace("blue", "bleuâtre"), encoding)
    return f"--data={folder}"


@pytest.mark.parametrize("has_plan", [True, False])
def test_the_encoding_comes_by_migration(tmp_path, run, has_plan):
    own_data = write_data(tmp_path / "own", "cp1252")
    assert "--encoding=cp1252" in refused(*FLAGS, own_data, f"--workdir={run}")
    cli(*FLAGS, own_data, "--encoding=cp1252", f"--workdir={run}", "--stop_after=1")
    other = write_data(tmp_path / "other", "utf-8", 5)
    expected = cli("evaluate", run, other, "--encoding=", "--json").json["scores"]

    for name in ("checksums.jsonl", "provenance.json", *([] if has_plan else ["reading.json"])):
        (run / name).unlink()
    (run / "config.gin").write_text(
        (run / "config.gin").read_text().replace("Data.encoding = 'cp1252'\n", "")
    )
    (run / "run.json").write_text(
        json.dumps(json.loads((run / "run.json").read_text()) | {"format_version": 1})
    )

    assert cli("evaluate", run, "--json").json["changes"] == []
    assert cli("evaluate", run, other, "--json").json["scores"]["bleu1"] == expected["bleu1"]
    assert cli(f"--workdir={run}", "--json").json["finished"]
    assert "Data.encoding = 'cp1252'" in (run / "config.gin").read_text()
