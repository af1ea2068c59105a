"""Finds each member's run folder, and says how far it has come."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from purestep.config.experiment import Experiment
from purestep.driver.launch import Plan, plan_run
from purestep.driver.request import Request
from purestep.driver.run import Run
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup
from purestep.store.assets import AssetStore
from purestep.store.definition import Definition, compare
from purestep.store.run_folder import RunFolder, runs_in
from purestep.sweeps.grid import Member
from purestep.sweeps.shared_stage import first_stage_key
from purestep.utils.errors import UserError, require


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


@dataclass(frozen=True)
class Sweep:
    """`request` is what all members share, and its folder is the sweep's."""

    request: Request
    members: Sequence[Member]
    group: ProcessGroup
    _memo: dict[str, Any] = field(default_factory=dict)  # Members with the same data read it once.

    def place(self, index: int, with_status: bool = True) -> Placed:
        """Returns a member with its folder, and perhaps with whether that holds its finished run."""
        root, member = self.request.folder().path, self.members[index]
        require(
            not RunFolder(root).is_run(), f"{root} is a run folder. Give the sweep a --workdir of its own."
        )
        bindings = [*self.request.bindings, *member.bindings]
        request = replace(self.request, bindings=bindings, workdir=root / member.name)
        try:
            experiment, plan = plan_run(request, self.group, environment.describe(self.group.device))
        except UserError as error:
            return Placed(index, request, error=str(error))
        if not request.folder().is_run():
            request = replace(request, workdir=self._earlier_runs.find(plan) or request.workdir)
        is_finished = with_status and self._is_finished(request, experiment)
        key = first_stage_key(plan.config, experiment.stages[0].name)
        return Placed(index, request, is_finished, key, experiment.threads)

    @cached_property
    def _earlier_runs(self) -> "_EarlierRuns":
        """A new --vary changes all names, but one of its values may be what earlier runs already had."""
        names = {member.name for member in self.members}
        return _EarlierRuns([path for path in runs_in(self.request.folder().path) if path.name not in names])

    def _is_finished(self, request: Request, experiment: Experiment) -> bool:
        """In doubt it is not, so that a launch gets to repair the folder, judge an edit, or refuse."""
        folder = request.folder()
        with suppress(UserError, OSError):
            if not folder.results().get(experiment.stages[-1].name, {}).get("finished"):
                return False
            experiment, plan = plan_run(request, self.group, environment.describe(self.group.device), folder)
            stored = folder.info()
            if stored.origin or plan.info.data != stored.data:
                return False
            assets = AssetStore(folder.path, self.group, writable=False)
            run = Run(
                folder, experiment, stored, self.group, assets, plan.config, plan.definition, memo=self._memo
            )
            changes = compare(Definition.read(folder).as_last_launched(), run.define_with(run.sources()))
            return changes.is_code_known and not (
                changes.settings or changes.files or changes.data or changes.edits
            )
        return False


class _EarlierRuns:
    """Finds the run that has a member's settings, without comparing each member with each run."""

    def __init__(self, paths: Sequence[Path]) -> None:
        # By the names of their values, which are the same for nearly all.
        self._runs: dict[frozenset[str], list[tuple[Path, Definition]]] = defaultdict(list)
        self._indexes: dict[tuple[frozenset[str], ...], dict[tuple[str, ...], list[int]]] = {}
        for path in paths:
            with suppress(UserError):
                definition = Definition.read(RunFolder(path), with_sources=False)
                self._runs[frozenset(_values(definition))].append((path, definition))

    def find(self, plan: Plan) -> Path | None:
        """Returns a run that has all the settings and the data's path that a new one would get."""
        wanted = _values(plan.definition)
        for names, runs in self._runs.items():
            shared = sorted(names & wanted.keys())
            if (key := (names, frozenset(shared))) not in self._indexes:
                self._indexes[key] = defaultdict(list)
                for number, (_, definition) in enumerate(runs):
                    values = _values(definition)
                    self._indexes[key][tuple(values[name] for name in shared)].append(number)
            for number in self._indexes[key].get(tuple(wanted[name] for name in shared), ()):
                path, definition = runs[number]
                changes, info = compare(definition, plan.definition), RunFolder(path).info()
                has_other_values = changes.settings or changes.opaque or changes.mutable
                if not has_other_values and not info.origin and info.data == plan.info.data:
                    return path
        return None


def _values(definition: Definition) -> dict[str, str]:
    return definition.settings | definition.provenance.effective
