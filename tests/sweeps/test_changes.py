"""A sweep's table is of the runs that its command describes."""

import shutil
from unittest import mock

import pytest

from purestep.sweeps import member_processes, members
from tests import shrunken
from tests.commands import bind
from tests.own_project import HARMLESS_EDITS, OTHER_LOSS, Project, cli_with_fresh_imports, edit
from tests.support import ROOT, TOY, cli, write_csv_data


def statuses(*flags):
    return [run["status"] for run in cli_with_fresh_imports("sweep", *flags, "--list", "--json").json["runs"]]


@pytest.fixture
def captioning(tmp_path):
    flags = [
        flag for flag in shrunken.arguments("scst", tmp_path, write_csv_data) if "Data.scenes" not in flag
    ]
    return [*flags, *bind("STEPS=1", "Experiment.stages=[@xe/Stage()]"), f"--workdir={tmp_path / 'sweep'}"]


def test_a_finished_sweep_whose_labels_have_changed_prints_no_table(captioning, tmp_path):
    flags = *captioning, "--vary=SEED=[0]"
    cli("sweep", *flags, "--index=0")
    assert statuses(*flags) == ["finished"]
    edit(tmp_path / "data/captions.csv", "train00.png,a", "train00.png,one")
    ran = cli("sweep", *flags, "--json", status=2).json
    assert ran["summary"] is None and "trained on other data" in ran["runs"][0]["error"]
    assert ran["runs"][0]["error"].endswith(f"repeat its command with --workdir={tmp_path / 'sweep_new'}")


@pytest.mark.parametrize(("change", "status"), [(HARMLESS_EDITS["a comment"], 0), (OTHER_LOSS, 2)])
def test_an_edit_to_a_finished_members_code_is_judged_by_its_effect(change, status, tmp_path):
    project = Project(tmp_path)
    flags = (
        f"--gin_file={tmp_path / 'points.gin'}",
        f"--data={project.data}",
        f"--workdir={project.run}",
        "--vary=SEED=[0]",
    )
    cli_with_fresh_imports("sweep", *flags, "--index=0")
    project.edit(*change)
    assert statuses(*flags) == ["unfinished"]
    cli_with_fresh_imports("sweep", *flags, "--index=0", status=status)
    assert statuses(*flags) == ["unfinished" if status else "finished"]


def test_members_get_the_gin_file_as_the_sweep_has_read_it(run, tmp_path):
    for name in ("toy.gin", "toy_task.py"):
        shutil.copy(ROOT / "tests/toy" / name, tmp_path)
    start = member_processes._Process

    def edit_and_start(*arguments):
        edit(tmp_path / "toy.gin", "0.05", "0.5")
        return start(*arguments)

    with mock.patch.object(member_processes, "_Process", edit_and_start):
        cli_with_fresh_imports(
            "sweep", f"--gin_file={tmp_path / 'toy.gin'}", "--vary=SEED=[0]", f"--workdir={run}"
        )
    assert "adam.learning_rate = 0.05" in (run / "SEED=0/config.gin").read_text()


def test_members_with_different_training_rows_are_not_comparable(captioning, tmp_path):
    flags = *captioning, "--vary=xe/adamw.learning_rate=[0.01, 0.02]"
    cli("sweep", *flags, "--index=0")
    edit(tmp_path / "data/captions.csv", "train00.png,a", "train00.png,one")
    cli("sweep", *flags, "--index=1")
    ran = cli("report", tmp_path / "sweep", f"--out={tmp_path / 'table.md'}")
    assert "not comparable" in ran.out and "Nothing is chosen" in ran.out and "p = " not in ran.out


def test_a_sweep_over_the_training_data_is_still_chosen_among(captioning, tmp_path):
    for index in range(2):
        cli("sweep", *captioning, "--vary=Data.max_images=[(4, 3, 3), (8, 3, 3)]", f"--index={index}")
    assert "Chosen by" in cli("report", tmp_path / "sweep", f"--out={tmp_path / 'table.md'}").out


def test_a_second_axis_compares_each_member_with_at_most_one_earlier_run(run):
    seeds = "--vary=SEED=[0, 1, 2, 3, 4]"
    for index in range(5):
        cli("sweep", TOY, seeds, f"--workdir={run}", *bind("STEPS=1"), f"--index={index}")
    wider = TOY, seeds, "--vary=adam.learning_rate=[0.05, 0.1]", f"--workdir={run}", *bind("STEPS=1")
    with mock.patch.object(members, "compare_definitions", wraps=members.compare_definitions) as compare:
        assert statuses(*wider) == ["finished", "not started"] * 5
    assert compare.call_count == 5 + 5  # to find each, and to see that it is unchanged
