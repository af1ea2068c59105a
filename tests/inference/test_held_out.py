"""A score leaves out what a parent has trained on. What the user allows is marked wherever it is shown."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.commands import bind, results
from tests.support import cli, refused, write_csv_data

SMALL = ["--gin_file=experiments/scst.gin", *bind("STEPS=1", "BATCH_SIZE=2", "Captioner.max_length=4")]
XE = [*SMALL, *bind("Experiment.stages=[@xe/Stage()]")]


def data(folder, **copies):
    """Each keyword names an image that becomes a copy of another."""
    write_csv_data(folder, train=4, val=2, test=2)
    for copy, original in copies.items():
        shutil.copy(folder / f"images/{original}.png", folder / f"images/{copy}.png")
    return f"--data={folder}"


def as_released(folder):
    for name in ("trained_on.json", "not_held_out.json", "checksums.jsonl"):
        (folder / name).unlink(missing_ok=True)


def counts(mark):
    return mark and (mark["images"], mark["of"], mark["runs"])


def evaluate_overlap(*arguments):
    return counts(cli("evaluate", *arguments, "--json").json["not_held_out"])


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """It trains on the image that is test00 in other data. Its own test01 is a copy of a training image."""
    folder = tmp_path_factory.mktemp("parent")
    flag = data(folder / "data", train00="test00", test00="val00", test01="train01")
    return folder / "run", cli(*XE, flag, "--split_by=row", f"--workdir={folder / 'run'}")


def test_a_copy_that_the_user_allows_is_marked_everywhere(parent, tmp_path):
    run, trained = parent
    note = "not held out: 1 of 2 test examples are in the training data of this run"
    assert note in trained.out and note in trained.err and "val examples" not in trained.out + trained.err
    assert {split: x["note"] for split, x in results(run)["xe"]["not_held_out"].items()} == {"test": note}
    assert note in cli("evaluate", run).out
    for suffix in ("html", "md", "csv", "tex"):
        report = cli("report", run, f"--out={tmp_path}/report.{suffix}", "--json").json
        assert note in (tmp_path / f"report.{suffix}").read_text()
    assert counts(report["rows"][0]["not_held_out"]["run"]) == (1, 2, {"this run": 1})
    cli("export", run, tmp_path / "model")
    assert note in (tmp_path / "model/README.md").read_text().replace("\\", "")


def test_every_score_comes_with_its_number_of_examples(tmp_path):
    run = tmp_path / "run"
    trained = cli(*XE, f"--data={write_csv_data(tmp_path / 'data', 4, 3, 2)}", f"--workdir={run}")
    assert (
        "on 3 examples" in trained.err and "on 3 examples" in trained.out and "on 2 examples" in trained.out
    )
    assert [results(run)["xe"][name]["examples"] for name in ("best", "test")] == [3, 2]
    assert cli("report", run, f"--out={tmp_path}/report.csv", "--json").json["rows"][0]["examples"] == 2
    cli("export", run, tmp_path / "model")
    assert "The test scores are of 2 examples." in (tmp_path / "model/README.md").read_text()


def test_evaluate_checks_the_images_that_it_scores(parent, tmp_path):
    run, other = parent[0], data(tmp_path)
    assert evaluate_overlap(run, "--split=val") is None
    assert evaluate_overlap(run, "--split=train") == (4, 4, {"this run": 4})
    assert evaluate_overlap(run, other) == (4, 8, {"this run": 4})  # train01 to train03, and test00
    assert evaluate_overlap(run, other, "--split=test") == (1, 2, {"this run": 1})
    assert cli("evaluate", run, other, "--split_by=image", "--json").json["examples"] == 4


def test_the_score_is_of_the_examples_that_no_parent_has_trained_on(tmp_path):
    cli(*XE, data(tmp_path / "first", train00="test00", test00="val00"), f"--workdir={tmp_path / 'parent'}")
    flag, child = data(tmp_path / "second"), tmp_path / "child"
    image = tmp_path / "second/images/test00.png"
    Image.open(image).save(image, compress_level=0)
    start = bind(f"Stage.start_from='{tmp_path / 'parent'}'")
    output = cli(*XE, flag, *start, f"--workdir={child}").out
    assert "of the 1 that are held out: 1 of 2 test examples are in the training data of its parent" in output
    test, again = results(child)["xe"]["test"], cli("evaluate", child, "--json").json
    assert (test["examples"], again["examples"], again["scores"], again["changes"]) == (
        1,
        1,
        test["scores"],
        [],
    )
    assert len(json.loads(Path(again["predictions"]).read_text())) == 2

    rows = (tmp_path / "second/captions.csv").read_text().splitlines()
    (tmp_path / "second/one.csv").write_text("\n".join(x for x in rows if x.startswith(("image", "test01"))))
    alone = cli("evaluate", child, f"--data={tmp_path / 'second/one.csv'}", "--json").json
    assert alone["scores"] == pytest.approx(test["scores"], rel=1e-5)

    flag = data(tmp_path / "third", test00="train02", test01="train03", train02="val00", train03="val01")
    assert "Stage.score_trained=True" in refused(*XE, flag, *start, f"--workdir={tmp_path / 'none'}")
    cli(*XE, flag, *start, *bind("Stage.score_trained=True"), f"--workdir={tmp_path / 'none'}")
    assert results(tmp_path / "none")["xe"]["not_held_out"]["test"]["note"].startswith("not held out: 2 of 2")


@pytest.mark.parametrize("way", ["fork", "start_from", "backbone", "export", "file"])
def test_a_parent_is_named_also_after_it_is_deleted(parent, way, tmp_path):
    source, child = shutil.copytree(parent[0], tmp_path / "parent"), tmp_path / "child"
    if way in ("export", "file"):
        cli("export", parent[0], source := tmp_path / "model")
    flags = {
        "fork": [f"--from={source}", *bind("STEPS=2")],
        "backbone": bind(f"Vision.weights='{source}'"),
        "file": bind(f"Vision.weights='{source}/model.safetensors'"),
    }.get(way, bind(f"Stage.start_from='{source}'"))
    assert str(source) in cli(*XE, data(tmp_path / "data"), *flags, f"--workdir={child}").out
    shutil.rmtree(source)
    assert evaluate_overlap(child) == (1, 2, {str(source): 1})
    assert evaluate_overlap(child, "--split=val") is None


def test_a_grandparent_counts_through_an_export_and_in_a_released_run(parent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_released(shutil.copytree(parent[0], tmp_path / "first"))
    flag = data(tmp_path / "data")
    cli(*XE, flag, *bind("Vision.weights='first'"), "--workdir=second")
    as_released(tmp_path / "second")
    monkeypatch.chdir(tmp_path / "data")
    assert evaluate_overlap("../second") == (1, 2, {str(tmp_path / "first"): 1})
    assert f"parent {tmp_path / 'first'}" in cli("report", "../second", "--out=r.md").out.replace("\\", "")
    cli("export", "../second", tmp_path / "model", "--trained_on")
    cli("export", "../second", tmp_path / "without_record")
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "somebody_elses_cache"))
    assert str(tmp_path) not in (tmp_path / "model/trained_on.json").read_text()
    for name in ("first", "second"):
        shutil.rmtree(tmp_path / name)
    third = cli(*XE, flag, *bind(f"Vision.weights='{tmp_path}/model'"), "--workdir=third", "--json").json
    assert counts(third["stages"]["xe"]["not_held_out"]["test"]) == (1, 2, {"first": 1})
    fourth = cli(*XE, flag, *bind(f"Vision.weights='{tmp_path}/without_record'"), "--workdir=fourth")
    cli("export", "fourth", tmp_path / "last")
    shown = [fourth.out, cli("evaluate", "fourth").out, cli("report", "fourth", "--out=s.md").out]
    card = (tmp_path / "last/README.md").read_text()
    assert all("unchecked: " in text for text in (*shown, card)) and str(tmp_path) not in card


def test_only_the_stage_that_trains_on_val_is_marked(tmp_path):
    run = tmp_path / "run"
    on_val = bind("scst/Stage.train_on=['train', 'val']", "scst/Stage.select_on_trained=True")
    log = cli(*SMALL, data(tmp_path / "data"), *on_val, f"--workdir={run}").err
    scored = [line for line in log.splitlines() if "  val  " in line]
    assert {(line.split()[0], "(not held out)" in line) for line in scored} == {("xe", False), ("scst", True)}
    assert [list(stage_result.get("not_held_out", ())) for stage_result in results(run).values()] == [
        [],
        ["val"],
    ]
    stored = json.loads((run / "not_held_out.json").read_text())
    as_released(run)
    assert evaluate_overlap(run, "--split=val", "--stage=xe") is None
    assert evaluate_overlap(run, "--split=val") == (2, 2, {"this run": 2})
    cli("report", run, f"--out={tmp_path / 'report.html'}")
    assert (tmp_path / "report.html").read_text().count("The val scores of run are not held out") == 1
    cli(f"--workdir={run}")
    assert json.loads((run / "not_held_out.json").read_text()) == stored
