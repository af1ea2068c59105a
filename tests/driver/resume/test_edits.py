"""A resume goes on after an edit without effect, and refuses any other with the command that forks."""

import json
import os
import shlex
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch

import purestep as ps
from purestep.data.scenes import scenes
from purestep.driver.recording import recorder
from tests import shrunken
from tests.commands import bind, results
from tests.own_project import (
    HARMLESS_EDITS,
    OTHER_LOSS,
    OTHER_MODEL,
    Project,
    cli_with_fresh_imports,
    on_another_machine,
)
from tests.support import ROOT, TOY, assert_same_run, cli, contents, refused

TWO_STAGES = f"--gin_file={ROOT}/tests/toy/two_stages.gin"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("straight"))
    project.train()
    return project.run


def follow(message):
    """Runs the command that a refusal ends with."""
    return cli_with_fresh_imports(*shlex.split(message.splitlines()[-1])[1:], "--json").json


def first_lines(ran):
    """What a launch says before it describes the stage."""
    return [line for line in ran.err.partition("Stage fit:")[0].splitlines() if line != "building"]


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_an_edit_without_effect_resumes_without_a_word(edit, project, straight):
    project.train("--stop_after=5")
    project.edit(*HARMLESS_EDITS[edit])
    assert first_lines(project.train()) == [f"Resuming {project.run} at step 5 of stage fit."]
    assert_same_run(project.run, straight)


def test_moved_data_a_moved_run_and_more_workers_resume(project, straight, tmp_path):
    project.train("--stop_after=3")
    data, run = project.data.rename(tmp_path / "moved"), project.run.rename(tmp_path / "moved_run")
    ran = cli_with_fresh_imports(f"--workdir={run}", f"--data={data}", *bind("WORKERS=2"))
    assert first_lines(ran) == [f"Resuming {run} at step 3 of stage fit."]
    assert_same_run(run, straight)


OTHER_BATCH = ("point_task.py", 'x[rows], "y"', 'x[rows] / 2, "y"')
OTHER_SCORE = ("point_task.py", ".abs().mean()", ".square().mean()")


@pytest.mark.parametrize(
    ("edit", "named", "steps"),
    [
        (OTHER_MODEL, "point_task was edited", 5),
        (OTHER_LOSS, "point_helpers was edited", 8),  # The run has finished.
        (OTHER_BATCH, "other content", 5),
        (OTHER_SCORE, "no longer repeats the validation", 5),
        (OTHER_SCORE, "no longer repeats the validation", 8),
    ],
)
def test_an_edit_with_an_effect_is_refused_with_a_fork_that_works(edit, named, steps, project):
    project.train(f"--stop_after={steps}")
    before = contents(project.run)
    project.edit(*edit)
    message = project.train(status=2).err
    assert named in message and f"--from={project.run}" in message
    assert follow(message)["finished"]
    assert contents(project.run) == before


def test_an_edit_that_the_first_step_would_not_show_is_refused(project):
    """This penalty is 0 for the first weights, as a KL term is."""
    project.train("--stop_after=7")
    project.edit(
        "point_helpers.py", "0.01 * model", "(model.last.weight.abs() - 0.36).relu().sum() + 0.01 * model"
    )
    assert "no longer repeats step 7" in project.train(status=2).err


def test_other_first_weights_in_the_code_are_refused(project):
    project.train()
    project.edit("point_task.py", "        return Net()", "        torch.rand(1)\n        return Net()")
    message = project.train(status=2).err
    assert "started from other weights" in message
    assert follow(message)["stages"]["fit"]["state_digest"] != results(project.run)["fit"]["state_digest"]


