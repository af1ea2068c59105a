"""METEOR and SPICE, with and without Java."""

import json
import shutil

import pytest

from tests import shrunken
from tests.commands import bind, results
from tests.support import cli


@pytest.fixture
def files(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"image_id": 1, "caption": "A dog runs."}]))
    (tmp_path / "r.json").write_text(json.dumps({"1": ["a dog runs"]}))
    return tmp_path / "p.json", tmp_path / "r.json"


def test_without_java_a_score_is_unavailable_and_ends_no_run(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    scored = cli("score", *files, "--meteor", "--spice", "--json").json
    assert [scored["scores"][name] for name in ("meteor", "spice", "cider")] == [None] * 3
    assert "one image" in scored["unavailable"]["cider"]
    assert all(
        text in cli("score", *files, "--meteor").out
        for text in ("unavailable: it needs Java", "Signature: images:1")
    )

    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    flags = [*shrunken.arguments("virtex", tmp_path), *bind("Captioner.java_scores=['meteor']", "STEPS=1")]
    assert "meteor is unavailable: it failed" in cli(*flags, f"--workdir={tmp_path / 'run'}").err
    assert "meteor" not in results(tmp_path / "run")["pretrain"]["best"]["scores"]


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_of_the_reference_itself_is_one(files):
    assert cli("score", *files, "--meteor", "--json").json["scores"]["meteor"] == 1
