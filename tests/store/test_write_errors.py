"""A full disk, a read-only folder and a killed worker each give one message, and leave nothing half done."""

import ctypes
import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests import shrunken
from tests.commands import bind, command, log_lines
from tests.support import ROOT, TOY, assert_same_run, cli, contents, finish, refused, spawn, write_csv_data

_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


@contextmanager
def files_limited_to(size):
    """Like a full disk, it lets a write succeed in part."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def without_privilege(*arguments, **options):
    """Permissions then hold for root too."""
    drop = lambda: ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE)  # noqa: E731
    return finish(spawn(*arguments, preexec_fn=drop, **options))


def assert_one_message(ran, *parts):
    assert ran.status == 2 and "Traceback" not in ran.err, ran.err
    assert all(part in ran.err.splitlines()[-1] for part in parts), ran.err


def test_an_output_that_does_not_fit_is_left_out_whole(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    cli("report", run, f"--out={tmp_path / 'earlier.html'}")
    before = contents(tmp_path)
    for arguments in (
        ["evaluate", run],
        ["evaluate", run, f"--out={tmp_path / 'new.json'}"],
        ["report", run, f"--out={tmp_path / 'earlier.html'}"],
        ["export", run, tmp_path / "export"],
    ):
        with files_limited_to(100):
            ran = cli(*arguments, status=2)
        assert_one_message(ran, f"{tmp_path}/", "File too large", "ulimit -f")
        assert ".partial" not in ran.err and contents(tmp_path) == before


def test_an_export_for_transformers_that_does_not_fit_is_left_out_whole(tmp_path):
    with files_limited_to(20_000):
        ran = cli("export", ROOT / "tests/stored/2/run", tmp_path / "export", "--merge", status=2)
    assert_one_message(ran, "Can't write the export", "File too large")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("log", ["metrics.jsonl", "fingerprints.jsonl", "events.out"])
def test_a_log_that_does_not_fit_keeps_whole_lines(log, unbroken, run, monkeypatch):
    from purestep.utils.writing import append

    def failing(path, content):
        if not path.name.startswith(log) or not content or not path.exists() or not path.stat().st_size:
            return append(path, content)
        with files_limited_to(path.stat().st_size + 20):
            return append(path, content)

    with monkeypatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("purestep.") and vars(module).get("append") is append:
                patch.setattr(module, "append", failing)
        assert_one_message(cli(TOY, f"--workdir={run}", status=2), log, "the same command resumes")
    assert log_lines(run, "fingerprints.jsonl") and len(log_lines(run)) < len(log_lines(unbroken))
    (events,) = run.glob("tensorboard/fit/*")
    records = [event.ByteSize() + 16 for event in LegacyEventFileLoader(str(events)).Load()]
    assert sum(records) == events.stat().st_size
    cli(f"--workdir={run}")
    assert_same_run(run, unbroken)


def test_a_full_standard_output_is_explained():
    file = ROOT / "tests/stored/1/run/result.json"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        ran = subprocess.run(
            command("inspect", file, "--json"), stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert ran.returncode == 2 and "No space left" in ran.stderr and "Traceback" not in ran.stderr


def test_a_read_only_run_can_be_read_and_not_resumed(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    verbs = [
        ["evaluate", run, "--json"], ["report", run, f"--out={tmp_path / 'table.md'}"], ["replay", run],
        ["diff", run, unbroken], ["export", run, tmp_path / "export"], [f"--workdir={run}"],
    ]  # fmt: skip
    code = f"from purestep.main import main\nprint([main(each) for each in {json.dumps(verbs, default=str)}])"
    subprocess.run(["chmod", "-R", "a-w", run], check=True)
    try:
        ran = without_privilege(program=("-c", code))
    finally:
        subprocess.run(["chmod", "-R", "u+w", run], check=True)
    assert ran.out.splitlines()[-1] == "[0, 0, 0, 0, 0, 2]", ran.err
    assert json.loads(ran.out.splitlines()[0])["predictions"] is None and "is read-only" in ran.err
    assert f"Can't write to {run}: Permission denied. Change its permissions" in ran.err


def test_a_cache_that_takes_no_files_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()  # No folder can be made in a file, not even by root.
    monkeypatch.setenv("PURESTEP_CACHE", str(tmp_path / "cache"))
    assert "Set PURESTEP_CACHE" in cli("inspect", write_csv_data(tmp_path / "table")).err
    flags = [*shrunken.arguments("scst_photos", tmp_path), f"--workdir={tmp_path / 'run'}"]
    assert "Set PURESTEP_CACHE" in refused(*flags).splitlines()[-1]


def test_a_killed_data_worker_is_explained(unbroken, run):
    environment = os.environ | {"TOY_FAULT": "batch 6:0:SIGKILL"}
    ran = finish(spawn(TOY, f"--workdir={run}", *bind("WORKERS=1"), env=environment))
    assert_one_message(ran, "A data worker has failed", "Lower WORKERS")
    cli(TOY, f"--workdir={run}")
    assert_same_run(run, unbroken)
