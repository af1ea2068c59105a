"""What a release has stored must open in every later one. Never write the files in tests/stored/ again."""

import json
import shutil

import pytest

from purestep import load
from tests.commands import results
from tests.support import ROOT, cli, write_images


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/stored/*")), ids=lambda path: f"format {path.name}"
)
def test_a_stored_run_and_its_export_still_work(stored, tmp_path):
    run, photos = shutil.copytree(stored / "run", tmp_path / "run"), tmp_path / "photos"
    then = json.loads((stored / "export/export.json").read_text())
    at_its_step = (f"--step={then['step']}", "--json")
    scores = cli("evaluate", run, "--split=val", *at_its_step).json["scores"]
    assert scores == pytest.approx(then["scores"]["val"], abs=1e-4)
    write_images(photos, 2)
    assert (
        load(stored / "export").predict(photos)
        == cli("predict", run, photos, *at_its_step).json["predictions"]
    )
    cli(f"--workdir={run}")
    assert {result["step"] for result in results(run).values()} == {6}
    cli("report", run, f"--out={tmp_path / 'report.md'}")
