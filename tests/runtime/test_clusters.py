"""Slurm's variables, shared GPUs, and nodes that come and go."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from purestep import UserError
from purestep.runtime.process_group import _count_core_sharers, _require_own_gpu
from purestep.runtime.rendezvous import agree_on_prefix, connect, slurm_variables
from tests.commands import results
from tests.support import ROOT, TOY, assert_same_run, finish, spawn, write_images

STEP = {
    "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[03-05,09],x",
}  # fmt: skip


def test_slurm_fills_in_what_a_script_has_not_exported():
    filled = slurm_variables(STEP)
    assert (filled["MASTER_ADDR"], filled["RANK"], filled["WORLD_SIZE"]) == ("gpu03", "3", "4")
    assert slurm_variables(STEP | {"WORLD_SIZE": "4", "MASTER_PORT": "1"}) == filled | {"MASTER_PORT": "1"}
    assert slurm_variables(STEP | {"WORLD_SIZE": "32", "RANK": "9"}) == {}  # srun has started torchrun.
    assert slurm_variables({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) == {}  # A batch script without srun.
    with pytest.raises(UserError, match="WORLD_SIZE is 8, but srun has started 4"):
        slurm_variables(STEP | {"WORLD_SIZE": "8"})


def test_the_steps_of_neighbouring_jobs_get_ports_of_their_own():
    steps = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(9) for step in range(50)]
    assert len({slurm_variables(STEP | step)["MASTER_PORT"] for step in steps}) == len(steps)


def test_processes_that_would_share_a_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="a"))
    _require_own_gpu(SimpleNamespace(gather=lambda value: [value, "b", "c"]), torch.device("cuda", 0))
    with pytest.raises(UserError, match="ranks 0, 2 would share"):
        _require_own_gpu(SimpleNamespace(gather=lambda value: [value, "b", "a"]), torch.device("cuda", 0))


def test_each_meeting_in_one_store_gets_a_new_prefix():
    store, prefixes = dist.HashStore(), []
    for late in (0, 1, 2):

        def meet(rank, late=late):
            time.sleep(0.1 if rank == late else 0.0)
            return agree_on_prefix(store, rank, 3)

        with ThreadPoolExecutor(3) as pool:
            (prefix,) = set(pool.map(meet, range(3)))
        prefixes.append(prefix)
    assert len(set(prefixes)) == 3


@pytest.mark.long
@pytest.mark.parametrize(("fault", "status"), [("batch 3:0:SIGUSR1", 138), ("batch 3:0:error", 2)])
def test_the_sbatch_example_requeues_itself_only_when_its_time_is_up(fault, status, run, tmp_path):
    programs = {"srun": f'shift; exec {sys.executable} "$@"', "scontrol": f'echo "$@" > {tmp_path}/asked'}
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "TOY_FAULT": fault}
    script = ["bash", ROOT / "examples/requeue.sbatch", TOY, f"--workdir={run}"]
    assert subprocess.run(script, env=os.environ | job).returncode == status
    expected_requests = ["requeue 7\n"] if status == 138 else []
    assert [file.read_text() for file in tmp_path.glob("asked")] == expected_requests


_CHECKING = """
import sys, time
from pathlib import Path
from purestep.data.images import image_checks
from purestep.runtime.process_group import join_processes

folder, check, checked = Path(sys.argv[1]), image_checks._check_image, []
paths = sorted(map(str, folder.glob("*.png")))
image_checks._check_image = lambda path: (time.sleep(0.03), checked.append(path), check(path))[2]
with join_processes() as group:
    group.barrier()
    digests = image_checks.digests_or_causes(paths, folder / f"cache{group.rank}")
    assert digests == [check(x)[:16] for x in paths]
    counts = group.gather(len(checked))
    assert sum(counts) == len(paths) and min(counts) > 0, counts
    group.from_rank_0(lambda: image_checks.digests_or_causes(paths[:20], folder / "alone"))
"""


def test_processes_divide_the_images_that_they_check(tmp_path):
    write_images(tmp_path, 64)
    (tmp_path / "checking.py").write_text(_CHECKING)
    ran = finish(spawn(tmp_path, processes=2, program=[str(tmp_path / "checking.py")]))
    assert ran.status == 0, ran.err


@pytest.mark.long
@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_a_fresh_torchrun_agent_takes_the_place_of_a_killed_one(backend, unbroken, run, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def agent(name, fault="::"):
        settings = f"is_host={name == 'host'},keep_alive_interval=1,last_call_timeout=1"
        launcher = [
            "--nnodes=2", "--nproc_per_node=1", "--max_restarts=3", "--rdzv_id=test",
            f"--rdzv_backend={backend}", f"--rdzv_endpoint=127.0.0.1:{port}",
            "--local_addr=127.0.0.1",
            f"--rdzv_conf={settings}" if backend == "c10d" else f"--node_rank={int(name != 'host')}",
        ]  # fmt: skip
        line = [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", "purestep.main", TOY]
        with (tmp_path / f"{name}.log").open("w") as log:
            environment = os.environ | {"TOY_FAULT": fault, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            return subprocess.Popen([*line, f"--workdir={run}"], stdout=log, stderr=log, env=environment)

    agents = [agent("host"), agent("doomed", "batch 6:*:hang")]
    try:
        deadline = time.monotonic() + 200
        while "hanging" not in (tmp_path / "doomed.log").read_text() or results(run)["fit"]["step"] < 4:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        agents[1].send_signal(signal.SIGKILL)
        agents.append(agent("fresh"))
        assert [process.wait(300) for process in agents] == [0, -9, 0], (tmp_path / "host.log").read_text()
    finally:
        for process in agents:
            process.kill()
    logs = "".join((tmp_path / f"{name}.log").read_text() for name in ("host", "fresh"))
    # Either the worker or its agent is the first to notice.
    assert "Lost contact" in logs or "Stopped by SIGTERM" in logs
    assert "at step 4 of stage fit" in logs
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    ("others", "sharers"),
    [
        ([("here", {8, 9}), ("here", {10, 11}), ("there", {0, 1})], 1),
        ([("here", {0, 1}), ("here", {0, 1}), ("there", {0, 1})], 3),
    ],
    ids=["srun binds each task", "torchrun binds none"],
)
def test_only_the_processes_on_the_same_cores_share_them(others, sharers, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    assert _count_core_sharers(SimpleNamespace(gather=lambda value: [value, *others])) == sharers


def test_an_interface_that_gloo_cannot_use_names_its_variable(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "none0")
    with pytest.raises(UserError, match=r"The processes have met.*set GLOO_SOCKET_IFNAME"):
        connect(dist.HashStore(), rank=0, size=1)
    assert not dist.is_initialized()


@pytest.mark.long
def test_processes_that_gloo_cannot_connect_name_its_variable(run):
    ran = finish(
        spawn(TOY, f"--workdir={run}", processes=2, env=os.environ | {"GLOO_SOCKET_IFNAME": "none0"})
    )
    assert "purestep: The processes have met" in ran.err and "set GLOO_SOCKET_IFNAME" in ran.err
