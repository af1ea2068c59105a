import json
import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import torch

from purestep.sweeps import member_processes
from tests import shrunken
from tests.commands import bind, results
from tests.support import ROOT, TOY, assert_same_run, cli, contents, finish, refused, spawn

TWO_STAGES = f"--gin_file={ROOT}/tests/toy/two_stages.gin"
RATES = "--vary=second/adam.learning_rate=[0.01, 0.02]"
COPIED = "Copying stage"


def by_index(*flags, count):
    """Trains the members in this process. Gives each one's folder, and whether it copied its first stage."""
    ran = [cli("sweep", *flags, f"--index={index}", "--json") for index in range(count)]
    return [launch.json["workdir"] for launch in ran], [COPIED in launch.err for launch in ran]


def test_mistakes_leave_nothing_behind(run, unbroken):
    assert "Did you mean SEED" in refused("sweep", TOY, f"--workdir={run}", "--vary=SEDE=[0, 1]")
    assert "0 to 1" in refused("sweep", TOY, f"--workdir={run}", "--vary=SEED=[0, 1]", "--index=2")
    assert not run.exists()
    assert "is a run folder" in refused("sweep", TOY, f"--workdir={unbroken}", "--vary=SEED=[0, 1]")


def test_a_copied_first_stage_leaves_the_run_that_one_would_start_by_hand(tmp_path):
    flags = [*shrunken.arguments("scst", tmp_path), *bind("Stage.frozen=['backbone.*']")]
    varied = "--vary=scst/adamw.learning_rate=[0.001, 0.002]"
    (_, copy), copied = by_index(*flags, varied, f"--workdir={tmp_path / 'sweep'}", count=2)
    assert copied == [False, True]
    cli(*flags, *bind("scst/adamw.learning_rate=0.002"), f"--workdir={tmp_path / 'alone'}")
    shutil.move(copy, copy := tmp_path / "moved")
    shutil.rmtree(tmp_path / "sweep")
    assert_same_run(copy, tmp_path / "alone")

    def files(run):
        timed = ("checkpoints", "frozen_weights", "tensorboard", "metrics", "checksums")
        files = {name: content for name, content in contents(run).items() if not name.startswith(timed)}
        info = json.loads(files["run.json"])
        return info.pop("launches"), files | {"run.json": info}

    (launches, copied_files), (first_launch, own_files) = files(copy), files(tmp_path / "alone")
    assert copied_files == own_files
    assert launches == [*first_launch, first_launch[0] | {"step": 6}]
    replayed = cli("replay", copy, "--all")
    assert "Identical" in replayed.out and "checksum" not in replayed.err


@pytest.mark.parametrize("varied", ["SEED=[0, 1]", "adam.learning_rate=[0.1, 0.2]", "SHARDS=[1, 2]"])
def test_a_first_stage_that_differs_is_not_shared(varied, run):
    assert by_index(TWO_STAGES, f"--vary={varied}", f"--workdir={run}", count=2)[1] == [False, False]


@pytest.fixture(scope="module")
def sweep_with_one_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_run") / "sweep"
    cli("sweep", TWO_STAGES, RATES, f"--workdir={folder}", "--index=0")
    return folder


@pytest.mark.parametrize(
    "file", [None, "checkpoints/first/8/manifest.json", "fingerprints.jsonl", "run.json"]
)
def test_a_first_stage_is_copied_unless_it_is_corrupt_or_foreign(file, sweep_with_one_run, run):
    shutil.copytree(sweep_with_one_run, run)
    if file:
        (path,) = run.glob(f"*/{file}")
        path.write_text(path.read_text().replace('"step"', '"stop"').replace(torch.__version__[:4], "1.0."))
    is_copied = COPIED in cli("sweep", TWO_STAGES, RATES, f"--workdir={run}", "--index=1").err
    assert is_copied == (file is None)


