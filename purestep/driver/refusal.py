"""Refuses to go on with a stored run, and gives the one command by which the user can fork or start anew."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from purestep.driver.request import Request
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import CONFIG, RunFolder
from purestep.utils.errors import UserError


def refuse(
    request: Request, problem: str, has_other_start: bool = False, is_longer: bool = False
) -> NoReturn:
    """Raises a `UserError` that ends with the one command by which the user can go on.

    Args:
        request: what the user has asked for.
        problem: what is wrong with the request's folder, such as "was trained on other data".
        has_other_start: whether the first state differs, which a fork would not take up.
        is_longer: whether the request may leave a finished run more steps to train.
    """
    folder = request.folder()
    has_no_steps_left = folder.is_finished() and not is_longer
    if request.config:  # A fork of one member would leave the sweep as it is.
        new_sweep = _find_free_path(folder.path.parent, "new")
        advice = f"To start the sweep afresh, repeat its command with --workdir={new_sweep}"
    elif request.built:
        advice = _advise_call(
            request.built.function, folder, can_fork=not (has_no_steps_left or has_other_start)
        )
    elif has_other_start:
        advice = _advise_new_start(request)
    else:
        advice = _advise_fork(request, has_no_steps_left)
    raise UserError(f"{folder.path} {problem}. Nothing was changed. {advice}")


def _advise_call(function: str, folder: RunFolder, can_fork: bool) -> str:
    if not can_fork:
        return f"Start afresh:\n  {function}(..., workdir={str(_find_free_path(folder.path, 'new'))!r})"
    fork_path = _find_free_path(folder.path, "fork")
    return (
        "Choose another workdir, or fork the run with its optimizer state:\n"
        f"  {function}(..., workdir={str(fork_path)!r}, fork_from={str(folder.path)!r})"
    )


def _advise_new_start(request: Request) -> str:
    folder = request.folder()
    flags = [f"--workdir={_find_free_path(folder.path, 'new')}"]
    if request.fork_from:
        origin = {"from": request.fork_from, "stage": request.stage, "step": request.step}
        flags += [f"--{name}={value}" for name, value in origin.items() if value is not None]
    else:  # What the request has left to the stored run must now be said.
        if not request.gin_files:
            request = replace(request, gin_files=[str(folder.path / CONFIG)])
        if not request.data and (stored_data := folder.info().data):
            request = replace(request, data=Path(stored_data))
    return (
        f"A fork of it would keep the old first state, so start afresh:\n  {_format_command(request, flags)}"
    )


def _advise_fork(request: Request, has_no_steps_left: bool) -> str:
    folder = request.folder()
    advice = "Choose another --workdir to start afresh. Or fork the run with its optimizer state"
    flags = [f"--from={folder.path}", f"--workdir={_find_free_path(folder.path, 'fork')}"]
    first_stage = Checkpoints(folder, folder.info().stages[0])
    if has_no_steps_left and first_stage.steps():
        advice += ", which for a finished run takes a --stage and --step, such as its first:"
        flags += [f"--stage={first_stage.stage}", f"--step={first_stage.steps()[0]}"]
    else:
        advice += ", from its latest checkpoint or from a --stage and --step:"
    return f"{advice}\n  {_format_command(request, flags)}"


def _format_command(request: Request, further_flags: list[str]) -> str:
    """Returns the command with the request's gin files, bindings and data."""
    flags = [f"--gin_file={file}" for file in request.gin_files]
    flags += [f"--gin_bindings={binding}" for binding in request.bindings]
    if request.data:
        flags.append(f"--data={request.data}")
    return f"purestep {shlex.join([*flags, *further_flags])}"


def _find_free_path(path: Path, ending: str) -> Path:
    """Returns the first of PATH_ENDING, PATH_ENDING2 and so on that doesn't exist."""
    candidate, number = Path(f"{path}_{ending}"), 1
    while candidate.exists():
        number += 1
        candidate = Path(f"{path}_{ending}{number}")
    return candidate
