"""Reads folders of images without an annotation file: a folder for each class, or images alone."""

from collections import defaultdict
from pathlib import Path

from purestep.data.formats.annotation_files import annotation_files, chosen_container
from purestep.data.formats.container_tables import read_container
from purestep.data.formats.entries import IMAGE_COLUMNS, Annotations, Entry, Fault, composed, grouped
from purestep.data.formats.label_formats import LIKELY, holds_labels
from purestep.data.formats.split_lists import with_listed_splits
from purestep.data.images.finding import IMAGE_SUFFIXES, files_below
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import require


def read_images(path: Path, plan: Plan) -> Annotations:
    """Every image below a folder or in a container, with no items. Folders named like splits are those."""

    def read_table(table: Table) -> Annotations:
        return grouped(table.format, table.rows(IMAGE_COLUMNS, ["file"]), lambda row: [], plan)

    if container := chosen_container(path, plan, "^$"):
        return read_container(container, read_table, plan)
    require(archives.is_dir(path), f"{path} is not a folder of images.")
    names = _image_names(path, plan)
    splits = [plan.stated.split_of_folder(name.partition("/")[0]) for name in names]
    plan.splits_from += ["the names of the folders"] * (are_named := all(splits))
    pairs = zip(names, splits, strict=True)
    return Annotations(
        "images", [Entry(name, name, [], split if are_named else None) for name, split in pairs]
    )


def _image_names(path: Path, plan: Plan) -> list[str]:
    files = files_below(path, IMAGE_SUFFIXES, depth=8)
    names = [composed(Path(file).relative_to(path).as_posix()) for file in files]
    require(names, f"{path} holds no image.")
    return names


def read_class_folders(path: Path, plan: Plan) -> Annotations | None:
    stated = plan.stated
    if not (archives.is_dir(path) and plan.allows("class folders")) or stated.files:
        return None
    if not stated.format and (
        any(holds_labels(file, plan) for file in annotation_files(path, plan))
        or chosen_container(path, plan, LIKELY)
    ):
        return None
    names = _image_names(path, plan)
    paths = [name.split("/")[:-1] for name in names]
    while all(len(own) > 1 and own[0] == paths[0][0] and not stated.split_of_folder(own[0]) for own in paths):
        paths = [own[1:] for own in paths]  # A folder that only wraps the others.
    # "train" and "test_tube" are also classes. A split holds folders, and one like "seg_train" has a sibling.
    tops = {own[0] for own in paths if len(own) > 1}
    are_several = len(set(map(stated.split_in_name, tops)) - {None}) > 1
    split_of = stated.split_in_name if are_several else stated.split_of_folder
    splits: list[str | None] = [None] * len(paths)
    if has_splits := any(map(split_of, tops)):
        plan.splits_from.append("the names of the folders")
        splits = [split_of(own[0]) if own else None for own in paths]
        paths = [own[1 + (own[1:2] == own[:1] and len(own) > 2) :] for own in paths]
    level, annotations = _level_of_classes(paths, plan), Annotations("class folders", [])
    for name, folders, split in zip(names, paths, splits, strict=True):
        labels = [[folder, True] for folder in folders[level : level + 1]]
        if (labels and (split or not has_splits)) or split == "test":
            annotations.entries.append(Entry(name, name, labels, split))
        else:
            annotations.broken.append(Fault(f"{path / name}: it lies in no class's folder.", split))
    require(annotations.entries, f"{path} holds no folder for each class, and no file of labels.")
    for folder in (path, path / "meta"):  # Food-101 has its lists there.
        if archives.is_dir(folder):
            with_listed_splits(annotations, folder / "classes", plan)
    return annotations


def _level_of_classes(paths: list[list[str]], plan: Plan) -> int:
    """`--columns=label=2` says that the second level of folders below the splits names the classes."""
    if stated := plan.stated.columns_of("label"):
        require(
            len(stated) == 1 and stated[0].isdecimal() and int(stated[0]) > 0,
            f"{plan.path} has class folders, so --columns=label= takes the number of a level of folders.",
        )
        plan.columns["label"] = stated
        return int(stated[0]) - 1
    parents = defaultdict(set)
    for folders in paths:
        parents[tuple(folders[1:2])].add(tuple(folders[:1]))
    recurring = [name for name, own in parents.items() if name and len(own) > 1]
    if len(recurring) > 1:
        inner, (outer,) = recurring[0][0], min(parents[recurring[0]])
        plan.doubt(
            f"The classes of {plan.path} could be the outer folders, such as {outer!r}, or the inner "
            f"ones, such as {inner!r}. If the outer ones are splits, --split_names says which.",
            ["--columns=label=1", "--columns=label=2"],
        )
    return 0
