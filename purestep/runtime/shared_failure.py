"""Makes all processes of a run stop with one message when one of them fails.

Otherwise the others would wait in a collective that never completes, or each print its own traceback.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from purestep.utils.console import describe_error, exit_status
from purestep.utils.errors import Stopped, UserError

_POLL_SECONDS = 0.2
_LOST_CONTACT = "Lost contact with the other processes. The same command resumes."


@contextmanager
def explain_lost_peers() -> Iterator[None]:
    """Within a `with` block, turns gloo's error for a process that has died into `Stopped`."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer|gloo/transport.*Broken pipe", str(error)):
            raise
        error.__traceback__ = None  # It may have passed through a user's step, which is not at fault.
        raise Stopped(_LOST_CONTACT, 1) from None


@contextmanager
def fail_together(store: Any, rank: int, size: int) -> Iterator[None]:
    """Within a `with` block, ends this process as soon as another one fails.

    The first failure goes into the store, where a thread in every process watches for it.

    Args:
        store: the key-value store that the processes share.
        rank: this process's rank.
        size: the number of processes.
    """
    done = threading.Event()
    leaving = threading.Lock()

    def acknowledge() -> None:
        # The launcher kills the rest as soon as one process exits, so each waits for all to have spoken.
        with suppress(dist.DistError):
            store.add("acknowledged", 1)
            deadline = time.monotonic() + 3
            while store.add("acknowledged", 0) < size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 4)

    def leave(message: str, status: int) -> None:
        print(f"purestep (process {rank}): {message}", file=sys.stderr, flush=True)
        acknowledge()
        os._exit(status)  # The main thread may be waiting in a collective that will never complete.

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            try:
                failure = json.loads(store.get("failure")) if store.check(["failure"]) else None
            except dist.DistError:
                failure = [_LOST_CONTACT, 1]
            if failure and leaving.acquire(blocking=False):
                leave(*failure)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        leaving.acquire()
        cause = describe_error(error) if isinstance(error, UserError | Stopped | OSError) else repr(error)
        local_failure = json.dumps([f"process {rank} stopped: {cause}", exit_status(error)])
        first_failure = local_failure
        with suppress(dist.DistError):
            first_failure = store.compare_set("failure", "", local_failure).decode()
        if first_failure != local_failure:
            leave(*json.loads(first_failure))
        acknowledge()
        raise
    finally:
        done.set()
        watcher.join()
