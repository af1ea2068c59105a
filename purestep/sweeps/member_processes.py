"""Trains each member of a sweep in a process of its own, a few at a time.

The sweep and its processes talk through a temporary folder. The sweep writes its configuration there, so that
an edit to a gin file can't reach the members that start later. A member that fails leaves its message there.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from purestep.config import gin_syntax
from purestep.config.gin_syntax import Config
from purestep.runtime.signals import Signals, make_stop_error
from purestep.sweeps.members import Member
from purestep.utils.console import describe_error
from purestep.utils.errors import Stopped, UserError

log = logging.getLogger("purestep")

_POLL_SECONDS = 0.1
_CONFIG_VARIABLE = "PURESTEP_SWEEP_CONFIG"
_FAILURE_VARIABLE = "PURESTEP_SWEEP_FAILURE"
_CONFIG_FILE = "config.json"


class Failure(NamedTuple):
    """Why a member has not finished.

    Attributes:
        status: the exit status of its process, or 2 if its configuration doesn't build.
        message: the error's message.
    """

    status: int
    message: str


def list_failures(members: Sequence[Member]) -> dict[int, Failure]:
    """Returns a failure for each of the `members` whose configuration doesn't build, by its index."""
    return {member.index: Failure(2, member.error) for member in members if member.error}


def train_members(
    members: Sequence[Member],
    config: Config,
    flags: Sequence[str],
    parallel: int,
    device: torch.device,
    signals: Signals,
) -> dict[int, Failure]:
    """Trains the members that aren't finished, and returns the failures by the member's index.

    Args:
        members: all members of the sweep.
        config: the gin files as the sweep has read them.
        flags: the sweep's flags, to which each process adds its `--index`.
        parallel: how many members train at a time.
        device: the kind of device that they train on.
        signals: the installed handlers.

    Raises:
        Stopped: after a signal, once every running member has saved.
    """
    failures = list_failures(members)
    due = [member for member in members if not (member.error or member.is_finished)]
    log.info(f"The sweep has {len(members)} runs, of which {len(due)} are to train.")
    for index, failure in failures.items():
        log.warning(f"[{index}] {failure.message}")
    _warn_of_crowded_cores(due, parallel, device)
    with tempfile.TemporaryDirectory() as folder:
        _write_config(config, Path(folder, _CONFIG_FILE))
        failures |= _run_processes(due, flags, Path(folder), parallel, device, signals)
    if signals.received:
        raise make_stop_error(signals.received)
    return failures


def read_sweeps_config() -> Config | None:
    """Returns the configuration that the sweep has read, if a sweep has started this process."""
    if _CONFIG_VARIABLE not in os.environ:
        return None
    fields = json.loads(Path(os.environ.pop(_CONFIG_VARIABLE)).read_text())
    bindings = [
        gin_syntax.parse(text, file).bindings[0]._replace(line=line)
        for text, file, line in fields["bindings"]
    ]
    return Config(fields["imports"], bindings)


@contextmanager
def reporting_failure_to_sweep() -> Iterator[None]:
    """Leaves the message of an error for the sweep, if a sweep has started this process, and raises on."""
    file = os.environ.pop(_FAILURE_VARIABLE, None)
    try:
        yield
    except (UserError, Stopped, OSError) as error:
        if file:
            with suppress(OSError):  # On a full disk, the sweep takes the last line of the output.
                Path(file).write_text(json.dumps(describe_error(error)))
        raise


def _write_config(config: Config, file: Path) -> None:
    # Each binding keeps its file and line, which tell whether it must have an effect.
    bindings = [(Config([], [binding]).text(), binding.file, binding.line) for binding in config.bindings]
    file.write_text(json.dumps({"imports": config.imports, "bindings": bindings}))


def _warn_of_crowded_cores(members: Sequence[Member], parallel: int, device: torch.device) -> None:
    at_once = min(parallel, len(members))
    if at_once > 1 and device.type == "cpu" and not any(member.threads for member in members):
        log.warning(
            f"Each of the {at_once} runs at a time takes {torch.get_num_threads()} thread(s), as it would on "
            "its own. To divide the cores among them, bind THREADS in a new sweep: it changes the bits."
        )


