"""Runs each member in a process of its own, a few at a time."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from purestep.runtime.signals import Signals, stopped_by
from purestep.sweeps.members import Placed

log = logging.getLogger("purestep")

_POLL_SECONDS = 0.1
_MESSAGE = "purestep: "  # starts the message of a command that fails


class Failure(NamedTuple):
    status: int
    message: str


class _Process:
    """Passes the member's output on, with its index before each line."""

    def __init__(self, member: Placed, flags: Sequence[str], variables: Mapping[str, str]) -> None:
        self.member = member
        # -P keeps the current folder off sys.path, if it isn't on ours.
        python = [sys.executable, *["-P"] * {"", str(Path.cwd())}.isdisjoint(sys.path)]
        self.child = subprocess.Popen(
            [*python, "-m", "purestep.main", "sweep", *flags, f"--index={member.index}"],
            env={**os.environ, **variables, "PURESTEP_SWEEP_PID": str(os.getpid())},
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            text=True, errors="replace",
        )  # fmt: skip
        self._last_lines: deque[str] = deque(maxlen=20)
        self._reader = threading.Thread(target=self._relay, daemon=True)
        self._reader.start()

    def _relay(self) -> None:
        assert self.child.stdout
        with self.child.stdout as lines:
            for line in lines:
                self._last_lines.append(line)
                log.info(f"[{self.member.index}] {line.rstrip()}")

    def failure(self) -> Failure | None:
        """Call it once the process has ended."""
        self._reader.join(5)  # A data worker may keep the pipe open.
        status, lines = self.child.returncode, list(self._last_lines)
        if status < 0:
            return Failure(128 - status, f"It was killed by signal {-status}.")
        start = max((index for index, line in enumerate(lines) if line.startswith(_MESSAGE)), default=-1)
        return Failure(status, "".join(lines[start:]).removeprefix(_MESSAGE).strip()) if status else None


def run_members(
    members: Sequence[Placed],
    flags: Sequence[str],
    variables: Mapping[str, str],
    parallel: int,
    device: torch.device,
    signals: Signals,
) -> dict[int, Failure]:
    """Returns the failures by the member's index. A signal makes every running member save, and then raises.

    `flags` are those of the sweep, to which each process adds its `--index`. Each also gets the `variables`.
    """
    # A member that has begun a shared first stage gets to finish it, before another begins it anew.
    waiting = sorted(members, key=lambda member: not member.folder.has_trained())
    running: dict[int, _Process] = {}  # by slot
    failures: dict[int, Failure] = {}
    try:
        with signals.deferred():
            while (waiting or running) and not signals.received:
                for slot in range(parallel):
                    if slot in running and running[slot].child.poll() is not None:
                        ended = running.pop(slot)
                        if failure := ended.failure():
                            failures[ended.member.index] = failure
                    if slot not in running and (member := _next(waiting, list(running.values()))):
                        waiting.remove(member)
                        log.info(f"[{member.index}] Starting {member.folder.path}")
                        running[slot] = _Process(
                            member, flags, {**variables, **_variables(slot, parallel, device)}
                        )
                time.sleep(_POLL_SECONDS)
            for process in running.values():
                process.child.terminate()
            for process in running.values():
                process.child.wait()
                process.failure()
    finally:
        for process in running.values():
            process.child.kill()
    if signals.received:
        raise stopped_by(signals.received)
    return failures


def _next(waiting: Sequence[Placed], running: Sequence[_Process]) -> Placed | None:
    """The first member that wouldn't only wait for a running one's first stage."""
    busy = {each.member.first_stage for each in running if not each.member.has_finished_first_stage()}
    return next((x for x in waiting if x.first_stage not in busy or x.has_finished_first_stage()), None)


def _variables(slot: int, parallel: int, device: torch.device) -> dict[str, str]:
    """The thread count stays as it is, since it changes the bits."""
    if parallel == 1:
        return {}
    # By default an idle thread spins, on a core that another member needs.
    variables = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "passive")}
    if device.type == "cuda":
        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = visible[slot % count].strip()
    return variables
