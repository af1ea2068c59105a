"""Keeps two processes from writing to one folder."""

import errno
import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from purestep.base.errors import require
from purestep.base.writing import writing

_WAIT_SECONDS = 2  # A killed process takes a moment to go.


@contextmanager
def locked(file: Path, refusal: str | None) -> Iterator[None]:
    """The system frees the lock however the process ends. Without a `refusal`, it waits for its turn."""
    with writing(file.parent, "to "):
        file.parent.mkdir(parents=True, exist_ok=True)
        stream = file.open("a")
    with stream:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not _take(stream, file.parent):
            require(refusal is None or time.monotonic() < deadline, str(refusal))
            time.sleep(0.1)
        yield


def _take(stream: IO[str], folder: Path) -> bool:
    try:
        fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        logging.getLogger("purestep").warning(
            f"The file system of {folder} has no locks ({error.strerror}), so nothing keeps a second "
            "launch from writing there too."
        )
    return True
