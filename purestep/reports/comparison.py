"""Groups runs that differ only in their seed, and makes a row of scores for each group and stage."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purestep.reports.reported_run import SEED, UNTUNED, ReportedRun, find_runs
from purestep.scoring.bootstrap import PairedTest, run_paired_test
from purestep.store.lineage import is_held_out
from purestep.store.run_folder import Mark

SPLITS = ("val", "test")


class Statistic(NamedTuple):
    """A score over several seeds.

    Attributes:
        mean: the mean of the runs' scores.
        std: their sample standard deviation, or None for a single run.
    """

    mean: float
    std: float | None


class Caveat(Enum):
    """The kinds of reason to read a row's scores with care."""

    UNFINISHED = auto()
    REPEATED_SEED = auto()
    NOT_HELD_OUT = auto()
    OTHER_DATA_THAN_FIRST_ROW = auto()
    OTHER_VAL_DATA = auto()
    OTHER_TEST_DATA = auto()
    OTHER_TRAINING_DATA = auto()
    OTHER_CODE = auto()
    OTHER_STARTING_WEIGHTS = auto()


class Note(NamedTuple):
    """A remark on a row.

    Attributes:
        caveat: its kind, which is what code goes by.
        text: what the reader sees.
    """

    caveat: Caveat
    text: str


@dataclass(frozen=True, eq=False)
class Row:
    """One stage of a group of runs that differ only in their seed. Every table is made of these.

    Attributes:
        name: the names of the group's runs.
        stage: the stage's name, or `UNTUNED`.
        runs: the runs whose scores count. Unfinished ones count only where none has finished.
        scores: for "val" and for "test", each score that all of these runs have.
        notes: what the reader should know about the scores.
        not_held_out: by a run's name, why its scores on the `main_split` may not be held out.
        settings: the values that tell this group from the others. Only a summary fills them in.
    """

    name: str
    stage: str
    runs: list[ReportedRun]
    scores: dict[str, dict[str, Statistic]]
    notes: list[Note] = field(default_factory=list)
    not_held_out: dict[str, Mark] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def main_split(self) -> str:
        """The split to show where there is room for one: "test" if it was scored, and otherwise "val"."""
        return "test" if self.runs[0].get_scores(self.stage, "test") else "val"

    @property
    def main_scores(self) -> dict[str, Statistic]:
        """The scores on the `main_split`."""
        return self.scores[self.main_split]

    @property
    def scored_data(self) -> tuple[str, str | None]:
        """The `main_split` with its digest. Rows with other data can't be compared."""
        return self.main_split, self.runs[0].split_digests.get(self.main_split)

    def count_examples(self, split: str) -> int | None:
        """Returns how many examples the scores on `split` are of, if the first run has recorded that."""
        return self.runs[0].get_evaluation(self.stage, split).get("examples")

    def has_caveat(self, caveat: Caveat) -> bool:
        """Returns whether one of the notes is of the kind `caveat`."""
        return any(note.caveat is caveat for note in self.notes)

    def scores_as_json(self, split: str) -> dict[str, dict[str, float | None]]:
        """Returns the "mean" and the "std" of each score on `split`."""
        return {name: statistic._asdict() for name, statistic in self.scores[split].items()}


@dataclass(frozen=True)
class PairedComparison:
    """A test of whether two rows differ, on the scores of each example.

    Attributes:
        first: the name of one side.
        second: the name of the other. A positive difference means that it scores higher.
        score: the name of the score that was compared.
        result: the test's numbers, or None if the sides weren't scored on the same examples.
        is_held_out: whether neither side has trained on those examples.
    """

    first: str
    second: str
    score: str | None = None
    result: PairedTest | None = None
    is_held_out: bool = True

    def describe(self) -> str:
        """Returns the result in words."""
        if self.result is None:
            return f"No paired test: {self.first} and {self.second} have no scores for the same examples."
        difference, low, high, p, examples = self.result
        text = (
            f"{self.second} minus {self.first}: {difference:+.4f} in {self.score} "
            f"(95%: {low:+.4f} to {high:+.4f}, p = {p:.3f}), by a paired bootstrap over {examples:,} "
            "examples. That leaves out the spread over seeds."
        )
        if not self.is_held_out:
            text += " These scores are not held out."
        return text

    def as_json(self) -> dict[str, Any]:
        """Returns the fields for `--json`, with the result's numbers among them."""
        fields = {name: value for name, value in vars(self).items() if name != "result"}
        if self.result:
            fields |= self.result._asdict()
        return fields


@dataclass(frozen=True)
class Comparison:
    """What a report knows about its runs.

    Attributes:
        runs: all of them.
        groups: the same runs, with those that differ only in their seed together.
        rows: a row for each stage of each group.
        test: the paired test, if there are just two things to compare.
        left_out: a sentence for each run of a folder that isn't shown.
    """

    runs: list[ReportedRun]
    groups: list[list[ReportedRun]]
    rows: list[Row]
    test: PairedComparison | None
    left_out: list[str]

    def as_json(self) -> dict[str, Any]:
        """Returns the "rows" and the "test" for `--json`."""
        rows = [
            {
                "name": row.name,
                "stage": row.stage,
                "runs": [run.name for run in row.runs],
                "split": row.main_split,
                "scores": row.scores_as_json(row.main_split),
                "notes": [note.text for note in row.notes],
                "not_held_out": row.not_held_out,
                "examples": row.count_examples(row.main_split),
            }
            for row in self.rows
        ]
        return {"rows": rows, "test": self.test.as_json() if self.test else None}


