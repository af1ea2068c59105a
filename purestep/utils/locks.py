"""Keeps two processes from writing to one folder."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from purestep.utils.errors import LOCK_IS_TAKEN, UserError, require
from purestep.utils.writing import explain_write_errors

log = logging.getLogger("purestep")

_WAIT_SECONDS = 2  # A killed process takes a moment to go.
_LEASE_SECONDS = 30  # A holder that hasn't renewed its lease for so long counts as dead.
_RENEWALS_PER_LEASE = 15


@contextmanager
def hold_lock(file: Path, refusal: str | None) -> Iterator[None]:
    """Holds a lock during the block. The lock is freed however the process ends.

    Args:
        file: the lock file, which is created if it is missing.
        refusal: the message of the `UserError` that is raised if another process has the lock. With None,
            this process waits for its turn instead.
    """
    with explain_write_errors(file.parent, "to "):
        file.parent.mkdir(parents=True, exist_ok=True)
        stream = file.open("a")
    with stream:
        if _take_system_lock(stream.fileno(), refusal):
            yield
        else:
            with _hold_lease(file.with_name(f"{file.name}.lease"), refusal):
                yield


def _take_system_lock(descriptor: int, refusal: str | None) -> bool:
    """Takes the operating system's lock, and returns False if the file system has none.

    `filelock.FileLock` won't do: there it turns into a marker file that outlives a holder on another host.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in LOCK_IS_TAKEN:
                return False
        require(refusal is None or time.monotonic() < deadline, str(refusal))
        time.sleep(0.1)


@contextmanager
def _hold_lease(file: Path, refusal: str | None) -> Iterator[None]:
    """Holds a marker file that a thread keeps renewing.

    A killed holder's is taken over at once on its own host, and from any other when the lease has run out.
    """
    lease = filelock.SoftFileLease(
        file,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / _RENEWALS_PER_LEASE,
        on_compromise=lambda loss: _exit_without_writing(file.parent),
    )
    if file.exists():
        log.info(f"Waiting to see whether the launch that has locked {file.parent} is still alive.")
    with explain_write_errors(file.parent, "to "):
        try:
            lease.acquire(timeout=-1 if refusal is None else _LEASE_SECONDS + _WAIT_SECONDS)
        except filelock.Timeout:
            raise UserError(str(refusal)) from None
    try:
        yield
    finally:
        lease.release()


def _exit_without_writing(folder: Path) -> None:
    """Ends the process from the renewing thread. An orderly stop would save into another launch's folder."""
    log.error(
        f"This launch has lost its lock on {folder}, as happens when it is suspended and another takes over. "
        "It stops without saving. If no other launch is running, the same command resumes."
    )
    os._exit(2)
