"""The table of a folder of runs: a line for each setting and stage, and the choice among the settings."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from purestep.reports.comparison import Comparison, Reported, Row, Statistics, statistics_of
from purestep.store.checkpoints import Checkpoints
from purestep.store.lineage import is_held_out
from purestep.utils.errors import require

_REWARD_SETTINGS = (".rewards", ".reward_weights")
_CHOOSES_DATA = re.compile(r"\b(Data\.\w+|Stage\.train_on)$")
_SOURCES = ("Stage.start_from", "Weights.path", "Vision.weights")


@dataclass(frozen=True)
class Line:
    """One stage of the runs that differ only in their seed."""

    settings: dict[str, str]  # those that differ between the groups
    stage: str
    runs: list[Reported]
    val: Statistics
    test: Statistics
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        splits = {
            split: {name: {"mean": mean, "std": spread} for name, (mean, spread) in scores.items()}
            for split, scores in (("val", self.val), ("test", self.test))
        }
        return {**vars(self), **splits, "runs": [run.name for run in self.runs], "n": len(self.runs)}


@dataclass(frozen=True)
class Summary:
    lines: list[Line]
    metric: str | None  # the validation score that chooses
    chosen: Line | None
    sentences: list[str]

    def as_json(self) -> dict[str, Any]:
        return {
            "rows": [line.as_json() | {"chosen": line is self.chosen} for line in self.lines],
            "metric": self.metric,
            "chosen": self.chosen and self.chosen.settings,
            "notes": self.sentences,
        }


def summarize(comparison: Comparison, metric: str | None = None) -> Summary:
    """By default the `metric` is the one by which the runs chose their own best checkpoints."""
    settings = varied_settings(comparison.groups)
    lines, finals = [], []
    for group, own in zip(comparison.groups, settings, strict=True):
        lines += [_line(row, own) for row in comparison.rows if row.runs[0] in group]
        finals.append(lines[-1])
    for split in ("val", "test"):
        _mark_other_data(lines, split)
    has_other_training = _mark_other_training_data(lines)
    doubts = [*_mark_other_code(lines), *_mark_other_weights(lines)]

    known = list(dict.fromkeys(name for line in finals for name in line.val))
    require(
        metric in (None, *known), f"--metric: the validation scores are {', '.join(known)}, not {metric}."
    )
    signs = _selecting_scores([line for line in finals if line.val])
    name = metric or next(iter(signs), None)
    if len(finals) == 1 or not known:
        chosen, verdict = None, []
    elif has_other_training:
        chosen, verdict = None, ["Nothing is chosen: the runs were trained on different data."]
    elif name is None:
        chosen, verdict = None, ["Nothing is chosen: the runs share no score to choose by. Give --metric."]
    elif not metric and name == "reward" and any(x.endswith(_REWARD_SETTINGS) for x in settings[0]):
        chosen, verdict = None, ["Nothing is chosen: the rewards differ. Give another score as --metric."]
    else:
        chosen, verdict = _choose(finals, name, signs.get(name, -1 if "loss" in name else 1))
    if (test := comparison.test) and test.result and not has_other_training:
        if len(settings) == 2:
            test = replace(test, first=label(settings[0]), second=label(settings[1]))
        verdict.append(f"On {'test' if finals[0].test else 'val'}, {test.sentence()}")
    return Summary(lines, name, chosen, [*verdict, *doubts, *comparison.left_out])


def varied_settings(groups: Sequence[Sequence[Reported]]) -> list[dict[str, str]]:
    """For each group, its values of the settings that tell the groups apart."""
    firsts = [group[0] for group in groups]
    names = sorted({name for run in firsts[1:] for name in firsts[0].differences(run)})
    settings = [{name: run.value_of(name) for name in names} for run in firsts]
    if len({tuple(own.values()) for own in settings}) < len(settings):  # The data differs.
        return [own | {"data": f"that of {run.name}"} for own, run in zip(settings, firsts, strict=True)]
    return settings


def label(settings: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _line(row: Row, settings: dict[str, str]) -> Line:
    val, test = (
        statistics_of([(run.result(row.stage).get(entry) or {}).get("scores", {}) for run in row.runs])
        for entry in ("best", "test")
    )
    notes = [note for note in row.notes if not note.startswith("incomparable")]
    return Line(settings, row.stage, row.runs, val, test, notes)


def _mark_other_data(lines: list[Line], split: str) -> None:
    scored = [line for line in lines if getattr(line, split)]
    usual = _usual_data(scored, split)
    for line in scored:
        if line.runs[0].data.get(split) != usual:
            line.notes.append(f"incomparable: other {split} data")


def _mark_other_training_data(lines: list[Line]) -> bool:
    """Returns whether it has marked a line. Data that a varied setting chooses is meant to differ."""
    alike: dict[object, list[Line]] = {}
    for line in lines:
        choice = tuple(value for name, value in line.settings.items() if _CHOOSES_DATA.search(name))
        alike.setdefault(choice, []).append(line)
    is_marked = False
    for group in alike.values():
        if len({line.runs[0].data.get("train") for line in group}) > 1:
            is_marked = True
            for line in group:
                line.notes.append("not comparable: the training data differs")
    return is_marked


def _mark_other_code(lines: list[Line]) -> list[str]:
    """Returns a sentence if it has marked a line."""
    counts = Counter(run.code for line in lines for run in line.runs if run.code)
    usual = max(counts, key=counts.__getitem__, default=None)
    for line in lines:
        line.notes.extend(f"other code: {run.name}" for run in line.runs if run.code not in (usual, None))
    return ["Your code was edited between the runs, which may explain their differences."] * (len(counts) > 1)


def _mark_other_weights(lines: list[Line]) -> list[str]:
    """Runs that have loaded the same file or run begin with some equal matrices, whatever their seeds."""
    first: dict[object, set[str]] = {}  # by the stage and its source
    is_marked = False
    for line in lines:
        for run in line.runs:
            sources = tuple(
                value for name, value in run.settings.items() if name.endswith(_SOURCES) and value[0] in "'\""
            )
            is_loaded = sources and line.stage == run.folder.info().stages[0]
            own = _first_matrices(run, line.stage) if is_loaded else None
            if own and not own & first.setdefault((line.stage, sources), own):
                line.notes.append(f"other starting weights: {run.name}")
                is_marked = True
    return ["The weights that the runs start from seem to have changed between them."] * is_marked


def _first_matrices(run: Reported, stage: str) -> set[str]:
    """Their digests."""
    return {
        leaf["sha256"]
        for manifest in Checkpoints(run.folder, stage).manifests()[-1:]
        for name, leaf in manifest.leaves.items()
        if manifest.step == 0 and name.startswith(("params/", "frozen/")) and len(leaf["shape"]) > 1
    }


def _usual_data(lines: list[Line], split: str) -> str | None:
    counts = Counter(run.data.get(split) for line in lines for run in line.runs)
    return max(counts, key=counts.__getitem__, default=None)


def _selecting_scores(lines: list[Line]) -> dict[str, int]:
    """The scores that every run's ranking of its checkpoints agrees with, and 1 if more is better, or -1."""
    fitting = None
    for line in lines:
        for run in line.runs:
            for manifest in Checkpoints(run.folder, line.stage).manifests()[:1]:
                if manifest.best and manifest.ranking:
                    scores, signed = manifest.best["scores"], manifest.ranking[0][1]
                    own = [
                        (name, sign) for name in scores for sign in (1, -1) if sign * scores[name] == signed
                    ]
                    fitting = [each for each in own if fitting is None or each in fitting]
    # Only a score of 0 fits both signs.
    return {name: sign for name, sign in fitting or [] if sign > 0 or (name, 1) not in (fitting or [])}


def _choose(finals: list[Line], metric: str, sign: int) -> tuple[Line | None, list[str]]:
    """Only a finished stage that was scored on the usual validation data can be chosen."""
    candidates = [
        line
        for line in finals
        if metric in line.val
        and line.runs[0].result(line.stage).get("finished")
        and "incomparable: other val data" not in line.notes
    ]
    held_out = [
        line for line in candidates if all(is_held_out(run.mark(line.stage, "val")) for run in line.runs)
    ]
    if not (candidates := held_out or candidates):
        return None, ["Nothing is chosen: no run has finished."]
    best = max(candidates, key=lambda line: sign * line.val[metric][0])
    among = f" among {len(candidates)} of the {len(finals)} settings" * (len(candidates) < len(finals))
    extreme = "highest" if sign > 0 else "lowest"
    sentence = f"Chosen by the {extreme} mean val {metric} of {best.stage}{among}: {label(best.settings)}."
    if sum(line.val[metric][0] == best.val[metric][0] for line in candidates) > 1:
        sentence += " It is the first of several with that mean."
    if any(note.startswith("unfinished") for line in finals for note in line.notes):
        sentence += " Some runs are unfinished, so that may change."
    return best, [sentence]
