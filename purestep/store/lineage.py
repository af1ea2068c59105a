"""The images that weights were trained on, in their own run and in those that they come from.

A run keeps its parents' digests too, since a parent may be moved or deleted. Whoever holds the digests can
test whether an image was trained on, so an export's stay in the exporter's cache unless it is to hold them.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from purestep.config.outline import walk_fields
from purestep.store import migrations
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import EXPORT_DESCRIPTION, NOT_HELD_OUT, SOURCES, TRAINED_ON, Mark, RunFolder
from purestep.tasks.interface import Sources, Stage, Weights
from purestep.utils.errors import UserError
from purestep.utils.files import cache_dir, read_json

_OWN = "this run"
# The digests of the training images of each run, by its path. `_OWN` stands for the weights' own.
Lineage = dict[str, frozenset[str]]
_UNKNOWN = frozenset({"unknown"})  # stands for the digests of an export that doesn't record them
# For each example of a split, the digests of what it holds. See `Task.example_digests`.
Digests = Sequence[Sequence[str]]


def image_digests(sources: Sources, split: str) -> list[str]:
    return [
        parts["image"]
        for name, parts in sources.items()
        if "image" in parts and split in ("all", name.partition("/")[0])
    ]


def parents_of(lineage: Lineage) -> Lineage:
    return {run: seen for run, seen in lineage.items() if run != _OWN}


def find_untrained(lineage: Lineage, digests: Digests) -> list[int]:
    """Returns the indices of the examples that share nothing with any run's training data."""
    return [i for i, held in enumerate(digests) if all(seen.isdisjoint(held) for seen in lineage.values())]


def mark(lineage: Lineage, digests: Digests, split: str, avoided: Lineage | None = None) -> Mark | None:
    """Returns what to say beside a score on these examples, or None if they are all known to be held out.

    The score leaves out those that the `avoided` runs have trained on.
    """
    counts = {run: len(digests) - len(find_untrained({run: seen}, digests)) for run, seen in lineage.items()}
    runs = {run: count for run, count in counts.items() if count}
    unchecked = [run for run, seen in lineage.items() if seen >= _UNKNOWN and digests]
    if not (runs or unchecked):
        return None
    fields = {
        "images": len(digests) - len(find_untrained(lineage, digests)),
        "of": len(digests),
        "runs": runs,
    }
    if avoided and (scored := len(find_untrained(avoided, digests))) < len(digests):
        fields["scored"] = scored
    return _with_note(fields | ({"unchecked": unchecked} if unchecked else {}), split)


def is_held_out(mark: Mark | None) -> bool:
    """Returns whether no example that a score is of is known to have been trained on."""
    return not mark or mark.get("scored", mark.get("of")) == mark.get("of", 0) - mark.get("images", 1)


def _with_note(mark: Mark, split: str) -> Mark:
    """The note continues "These scores are"."""
    runs, parts = mark["runs"], []
    where = " and of ".join(
        (run if run == _OWN else f"its parent {run}") + f" ({count:,})" * (len(runs) > 1)
        for run, count in runs.items()
    )
    what = "examples" if split == "all" else f"{split} examples"
    trained = f"{mark['images']:,} of {mark['of']:,} {what} are in the training data of {where}"
    if runs and is_held_out(mark):
        parts.append(f"of the {mark['scored']:,} that are held out: {trained}")
    elif runs:
        parts.append(f"not held out: {trained}")
    if "unchecked" in mark:
        parts.append(
            f"unchecked: {' and '.join(mark['unchecked'])} may have been trained on these {what}, and "
            "doesn't record its own. To have them checked, export its run again with --trained_on"
        )
    return mark | {"note": "; and ".join(parts)}


def mark_without_paths(mark: Mark, split: str) -> Mark:
    """Like `without_paths`, for a mark."""
    mark = mark | {"runs": {Path(run).name: count for run, count in mark["runs"].items()}}
    if "unchecked" in mark:
        mark["unchecked"] = [Path(run).name for run in mark["unchecked"]]
    return _with_note(mark, split)


@dataclass(frozen=True)
class History:
    """For each stage of a run: its lineage, and the marks of its "val", "test" and "untuned" scores."""

    lineages: dict[str, Lineage]
    marks: dict[str, dict[str, Mark]]

    def write(self, folder: RunFolder) -> None:
        folder.write_json(NOT_HELD_OUT, self.marks)
        write_lineages(folder.path, self.lineages)


def is_recorded(folder: RunFolder) -> bool:
    return all((folder.path / name).exists() for name in (TRAINED_ON, NOT_HELD_OUT))


def marks_of(folder: RunFolder) -> dict[str, dict[str, Mark]]:
    return folder.marks() if folder.checksums.should_exist(NOT_HELD_OUT) else _worked_out(folder, ()).marks


def lineages_of(folder: RunFolder, children: tuple[Path, ...] = ()) -> dict[str, Lineage]:
    """Of a run or an export. `children` are the folders that have led here."""
    if not folder.checksums.should_exist(TRAINED_ON):
        if folder.is_run() or not (cached_lineage_folder(folder.path) / TRAINED_ON).exists():
            return _worked_out(folder, children).lineages
        folder = RunFolder(cached_lineage_folder(folder.path))
    file = folder.path / TRAINED_ON
    stored = folder.read_json(TRAINED_ON)
    try:
        sets = list(map(frozenset, stored["images"]))
        return {stage: {run: sets[i] for run, i in own.items()} for stage, own in stored["stages"].items()}
    except (AttributeError, LookupError, TypeError):
        raise UserError(f"{file} is corrupt. Restore a copy, or delete it.") from None