def test_a_wider_grid_keeps_the_runs_that_it_has(run):
    by_index(TOY, "--vary=SEED=[0, 1]", f"--workdir={run}", count=2)
    wider = (
        "sweep",
        TOY,
        "--vary=SEED=[2, 1, 0]",
        "--vary=Stage.precision=['fp32', 'bf16']",
        f"--workdir={run}",
    )
    listed = cli(*wider, "--list", "--json").json["runs"]
    finished = {member["index"]: member["workdir"] for member in listed if member["status"] == "finished"}
    assert finished == {2: str(run / "SEED=1"), 4: str(run / "SEED=0")}
    cli(*wider, "--index=0")
    rows = cli("report", run, f"--out={run / 'table.md'}", "--json").json["summary"]["rows"]
    assert [row["n"] for row in rows] == [3]
    before = contents(run)
    assert "of which 0 are to train" in cli("sweep", TOY, "--vary=SEED=[1, 0]", f"--workdir={run}").err
    assert contents(run) == before
    assert "finished" not in cli(*wider, *bind("STEPS=9"), "--list").out.replace("unfinished", "")


def test_a_run_of_another_name_stands_in_only_if_a_new_one_would_equal_it(run):
    cli(TOY, f"--workdir={run / 'by hand'}")
    for varied, expected_matches in (
        ("SHARDS=[None, 4]", [False, True]),
        ("LOG_EVERY=[3, 1]", [True, False]),
    ):
        listed = cli("sweep", TOY, f"--vary={varied}", f"--workdir={run}", "--list", "--json").json["runs"]
        assert [member["workdir"] == str(run / "by hand") for member in listed] == expected_matches


def test_each_slot_gets_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 7")
    slot_variables = [
        member_processes._make_slot_variables(slot, 3, SimpleNamespace(type="cuda")) for slot in range(3)
    ]
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in slot_variables] == ["5", "7", "5"]


def test_a_killed_sweep_goes_on_and_one_failure_stops_no_other(run, tmp_path):
    flags = ("sweep", TWO_STAGES, "--vary=second/Regression.nan_input_at=[2, None, 'x']", f"--workdir={run}")
    first, second = (run / f"second.Regression.nan_input_at={value}" for value in (2, None))
    sweep = spawn(*flags, "--parallel=2", env=os.environ | {"TOY_FAULT": "batch 6:0:hang"})
    next(line for line in sweep.stderr if line.startswith("[0] hanging"))
    sweep.send_signal(signal.SIGKILL)
    finish(sweep)
    assert not second.exists()  # It would only have waited for the first stage.
    time.sleep(0.2)

    ran = cli(*flags, "--parallel=2", "--json", status=1)
    assert [member["status"] for member in ran.json["runs"]] == ["failed", "finished", "failed"]
    assert "step 2 in stage second is NaN" in ran.json["runs"][0]["error"]
    assert "must be an integer" in ran.json["runs"][2]["error"]
    assert ran.json["summary"]["rows"][1]["notes"] == [f"unfinished: {first.name} at step 1"]
    assert "[0] Resuming" in ran.err and f"[1] {COPIED}" in ran.err
    cli(TWO_STAGES, f"--workdir={tmp_path / 'alone'}")
    assert_same_run(second, tmp_path / "alone")
    assert results(first)["first"] == json.loads((second / "result.json").read_text())["stages"]["first"]


@pytest.mark.long
def test_a_signal_saves_every_running_member_and_starts_no_other(run):
    flags = ("sweep", TOY, "--vary=SEED=[0, 1, 2]", *bind("STEPS=100000"), f"--workdir={run}", "--parallel=2")
    sweep = spawn(*flags)
    for index in (0, 1):
        next(line for line in sweep.stderr if line.startswith(f"[{index}] fit "))
    sweep.send_signal(signal.SIGUSR1)
    ran = finish(sweep)
    assert ran.status == 128 + signal.SIGUSR1 and ran.err.count("with stage fit saved at step") == 2
    assert sorted(path.name for path in run.iterdir()) == ["SEED=0", "SEED=1"]


@pytest.mark.long
def test_array_tasks_of_two_processes_each_train_a_shared_stage_once(run, tmp_path):
    flags = ("sweep", TWO_STAGES, RATES, f"--workdir={run}")
    ran = list(map(finish, [spawn(*flags, f"--index={index}", processes=2) for index in (0, 1)]))
    assert [process.status for process in ran] == [0, 0]
    assert sum(COPIED in process.err for process in ran) == 1
    for rate in (0.01, 0.02):
        cli(TWO_STAGES, *bind(f"second/adam.learning_rate={rate}"), f"--workdir={tmp_path / str(rate)}")
        assert_same_run(run / f"second.adam.learning_rate={rate}", tmp_path / str(rate))
