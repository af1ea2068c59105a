"""Sums up a folder of runs: says which settings vary, warns of unfair comparisons, and chooses the best."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from purestep.reports.comparison import Caveat, Comparison, Note, Row
from purestep.reports.reported_run import ReportedRun
from purestep.store.checkpoints import Checkpoints
from purestep.store.lineage import is_held_out
from purestep.utils.errors import require

_REWARD_SETTINGS = (".rewards", ".reward_weights")
_DATA_SETTING = re.compile(r"\b(Data\.\w+|Stage\.train_on)$")
_WEIGHTS_SETTINGS = ("Stage.start_from", "Weights.path", "Vision.weights")


@dataclass(frozen=True)
class Summary:
    """A comparison's rows with their settings, and the choice among them.

    Attributes:
        rows: a row for each stage of each group of seeds.
        metric: the validation score that chooses, if there is one.
        chosen: the last row of the best group, if one could be chosen.
        sentences: the choice in words, the paired test, and any doubts.
    """

    rows: list[Row]
    metric: str | None
    chosen: Row | None
    sentences: list[str]

    def as_json(self) -> dict[str, Any]:
        """Returns the fields for `--json`."""
        rows = [
            {
                "settings": row.settings,
                "stage": row.stage,
                "runs": [run.name for run in row.runs],
                "val": row.scores_as_json("val"),
                "test": row.scores_as_json("test"),
                "notes": [note.text for note in row.notes],
                "n": len(row.runs),
                "chosen": row is self.chosen,
            }
            for row in self.rows
        ]
        chosen = self.chosen.settings if self.chosen else None
        return {"rows": rows, "metric": self.metric, "chosen": chosen, "notes": self.sentences}


def summarize(comparison: Comparison, metric: str | None = None) -> Summary:
    """Chooses the group of runs with the best mean validation score. Test scores play no part in that.

    Args:
        comparison: what `compare_runs` has returned. It is left as it is.
        metric: the score that chooses. By default it is the one by which the runs chose their checkpoints.
    """
    rows, last_rows = [], []
    for group, settings in zip(comparison.groups, find_varied_settings(comparison.groups), strict=True):
        for row in comparison.rows:
            if row.runs[0] in group:
                # A summary holds each split against what most runs have, and not against the first row.
                notes = [note for note in row.notes if note.caveat is not Caveat.OTHER_DATA_THAN_FIRST_ROW]
                rows.append(replace(row, settings=settings, notes=notes))
        last_rows.append(rows[-1])
    _note_other_scored_data_(rows, "val", Caveat.OTHER_VAL_DATA)
    _note_other_scored_data_(rows, "test", Caveat.OTHER_TEST_DATA)
    _note_other_training_data_(rows)
    _note_other_code_(rows)
    _note_other_starting_weights_(rows)
    has_other_training = _any_has(rows, Caveat.OTHER_TRAINING_DATA)

    val_scores = list(dict.fromkeys(name for row in last_rows for name in row.scores["val"]))
    require(
        metric is None or metric in val_scores,
        f"--metric: the validation scores are {', '.join(val_scores)}, not {metric}.",
    )
    signs = _find_ranking_scores([row for row in last_rows if row.scores["val"]])
    choosing_score = metric or next(iter(signs), None)
    varies_rewards = any(name.endswith(_REWARD_SETTINGS) for name in rows[0].settings)
    chosen, sentences = None, []
    if len(last_rows) > 1 and val_scores:
        if has_other_training:
            verdict = "Nothing is chosen: the runs were trained on different data."
        elif choosing_score is None:
            verdict = "Nothing is chosen: the runs share no score to choose by. Give --metric."
        elif not metric and choosing_score == "reward" and varies_rewards:
            verdict = "Nothing is chosen: the rewards differ. Give another score as --metric."
        else:
            likely_sign = -1 if "loss" in choosing_score else 1
            chosen, verdict = _choose_best(last_rows, choosing_score, signs.get(choosing_score, likely_sign))
        sentences.append(verdict)

    test = comparison.test
    if test and test.result and not has_other_training:
        if len(last_rows) == 2:
            first, second = (format_settings(row.settings) for row in last_rows)
            test = replace(test, first=first, second=second)
        split = "test" if last_rows[0].scores["test"] else "val"
        sentences.append(f"On {split}, {test.describe()}")
    if _any_has(rows, Caveat.OTHER_CODE):
        sentences.append("Your code was edited between the runs, which may explain their differences.")
    if _any_has(rows, Caveat.OTHER_STARTING_WEIGHTS):
        sentences.append("The weights that the runs start from seem to have changed between them.")
    return Summary(rows, choosing_score, chosen, sentences + comparison.left_out)


def find_varied_settings(groups: Sequence[Sequence[ReportedRun]]) -> list[dict[str, str]]:
    """Returns, for each of the `groups` of seeds, its values of the settings that tell the groups apart."""
    runs = [group[0] for group in groups]
    names = sorted({name for run in runs[1:] for name in runs[0].list_other_settings(run)})
    all_settings = [{name: run.definition.value_of(name) for name in names} for run in runs]
    if len({tuple(settings.values()) for settings in all_settings}) < len(runs):  # Only the data differs.
        for settings, run in zip(all_settings, runs, strict=True):
            settings["data"] = f"that of {run.name}"
    return all_settings


def format_settings(settings: dict[str, str]) -> str:
    """Returns `settings` as a label, such as "SEED=0, adam.learning_rate=0.1"."""
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _any_has(rows: list[Row], caveat: Caveat) -> bool:
    return any(row.has_caveat(caveat) for row in rows)


def _most_common(values: Iterable[str | None]) -> str | None:
    """Returns the most common value, and of several such the first."""
    counts = Counter(values)
    return max(counts, key=counts.__getitem__, default=None)


def _note_other_scored_data_(rows: list[Row], split: str, caveat: Caveat) -> None:
    scored_rows = [row for row in rows if row.scores[split]]
    usual_digest = _most_common(run.split_digests.get(split) for row in scored_rows for run in row.runs)
    for row in scored_rows:
        if row.runs[0].split_digests.get(split) != usual_digest:
            row.notes.append(Note(caveat, f"incomparable: other {split} data"))


def _note_other_training_data_(rows: list[Row]) -> None:
    """Marks rows whose training data differs, unless a varied setting chooses that data."""
    rows_by_choice: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        choice = tuple(value for name, value in row.settings.items() if _DATA_SETTING.search(name))
        rows_by_choice.setdefault(choice, []).append(row)
    for alike_rows in rows_by_choice.values():
        if len({row.runs[0].split_digests.get("train") for row in alike_rows}) > 1:
            for row in alike_rows:
                row.notes.append(
                    Note(Caveat.OTHER_TRAINING_DATA, "not comparable: the training data differs")
                )


def _note_other_code_(rows: list[Row]) -> None:
    usual_version = _most_common(run.code_version for row in rows for run in row.runs if run.code_version)
    for row in rows:
        for run in row.runs:
            if run.code_version not in (usual_version, None):
                row.notes.append(Note(Caveat.OTHER_CODE, f"other code: {run.name}"))


def _note_other_starting_weights_(rows: list[Row]) -> None:
    """Marks runs that have loaded the same path, but begin with no equal matrix, as any seeds would."""
    first_digests: dict[object, set[str]] = {}  # by the stage and the paths that it has loaded
    for row in rows:
        for run in row.runs:
            paths = tuple(
                value
                for name, value in run.settings.items()
                if name.endswith(_WEIGHTS_SETTINGS) and value.startswith(("'", '"'))
            )
            if not paths or row.stage != run.stages[0]:
                continue
            digests = _read_digests_of_first_matrices(run, row.stage)
            if digests and digests.isdisjoint(first_digests.setdefault((row.stage, paths), digests)):
                row.notes.append(Note(Caveat.OTHER_STARTING_WEIGHTS, f"other starting weights: {run.name}"))


def _read_digests_of_first_matrices(run: ReportedRun, stage: str) -> set[str]:
    """Returns the digests of the weight matrices at step 0, or nothing if that checkpoint is gone."""
    manifests = Checkpoints(run.folder, stage).manifests()  # newest first
    if not manifests or manifests[-1].step != 0:
        return set()
    return {
        leaf["sha256"]
        for name, leaf in manifests[-1].leaves.items()
        if name.startswith(("params/", "frozen/")) and len(leaf["shape"]) > 1
    }


def _find_ranking_scores(rows: list[Row]) -> dict[str, int]:
    """Returns the scores by which all runs may have ranked their checkpoints: 1 if more is better, or -1."""
    candidates: list[tuple[str, int]] | None = None
    for row in rows:
        for run in row.runs:
            matches = _match_ranking(run, row.stage)
            if matches is not None:
                candidates = [match for match in matches if candidates is None or match in candidates]
    signs: dict[str, int] = {}
    for name, sign in candidates or []:
        signs.setdefault(name, sign)  # Only a score of 0 fits both signs, and 1 comes first.
    return signs


def _match_ranking(run: ReportedRun, stage: str) -> list[tuple[str, int]] | None:
    """Returns each score and sign that gives the best checkpoint's rank, or None if none was ranked."""
    manifests = Checkpoints(run.folder, stage).manifests()  # newest first
    if not (manifests and manifests[0].best and manifests[0].ranking):
        return None
    scores = manifests[0].best["scores"]
    best_rank = manifests[0].ranking[0][1]
    return [(name, sign) for name in scores for sign in (1, -1) if sign * scores[name] == best_rank]