def cached_lineage_folder(export: Path) -> Path:
    """Returns where the cache keeps the digests of an export, wherever that is moved."""
    digest = hashlib.sha256((export / EXPORT_DESCRIPTION).read_bytes()).hexdigest()
    return cache_dir() / "trained_on" / digest[:32]


def without_paths(lineage: Lineage) -> Lineage:
    """An export goes to other people, so it names a parent by its folder's name alone."""
    return _joined(*({run if run == _OWN else Path(run).name: seen} for run, seen in lineage.items()))


def write_lineages(folder: Path, lineages: Mapping[str, Lineage]) -> None:
    sets = list(dict.fromkeys(seen for own in lineages.values() for seen in own.values()))
    stages = {stage: {run: sets.index(seen) for run, seen in own.items()} for stage, own in lineages.items()}
    RunFolder(folder).write_json(
        TRAINED_ON, {"stages": stages, "images": list(map(sorted, sets))}, indent=None
    )


def history(
    folder: RunFolder,
    stages: Sequence[Any],
    sources: Mapping[str, Sources],
    children: tuple[Path, ...] = (),
    examples: Mapping[str, Mapping[str, Digests]] = {},
) -> History:
    """`stages` are all of the experiment's, or their outlines.

    `sources` has those of each stage that the run trains, and `examples` the digests of each of its splits,
    if its task gives them.
    """
    origin = folder.info().origin if folder.is_run() else None
    visited, names = (*children, folder.path.resolve()), [stage.name for stage in stages]
    lineages: dict[str, Lineage] = {}
    marks, kept = {}, lineages_of(folder) if (folder.path / TRAINED_ON).exists() else {}
    for name, stage_sources in sources.items():
        splits: dict[str, Digests] = {
            split: [[digest] for digest in image_digests(stage_sources, split)]
            for split in ("train", "val", "test")
        }
        given = examples.get(name, {})
        trained = frozenset(x for held in chain(splits["train"], given.get("train", ())) for x in held)
        splits |= given
        stage = stages[names.index(name)]
        parents = list(_parents(getattr(stage, "task", None)))
        start, inherited = _as_weights(getattr(stage, "start_from", None)), []
        if origin and name == origin["stage"]:
            parents.append(Weights(origin["run"], name))
        elif start and start.path:
            parents.append(start)
        elif start and (before := start.stage or names[names.index(name) - 1]) in lineages:
            inherited.append(lineages[before])
        elif start and origin:  # A fork skips that stage.
            parents.append(Weights(origin["run"], before))
        first = _joined(*inherited, *(_inherited(parent, visited) for parent in parents))
        lineages[name] = _joined({_OWN: trained}, first, kept.get(name, {}))
        last = "test" if splits["test"] else "val"
        avoided = {x: parents_of(lineages[name]) if avoids_trained(stage, x) else {} for x in given}
        found = {x: mark(lineages[name], splits[x], x, avoided.get(x)) for x in ("val", "test")}
        found["untuned"] = mark(first, splits[last], last, avoided.get(last))
        marks[name] = {score: each for score, each in found.items() if each}
    return History(lineages, marks)


def avoids_trained(stage: Stage, split: str) -> bool:
    """Returns whether the split's scores leave out what was trained on. The user may have asked for it."""
    is_asked_for = stage.score_trained or (split == "val" and stage.select_on_trained)
    return not is_asked_for and split not in stage.train_on


def _worked_out(folder: RunFolder, children: tuple[Path, ...]) -> History:
    """For a folder without a history: from its sources, its configuration and any parents left."""
    if folder.is_run():
        trained, sources = folder.info().stages, folder.sources()
    else:
        stage = read_json(folder.path / EXPORT_DESCRIPTION)["stage"]
        trained, sources = [stage], {"train/unknown": {"image": next(iter(_UNKNOWN))}}
    stages, stage_sources = migrations.reconstruct_history(folder.config(), trained, sources, folder.path)
    return history(folder, stages, stage_sources, children)


def _as_weights(value: Any) -> Weights | None:
    if isinstance(value, SimpleNamespace):
        return Weights(getattr(value, "path", None), getattr(value, "stage", None))
    return Weights(value) if isinstance(value, str) else value if isinstance(value, Weights) else None


def _parents(task: Any) -> Iterator[Weights]:
    """What the parts of a task load, such as `Vision.weights`, or a merged export as `Pretrained.name`."""
    for owner, field in walk_fields(task):
        value = getattr(owner, field)
        if field == "name" and isinstance(value, str):
            folder = Path(value).expanduser()
            if (folder / EXPORT_DESCRIPTION).exists() and (folder / "config.json").exists():
                yield Weights(value)
        elif field == "weights" or isinstance(value, Weights):
            wanted = _as_weights(value)
            if wanted and wanted.path:
                yield wanted


def _inherited(parent: Weights, children: tuple[Path, ...]) -> Lineage:
    path = Path(str(parent.path)).expanduser().resolve()
    folder = RunFolder(path.parent if path.is_file() else path)  # An export's files can be loaded alone.
    is_run = path.is_dir() and folder.checksums.should_exist(SOURCES)
    if folder.path in children or not (is_run or (folder.path / EXPORT_DESCRIPTION).exists()):
        return {}
    lineages = lineages_of(folder, children)
    saved = [stage for stage in lineages if Checkpoints(folder, stage).steps()]
    lineage = lineages[parent.stage if parent.stage in lineages else (saved or list(lineages))[-1]]
    return _joined(*({str(folder.path) if run == _OWN else run: seen} for run, seen in lineage.items()))


def _joined(*lineages: Lineage) -> Lineage:
    joined: Lineage = {}
    for run, seen in (pair for lineage in lineages for pair in lineage.items()):
        if seen:
            joined[run] = joined[run] | seen if run in joined else seen
    return joined
