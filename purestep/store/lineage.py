"""Tracks the images that weights were trained on, and marks the scores that are of such images.

A *lineage* has the digests of the training images of the weights' own run, and of each run that they come
from. A run keeps its parents' digests too, since a parent may be moved or deleted. Whoever holds the digests
can test whether an image was trained on, so an export's stay in the exporter's cache unless it is to hold
them.

A *mark* stands beside a score that isn't known to be held out. It has these fields:

    images      how many of the split's examples were trained on
    of          how many examples the split has
    runs        how many each run has trained on
    scored      how many the score is of, if it leaves out some
    unchecked   the exports whose training images aren't known, if any
    note        the same for people, in words that continue "These scores are"
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from purestep.config.preview import walk_fields
from purestep.stage import Stage, Weights
from purestep.store import migrations
from purestep.store.checkpoints import Checkpoints
from purestep.store.run_folder import EXPORT_DESCRIPTION, NOT_HELD_OUT, SOURCES, TRAINED_ON, Mark, RunFolder
from purestep.task import Sources
from purestep.utils.cache import cache_dir
from purestep.utils.errors import UserError
from purestep.utils.files import read_json
from purestep.utils.hashing import hash_file

# The digests of the training images of each run, by its path. `_THIS_RUN` stands for the weights' own.
Lineage = dict[str, frozenset[str]]
# For each example of a split, the digests of what it holds. See `Task.example_digests`.
Digests = Sequence[Sequence[str]]

_THIS_RUN = "this run"
_UNKNOWN = "unknown"  # It stands for the digests of an export that doesn't record them.


def image_digests(sources: Sources, split: str) -> list[str]:
    """Returns the digests of the images that `sources` has in a `split`, which may be "all"."""
    return [
        parts["image"]
        for name, parts in sources.items()
        if "image" in parts and split in ("all", name.partition("/")[0])
    ]


def parents_of(lineage: Lineage) -> Lineage:
    """Returns the `lineage` without the weights' own run."""
    return {run: images for run, images in lineage.items() if run != _THIS_RUN}


def find_untrained(lineage: Lineage, digests: Digests) -> list[int]:
    """Returns the indices of the examples whose `digests` share nothing with any run of the `lineage`."""
    return [
        index
        for index, example in enumerate(digests)
        if all(images.isdisjoint(example) for images in lineage.values())
    ]


def _count_trained(lineage: Lineage, digests: Digests) -> int:
    return len(digests) - len(find_untrained(lineage, digests))


def make_mark(lineage: Lineage, digests: Digests, split: str, avoided: Lineage | None = None) -> Mark | None:
    """Returns the mark for a score on some examples, or None if they are all known to be held out.

    Args:
        lineage: that of the weights that are scored.
        digests: those of each example.
        split: the name of the examples' split, for the note.
        avoided: the runs whose training examples the score leaves out.

    Example:
        >>> make_mark({"runs/first": frozenset({"cat"})}, [["cat"], ["dog"]], "val")["note"]
        'not held out: 1 of 2 val examples are in the training data of its parent runs/first'
    """
    counts = {run: _count_trained({run: images}, digests) for run, images in lineage.items()}
    runs = {run: count for run, count in counts.items() if count}
    unchecked = [run for run, images in lineage.items() if _UNKNOWN in images and digests]
    if not (runs or unchecked):
        return None
    mark: Mark = {"images": _count_trained(lineage, digests), "of": len(digests), "runs": runs}
    if avoided and (left_out := _count_trained(avoided, digests)):
        mark["scored"] = len(digests) - left_out
    if unchecked:
        mark["unchecked"] = unchecked
    return _with_note(mark, split)


def is_held_out(mark: Mark | None) -> bool:
    """Returns whether no example behind the score with this `mark` is known to have been trained on."""
    if not mark:
        return True
    scored = mark.get("scored", mark.get("of"))
    return scored == mark.get("of", 0) - mark.get("images", 1)


def describe_overlap(mark: Mark, split: str) -> str:
    """Returns what a `mark` knows of the examples of `split`: its note without the opening verdict."""
    examples = "examples" if split == "all" else f"{split} examples"
    phrases = []
    if mark["runs"]:
        runs = []
        for run, count in mark["runs"].items():
            name = run if run == _THIS_RUN else f"its parent {run}"
            runs.append(f"{name} ({count:,})" if len(mark["runs"]) > 1 else name)
        phrases.append(
            f"{mark['images']:,} of {mark['of']:,} {examples} are in the training data of "
            + " and of ".join(runs)
        )
    if "unchecked" in mark:
        phrases.append(
            f"{' and '.join(mark['unchecked'])} may have been trained on these {examples}, and "
            "doesn't record its own. To have them checked, export its run again with --trained_on"
        )
    return "; and unchecked: ".join(phrases)


