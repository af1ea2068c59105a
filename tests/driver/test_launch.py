import json
import shlex
import shutil

import pytest

from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import RunFolder
from tests.commands import bind, log_lines, results
from tests.support import TOY, assert_same_run, cli, contents, refused


def test_resuming_after_every_step_changes_nothing(unbroken, run):
    for _ in range(8):
        finished = cli(TOY, f"--workdir={run}", "--stop_after=1", "--json").json["finished"]
    assert finished
    assert_same_run(run, unbroken)
    cli(f"--workdir={run}")
    assert_same_run(run, unbroken)


def test_the_first_the_latest_and_the_best_are_kept(run):
    cli(
        TOY,
        f"--workdir={run}",
        *bind("Experiment.keep_checkpoints=1", "EVAL_EVERY=1", "adam.learning_rate=2.0"),
    )
    best = min(log_lines(run), key=lambda line: line["val/loss"])["step"]
    assert results(run)["fit"]["best"]["step"] == best < 8
    assert Checkpoints(RunFolder(run), "fit").steps() == [0, best, 8]


def test_mutable_settings_just_work(unbroken, run):
    cli(TOY, f"--workdir={run}", "--stop_after=3")
    cli(TOY, f"--workdir={run}", *bind("LOG_EVERY=1", "WORKERS=1", "CHECKPOINT_EVERY=5"))
    assert results(run) == results(unbroken)
    assert "log_every: 1 -> 3" in cli("diff", run, unbroken).out


@pytest.mark.parametrize(
    ("binding", "named"),
    [
        ("STEPS=7", "Stage.steps: 8 -> 7"),
        ("adam.learning_rate=0.1", "0.05 -> 0.1"),
        ("SHARDS=2", "SHARDS: 4 -> 2"),
    ],
)
def test_other_changes_are_refused_with_a_fork_command_that_works(binding, named, stopped_run):
    before = contents(stopped_run)
    message = refused(TOY, f"--workdir={stopped_run}", *bind(binding))
    assert named in message
    assert cli(*shlex.split(message.splitlines()[-1])[1:], "--json").json["finished"]
    assert log_lines(stopped_run.with_name("run_fork"), "fingerprints.jsonl")[0]["step"] == 6
    assert contents(stopped_run) == before


def test_a_fork_keeps_the_optimizer_state_and_resumes_with_the_same_command(unbroken, run):
    fork = (f"--from={unbroken}", "--step=4", f"--workdir={run}")
    cli(*fork, "--stop_after=1")
    cli(*fork)
    assert results(run)["fit"]["state_digest"] == results(unbroken)["fit"]["state_digest"]
    cli("replay", run, "--all")
    assert "It has: 0, 4, 6, 8" in refused(f"--from={unbroken}", "--step=5", f"--workdir={run}2")
    assert "no steps left" in refused(f"--from={unbroken}", f"--workdir={run}2")
    assert "Stage.start_from" in refused(
        f"--from={unbroken}",
        "--step=6",
        f"--workdir={run}3",
        *bind("Stage.optimizer=@sgd()", "sgd.learning_rate=1", "sgd.momentum=0.9"),
    )
    cli(f"--from={unbroken}", "--step=6", f"--workdir={run}3")  # The failed attempt left nothing behind.


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert "not a run folder" in refused(TOY, f"--workdir={tmp_path}")
    assert contents(tmp_path) == {"metrics.jsonl": b"mine"}


def test_a_run_without_its_checkpoints_keeps_its_record(unbroken, run):
    shutil.rmtree(shutil.copytree(unbroken, run) / "checkpoints")
    assert "checkpoints of stage fit are gone" in refused(TOY, f"--workdir={run}")
    assert_same_run(run, unbroken)


def test_another_experiment_is_refused(unbroken):
    before = contents(unbroken)
    assert "holds a different experiment" in refused(
        "--gin_file=experiments/scst.gin", f"--workdir={unbroken}"
    )
    assert contents(unbroken) == before


def test_a_newer_format_is_refused(unbroken, run):
    shutil.copytree(unbroken, run)
    (run / "run.json").write_text(
        json.dumps(json.loads((run / "run.json").read_text()) | {"format_version": 99})
    )
    assert "format version 99" in refused(f"--workdir={run}")


def test_a_dry_run_estimates_and_writes_nothing(run):
    estimate = cli(TOY, f"--workdir={run}", "--dry_run", "--json").json
    assert estimate["seconds"] >= 8 * estimate["stages"]["fit"]["seconds_per_step"] > 0
    assert not run.exists()


def test_an_operation_without_a_deterministic_algorithm_is_named(run):
    flags = (TOY, f"--workdir={run}", *bind("Regression.nondeterministic=True"))
    assert "The operation put_ has no deterministic algorithm" in refused(*flags)
    cli(*flags, f"--workdir={run}2", *bind("Experiment.deterministic=False"), "--stop_after=1")