@pytest.mark.parametrize("has_effect", [False, True])
def test_a_fix_for_a_crash_costs_at_most_one_command(has_effect, project, straight):
    project.edit(
        "point_task.py", "            rows = [visit", "            assert step < 6\n            rows = [visit"
    )
    with pytest.raises(AssertionError):
        project.train()
    project.edit("point_task.py", "            assert step < 6\n", "")
    if has_effect:
        project.edit(*OTHER_LOSS)
        assert follow(project.train(status=2).err)["finished"]
    else:
        project.train()
        assert_same_run(project.run, straight)


def test_a_run_that_was_killed_before_its_trial_is_judged_by_its_log(project, straight):
    with mock.patch.object(recorder, "record_trial"):
        project.train("--stop_after=6")
    project.edit(*OTHER_LOSS)
    assert "no longer repeats step 5" in project.train(status=2).err
    project.edit(OTHER_LOSS[0], OTHER_LOSS[2], OTHER_LOSS[1])
    project.train()
    assert_same_run(project.run, straight)


def test_an_edit_to_an_earlier_stage_alone_is_refused(project):
    stages = "Experiment.stages=[@a/Stage(), @Stage()]", "a/Stage.name='a'", "a/Points.notes='first'"
    project.train(*bind(*stages), "--stop_after=10")
    old = "setup.make_train_step(model, loss)"
    project.edit("point_task.py", old, old.replace("loss", "lambda *x: loss(*x) * (2 if self.notes else 1)"))
    assert "of stage a" in project.train(*bind(*stages), status=2).err


def test_an_edited_table_is_refused_though_the_task_gives_no_digests(project):
    project.train()
    project.edit("data/test.csv", ",1\n", ",0\n")
    assert "other data: test.csv changed" in project.train(status=2).err


def test_a_change_that_leaves_no_trace_in_the_code_is_refused(stopped_run, monkeypatch):
    monkeypatch.setenv("TOY_DRIFT", "0.1")
    assert "no longer repeats step 5" in refused(TOY, f"--workdir={stopped_run}")


def test_a_finished_run_says_that_nothing_was_trained(unbroken, run):
    before = contents(shutil.copytree(unbroken, run))
    assert "Nothing was trained" in cli(TOY, f"--workdir={run}").err
    assert before.items() <= contents(run).items()


# Files that settings name


def test_a_parent_that_was_trained_anew_is_refused(unbroken, run, tmp_path):
    parent = shutil.copytree(unbroken, tmp_path / "parent")
    flags = TOY, f"--workdir={run}", *bind(f"Stage.start_from='{parent}'")
    cli(*flags, "--stop_after=2")
    parent.rename(tmp_path / "moved")
    cli(*flags, "--stop_after=2")  # It needn't be there.
    cli(TOY, f"--workdir={run}", *bind(f"Stage.start_from='{tmp_path / 'moved'}'"))

    cli(TOY, f"--workdir={parent}", *bind("SEED=1"))
    message = refused(*flags)
    assert "Stage.start_from" in message
    assert follow(message)["stages"]["fit"]["state_digest"] != results(run)["fit"]["state_digest"]


@pytest.mark.parametrize("step", [0, 3])
def test_a_fork_whose_origin_was_trained_anew_is_refused(step, run, tmp_path):
    parent = tmp_path / "parent"
    cli(TOY, f"--workdir={parent}", "--stop_after=3")
    flags = f"--from={parent}", f"--step={step}", f"--workdir={run}"
    cli(*flags, "--stop_after=2")
    cli(f"--workdir={parent}")  # It may train on.
    cli(*flags)

    shutil.rmtree(parent)
    cli(TOY, f"--workdir={parent}", *bind("SEED=1"), "--stop_after=3")
    message = refused(*flags)
    assert "trained anew" in message and f"--from={parent}" in message
    assert follow(message)["stages"]["fit"]["state_digest"] != results(run)["fit"]["state_digest"]


