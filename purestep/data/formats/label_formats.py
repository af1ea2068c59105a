"""Reads class labels: iNaturalist, COCO instances, VOC07, and tables of image and label.

An item is a pair of a class name and whether it is scored. VOC's difficult objects aren't.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from purestep.data.formats.coco import read_coco_images, read_coco_rows
from purestep.data.formats.entries import Annotations, as_list, compose_accents, group_rows, text_of
from purestep.data.formats.label_tables import (
    LABEL_COLUMNS,
    drop_hidden_labels,
    read_plain_label_table,
    separate_labels,
    settle_repeated_images,
)
from purestep.data.tables.columns import Row, object_rows
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, require
from purestep.utils.files import numbered_lines

MULTI_LABEL_FORMATS = ("voc", "coco instances")
# A file with such a name is taken for the labels before any other.
LIKELY_NAMES = r"instances|label|metadata|^train\d*\."


def read_label_table(table: Table) -> Annotations:
    """Returns the labels in a `table`, grouped by image."""
    if isinstance(table.document, dict) and "images" in table.document:
        return _read_categories(table.document, table.path, table.plan)
    return read_plain_label_table(table)


def finish_labels(annotations: Annotations, plan: Plan) -> None:
    """Settles, by the `plan`, what only all files' `annotations` together show, such as joined labels."""
    for entry in annotations.entries:
        entry.items = [[compose_accents(name), is_scored] for name, is_scored in entry.items]
    annotations.classes = list(dict.fromkeys(compose_accents(name) for name in annotations.classes))
    if not annotations.classes:
        separate_labels(annotations, plan)
    if annotations.format not in (*MULTI_LABEL_FORMATS, "inaturalist"):
        settle_repeated_images(annotations, plan)
        drop_hidden_labels(annotations, plan)


def holds_labels(file: Path, plan: Plan) -> bool:
    """Returns whether an annotation `file` may hold labels by the `plan`. A text file may be a mere note."""
    if file.suffix.lower() != ".txt":
        return True
    if not archives.read_bytes(file).strip():
        return False
    columns = {name: LABEL_COLUMNS[name] for name in ("file", "label")}
    return Table.read(file, plan.make_trial()).has_fields(columns)


def _read_categories(document: dict[str, Any], path: Path, plan: Plan) -> Annotations:
    """Reads COCO's instances or iNaturalist, in which each annotation has the id of a category."""
    categories = json_items(document.get("categories", []), f"{path}: categories")
    names_by_id = {}
    for _, category in object_rows(categories, {"id": ("id",), "name": ("name",)}, ["id"]):
        if isinstance(category, dict):
            name = str(category.get("name") or category["id"])
            names_by_id[str(category["id"])] = " ".join(name.split())
    if len(set(names_by_id.values())) < len(names_by_id):
        names_by_id = {number: number for number in names_by_id}

    def labels_of(row: dict[str, Any]) -> list[Any]:
        if "label" not in row:
            return []
        number = text_of(row["label"], "category_id", numbers=True)
        require(
            number in names_by_id or not names_by_id, f"the category_id {number} is not among the categories."
        )
        return [[names_by_id.get(number, number), True]]

    images = read_coco_images(document, path).values()
    image_rows: Iterator[Row] = ((f"{path}: images", image) for image in images)
    first = next(iter(as_list(document.get("annotations", []))), None)
    format = "coco instances" if isinstance(first, dict) and "bbox" in first else "inaturalist"
    label_rows = read_coco_rows(document, path, {"label": ("category_id",)}, plan)
    annotations = group_rows(format, chain(image_rows, label_rows), labels_of, plan)
    annotations.classes = list(names_by_id.values())
    return annotations


def read_voc(path: Path, plan: Plan) -> Annotations | None:
    """Reads the folder at `path` by the `plan`, or returns None if it isn't laid out like VOC07."""
    for lists in (path / "ImageSets/Main", path / "VOC2007/ImageSets/Main"):
        if archives.is_dir(lists) and plan.allows_format("voc") and not plan.settings.files:
            plan.splits_from.append("the names of the files")
            return group_rows("voc", _read_voc_rows(lists, plan), lambda row: row["items"], plan)
    return None


def _read_voc_rows(lists: Path, plan: Plan) -> Iterator[Row]:
    """Yields the rows of the files CLASS_SPLIT.txt."""
    files = archives.list_children(lists)
    has_train = any(file.name.endswith("_train.txt") for file in files)
    endings = {
        "train": "_train.txt" if has_train else "_trainval.txt",
        "val": "_val.txt",
        "test": "_test.txt",
    }
    for split, ending in endings.items():
        for file in files:
            if file.name.endswith(ending):
                yield from _read_voc_list(file, split, plan)


def _read_voc_list(file: Path, split: str, plan: Plan) -> Iterator[Row]:
    """Yields a row for each line, which marks the class as present (1), difficult (0) or absent (-1)."""
    class_name = file.stem.rpartition("_")[0]
    for number, line in numbered_lines(plan.read_text(file)):
        where = f"{file}, line {number}"
        words = line.split()
        if len(words) != 2 or words[1] not in ("1", "0", "-1"):
            yield where, UserError("expected an image's name, and 1, 0 or -1.")
            continue
        image, mark = words
        items = [] if mark == "-1" else [[class_name, mark == "1"]]
        yield where, {"file": f"JPEGImages/{image}.jpg", "id": image, "split": split, "items": items}
