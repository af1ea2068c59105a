"""The members of a sweep: which run folder each has, how far it has come, and how one is trained."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from purestep.driver.launch import launch
from purestep.driver.request import Request
from purestep.driver.run import Run
from purestep.driver.run_spec import specify_run
from purestep.driver.train import Outcome, train
from purestep.runtime import environment
from purestep.runtime.process_group import ProcessGroup, join_processes, single_process_group
from purestep.runtime.rendezvous import slurm_variables
from purestep.runtime.signals import Signals
from purestep.stage import Experiment
from purestep.store.assets import AssetStore
from purestep.store.definition import Definition, compare_definitions
from purestep.store.run_folder import RunFolder, list_runs
from purestep.sweeps.grid import Combination
from purestep.sweeps.shared_stage import digest_first_stage, sharing_first_stage
from purestep.utils.errors import UserError, require


@dataclass(frozen=True)
class Member:
    """One run of a sweep.

    Attributes:
        index: its place in the grid, counted from 0.
        request: what it trains, and in which folder.
        is_finished: whether that folder holds its finished run.
        first_stage_digest: equal among the members that may share their first stage.
        threads: the value of `THREADS`, if that is bound.
        error: why its configuration doesn't build, if it doesn't.
    """

    index: int
    request: Request
    is_finished: bool = False
    first_stage_digest: str | None = None
    threads: int | None = None
    error: str | None = None

    @property
    def folder(self) -> RunFolder:
        """The member's run folder, which may not exist yet."""
        return self.request.folder()

    def has_finished_first_stage(self) -> bool:
        """Returns whether the folder holds a finished stage by now."""
        with suppress(UserError):
            return any(result.get("finished") for result in self.folder.stored_results().values())
        return False


def find_members(
    request: Request, grid: Sequence[Combination], device: str | None
) -> tuple[list[Member], torch.device]:
    """Returns each member with its folder and status, and the device that they will train on.

    Args:
        request: what all members share. Its folder is the sweep's.
        grid: what each member adds to that.
        device: "cpu" or "cuda", or None for CUDA if there is a GPU.

    Raises:
        UserError: if no member's configuration builds.
    """
    variables = dict(os.environ) | slurm_variables(dict(os.environ))
    require(
        int(variables.get("WORLD_SIZE", 1)) == 1,
        "Under torchrun or srun, the processes train one member together: choose it with --index.",
    )
    group = single_process_group(device)
    sweep = _Sweep(request, grid, group)
    members = [sweep.find_member(index) for index in range(len(grid))]
    if all(member.error for member in members):
        raise UserError(members[0].error)
    return members, group.device


def train_member(
    request: Request, grid: Sequence[Combination], index: int, device: str | None, signals: Signals
) -> Outcome | None:
    """Trains or resumes one member in this process, and returns its outcome on rank 0.

    Args:
        request: what all members share. Its folder is the sweep's.
        grid: what each member adds to that.
        index: the member's place in the grid.
        device: "cpu" or "cuda", or None for CUDA if there is a GPU.
        signals: the installed handlers, by which the run saves and stops.
    """
    require(
        index < len(grid), f"--index={index} is past the sweep's {len(grid)} members, 0 to {len(grid) - 1}."
    )
    with join_processes(device) as group, environment.explain_torch_errors():
        sweep = _Sweep(request, grid, group)
        members_request = group.from_rank_0(lambda: sweep.find_member(index, with_status=False).request)
        with launch(members_request, group) as run, sharing_first_stage(run) as end_turn:
            outcome = train(run, signals, after_stage=end_turn)[0]
    return outcome if group.is_rank_0 else None