@pytest.mark.parametrize("binding", ["SEED=1", "Stage.frozen=['0.*']"])
def test_a_change_that_a_fork_would_not_take_up_gets_the_command_to_start_afresh(
    binding, stopped_run, tmp_path
):
    cli(TOY, f"--workdir={tmp_path / 'fresh'}", *bind(binding))
    followed = follow(refused(TOY, f"--workdir={stopped_run}", *bind(binding)))["stages"]["fit"]
    assert followed["state_digest"] == results(tmp_path / "fresh")["fit"]["state_digest"]


def test_a_file_of_weights_is_known_by_its_content(run, tmp_path):
    file = tmp_path / "weights.safetensors"
    flags = TOY, f"--workdir={run}", *bind("Stage.start_from=@Weights()", f"Weights.path='{file}'")
    for _ in range(2):
        safetensors.torch.save_file({"0.weight": torch.ones(8, 3)}, file)
        cli(*flags, "--stop_after=1")
    safetensors.torch.save_file({"0.weight": torch.zeros(8, 3)}, file)
    assert "what Weights.path names has changed" in refused(*flags)


def test_a_file_that_a_users_task_names_is_known_by_its_content(project):
    notes = project.folder / "notes.txt"
    notes.write_text("one")
    project.train(*bind(f"Points.notes='{notes}'"), "--stop_after=1")
    notes.write_text("two")
    assert (
        "what Points.notes names has changed" in project.train(*bind(f"Points.notes='{notes}'"), status=2).err
    )


def test_images_that_are_rewritten_during_a_run_reach_no_checkpoint(tmp_path):
    flags = [*shrunken.arguments("scst_photos", tmp_path), *bind("Vision.cache_features=False")]
    cli(*flags, f"--workdir={tmp_path / 'straight'}", "--stop_after=6")
    image, run, record = (
        tmp_path / "data/images/train03.png",
        tmp_path / "run",
        recorder.StageRecorder.record,
    )
    original = image.read_bytes()

    def rewrite_and_record(self, result):
        scenes.draw(scenes.make_scene("other", 0)).save(image)
        record(self, result)

    with mock.patch.object(recorder.StageRecorder, "record", rewrite_and_record):
        assert "train03.png was rewritten" in refused(*flags, f"--workdir={run}")
    assert not list(run.glob("checkpoints/xe/*"))
    image.write_bytes(original)
    cli(*flags, f"--workdir={run}", "--stop_after=6")
    assert_same_run(run, tmp_path / "straight")


# Other machines, and runs that never were repeatable

INEXACT = bind("Experiment.deterministic=False")


@pytest.fixture(scope="module")
def in_second_stage(tmp_path_factory):
    run = tmp_path_factory.mktemp("two_stages") / "run"
    cli(TWO_STAGES, f"--workdir={run}", "--stop_after=11")
    return run


@pytest.mark.parametrize("change", [{"cpu": "Another"}, {"numpy": "9.0"}, {"arithmetic": "99"}])
def test_a_run_resumes_elsewhere_and_says_how_far_it_is_exact(change, in_second_stage, run, monkeypatch):
    shutil.copytree(in_second_stage, run)
    monkeypatch.setenv("TOY_DRIFT", "1e-5")  # as another kernel's rounding
    with on_another_machine(**change):
        cli(TWO_STAGES, f"--workdir={run}", "--stop_after=2")
        ran = cli(TWO_STAGES, f"--workdir={run}")
    assert "The run is exact up to step 3 of second" in ran.out
    limit = results(run)["second"]["exact_until"]
    assert (limit["stage"], limit["step"], next(iter(change)) in limit["cause"]) == ("second", 3, True)
    assert "exact_until" not in results(run)["first"]
    launches = json.loads((run / "run.json").read_text())["launches"]
    assert [(x["stage"], x["step"], x["arithmetic"]) for x in launches] == [
        (stage, step, ps.ARITHMETIC_VERSION) for stage, step in (("first", 0), ("second", 3), ("second", 5))
    ]


