"""Groups runs that differ only in their seed, and compares the groups."""

import hashlib
import json
import logging
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from purestep.scoring.bootstrap import PairedTest, paired_test
from purestep.store import definition
from purestep.store.definition import DATA_FILE, Definition
from purestep.store.lineage import is_held_out, marks_of
from purestep.store.run_folder import PROVENANCE, SOURCES, Mark, RunFolder, runs_in
from purestep.utils.errors import UserError, require

_SEED = "Experiment.seed"
UNTUNED = "untuned model"  # It is shown like a stage, and no stage's name has a space.

Statistics = dict[str, tuple[float, float | None]]  # each score's mean and sample standard deviation


@dataclass(frozen=True, eq=False)
class Reported:
    name: str
    folder: RunFolder

    @cached_property
    def definition(self) -> Definition:
        """A fork has had other settings up to its origin, so it is no seed of a run that began with these."""
        stored, origin = Definition.read(self.folder, with_sources=False), self.folder.info().origin
        fork = {"forked at": f"{origin['stage']} {origin['step']}"} if origin else {}
        return replace(stored, settings=stored.settings | fork)

    @property
    def settings(self) -> dict[str, str]:
        return self.definition.settings

    @cached_property
    def data(self) -> dict[str, str]:
        """A digest of each split. It leaves out the names, since content and order are what counts."""
        splits: dict[str, Any] = {}
        for name, parts in self.folder.sources().items():
            splits.setdefault(name.partition("/")[0], hashlib.sha256()).update(
                json.dumps(parts, sort_keys=True).encode()
            )
        digests = {split: digest.hexdigest() for split, digest in splits.items()}
        files = sorted(
            x for name, x in self.definition.provenance.inputs.items() if name.startswith(DATA_FILE)
        )
        return digests or dict.fromkeys(("train", "val", "test") if files else (), " ".join(files))

    @cached_property
    def marks(self) -> dict[str, dict[str, Mark]]:
        return marks_of(self.folder)

    def mark(self, stage: str, split: str) -> Mark | None:
        """None if all of that split is known to be held out."""
        if stage == UNTUNED:
            stage, split = self.folder.info().stages[0], "untuned"
        return self.marks.get(stage, {}).get(split)

    @cached_property
    def code(self) -> str | None:
        """Equal for runs that were trained with the same modules of the user's. None if it isn't known."""
        versions = self.definition.provenance.code
        return json.dumps(versions) if versions else None

    def differences(self, other: "Reported") -> list[str]:
        """The settings that differ, apart from the seed and those that don't change the experiment."""
        changes = definition.compare(self.definition, other.definition)
        names = [*changes.settings, *(x for x in changes.opaque if self.value_of(x) != other.value_of(x))]
        return [name for name in names if name not in (_SEED, "THREADS")]

    def value_of(self, name: str) -> str:
        """Of a setting, also if it is in force by default or through a binding with another scope."""
        effective = self.definition.provenance.effective
        if name in self.settings or name in effective:
            return self.settings.get(name) or effective[name]
        values = {value for other, value in effective.items() if other.endswith(f"/{name}")}
        return values.pop() if len(values) == 1 else "unset"

    @cached_property
    def _results(self) -> dict[str, dict[str, Any]]:
        return self.folder.results()

    def result(self, stage: str) -> dict[str, Any]:
        results = self._results
        if stage != UNTUNED:
            return results.get(stage, {})
        untuned = next((result["untuned"] for result in results.values() if "untuned" in result), None)
        return (
            {"finished": True, "test" if untuned["split"] == "test" else "best": untuned} if untuned else {}
        )

    def shown_stages(self) -> list[str]:
        return [UNTUNED] * bool(self.result(UNTUNED)) + self.folder.info().stages

    def scores(self, stage: str) -> tuple[str, dict[str, float]]:
        """A split's name and its scores: the test split's, or else the best on validation."""
        result = self.result(stage)
        if result.get("test", {}).get("scores"):
            return "test", result["test"]["scores"]
        return "val", (result.get("best") or {}).get("scores", {})

    def count_examples(self, stage: str, split: str) -> int | None:
        """Returns how many examples the split's scores are of, if the run has recorded that."""
        return (self.result(stage).get("best" if split == "val" else split) or {}).get("examples")

    def details(self, stage: str) -> dict[str, Any] | None:
        file = self.folder.untuned_details_file() if stage == UNTUNED else self.folder.details_file(stage)
        is_shown = self.result(stage).get("finished") and self.can_show(file)
        return self.folder.read_details(file) if is_shown else None

    def can_show(self, file: Path) -> bool:
        """For a file that a report can do without."""
        if fault := self.folder.checksums.fault(self.folder.name_of(file)):
            logging.getLogger("purestep").warning(f"{fault}. The report leaves it out.")
        return not fault and file.exists()


