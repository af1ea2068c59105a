"""Reads class labels: iNaturalist, COCO instances, VOC07, and tables of image and label.

An item is a pair of a class name and whether it counts. VOC's difficult objects don't.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from purestep.data.formats.annotation_files import read_by_split
from purestep.data.formats.coco import coco_files, coco_rows
from purestep.data.formats.entries import SPLITS, Annotations, as_list, composed, grouped, text_of
from purestep.data.formats.label_tables import (
    COLUMNS,
    drop_hidden_labels,
    read_label_table,
    separate_labels,
    settle_repeated_images,
)
from purestep.data.tables.columns import Row, object_rows
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table, json_items
from purestep.utils import archives
from purestep.utils.errors import UserError, require
from purestep.utils.files import numbered_lines

MULTI_LABEL_FORMATS = ("voc", "coco instances")
LIKELY = r"instances|label|metadata|^train\d*\."


def read_voc(path: Path, plan: Plan) -> Annotations | None:
    for lists in (path / "ImageSets/Main", path / "VOC2007/ImageSets/Main"):
        if archives.is_dir(lists) and plan.allows("voc") and not plan.stated.files:
            plan.splits_from.append("the names of the files")
            return grouped("voc", _voc_rows(lists, plan), lambda row: row["items"], plan)
    return None


def read_label_files(path: Path, plan: Plan) -> Annotations:
    annotations = read_by_split(path, _read_table, LIKELY, plan)
    for entry in annotations.entries:
        entry.items = [[composed(name), counts] for name, counts in entry.items]
    annotations.classes = list(dict.fromkeys(composed(name) for name in annotations.classes))
    if not annotations.classes:
        separate_labels(annotations, plan)
    if annotations.format not in (*MULTI_LABEL_FORMATS, "inaturalist"):
        settle_repeated_images(annotations, plan)
        drop_hidden_labels(annotations, plan)
    return annotations


def holds_labels(file: Path, plan: Plan) -> bool:
    """A text file may be a note, such as a list of the classes' names."""
    if file.suffix.lower() != ".txt":
        return True
    wanted = {name: COLUMNS[name] for name in ("file", "label")}
    return bool(archives.read_bytes(file).strip()) and Table.read(file, plan.trial()).has(wanted)


def _read_table(table: Table) -> Annotations:
    if isinstance(table.document, dict) and "images" in table.document:
        return _read_categories(table.document, table.path, table.plan)
    return read_label_table(table)


def _read_categories(document: dict[str, Any], path: Path, plan: Plan) -> Annotations:
    declared = json_items(document.get("categories", []), f"{path}: categories")
    rows = object_rows(declared, {"id": ("id",), "name": ("name",)}, ["id"])
    names = {
        str(row["id"]): " ".join(str(row.get("name") or row["id"]).split())
        for _, row in rows
        if isinstance(row, dict)
    }
    if len(set(names.values())) < len(names):
        names = {number: number for number in names}

    def labels(row: dict[str, Any]) -> list[Any]:
        if "label" not in row:
            return []
        number = text_of(row["label"], "category_id", numbers=True)
        require(number in names or not names, f"the category_id {number} is not among the categories.")
        return [[names.get(number, number), True]]

    images: Iterator[Row] = ((f"{path}: images", image) for image in coco_files(document, path).values())
    first = next(iter(as_list(document.get("annotations", []))), None)
    format = "coco instances" if isinstance(first, dict) and "bbox" in first else "inaturalist"
    annotated = coco_rows(document, path, {"label": ("category_id",)}, plan)
    annotations = grouped(format, chain(images, annotated), labels, plan)
    annotations.classes = list(names.values())
    return annotations


def _voc_rows(lists: Path, plan: Plan) -> Iterator[Row]:
    files = archives.children(lists)
    has_parts = any(file.name.endswith("_train.txt") for file in files)
    for split, suffix in zip(SPLITS, ("train" if has_parts else "trainval", "val", "test"), strict=True):
        for file in (file for file in files if file.name.endswith(f"_{suffix}.txt")):
            name = file.stem.rpartition("_")[0]
            for number, line in numbered_lines(plan.text(file)):
                where, (image, *flag) = f"{file}, line {number}", line.split()
                if flag in (["1"], ["0"], ["-1"]):
                    items = [] if flag == ["-1"] else [[name, flag == ["1"]]]
                    yield (
                        where,
                        {"file": f"JPEGImages/{image}.jpg", "id": image, "split": split, "items": items},
                    )
                else:
                    yield where, UserError("expected an image's name, and 1, 0 or -1.")
