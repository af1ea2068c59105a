"""Reads COCO's layout, in which annotations refer to images by id. Captions and labels both come in it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import FILE_COLUMNS
from purestep.data.tables.columns import Columns, Row, object_rows
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.plan import Plan
from purestep.utils.errors import UserError, require

_IMAGE_COLUMNS = {"id": ("id",), "file": FILE_COLUMNS, "split": ("split",)}


def read_coco_images(document: dict[str, Any], path: Path) -> dict[str, dict[str, Any]]:
    """Returns the "id" and "file" of each image in the `document` from `path`, by its id as text."""
    objects = json_items(document.get("images", []), f"{path}: images")
    images: dict[str, dict[str, Any]] = {}
    for where, image in object_rows(objects, _IMAGE_COLUMNS, ["id"]):
        if isinstance(image, UserError):
            raise UserError(f"{where}: {image}")
        image.setdefault("file", image["id"])
        first_with_id = images.setdefault(str(image["id"]), image)
        require(first_with_id["file"] == image["file"], f"{where}: two images have the id {image['id']}.")
    return images


def read_coco_rows(document: dict[str, Any], path: Path, columns: Columns, plan: Plan) -> Iterator[Row]:
    """Yields a row for each annotation, with its image's "id" and "file".

    Args:
        document: the parsed JSON.
        path: its file, for messages.
        columns: the fields to pick from each annotation. The first one is required.
        plan: has the stated columns, and gets the chosen ones.
    """
    images = read_coco_images(document, path)
    objects = json_items(document.get("annotations", []), f"{path}: annotations")
    required = ["id", next(iter(columns))]
    for where, row in object_rows(objects, {"id": ("image_id",), **columns}, required, plan, path):
        if isinstance(row, UserError):
            yield where, row
        elif not images:
            yield where, row | {"file": row["id"]}
        elif str(row["id"]) in images:
            yield where, row | images[str(row["id"])]
        else:
            yield where, UserError(f"the image_id {row['id']!r} is not among the images.")