@dataclass(frozen=True)
class _Sweep:
    """A sweep's folder, with what has been read from it so far. `request` is what all members share."""

    request: Request
    grid: Sequence[Combination]
    group: ProcessGroup
    _memo: dict[str, Any] = field(default_factory=dict)  # Members with the same data read it once.

    def find_member(self, index: int, with_status: bool = True) -> Member:
        """Returns a member with its folder. Without `with_status` it counts as unfinished."""
        root = self.request.folder().path
        require(
            not RunFolder(root).is_run(), f"{root} is a run folder. Give the sweep a --workdir of its own."
        )
        combination = self.grid[index]
        bindings = [*self.request.bindings, *combination.bindings]
        request = replace(self.request, bindings=bindings, workdir=root / combination.name)
        try:
            experiment, launch_record = specify_run(
                request, self.group, environment.describe(self.group.device)
            )
        except UserError as error:
            return Member(index, request, error=str(error))
        if not request.folder().is_run():
            earlier_run = self._earlier_runs.find(launch_record.definition, launch_record.info.data)
            if earlier_run:
                request = replace(request, workdir=earlier_run)
        is_finished = with_status and self._is_finished(request, experiment)
        digest = digest_first_stage(launch_record.config, experiment.stages[0].name)
        return Member(index, request, is_finished, digest, experiment.threads)

    @cached_property
    def _earlier_runs(self) -> "_EarlierRuns":
        """The runs in the sweep's folder that have no member's name.

        A new `--vary` changes all names, but one of its values may be what the earlier runs already had.
        """
        names = {combination.name for combination in self.grid}
        return _EarlierRuns(
            [path for path in list_runs(self.request.folder().path) if path.name not in names]
        )

    def _is_finished(self, request: Request, experiment: Experiment) -> bool:
        """Returns whether the request's folder holds exactly this run, finished.

        In doubt it returns False, so that a launch gets to repair the folder, judge an edit, or refuse.
        """
        folder = request.folder()
        with suppress(UserError, OSError):
            if not folder.results().get(experiment.stages[-1].name, {}).get("finished"):
                return False
            machine = environment.describe(self.group.device)
            experiment, launch_record = specify_run(request, self.group, machine, folder)
            stored_info = folder.info()
            if stored_info.origin or launch_record.info.data != stored_info.data:
                return False
            run = Run(
                folder,
                experiment,
                stored_info,
                self.group,
                AssetStore(folder.path, self.group, writable=False),
                launch_record.config,
                launch_record.definition,
                memo=self._memo,
            )
            changes = compare_definitions(
                Definition.read(folder).with_latest_code(), run.define_with(run.collect_sources())
            )
            return changes.is_same_run
        return False


_StoredRun = tuple[Path, Definition]


class _EarlierRuns:
    """An index of runs by their settings, which spares comparing each member with each run."""

    def __init__(self, paths: Sequence[Path]) -> None:
        # The key is the set of a run's settings' names, which is the same for nearly all runs.
        self._runs: dict[frozenset[str], list[_StoredRun]] = defaultdict(list)
        self._indexes: dict[object, dict[tuple[str, ...], list[_StoredRun]]] = {}
        for path in paths:
            with suppress(UserError):
                definition = Definition.read(RunFolder(path), with_sources=False)
                self._runs[frozenset(_all_settings(definition))].append((path, definition))

    def find(self, definition: Definition, data: str | None) -> Path | None:
        """Returns a run that is no fork, and has all the settings of `definition` and the path `data`."""
        settings = _all_settings(definition)
        for names in self._runs:
            common_names = tuple(sorted(names & settings.keys()))
            values = tuple(settings[name] for name in common_names)
            for path, stored in self._index_by_values(names, common_names).get(values, ()):
                changes = compare_definitions(stored, definition)
                info = RunFolder(path).info()
                has_other_values = changes.settings or changes.opaque or changes.mutable
                if not has_other_values and not info.origin and info.data == data:
                    return path
        return None

    def _index_by_values(
        self, names: frozenset[str], common_names: tuple[str, ...]
    ) -> dict[tuple[str, ...], list[_StoredRun]]:
        """Returns the runs that have the settings `names`, by their values of `common_names`."""
        if (names, common_names) not in self._indexes:
            index = defaultdict(list)
            for path, definition in self._runs[names]:
                settings = _all_settings(definition)
                index[tuple(settings[name] for name in common_names)].append((path, definition))
            self._indexes[names, common_names] = index
        return self._indexes[names, common_names]


def _all_settings(definition: Definition) -> dict[str, str]:
    """Returns each setting's value, whether it is bound or a default."""
    return definition.settings | definition.provenance.effective