def _with_note(mark: Mark, split: str) -> Mark:
    if not mark["runs"]:
        verdict = "unchecked"
    elif is_held_out(mark):
        verdict = f"of the {mark['scored']:,} that are held out"
    else:
        verdict = "not held out"
    return mark | {"note": f"{verdict}: {describe_overlap(mark, split)}"}


def shorten_mark_paths(mark: Mark, split: str) -> Mark:
    """Returns the `mark` of a `split` with each run named as by `shorten_lineage_paths`."""
    mark = mark | {"runs": {Path(run).name: count for run, count in mark["runs"].items()}}
    if "unchecked" in mark:
        mark["unchecked"] = [Path(run).name for run in mark["unchecked"]]
    return _with_note(mark, split)


def shorten_lineage_paths(lineage: Lineage) -> Lineage:
    """Returns the `lineage` with each parent named by its folder's name alone, for an export."""
    return _join(*({Path(run).name: images} for run, images in lineage.items()))


def avoids_trained(stage: Stage, split: str) -> bool:
    """Returns whether a stage's scores on `split` leave out the examples that a parent has trained on."""
    is_asked_for = stage.score_trained or (split == "val" and stage.select_on_trained)
    return not is_asked_for and split not in stage.train_on


@dataclass(frozen=True)
class History:
    """What a run's weights were trained on.

    Attributes:
        lineages: each stage's lineage, by the stage's name.
        marks: for each stage, the marks of its "val", "test" and "untuned" scores.
    """

    lineages: dict[str, Lineage]
    marks: dict[str, dict[str, Mark]]

    def write(self, folder: RunFolder) -> None:
        """Writes the history into a run's `folder`."""
        folder.write_json(NOT_HELD_OUT, self.marks)
        write_lineages(folder.path, self.lineages)


def is_recorded(folder: RunFolder) -> bool:
    """Returns whether a `History` has been written into the `folder`."""
    return all((folder.path / name).exists() for name in (TRAINED_ON, NOT_HELD_OUT))


def marks_of(folder: RunFolder) -> dict[str, dict[str, Mark]]:
    """Returns the marks of each stage of the run in `folder`, as `History.marks` has them."""
    if folder.checksums.should_exist(NOT_HELD_OUT):
        return folder.marks()
    return _reconstruct_history(folder, children=()).marks


def lineages_of(folder: RunFolder, children: tuple[Path, ...] = ()) -> dict[str, Lineage]:
    """Returns the lineage of each stage of a run or an export.

    Args:
        folder: the run or the export.
        children: the folders that have led here, so that a cycle of parents ends.
    """
    if not folder.checksums.should_exist(TRAINED_ON):
        if folder.is_run() or not (cached_lineage_folder(folder.path) / TRAINED_ON).exists():
            return _reconstruct_history(folder, children).lineages
        folder = RunFolder(cached_lineage_folder(folder.path))
    stored = folder.read_json(TRAINED_ON)
    try:
        image_sets = [frozenset(images) for images in stored["images"]]
        lineages = {}
        for stage, indices in stored["stages"].items():
            lineages[stage] = {run: image_sets[index] for run, index in indices.items()}
        return lineages
    except (AttributeError, LookupError, TypeError):
        raise UserError(f"{folder.path / TRAINED_ON} is corrupt. Restore a copy, or delete it.") from None


def write_lineages(folder: Path, lineages: Mapping[str, Lineage]) -> None:
    """Writes the `lineages` of some stages into `folder`. It lists each set of images once."""
    indices: dict[frozenset[str], int] = {}
    stages = {}
    for stage, lineage in lineages.items():
        stages[stage] = {run: indices.setdefault(images, len(indices)) for run, images in lineage.items()}
    content = {"stages": stages, "images": [sorted(images) for images in indices]}
    RunFolder(folder).write_json(TRAINED_ON, content, indent=None)


def cached_lineage_folder(export: Path) -> Path:
    """Returns where the cache keeps the digests of an `export`, wherever that is moved."""
    return cache_dir() / "trained_on" / hash_file(export / EXPORT_DESCRIPTION)[:32]


def make_history(
    folder: RunFolder,
    stages: Sequence[Any],
    sources: Mapping[str, Sources],
    children: tuple[Path, ...] = (),
    examples: Mapping[str, Mapping[str, Digests]] = {},
) -> History:
    """Works out what each stage's weights are trained on, and which of its scores aren't held out.

    Args:
        folder: the run or the export.
        stages: all stages of the experiment, built or as previews.
        sources: those of each stage that the run trains, by the stage's name.
        children: the folders that have led here, so that a cycle of parents ends.
        examples: for each stage whose task gives them, the `Task.example_digests` of each split.
    """
    origin = folder.info().origin if folder.is_run() else None
    visited = (*children, folder.path.resolve())
    names = [stage.name for stage in stages]
    recorded = lineages_of(folder) if (folder.path / TRAINED_ON).exists() else {}
    lineages: dict[str, Lineage] = {}
    marks = {}
    for name, stage_sources in sources.items():
        stage = stages[names.index(name)]
        splits: dict[str, Digests] = {
            split: [[digest] for digest in image_digests(stage_sources, split)]
            for split in ("train", "val", "test")
        }
        task_splits = examples.get(name, {})
        trained = frozenset(chain.from_iterable(chain(splits["train"], task_splits.get("train", ()))))
        splits |= task_splits

        start = _find_starting_lineage(stage, names, origin, lineages, visited)
        lineage = _join({_THIS_RUN: trained}, start, recorded.get(name, {}))
        lineages[name] = lineage

        avoided = {split: parents_of(lineage) for split in task_splits if avoids_trained(stage, split)}
        last_split = "test" if splits["test"] else "val"
        stage_marks = {
            "val": make_mark(lineage, splits["val"], "val", avoided.get("val")),
            "test": make_mark(lineage, splits["test"], "test", avoided.get("test")),
            "untuned": make_mark(start, splits[last_split], last_split, avoided.get(last_split)),
        }
        marks[name] = {score: mark for score, mark in stage_marks.items() if mark}
    return History(lineages, marks)


