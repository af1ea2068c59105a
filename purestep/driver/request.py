"""What a command or a call of `fit` asks to train, and the refusal that tells how to fork instead."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NoReturn

from purestep.config.experiment import Experiment
from purestep.config.gin_syntax import Config
from purestep.store.checkpoints import Checkpoints
from purestep.store.provenance import Provenance
from purestep.store.run_folder import CONFIG, RunFolder
from purestep.utils.errors import UserError, require


@dataclass(frozen=True)
class Built:
    """An experiment that is made of Python objects, with bindings that describe it."""

    experiment: Experiment
    description: Config
    provenance: Provenance
    ignores_start: bool = False  # The user has said that the run goes on, whatever the model's weights.
    lengths: frozenset[str] = (
        frozenset()
    )  # settings that differ from the stored ones only by a length in them
    function: str = "fit"  # the one that the user has called


@dataclass(frozen=True)
class Request:
    """The arguments of the training command, or else a `built` experiment and its `workdir`."""

    gin_files: Sequence[str] = ()
    bindings: Sequence[str] = ()
    data: Path | None = None
    workdir: Path | None = None
    fork_from: Path | None = None
    stage: str | None = None
    step: int | None = None
    trust_code: bool = False
    built: Built | None = None
    config: Config | None = None  # what `gin_files` held when a sweep read them

    def folder(self) -> RunFolder:
        if self.workdir is not None:
            return RunFolder(self.workdir.expanduser())
        require(self.fork_from is None, "A fork needs a folder of its own: give --workdir.")
        require(self.gin_files, "Give --gin_file to start a run, or --workdir to resume one.")
        return RunFolder(Path("runs") / Path(self.gin_files[0]).stem)


def refuse(
    request: Request, problem: str, has_other_start: bool = False, is_longer: bool = False
) -> NoReturn:
    """Raises a `UserError` that ends with the one command by which the user can go on.

    Args:
        problem: what is wrong with the request's folder, such as "was trained on other data".
        has_other_start: whether the first state differs, which a fork would not take up.
        is_longer: whether the request may leave a finished run more steps to train.
    """
    folder = request.folder()
    message = f"{folder.path} {problem}. Nothing was changed."
    is_spent = folder.is_finished() and not is_longer
    if request.config:  # A fork of one member would leave the sweep as it is.
        sweep = _free_path(RunFolder(folder.path.parent), "new")
        raise UserError(f"{message} To start the sweep afresh, repeat its command with --workdir={sweep}")
    if request.built:
        call = request.built.function
        if is_spent or has_other_start:
            raise UserError(
                f"{message} Start afresh:\n  {call}(..., workdir={str(_free_path(folder, 'new'))!r})"
            )
        raise UserError(
            f"{message} Choose another workdir, or fork the run with its optimizer state:\n"
            f"  {call}(..., workdir={str(_free_path(folder, 'fork'))!r}, fork_from={str(folder.path)!r})"
        )

    files, data = request.gin_files, request.data
    if has_other_start:
        advice = "A fork of it would keep the old first state, so start afresh:"
        place = [f"--workdir={_free_path(folder, 'new')}"]
        if request.fork_from:
            origin = {"from": request.fork_from, "stage": request.stage, "step": request.step}
            place += [f"--{name}={value}" for name, value in origin.items() if value is not None]
        else:
            files, data = files or [str(folder.path / CONFIG)], data or _stored_data(folder)
    else:
        advice = "Choose another --workdir to start afresh. Or fork the run with its optimizer state"
        place = [f"--from={folder.path}", f"--workdir={_free_path(folder, 'fork')}"]
        first = Checkpoints(folder, folder.info().stages[0])
        if is_spent and first.steps():
            advice += ", which for a finished run takes a --stage and --step, such as its first:"
            place += [f"--stage={first.stage}", f"--step={first.steps()[0]}"]
        else:
            advice += ", from its latest checkpoint or from a --stage and --step:"
    flags = [f"--gin_file={file}" for file in files]
    flags += [f"--gin_bindings={binding}" for binding in request.bindings]
    if data:
        flags.append(f"--data={data}")
    raise UserError(f"{message} {advice}\n  purestep {shlex.join([*flags, *place])}")


def _stored_data(folder: RunFolder) -> Path | None:
    data = folder.info().data
    return Path(data) if data else None


def _free_path(folder: RunFolder, ending: str) -> Path:
    paths = (Path(f"{folder.path}_{ending}{number if number > 1 else ''}") for number in count(1))
    return next(path for path in paths if not path.exists())
