"""COCO's layout, which captions, instances and iNaturalist share: annotations that refer to images by id."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import FILE_COLUMNS
from purestep.data.tables.columns import Columns, Row, object_rows
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import json_items
from purestep.utils.errors import UserError, require


def coco_files(document: dict[str, Any], path: Path) -> dict[str, dict[str, Any]]:
    """Each image's "id" and "file", by its id as text."""
    images = json_items(document.get("images", []), f"{path}: images")
    files: dict[str, dict[str, Any]] = {}
    for where, image in object_rows(
        images, {"id": ("id",), "file": FILE_COLUMNS, "split": ("split",)}, ["id"]
    ):
        if isinstance(image, UserError):
            raise UserError(f"{where}: {image}")
        image.setdefault("file", image["id"])
        known = files.setdefault(str(image["id"]), image)
        require(known["file"] == image["file"], f"{where}: two images have the id {image['id']}.")
    return files


def coco_rows(document: dict[str, Any], path: Path, columns: Columns, plan: Plan) -> Iterator[Row]:
    """Each annotation's `columns`, of which it needs the first, with its image's "id" and "file"."""
    files = coco_files(document, path)
    annotations = json_items(document.get("annotations", []), f"{path}: annotations")
    for where, row in object_rows(
        annotations, {"id": ("image_id",), **columns}, ["id", next(iter(columns))], plan, path
    ):
        if isinstance(row, UserError):
            yield where, row
        elif not files:
            yield where, row | {"file": row["id"]}
        elif str(row["id"]) in files:
            yield where, row | files[str(row["id"])]
        else:
            yield where, UserError(f"the image_id {row['id']!r} is not among the images.")
