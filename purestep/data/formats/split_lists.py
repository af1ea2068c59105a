"""Takes the splits from lists of images beside an annotation file, such as trainImages.txt."""

import re
from collections import defaultdict
from pathlib import Path

from purestep.data.formats.entries import (
    IMAGE_COLUMNS,
    Annotations,
    Fault,
    bare_image_name,
    normalize_file_name,
    strip_image_suffix,
)
from purestep.data.tables.columns import plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import SPLIT_WORDS, SPLITS
from purestep.utils import archives
from purestep.utils.errors import join_some, require
from purestep.utils.files import numbered_lines

IMAGE_LIST = re.compile(r".*images(_list)?\.txt", re.IGNORECASE)
_NAMED_LIST = re.compile(rf"(.*?)({'|'.join(SPLIT_WORDS)})([_ -]?(list|ids?|set|split))?\.txt")
# Up to this share of a split's images may have no question.
_UNASKED_SHARE = 0.01


def apply_split_lists(annotations: Annotations, path: Path, plan: Plan) -> None:
    """Gives the entries the splits of the lists beside their file, unless some have a split already.

    Args:
        annotations: they are changed in place. Images that the lists lack move to `unlisted`, and a listed
            val or test image without annotations counts as a broken row.
        path: the annotation file.
        plan: gets the lists, if they name any of the images.
    """
    entries = annotations.entries
    if any(entry.split for entry in entries):
        return
    lists = _find_lists(path, plan)
    trial = plan.make_trial()
    splits_by_name = _read_lists(lists, trial)
    if not splits_by_name:
        return
    splits_by_bare_name = {name.rpartition("/")[2]: split for name, split in splits_by_name.items()}
    if len(splits_by_bare_name) < len(splits_by_name):  # Then only the folders tell some images apart.
        splits_by_bare_name = {}

    def split_of(file: str) -> str | None:
        return splits_by_name.get(strip_image_suffix(file)) or splits_by_bare_name.get(bare_image_name(file))

    if not any(split_of(entry.file) for entry in entries):
        return
    for entry in entries:
        entry.split = split_of(entry.file)
    annotations.unlisted = [entry for entry in entries if not entry.split]
    annotations.entries = [entry for entry in entries if entry.split]
    annotations.broken = [
        fault._replace(split=fault.split or split_of(fault.file or "")) for fault in annotations.broken
    ]
    annotations.broken += _find_unannotated(splits_by_name, annotations, path, plan)
    plan.files |= trial.files
    plan.splits_from.append(", ".join(map(plan.relative_name, lists)))


def _find_lists(path: Path, plan: Plan) -> dict[Path, str]:
    """Returns the lists beside an annotation file, each with its split."""
    settings = plan.settings
    files = [path.parent / name for name in archives.list_folder(path.parent)[1] if name.endswith(".txt")]
    is_whole = not settings.split_in_name(path.name)  # Or train.txt may be the annotations of another split.
    lists = {}
    for file in files:
        is_list = IMAGE_LIST.fullmatch(file.name) or (is_whole and settings.split_for_name(file.stem))
        if is_list and (split := settings.split_in_name(file.name)):
            lists[file] = split
    if lists or not is_whole:
        return lists

    # Lists that are named after the data set come as a family, such as petstrain.txt and petsval.txt.
    families: dict[str, dict[Path, str]] = defaultdict(dict)
    for file in files:
        if match := _NAMED_LIST.fullmatch(file.name.lower()):
            families[match[1]][file] = SPLIT_WORDS[match[2]]
    for family in families.values():
        if len(family) > 1:
            lists |= family
    return lists


def _read_lists(lists: dict[Path, str], plan: Plan) -> dict[str, str]:
    """Returns the split of each listed image, by its name without the suffix."""
    splits_by_name: dict[str, str] = {}
    for file, split in lists.items():
        for number, line in numbered_lines(plan.read_text(file)):
            name = normalize_file_name(line)
            if name.startswith("#") or (number == 1 and plain_name(name) in IMAGE_COLUMNS["file"]):
                continue  # a comment, or a header
            first_split = splits_by_name.setdefault(strip_image_suffix(name), split)
            require(first_split == split, f"{file}, line {number}: {name} is also in the {first_split} list.")
    return splits_by_name


def _find_unannotated(
    splits_by_name: dict[str, str], annotations: Annotations, path: Path, plan: Plan
) -> list[Fault]:
    """Returns a fault for each listed image that would be lacking from a score, and notes the others."""
    annotated = {bare_image_name(entry.file) for entry in annotations.entries}
    annotated.update(bare_image_name(fault.file or "") for fault in annotations.broken)
    annotated_splits = {entry.split for entry in annotations.entries}
    faults = []
    for split in SPLITS:
        names = [name for name in splits_by_name if splits_by_name[name] == split]
        lacking = [name for name in names if name.rpartition("/")[2] not in annotated]
        # Where an example is a question, a few images may well have none, as in DAQUAR.
        is_unasked = plan.kind in ("questions", "conversations") and len(lacking) <= _UNASKED_SHARE * len(
            names
        )
        if split != "train" and split in annotated_splits and not is_unasked:
            faults += [
                Fault(f"{path} lacks {name}, which the {split} list names.", split) for name in lacking
            ]
        elif lacking:
            plan.add_note(
                f"{len(lacking):,} image(s) of the {split} list have no annotation: {join_some(lacking, 3)}."
            )
    return faults