def compare_runs(paths: Sequence[Path], are_members: bool = False) -> Comparison:
    """Reads the runs, groups their seeds, and returns their scores side by side.

    Args:
        paths: runs, or folders of runs.
        are_members: whether the paths are a sweep's runs, of which one that can't be read is only left out.
    """
    runs, left_out = find_runs(paths, are_members)
    groups = _group_seeds(runs)
    rows, stage_rows_by_group = [], []
    for group in groups:
        pretrained_runs = [run for run in group if run.get_result(UNTUNED)]
        if pretrained_runs:
            rows.append(_make_row(pretrained_runs, UNTUNED))
        stage_rows = [_make_row(group, stage) for stage in group[0].stages]
        stage_rows_by_group.append(stage_rows)
        rows += stage_rows

    scored_rows = [row for row in rows if row.main_scores]
    for row in scored_rows[1:]:
        if row.scored_data != scored_rows[0].scored_data:
            text = f"incomparable: scored on other data than {scored_rows[0].name}"
            row.notes.append(Note(Caveat.OTHER_DATA_THAN_FIRST_ROW, text))
    sides = _choose_sides(runs, stage_rows_by_group)
    return Comparison(runs, groups, rows, _test_pair(*sides) if sides else None, left_out)


def use_common_score(all_details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns `all_details`, which are of several stages, with the examples' values of one common score.

    A stage that learns from rewards also has its task's usual score, by which it meets the others. If there
    is no common score, each "score" is None.
    """
    with_usual_scores = [details | details.get("usual", {}) for details in all_details]
    for candidate in (all_details, with_usual_scores):
        if len({details.get("score") for details in candidate}) == 1:
            return candidate
    return [details | {"score": None, "scores": []} for details in all_details]


def _group_seeds(runs: list[ReportedRun]) -> list[list[ReportedRun]]:
    groups: list[list[ReportedRun]] = []
    for run in runs:
        for group in groups:
            if group[0].split_digests == run.split_digests and not group[0].list_other_settings(run):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _make_row(group: list[ReportedRun], stage: str) -> Row:
    finished = [run for run in group if run.is_finished(stage)]
    counted = finished or group
    scores = {split: _average([run.get_scores(stage, split) for run in counted]) for split in SPLITS}
    row = Row(", ".join(run.name for run in group), stage, counted, scores)

    for run in group:
        if run not in finished:
            text = f"unfinished: {run.name} at step {run.get_result(stage).get('step', 0)}"
            row.notes.append(Note(Caveat.UNFINISHED, f"{text}, left out" if finished else text))
    if len({run.settings.get(SEED) for run in counted}) < len(counted):
        row.notes.append(Note(Caveat.REPEATED_SEED, "a seed is repeated"))
    _note_scores_not_held_out_(row)
    return row


def _note_scores_not_held_out_(row: Row) -> None:
    if row.main_scores:
        for run in row.runs:
            mark = run.get_mark(row.stage, row.main_split)
            if mark:
                row.not_held_out[run.name] = mark
    texts = [mark["note"] for mark in row.not_held_out.values()]
    if row.main_split == "test":  # The checkpoint was chosen by its validation score.
        for run in row.runs:
            if run.get_evaluation(row.stage, "val"):
                mark = run.get_mark(row.stage, "val")
                if mark:
                    texts.append(f"chosen by val scores that are {mark['note']}")
    row.notes.extend(Note(Caveat.NOT_HELD_OUT, text) for text in dict.fromkeys(texts))


def _average(scores_by_run: Sequence[dict[str, float]]) -> dict[str, Statistic]:
    """Returns the mean and the deviation of each score that all runs have."""
    averages = {}
    for name in scores_by_run[0]:
        if all(name in scores for scores in scores_by_run):
            values = [scores[name] for scores in scores_by_run]
            std = statistics.stdev(values) if len(values) > 1 else None
            averages[name] = Statistic(statistics.fmean(values), std)
    return averages


def _choose_sides(runs: list[ReportedRun], rows_by_group: list[list[Row]]) -> tuple[Row, Row] | None:
    """Returns the last stages of two groups or of two runs, or else one group's first and last stage."""
    first_rows = rows_by_group[0]
    if len(rows_by_group) == 2:
        return first_rows[-1], rows_by_group[1][-1]
    if len(runs) == 2:
        stage = first_rows[-1].stage
        return _make_row([runs[0]], stage), _make_row([runs[1]], stage)
    if len(rows_by_group) == 1 and len(first_rows) > 1:
        return first_rows[0], first_rows[-1]
    return None


def _test_pair(first: Row, second: Row) -> PairedComparison:
    """Tests the two rows on each example's mean score over their seeds."""
    if first.name == second.name:
        names = first.stage, second.stage
    else:
        names = f"{first.name} ({first.stage})", f"{second.name} ({second.stage})"
    all_details = [run.read_details(row.stage) or {} for row in (first, second) for run in row.runs]
    all_details = use_common_score(all_details)
    layouts = {
        (details.get("split"), details.get("score"), len(details.get("scores", ())))
        for details in all_details
    }
    (_, score, examples), *other_layouts = layouts
    if other_layouts or not examples or first.scored_data != second.scored_data:
        return PairedComparison(*names)

    scores = np.array([details["scores"] for details in all_details], float)  # (runs, examples)
    first_means = scores[: len(first.runs)].mean(0)
    second_means = scores[len(first.runs) :].mean(0)
    has_both = np.isfinite(first_means + second_means)
    result = run_paired_test(first_means[has_both], second_means[has_both]) if has_both.any() else None
    marks = [*first.not_held_out.values(), *second.not_held_out.values()]
    return PairedComparison(*names, score, result, all(map(is_held_out, marks)))
