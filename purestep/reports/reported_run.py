"""Finds the runs that a report is about, and reads from each folder what the report shows."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from purestep.store.definition import Definition, compare_definitions
from purestep.store.lineage import marks_of
from purestep.store.run_folder import PROVENANCE, SOURCES, Mark, RunFolder, list_runs
from purestep.utils.errors import UserError, require

SEED = "Experiment.seed"
# A pretrained model's scores before training are shown like a stage's. No stage's name has a space.
UNTUNED = "untuned model"


@dataclass(frozen=True, eq=False)
class ReportedRun:
    """A run as a report sees it. Each file is read once.

    Attributes:
        name: its path below the folder that holds all of the report's runs.
        folder: its run folder.
    """

    name: str
    folder: RunFolder

    @cached_property
    def definition(self) -> Definition:
        """The run's definition without its data. A fork has the further setting "forked at".

        A fork has had other settings up to its origin, so it is no seed of a run that began with its own.
        """
        definition = Definition.read(self.folder, with_sources=False)
        origin = self.folder.info().origin
        if not origin:
            return definition
        fork_setting = {"forked at": f"{origin['stage']} {origin['step']}"}
        return replace(definition, settings=definition.settings | fork_setting)

    @property
    def settings(self) -> dict[str, str]:
        """The values of the settings that are bound, by name."""
        return self.definition.settings

    @cached_property
    def split_digests(self) -> dict[str, str]:
        """A digest of each split's content and order."""
        return replace(self.definition, sources=self.folder.sources()).digest_splits()

    @cached_property
    def code_version(self) -> str | None:
        """A text that is equal for runs with the same modules of the user's, or None if they are unknown."""
        versions = self.definition.provenance.code
        return json.dumps(versions) if versions else None

    @cached_property
    def stages(self) -> list[str]:
        """The names of the run's stages, in order."""
        return self.folder.info().stages

    @cached_property
    def _marks(self) -> dict[str, dict[str, Mark]]:
        return marks_of(self.folder)

    @cached_property
    def _results(self) -> dict[str, dict[str, Any]]:
        return self.folder.results()

    def list_other_settings(self, other: "ReportedRun") -> list[str]:
        """Returns the settings that make `other` another experiment. The seed and the threads don't."""
        changes = compare_definitions(self.definition, other.definition)
        names = list(changes.settings)
        for name in changes.opaque:
            if self.definition.value_of(name) != other.definition.value_of(name):
                names.append(name)
        return [name for name in names if name not in (SEED, "THREADS")]

    def get_mark(self, stage: str, split: str) -> Mark | None:
        """Returns why the `stage`'s scores on `split` may not be held out, or None if they are."""
        if stage == UNTUNED:
            stage, split = self.stages[0], "untuned"
        return self._marks.get(stage, {}).get(split)

    def get_result(self, stage: str) -> dict[str, Any]:
        """Returns the `stage`'s entry in result.json, which is empty if the stage hasn't begun."""
        if stage != UNTUNED:
            return self._results.get(stage, {})
        for result in self._results.values():
            untuned = result.get("untuned")
            if untuned:
                return {"finished": True, "test" if untuned["split"] == "test" else "best": untuned}
        return {}

    def is_finished(self, stage: str) -> bool:
        """Returns whether the run has finished `stage`."""
        return bool(self.get_result(stage).get("finished"))

    def get_evaluation(self, stage: str, split: str) -> dict[str, Any]:
        """Returns what is recorded of the `stage`'s best checkpoint on the `split` "val" or "test"."""
        return self.get_result(stage).get("best" if split == "val" else split) or {}

    def get_scores(self, stage: str, split: str) -> dict[str, float]:
        """Returns the scores of the `stage`'s best checkpoint on the `split` "val" or "test"."""
        return self.get_evaluation(stage, split).get("scores", {})

    def read_details(self, stage: str) -> dict[str, Any] | None:
        """Returns each example's score and the gallery of `stage`, if that is finished and has them."""
        file = self.folder.untuned_details_file() if stage == UNTUNED else self.folder.details_file(stage)
        if self.is_finished(stage) and self.can_show(file):
            return self.folder.read_details(file)
        return None

    def can_show(self, file: Path) -> bool:
        """Returns whether `file`, which a report can do without, is there and intact. Warns if damaged."""
        fault = self.folder.checksums.find_fault(self.folder.name_of(file))
        if fault:
            logging.getLogger("purestep").warning(f"{fault}. The report leaves it out.")
        return not fault and file.exists()


def is_folder_of_runs(path: Path) -> bool:
    """Returns whether `path` is no run itself, but has runs directly below it."""
    return not RunFolder(path.expanduser()).is_run() and bool(list_runs(path.expanduser()))


def find_runs(paths: Sequence[Path], are_members: bool) -> tuple[list[ReportedRun], list[str]]:
    """Returns the runs to report on, and a sentence for each one that is left out.

    A run that hasn't started or can't be read is an error if it is named itself. In a folder it is left out.

    Args:
        paths: runs, or folders of runs.
        are_members: whether the paths are a sweep's runs, which count as if they were found in a folder.
    """
    folders, left_out = [], []
    for path in paths:
        if not (are_members or is_folder_of_runs(path)):
            folders.append(_open_started_run(path))
            continue
        members = [path] if are_members else list_runs(path.expanduser())
        for member in members:
            try:
                folders.append(_open_intact_run(member))
            except UserError as error:
                left_out.append(f"Left out: {error}")
    require(folders, " ".join(["There is no run to report on.", *left_out]))

    full_paths = [folder.path.resolve() for folder in folders]
    require(len(set(full_paths)) == len(full_paths), "The same run is given twice.")
    root = os.path.commonpath([path.parent for path in full_paths])
    names = [str(path.relative_to(root)) for path in full_paths]
    return list(map(ReportedRun, names, folders)), left_out


def _open_started_run(path: Path) -> RunFolder:
    folder = RunFolder.open(path)
    require(folder.checksums.should_exist(SOURCES), f"{folder.path} has not started to train.")
    return folder


def _open_intact_run(path: Path) -> RunFolder:
    folder = _open_started_run(path)
    folder.results()  # It raises if the file is damaged.
    folder.checksums.require_intact(SOURCES)
    folder.checksums.require_intact(PROVENANCE)
    return folder
