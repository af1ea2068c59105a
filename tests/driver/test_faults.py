"""A run survives corrupt checkpoints, failed writes, signals and processes that die."""

import os
import resource
import shutil
import signal
import socket

import pytest

from purestep.store.checkpoint_format import read_checkpoint
from tests.commands import bind, results
from tests.support import TOY, assert_same_run, cli, contents, finish, first_job, refused, spawn


def flip_a_weight(folder):
    wanted = read_checkpoint(folder)[0]["params/0.weight"].numpy().tobytes()
    for file in (file for file in folder.rglob("*") if file.is_file()):
        file.write_bytes(file.read_bytes().replace(wanted, bytes([wanted[0] ^ 1]) + wanted[1:]))


def data_files(folder):
    return [file for file in folder.rglob("d/*") if file.is_file()]


DAMAGE = {
    "flipped byte": flip_a_weight,
    "cut file": lambda folder: [os.truncate(file, file.stat().st_size // 2) for file in data_files(folder)],
    "missing file": lambda folder: [file.unlink() for file in data_files(folder)],
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "edited manifest": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"step": 8', '"step": 9')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_checkpoint_is_renamed_and_the_one_before_is_used(damage, unbroken, run):
    latest = shutil.copytree(unbroken, run) / "checkpoints/fit/8"
    DAMAGE[damage](latest)
    damaged = contents(latest)
    assert "is corrupt" in refused("evaluate", run, "--step=8")
    err = cli(f"--workdir={run}").err
    assert "renamed to 8.damaged" in err
    assert "at step 6" in err
    assert contents(latest.with_name("8.damaged")) == damaged
    assert_same_run(run, unbroken)


def test_the_toy_donates_its_state_as_real_runs_do(run):
    job, state = first_job([TOY], run)
    batch = job.build_batch(1)
    after, _ = job.training.train_step.donating(state, batch.shards)
    assert after.params["0.weight"].data_ptr() == state.params["0.weight"].data_ptr()


def test_a_failed_write_stops_the_run_and_earlier_checkpoints_stay_intact(unbroken, run):
    cli(TOY, f"--workdir={run}", "--stop_after=1")
    before = contents(run / "checkpoints")
    ran = finish(
        spawn(f"--workdir={run}", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)))
    )
    assert ran.status == 2
    assert "Can't write the checkpoint" in ran.err
    assert "Traceback" not in ran.err
    assert contents(run / "checkpoints") == before
    cli(f"--workdir={run}")
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    ("place", "name", "step"),
    [
        ("batch 3", "SIGTERM", 3),
        ("batch 5", "SIGINT", 5),
        ("val 4", "SIGUSR1", 4),
        ("val 8", "SIGTERM", 4),
        ("test 0", "SIGINT", 8),
    ],
)
def test_a_signal_saves_and_exits(place, name, step, unbroken, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", f"{place}:0:{name}")
        assert f"Stopped by {name}" in cli(TOY, f"--workdir={run}", status=128 + signal.Signals[name]).err
    assert results(run)["fit"]["step"] == step
    cli(TOY, f"--workdir={run}")
    assert_same_run(run, unbroken)


def test_an_error_in_a_worker_keeps_its_message_and_the_process_exits(run):
    ran = finish(
        spawn(TOY, f"--workdir={run}", *bind("WORKERS=1"), env=os.environ | {"TOY_FAULT": "batch 3:0:error"})
    )
    assert (ran.status, ran.err.splitlines()[-1]) == (2, "purestep: The toy's file is on fire.")


def test_a_live_folder_is_refused_and_a_killed_one_continues(unbroken, run):
    process = spawn(TOY, f"--workdir={run}", env=os.environ | {"TOY_FAULT": "batch 6:0:hang"})
    try:
        assert any(line == "hanging\n" for line in process.stderr)
        assert "Another run is using" in refused(TOY, f"--workdir={run}")
    finally:
        process.kill()
        finish(process)
    cli(TOY, f"--workdir={run}")
    assert_same_run(run, unbroken)


def srun(*arguments, processes=2, fault="::"):
    """Starts processes as SLURM does. No launcher stops them when one of them fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "SLURM_STEP_NUM_TASKS": str(processes),
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    environment = os.environ | job | {"TOY_FAULT": fault}
    started = [spawn(*arguments, env=environment | {"SLURM_PROCID": str(rank)}) for rank in range(processes)]
    return [finish(process) for process in started]


def test_a_signal_to_one_process_stops_all_in_an_evaluation_and_four_continue(unbroken, run):
    ran = srun(TOY, f"--workdir={run}", *bind("Stage.eval_batch_size=4"), fault="batch 4:1:SIGTERM")
    assert [process.status for process in ran] == [143, 143]
    assert (run / "checkpoints/fit/4.before_eval").is_dir()
    # The evaluation has three chunks, so one of the four processes gets none.
    assert finish(spawn(TOY, f"--workdir={run}", processes=4)).status == 0
    assert_same_run(run, unbroken)


def test_when_one_process_fails_all_stop_with_its_message(run):
    for ran in srun(TOY, f"--workdir={run}", fault="batch 3:1:error"):
        assert ran.status == 2
        assert "The toy's file is on fire." in ran.err
        assert "Traceback" not in ran.err


def test_when_one_process_is_killed_the_other_stops_and_the_shards_stay(run):
    ran = srun(TOY, f"--workdir={run}", *bind("SHARDS=None"), fault="batch 3:1:SIGKILL")
    assert [process.status for process in ran] == [1, -9]
    assert "Lost contact" in ran[0].err and "Traceback" not in ran[0].err
    assert "in 2 shard(s), on 1 x cpu" in cli(TOY, f"--workdir={run}", *bind("SHARDS=None")).err


def test_a_process_count_that_does_not_fit_is_refused(run):
    for ran in srun(TOY, f"--workdir={run}", *bind("SHARDS=3")):
        assert (ran.status, "Process counts that fit: 1, 3" in ran.err) == (2, True)
    assert not run.exists()