def _find_starting_lineage(
    stage: Any,
    names: list[str],
    origin: dict[str, Any] | None,
    lineages: Mapping[str, Lineage],
    visited: tuple[Path, ...],
) -> Lineage:
    """Returns the lineage of a stage's weights before it trains.

    Args:
        stage: the stage, built or as a preview.
        names: those of all the experiment's stages.
        origin: that of a fork, as in `RunInfo`.
        lineages: those of the run's earlier stages.
        visited: the folders that have led here.
    """
    parents = list(_find_task_weights(getattr(stage, "task", None)))
    start = _as_weights(getattr(stage, "start_from", None))
    inherited: Lineage = {}
    if origin and stage.name == origin["stage"]:
        parents.append(Weights(origin["run"], stage.name))
    elif start and start.path:
        parents.append(start)
    elif start:
        earlier_stage = start.stage or names[names.index(stage.name) - 1]
        if earlier_stage in lineages:
            inherited = lineages[earlier_stage]
        elif origin:  # A fork skips that stage.
            parents.append(Weights(origin["run"], earlier_stage))
    return _join(inherited, *(_read_parent_lineage(parent, visited) for parent in parents))


def _reconstruct_history(folder: RunFolder, children: tuple[Path, ...]) -> History:
    """Returns the history of a folder that has none, from its sources, its configuration and its parents."""
    if folder.is_run():
        trained_stages = folder.info().stages
        sources = folder.sources()
    else:
        trained_stages = [read_json(folder.path / EXPORT_DESCRIPTION)["stage"]]
        sources = {"train/unknown": {"image": _UNKNOWN}}
    stages, stage_sources = migrations.reconstruct_stages(
        folder.config(), trained_stages, sources, folder.path
    )
    return make_history(folder, stages, stage_sources, children)


def _as_weights(value: Any) -> Weights | None:
    """Returns the `Weights` that a setting's value stands for: itself, its preview, or a path."""
    if isinstance(value, SimpleNamespace):
        return Weights(getattr(value, "path", None), getattr(value, "stage", None))
    if isinstance(value, str):
        return Weights(value)
    return value if isinstance(value, Weights) else None


def _find_task_weights(task: Any) -> Iterator[Weights]:
    """Yields what a task's parts load, such as `Vision.weights`, or a merged export as `Pretrained.name`."""
    for owner, field in walk_fields(task):
        value = getattr(owner, field)
        if field == "name" and isinstance(value, str):
            folder = Path(value).expanduser()
            if (folder / EXPORT_DESCRIPTION).exists() and (folder / "config.json").exists():
                yield Weights(value)
        elif field == "weights" or isinstance(value, Weights):
            weights = _as_weights(value)
            if weights and weights.path:
                yield weights


def _read_parent_lineage(parent: Weights, children: tuple[Path, ...]) -> Lineage:
    """Returns the lineage that comes with these weights, or none if they are from no run or export."""
    path = Path(str(parent.path)).expanduser().resolve()
    folder = RunFolder(path.parent if path.is_file() else path)  # An export's files can be loaded alone.
    is_run = path.is_dir() and folder.checksums.should_exist(SOURCES)
    if folder.path in children or not (is_run or (folder.path / EXPORT_DESCRIPTION).exists()):
        return {}
    lineages = lineages_of(folder, children)
    if parent.stage in lineages:
        lineage = lineages[parent.stage]
    else:
        saved_stages = [stage for stage in lineages if Checkpoints(folder, stage).steps()]
        lineage = lineages[saved_stages[-1] if saved_stages else list(lineages)[-1]]
    return _join(
        *({str(folder.path) if run == _THIS_RUN else run: images} for run, images in lineage.items())
    )


def _join(*lineages: Lineage) -> Lineage:
    """Returns one lineage with the images of all. It leaves out the runs that have none."""
    joined: Lineage = {}
    for lineage in lineages:
        for run, images in lineage.items():
            if images:
                joined[run] = joined[run] | images if run in joined else images
    return joined