def test_more_than_rounding_is_refused_on_another_machine(stopped_run, monkeypatch):
    monkeypatch.setenv("TOY_DRIFT", "0.1")
    with on_another_machine():
        assert "no longer repeats step 5" in refused(TOY, f"--workdir={stopped_run}")


def test_a_device_that_draws_other_dropout_masks_resumes(stopped_run):
    dropout = torch.nn.Dropout.forward

    def other_masks(self, x):
        return dropout(self, x.flip(1)).flip(1)

    with on_another_machine(device="A GPU"), mock.patch.object(torch.nn.Dropout, "forward", other_masks):
        cli(TOY, f"--workdir={stopped_run}")
    assert results(stopped_run)["fit"]["exact_until"]["step"] == 5


def test_processes_on_unlike_machines_are_recorded(run):
    def gather(self, value):
        return [value, value | {"cpu": "Another"}] if isinstance(value, dict) and "cpu" in value else [value]

    with mock.patch("purestep.runtime.process_group.ProcessGroup.gather", gather):
        cli(TOY, f"--workdir={run}", "--stop_after=3")
    cli(TOY, f"--workdir={run}")
    limit = results(run)["fit"]["exact_until"]
    assert (limit["step"], "unlike machines" in limit["cause"]) == (0, True)


@pytest.mark.parametrize("operator", ["one bit", "unseeded"])
def test_a_run_that_never_was_repeatable_resumes(operator, run, monkeypatch):
    monkeypatch.setenv("TOY_OPERATOR", operator)
    for _ in range(4):
        cli(TOY, f"--workdir={run}", *bind("Experiment.deterministic=False"), "--stop_after=2")
    assert results(run)["fit"]["finished"]


def test_an_edit_to_an_unrepeatable_run_is_judged_against_its_noise(project):
    noise = "1e-3 * torch.rand((), generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(4))))"
    project.edit("point_task.py", "+ penalty(model)", f"+ penalty(model) + {noise}")
    project.train(status=2)
    project.train("--stop_after=3", *INEXACT)
    project.edit(*HARMLESS_EDITS["a print"])
    project.train("--stop_after=2", *INEXACT)
    assert results(project.run)["fit"]["exact_until"]["step"] == 3
    project.edit(*OTHER_LOSS)
    assert "no longer repeats" in project.train(*INEXACT, status=2).err


# The run's own record


def test_a_corrupt_provenance_is_no_way_around_the_comparison(project, straight):
    project.train("--stop_after=5")
    (project.run / "provenance.json").write_text("{")
    project.edit(*OTHER_LOSS)
    project.train(status=2)
    project.edit(OTHER_LOSS[0], OTHER_LOSS[2], OTHER_LOSS[1])
    project.train()
    assert_same_run(project.run, straight)


@pytest.mark.parametrize("has_provenance", [True, False])
def test_an_edited_stored_configuration_is_refused(has_provenance, stopped_run):
    (stopped_run / "config.gin").write_text((stopped_run / "config.gin").read_text().replace("0.05", "0.06"))
    if not has_provenance:
        (stopped_run / "provenance.json").unlink()
    assert ("0.05 -> 0.06" if has_provenance else "leaves another state") in refused(
        f"--workdir={stopped_run}"
    )


def test_a_checkpoint_without_its_manifest_is_rebuilt_only_to_a_recorded_digest(run):
    flags = TOY, f"--workdir={run}", *bind("EVAL_EVERY=1", "adam.learning_rate=2.0", "CHECKPOINT_EVERY=8")
    cli(*flags)
    best = run / f"checkpoints/fit/{results(run)['fit']['best']['step']}"
    digests = json.loads((best / "manifest.json").read_text())["leaves"]
    (best / "manifest.json").unlink()
    with on_another_machine(), mock.patch.dict(os.environ, TOY_DRIFT="1e-5"):
        assert "doesn't give its recorded digest" in refused(*flags)
    cli(*flags)
    assert json.loads((best / "manifest.json").read_text())["leaves"] == digests
