"""Reads folders of images without an annotation file: a folder for each class, or images alone."""

from collections import defaultdict
from pathlib import Path

from purestep.data.formats import label_formats
from purestep.data.formats.annotation_files import choose_container, list_annotation_files
from purestep.data.formats.container_tables import read_container
from purestep.data.formats.entries import (
    IMAGE_COLUMNS,
    Annotations,
    Entry,
    Fault,
    compose_accents,
    group_rows,
)
from purestep.data.formats.split_lists import apply_split_lists
from purestep.data.images.file_search import IMAGE_SUFFIXES, files_below
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import require

_NO_NAME = "^$"  # a regular expression that is found in no file's name


def read_images(path: Path, plan: Plan) -> Annotations:
    """Lists every image below a folder or in a container, with no items.

    Args:
        path: the folder or container. If all images lie in folders that are named like splits, those count.
        plan: has the user's settings, and gets each choice.
    """

    def read_table(table: Table) -> Annotations:
        return group_rows(table.format, table.rows(IMAGE_COLUMNS, ["file"]), lambda row: [], plan)

    if container := choose_container(path, plan, _NO_NAME):
        return read_container(container, read_table, plan)
    require(archives.is_dir(path), f"{path} is not a folder of images.")
    names = _list_image_names(path)
    splits = [plan.settings.split_of_folder(name.partition("/")[0]) for name in names]
    if all(splits):
        plan.splits_from.append("the names of the folders")
    else:
        splits = [None] * len(names)
    entries = [Entry(name, name, [], split) for name, split in zip(names, splits, strict=True)]
    return Annotations("images", entries)


def read_class_folders(path: Path, plan: Plan) -> Annotations | None:
    """Reads a folder in which each image lies in the folder of its class, perhaps below that of its split.

    Args:
        path: the folder.
        plan: has the user's settings, and gets each choice.

    Returns:
        The labels, or None if the path is no folder, or has its labels in a file.
    """
    settings = plan.settings
    if not (archives.is_dir(path) and plan.allows_format("class folders")) or settings.files:
        return None
    if not settings.format:
        if any(label_formats.holds_labels(file, plan) for file in list_annotation_files(path, plan)):
            return None
        if choose_container(path, plan, label_formats.LIKELY_NAMES):
            return None

    names = _list_image_names(path)
    image_folders = [name.split("/")[:-1] for name in names]  # for each image, the folders on its path
    while _has_wrapping_folder(image_folders, plan):
        image_folders = [folders[1:] for folders in image_folders]
    splits = _find_splits(image_folders, plan)
    has_splits = any(splits)
    if has_splits:
        plan.splits_from.append("the names of the folders")
        image_folders = [_drop_split_folder(folders) for folders in image_folders]
    level = _choose_level_of_classes(image_folders, plan)

    annotations = Annotations("class folders", [])
    for name, folders, split in zip(names, image_folders, splits, strict=True):
        labels = [[folders[level], True]] if level < len(folders) else []
        if (labels and (split or not has_splits)) or split == "test":
            annotations.entries.append(Entry(name, name, labels, split))
        else:
            annotations.broken.append(Fault(f"{path / name}: it lies in no class's folder.", split))
    require(annotations.entries, f"{path} holds no folder for each class, and no file of labels.")
    for folder in (path, path / "meta"):  # Food-101 has its lists there.
        if archives.is_dir(folder):
            apply_split_lists(annotations, folder / "classes", plan)
    return annotations


def _list_image_names(path: Path) -> list[str]:
    files = files_below(path, IMAGE_SUFFIXES, depth=8)
    names = [compose_accents(Path(file).relative_to(path).as_posix()) for file in files]
    require(names, f"{path} holds no image.")
    return names


def _has_wrapping_folder(image_folders: list[list[str]], plan: Plan) -> bool:
    """Returns whether all images lie below one folder that is neither a class nor a split."""
    if not all(len(folders) > 1 and folders[0] == image_folders[0][0] for folders in image_folders):
        return False
    return not plan.settings.split_of_folder(image_folders[0][0])


def _find_splits(image_folders: list[list[str]], plan: Plan) -> list[str | None]:
    """Returns each image's split by its outermost folder, or None for all if those aren't splits."""
    # "train" and "test_tube" are also classes. A split holds folders, and one like "seg_train" has a sibling.
    settings = plan.settings
    outer_folders = {folders[0] for folders in image_folders if len(folders) > 1}
    mentioned_splits = set(map(settings.split_in_name, outer_folders)) - {None}
    split_of = settings.split_in_name if len(mentioned_splits) > 1 else settings.split_of_folder
    if not any(map(split_of, outer_folders)):
        return [None] * len(image_folders)
    return [split_of(folders[0]) if folders else None for folders in image_folders]


def _drop_split_folder(folders: list[str]) -> list[str]:
    is_doubled = len(folders) > 2 and folders[0] == folders[1]  # as in seg_train/seg_train/forest
    return folders[2:] if is_doubled else folders[1:]


def _choose_level_of_classes(image_folders: list[list[str]], plan: Plan) -> int:
    """Returns the index of the class among an image's folders. `--columns=label=2` states the second."""
    if stated_levels := plan.settings.columns_of("label"):
        require(
            len(stated_levels) == 1 and stated_levels[0].isdecimal() and int(stated_levels[0]) > 0,
            f"{plan.path} has class folders, so --columns=label= takes the number of a level of folders.",
        )
        plan.columns["label"] = stated_levels
        return int(stated_levels[0]) - 1
    outer_by_inner = defaultdict(set)
    for folders in image_folders:
        if len(folders) > 1:
            outer_by_inner[folders[1]].add(folders[0])
    recurring = [inner for inner, outer_folders in outer_by_inner.items() if len(outer_folders) > 1]
    if len(recurring) > 1:
        inner = recurring[0]
        outer = min(outer_by_inner[inner])
        plan.add_doubt(
            f"The classes of {plan.path} could be the outer folders, such as {outer!r}, or the inner "
            f"ones, such as {inner!r}. If the outer ones are splits, --split_names says which.",
            ["--columns=label=1", "--columns=label=2"],
        )
    return 0