class _Process:
    """A member's process. Its output goes to the sweep's log, with the member's index before each line."""

    def __init__(
        self, member: Member, flags: Sequence[str], folder: Path, variables: Mapping[str, str]
    ) -> None:
        self.member = member
        self._failure_file = folder / f"failure_{member.index}.json"
        self._last_line = ""
        python = [sys.executable]
        if "" not in sys.path and str(Path.cwd()) not in sys.path:
            python.append("-P")  # The member must not import from the current folder if the sweep doesn't.
        sweep_variables = {
            _CONFIG_VARIABLE: str(folder / _CONFIG_FILE),
            _FAILURE_VARIABLE: str(self._failure_file),
            "PURESTEP_SWEEP_PID": str(os.getpid()),
        }
        self.child = subprocess.Popen(
            [*python, "-m", "purestep.main", "sweep", *flags, f"--index={member.index}"],
            env={**os.environ, **variables, **sweep_variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._relay_output, daemon=True)
        self._reader.start()

    def _relay_output(self) -> None:
        assert self.child.stdout
        with self.child.stdout as lines:
            for line in lines:
                self._last_line = line
                log.info(f"[{self.member.index}] {line.rstrip()}")

    def finish(self) -> Failure | None:
        """Waits for the process and the rest of its output, and returns its failure, if it has failed."""
        status = self.child.wait()
        self._reader.join(5)  # A data worker may keep the pipe open.
        if status == 0:
            return None
        if status < 0:
            return Failure(128 - status, f"It was killed by signal {-status}.")
        try:
            message = json.loads(self._failure_file.read_text())
        except (OSError, ValueError):
            message = self._last_line.removeprefix("purestep: ")  # A traceback ends with its exception.
        return Failure(status, message.strip())


def _run_processes(
    members: Sequence[Member],
    flags: Sequence[str],
    folder: Path,
    parallel: int,
    device: torch.device,
    signals: Signals,
) -> dict[int, Failure]:
    """Keeps `parallel` processes going until all members have ended, or a signal has come."""
    # A member that has begun a shared first stage gets to finish it, before another begins it anew.
    waiting = sorted(members, key=lambda member: not member.folder.has_trained())
    running: dict[int, _Process] = {}  # by slot
    failures: dict[int, Failure] = {}
    try:
        with signals.defer():
            while (waiting or running) and not signals.received:
                for slot in range(parallel):
                    if slot in running:
                        if running[slot].child.poll() is None:
                            continue
                        ended = running.pop(slot)
                        failure = ended.finish()
                        if failure:
                            failures[ended.member.index] = failure
                    member = _choose_next_member(waiting, list(running.values()))
                    if member:
                        waiting.remove(member)
                        log.info(f"[{member.index}] Starting {member.folder.path}")
                        variables = _make_slot_variables(slot, parallel, device)
                        running[slot] = _Process(member, flags, folder, variables)
                time.sleep(_POLL_SECONDS)
            for process in running.values():
                process.child.terminate()
            for process in running.values():
                process.finish()
    finally:
        for process in running.values():
            process.child.kill()
    return failures


def _choose_next_member(waiting: Sequence[Member], running: Sequence[_Process]) -> Member | None:
    """Returns the first member that wouldn't only wait for a running one to finish their first stage."""
    stages_in_training = {
        process.member.first_stage_digest
        for process in running
        if not process.member.has_finished_first_stage()
    }
    for member in waiting:
        if member.first_stage_digest not in stages_in_training or member.has_finished_first_stage():
            return member
    return None


def _make_slot_variables(slot: int, parallel: int, device: torch.device) -> dict[str, str]:
    """Returns the environment variables by which a process shares the machine with the other slots.

    The number of threads stays as it is, since it changes the bits.
    """
    if parallel == 1:
        return {}
    # By default an idle thread spins, on a core that another member needs.
    variables = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "passive")}
    if device.type == "cuda":
        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        variables["CUDA_VISIBLE_DEVICES"] = visible[slot % count].strip()
    return variables