def _choose_best(last_rows: list[Row], metric: str, sign: int) -> tuple[Row | None, str]:
    """Returns the best row and a sentence. Only a finished stage on the usual validation data can win."""
    candidates = [
        row
        for row in last_rows
        if metric in row.scores["val"]
        and row.runs[0].is_finished(row.stage)
        and not row.has_caveat(Caveat.OTHER_VAL_DATA)
    ]
    if not candidates:
        return None, "Nothing is chosen: no run has finished."
    held_out = [
        row for row in candidates if all(is_held_out(run.get_mark(row.stage, "val")) for run in row.runs)
    ]
    if held_out:
        candidates = held_out

    def get_mean(row: Row) -> float:
        return row.scores["val"][metric].mean

    best = max(candidates, key=lambda row: sign * get_mean(row))
    sentence = f"Chosen by the {'highest' if sign > 0 else 'lowest'} mean val {metric} of {best.stage}"
    if len(candidates) < len(last_rows):
        sentence += f" among {len(candidates)} of the {len(last_rows)} settings"
    sentence += f": {format_settings(best.settings)}."
    if any(row is not best and get_mean(row) == get_mean(best) for row in candidates):
        sentence += " It is the first of several with that mean."
    if _any_has(last_rows, Caveat.UNFINISHED):
        sentence += " Some runs are unfinished, so that may change."
    return best, sentence
