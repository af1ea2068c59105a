"""Stored weights never run in another model, and other data never takes the place of the run's own."""

import json
import shutil
from pathlib import Path

import pytest

import purestep as ps
from tests import shrunken
from tests.commands import bind, results
from tests.own_project import (
    HARMLESS_EDITS,
    OTHER_LOSS,
    OTHER_MODEL,
    Project,
    cli_with_fresh_imports,
    edit,
    on_another_machine,
)
from tests.support import ROOT, TOY, cli, contents, write_csv_data

OTHER_SCORE = ("point_task.py", ".abs().mean()", ".square().mean()")


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A project with a run and an export, and a backup of its folder."""
    project = Project(tmp_path_factory.mktemp("trained") / "project")
    project.train()
    cli_with_fresh_imports("export", project.run, project.folder / "export")
    shutil.copy(project.data / "test.csv", project.folder / "new.csv")
    return project, shutil.copytree(project.folder, project.folder.with_name("backup"))


@pytest.fixture
def project(trained_project, monkeypatch):
    """That project as it was before any test has edited it."""
    project, backup = trained_project
    shutil.rmtree(project.folder)
    shutil.copytree(backup, project.folder)
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    return project


def commands(project):
    return [
        ("evaluate", project.run),
        ("predict", project.run, "new.csv"),
        ("predict", "export", "new.csv"),
        ("export", project.run, "second_export"),
    ]


def test_no_command_runs_the_weights_in_an_edited_model(project):
    before = contents(project.run)
    project.edit(*OTHER_MODEL)
    for command in commands(project):
        assert "point_task was edited" in cli_with_fresh_imports(*command, status=2).err
    assert contents(project.run) == before

    shutil.rmtree(project.data)
    for path in (project.run, "export"):
        with pytest.raises(ps.UserError, match="another model"):
            ps.load(path)


def test_an_edit_to_the_preprocessing_is_refused(project):
    project.edit("point_task.py", "x * 1.0", "x * 2.0")
    assert (
        "first validation examples get other outputs"
        in cli_with_fresh_imports("evaluate", project.run, status=2).err
    )


@pytest.mark.parametrize("change", [*HARMLESS_EDITS.values(), OTHER_LOSS, OTHER_SCORE])
def test_an_edit_that_leaves_the_model_alone_is_let_through(change, project):
    expected = cli_with_fresh_imports("predict", "export", "new.csv", "--json").json
    project.edit(*change)
    for command in commands(project):
        ran = cli_with_fresh_imports(*command, "--json")
        assert "edited" not in ran.err
        assert command[0] != "predict" or ran.json == expected
    shutil.rmtree(project.data)
    with on_another_machine():
        assert ps.load(project.run).predict("new.csv") == expected["predictions"]


def test_an_edited_score_is_not_passed_off_as_the_runs_own(project):
    project.edit(*OTHER_SCORE)
    assert "not the run's own scores: the run recorded" in cli_with_fresh_imports("evaluate", project.run).out


def test_an_export_holds_no_example_of_the_data(project):
    (call,) = json.loads(Path("export/export.json").read_text())["calls"]
    assert call["arguments"] == {
        "list": [{"list": [{"tensor": {"dtype": "float32", "shape": [2, 2]}}]}, {"dict": {}}]
    }


def test_a_table_that_was_edited_in_place_is_scored_as_other_data(project):
    before = contents(project.run / "predictions")
    project.edit("data/test.csv", "-0.6,", "0.6,")
    scored = cli_with_fresh_imports("evaluate", project.run, "--json").json
    assert scored["changes"] == ["test.csv changed"]
    assert before.items() < contents(project.run / "predictions").items()


@pytest.mark.parametrize("what", ["caption", "image"])
def test_data_that_was_edited_in_place_gets_a_file_of_its_own(what, run, tmp_path):
    flags = [
        flag for flag in shrunken.arguments("scst", tmp_path, write_csv_data) if "Data.scenes" not in flag
    ]
    cli(*flags, *bind("STEPS=1", "Experiment.stages=[@xe/Stage()]"), f"--workdir={run}")
    before, evaluation = contents(run / "predictions"), cli("evaluate", run, "--json").json
    assert evaluation["changes"] == [] and contents(run / "predictions") == before
    if what == "caption":
        edit(tmp_path / "data/captions.csv", "test00.png,a", "test00.png,one")
    else:
        shutil.copy(tmp_path / "data/images/test01.png", tmp_path / "data/images/test00.png")
    ran = cli("evaluate", run)
    assert f"not the run's own scores: the {what}" in ran.out and "test00.png changed" in ran.out
    assert evaluation["predictions"] not in ran.out
    assert before.items() < contents(run / "predictions").items()


def test_export_takes_bindings(run, tmp_path):
    cli(
        *shrunken.arguments("scst", tmp_path),
        *bind("STEPS=1", "Experiment.stages=[@xe/Stage()]"),
        f"--workdir={run}",
    )
    description = cli("export", run, tmp_path / "out", *bind("Decoding.beams=3"), "--json").json
    assert description["bindings"] == ["Decoding.beams = 3"]
    assert "Decoding.beams = 3" in (tmp_path / "out/config.gin").read_text()


def test_answers_that_never_match_still_export_a_tuned_model(run, tmp_path):
    names = list(map(str, (write_csv_data(tmp_path / "data") / "images").iterdir()))
    rows = [
        {
            "image": name,
            "split": Path(name).stem[:-2],
            "question": "What is here?",
            "answer": f"There is a kettle, number {i}.",
        }
        for i, name in enumerate(sorted(names))
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [
        flag
        for flag in shrunken.arguments("vlm", tmp_path)
        if not any(x in flag for x in ("Policy", "regex", "scenes", "Lora"))
    ]
    stage = bind("Experiment.stages=[@xe/Stage()]", "Vlm.kind='questions'")
    cli(*flags, *stage, f"--data={tmp_path / 'rows.jsonl'}", f"--workdir={run}")
    best = results(run)["xe"]["best"]
    assert (best["step"], best["scores"]["accuracy"]) == (6, 0)
    assert cli("export", run, tmp_path / "out", "--json").json["step"] == 6


def test_when_step_0_is_the_best_export_and_the_next_stage_say_so(unbroken, run, tmp_path):
    harmful = bind(f"first/Stage.start_from='{unbroken}'", "first/adam.learning_rate=100.0")
    ran = cli(f"--gin_file={ROOT}/tests/toy/two_stages.gin", f"--workdir={run}", *harmful)
    assert results(run)["first"]["best"]["step"] == 0
    assert "Stage second starts from the best of stage first. Training didn't improve" in ran.err
    ran = cli("export", run, tmp_path / "out", "--stage=first")
    assert "no later step beat step 0" in ran.err and "before that stage trained" in ran.out
    assert "before this stage trained" in (tmp_path / "out/README.md").read_text()
    start = bind("Stage.start_from=@Weights()", f"Weights.path='{run}'", "Weights.stage='first'")
    assert (
        "Training didn't improve" in cli(TOY, f"--workdir={tmp_path / 'child'}", *start, "--stop_after=0").err
    )