@dataclass(frozen=True)
class Row:
    """One stage of a group. Unfinished runs count only where none has finished."""

    name: str
    stage: str
    runs: list[Reported]
    split: str
    scores: Statistics
    notes: list[str]
    not_held_out: dict[str, Mark] = field(default_factory=dict)  # by the run's name

    def examples(self) -> int | None:
        return self.runs[0].count_examples(self.stage, self.split)

    def data(self) -> tuple[str, str | None]:
        return self.split, self.runs[0].data.get(self.split)

    def as_json(self) -> dict[str, Any]:
        scores = {name: {"mean": mean, "std": spread} for name, (mean, spread) in self.scores.items()}
        names = [run.name for run in self.runs]
        return {**vars(self), "runs": names, "examples": self.examples(), "scores": scores}


@dataclass(frozen=True)
class Test:
    first: str
    second: str
    score: str | None = None
    result: PairedTest | None = None  # None if the two weren't scored on the same examples
    is_held_out: bool = True

    def sentence(self) -> str:
        if self.result is None:
            return f"No paired test: {self.first} and {self.second} have no scores for the same examples."
        difference, low, high, p, examples = self.result
        return (
            f"{self.second} minus {self.first}: {difference:+.4f} in {self.score} "
            f"(95%: {low:+.4f} to {high:+.4f}, p = {p:.3f}), by a paired bootstrap over {examples:,} "
            "examples. That leaves out the spread over seeds."
        ) + " These scores are not held out." * (not self.is_held_out)

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "result"}
        return fields | (self.result._asdict() if self.result else {})


@dataclass(frozen=True)
class Comparison:
    runs: list[Reported]
    rows: list[Row]
    test: Test | None
    groups: list[list[Reported]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a sentence for each run of a folder that isn't shown


def compare(paths: Sequence[Path], are_members: bool = False) -> Comparison:
    """Each path is a run, or a folder of runs. Runs that `are_members` of a sweep count as in a folder."""
    folders, left_out = _gathered(paths, are_members)
    resolved = [folder.path.resolve() for folder in folders]
    require(len(set(resolved)) == len(resolved), "The same run is given twice.")
    common = os.path.commonpath([path.parent for path in resolved])
    runs = [
        Reported(str(path.relative_to(common)), folder)
        for path, folder in zip(resolved, folders, strict=True)
    ]
    groups: list[list[Reported]] = []
    for run in runs:
        alike = (group for group in groups if group[0].data == run.data and not group[0].differences(run))
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])

    by_group = [[_row(group, stage) for stage in group[0].folder.info().stages] for group in groups]
    rows = []
    for group, own in zip(groups, by_group, strict=True):
        if with_untuned := [run for run in group if run.result(UNTUNED)]:
            rows.append(_row(with_untuned, UNTUNED))
        rows += own
    scored = [row for row in rows if row.scores]
    for row in scored[1:]:
        if row.data() != scored[0].data():
            row.notes.append(f"incomparable: scored on other data than {scored[0].name}")
    return Comparison(runs, rows, _test(runs, by_group), groups, left_out)


def is_folder_of_runs(path: Path) -> bool:
    return not RunFolder(path.expanduser()).is_run() and bool(runs_in(path.expanduser()))


