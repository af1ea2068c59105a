"""Finds each member's run folder, and says how far it has come."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from purestep.base.errors import UserError, require
from purestep.driver.launch import Preview, Request, preview
from purestep.runtime.process_group import ProcessGroup
from purestep.store.run_folder import RunFolder, runs_in
from purestep.sweeps.grid import Member
from purestep.sweeps.sharing import first_stage_key


@dataclass(frozen=True)
class Placed:
    """A member with its folder. `error` says why its configuration doesn't build."""

    index: int
    request: Request
    is_finished: bool = False
    first_stage: str | None = None  # equal among the members that may share theirs
    threads: int | None = None  # if it binds them
    error: str | None = None

    @property
    def folder(self) -> RunFolder:
        return self.request.folder()

    def has_finished_first_stage(self) -> bool:
        with suppress(UserError):
            return any(result.get("finished") for result in self.folder.stored_results().values())
        return False


def placed(request: Request, members: Sequence[Member], index: int, group: ProcessGroup) -> Placed:
    """`request` is what all members share, and its folder is the sweep's."""
    root, member = request.folder().path, members[index]
    require(not request.folder().is_run(), f"{root} is a run folder. Give the sweep a --workdir of its own.")
    request = replace(request, bindings=[*request.bindings, *member.bindings], workdir=root / member.name)
    try:
        wanted = preview(request, group)
    except UserError as error:
        return Placed(index, request, error=str(error))
    if not request.folder().is_run():
        # A new --vary changes all names, but one of its values may be what earlier runs already had.
        names = {each.name for each in members}
        earlier = (path for path in runs_in(root) if path.name not in names and _holds(path, wanted))
        request = replace(request, workdir=next(earlier, request.workdir))
    key = first_stage_key(wanted.config, wanted.experiment.stages[0].name)
    return Placed(index, request, _is_finished(request.folder(), wanted), key, wanted.experiment.threads)


def _holds(path: Path, wanted: Preview) -> bool:
    with suppress(UserError):
        return wanted.is_held_by(RunFolder(path), as_new=True)
    return False


def _is_finished(folder: RunFolder, wanted: Preview) -> bool:
    """In doubt it is not, so that a launch gets to repair the folder or to say what is wrong."""
    with suppress(UserError):
        last = folder.results().get(wanted.experiment.stages[-1].name, {})
        return bool(last.get("finished")) and wanted.is_held_by(folder)
    return False
