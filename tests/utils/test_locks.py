"""One launch at a time writes to a run, also on a file system without locks."""

import errno
import signal
from contextlib import contextmanager
from unittest import mock

import pytest

from purestep.utils import locks
from tests.support import TOY, assert_same_run, cli, finish, refused, spawn

LEASE_SECONDS = 2
_HOLDER = f"""
import errno, socket, sys, time
from pathlib import Path
from unittest import mock

if sys.argv[2] == "another host":
    socket.gethostname = lambda: "another-host"
from purestep.utils import locks

locks._LEASE_SECONDS = {LEASE_SECONDS}
no_locks = mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOSYS, ""))
with no_locks, locks.hold_lock(Path(sys.argv[1]), None):
    print("locked", flush=True)
    time.sleep(240)
"""


@pytest.fixture(autouse=True)
def _without_locks(monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", LEASE_SECONDS)
    with mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        yield


@contextmanager
def holder(run, host):
    with spawn(run / ".lock", host, program=("-c", _HOLDER)) as process:
        try:
            assert process.stdout.readline() == "locked\n"
            assert ("another-host" in (run / ".lock.lease").read_text()) == (host == "another host")
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("host", ["this host", "another host"])
def test_a_live_launch_is_respected_and_a_killed_one_is_succeeded(host, unbroken, run):
    cli(TOY, f"--workdir={run}", "--stop_after=3")
    with holder(run, host):
        assert "Another run is using" in refused(TOY, f"--workdir={run}")
    cli(TOY, f"--workdir={run}")
    assert_same_run(run, unbroken)
    assert not (run / ".lock.lease").exists()


def test_a_suspended_launch_stops_when_another_has_taken_over(run):
    with holder(run, "another host") as process:
        process.send_signal(signal.SIGSTOP)
        with locks.hold_lock(run / ".lock", "It is taken."):
            process.send_signal(signal.SIGCONT)
            ran = finish(process)
    assert ran.status == 2 and "has lost its lock" in ran.err