def _gathered(paths: Sequence[Path], are_members: bool) -> tuple[list[RunFolder], list[str]]:
    """In a folder, a run that hasn't started or can't be read doesn't keep the others from being shown."""
    folders, left_out = [], []
    for path in paths:
        if not (are_members or is_folder_of_runs(path)):
            folders.append(_started(path))
            continue
        for member in [path] if are_members else runs_in(path.expanduser()):
            try:
                folder = _started(member)
                folder.results()
                for name in (SOURCES, PROVENANCE):
                    folder.checksums.require_intact(name)
                folders.append(folder)
            except UserError as error:
                left_out.append(f"Left out: {error}")
    require(folders, " ".join(["There is no run to report on.", *left_out]))
    return folders, left_out


def _started(path: Path) -> RunFolder:
    folder = RunFolder.existing(path)
    require(folder.checksums.should_exist(SOURCES), f"{folder.path} has not started to train.")
    return folder


def statistics_of(runs: Sequence[dict[str, float]]) -> Statistics:
    """Of the scores that all runs have."""
    columns = {name: [own[name] for own in runs] for name in runs[0] if all(name in own for own in runs)}
    return {
        name: (statistics.fmean(x), statistics.stdev(x) if len(x) > 1 else None)
        for name, x in columns.items()
    }


def _row(group: list[Reported], stage: str) -> Row:
    finished = [run for run in group if run.result(stage).get("finished")]
    notes = [
        f"unfinished: {run.name} at step {run.result(stage).get('step', 0)}" + ", left out" * bool(finished)
        for run in group
        if run not in finished
    ]
    counted = finished or group
    if len({run.settings.get(_SEED) for run in counted}) < len(counted):
        notes.append("a seed is repeated")
    splits, each = zip(*(run.scores(stage) for run in counted), strict=True)
    scores = statistics_of(each)
    marks = {run.name: mark for run in counted if scores and (mark := run.mark(stage, splits[0]))}
    notes += dict.fromkeys(mark["note"] for mark in marks.values())
    if splits[0] == "test":  # The checkpoint was chosen by its validation score.
        chosen = [run.mark(stage, "val") for run in counted if run.result(stage).get("best")]
        notes += dict.fromkeys(f"chosen by val scores that are {mark['note']}" for mark in chosen if mark)
    return Row(", ".join(run.name for run in group), stage, counted, splits[0], scores, notes, marks)


def in_one_score(details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A stage that learns from rewards also has its task's usual score, by which it meets the others."""
    for each in (details, [own | own.get("usual", {}) for own in details]):
        if len({own.get("score") for own in each}) == 1:
            return each
    return [own | {"score": None, "scores": []} for own in details]


def _test(runs: list[Reported], by_group: list[list[Row]]) -> Test | None:
    """Between the last stages of two groups or runs, or else between one group's first and last stage."""
    if len(by_group) == 2:
        sides = [own[-1] for own in by_group]
    elif len(runs) == 2:
        sides = [_row([run], by_group[0][-1].stage) for run in runs]
    elif len(by_group) == 1 and len(by_group[0]) > 1:
        sides = [by_group[0][0], by_group[0][-1]]
    else:
        return None
    names = [f"{side.name} ({side.stage})" for side in sides]
    names = [side.stage for side in sides] if sides[0].name == sides[1].name else names
    details = [[run.details(side.stage) or {} for run in side.runs] for side in sides]
    common = iter(in_one_score([own for side in details for own in side]))
    details = [[next(common) for _ in side] for side in details]
    layouts = {
        (own.get("split"), own.get("score"), len(own.get("scores", ()))) for side in details for own in side
    }
    (_, score, size), *others = layouts
    if others or not size or sides[0].data() != sides[1].data():
        return Test(names[0], names[1])
    first, second = (np.array([own["scores"] for own in side], float).mean(0) for side in details)
    both = np.isfinite(first + second)
    result = paired_test(first[both], second[both]) if both.any() else None
    are_held_out = all(is_held_out(mark) for side in sides for mark in side.not_held_out.values())
    return Test(names[0], names[1], score, result, are_held_out)
