"""Reads statements about images that hold or don't: Hateful Memes and SpatialSense."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.annotation_files import list_annotation_files
from purestep.data.formats.entries import FILE_COLUMNS, Annotations, as_list, group_rows, text_of
from purestep.data.tables.columns import Row, object_rows
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, require

PREDICATES = (
    "above", "behind", "in", "in front of", "next to", "on", "to the left of", "to the right of", "under",
)  # fmt: skip

_MEME_COLUMNS = {
    "file": FILE_COLUMNS,
    "meme_id": ("id",),
    "text": ("text",),
    "label": ("label",),
    "tags": ("tags",),
    "split": ("split",),
}
# The official development files overlap, so each split takes the first of its files that exists.
_MEME_FILES = {
    "train": ("train",),
    "val": ("dev_seen", "dev", "dev_unseen", "val", "valid", "validation"),
    "test": ("test_unseen", "test_seen", "test"),
}
_MARGIN_PIXELS = 10
_LABELS = {"0": 0, "1": 1, "false": 0, "true": 1}


def find_hateful_memes_files(path: Path, plan: Plan) -> dict[Path, str]:
    """Returns the official files at `path` with their splits. It gives none if the `plan` states files."""
    if not archives.is_dir(path) or plan.settings.files:
        return {}
    by_name = {file.name.lower().partition(".")[0]: file for file in list_annotation_files(path, plan)}
    if "train" not in by_name:
        return {}
    splits_by_file = {}
    for split, names in _MEME_FILES.items():
        if present := [by_name[name] for name in names if name in by_name]:
            splits_by_file[present[0]] = split
    return splits_by_file


def read_meme_table(table: Table) -> Annotations:
    """Reads a `table` of memes. An item has "text", "tags", a "label" of 0, 1 or None, and perhaps "id"."""
    return group_rows("hateful memes", table.rows(_MEME_COLUMNS, ("file", "text")), _read_meme, table.plan)


def _read_meme(row: dict[str, Any]) -> list[Any]:
    item = {
        "text": text_of(row["text"], "text"),
        "tags": [text_of(tag, "tag") for tag in as_list(row.get("tags") or [])],
        "label": _read_label(row.get("label")),
    }
    if type(row.get("meme_id")) in (str, int):
        item["id"] = row["meme_id"]
    return [item]


def _read_label(value: Any) -> int | None:
    if value is None or value == "":
        return None
    require(str(value).lower() in _LABELS, f"the label should be 0 or 1, not {value!r:.80}.")
    return _LABELS[str(value).lower()]


def read_relation_table(table: Table) -> Annotations:
    """Reads a `table` in SpatialSense's format.

    An item has "subject", "predicate", "object", "label", "id", and "boxes" for the subject and the object.
    A box is x0, y0, x1, y1, in fractions of the image's sides. So is the "margin" around their union.
    """
    return group_rows("spatialsense", _read_relation_rows(table), _read_relations, table.plan)


def _read_relation_rows(table: Table) -> Iterator[Row]:
    required = ("url", "width", "height", "annotations")
    columns = {name: (name,) for name in (*required, "split")}
    objects = json_items(table.document, str(table.path))
    for where, row in object_rows(objects, columns, required, table.plan, table.path):
        if isinstance(row, dict):
            url = str(row["url"])
            folder = "flickr" if url.startswith("http") else "nyu"
            row["file"] = f"{folder}/{url.rpartition('/')[2]}"
        yield where, row


def _read_relations(row: dict[str, Any]) -> list[Any]:
    width, height = row["width"], row["height"]

    def read_box(thing: dict[str, Any]) -> list[float]:
        y0, y1, x0, x1 = thing["bbox"]
        if not all(map(math.isfinite, (x0, y0, x1, y1, width, height))):
            raise ValueError("a number isn't finite")
        return [x0 / width, y0 / height, x1 / width, y1 / height]

    try:
        items = [
            {
                "id": relation["_id"],
                "subject": text_of(relation["subject"]["name"], "subject"),
                "object": text_of(relation["object"]["name"], "object"),
                "predicate": text_of(relation["predicate"], "predicate"),
                "boxes": [read_box(relation["subject"]), read_box(relation["object"])],
                "margin": [_MARGIN_PIXELS / width, _MARGIN_PIXELS / height],
                "label": _read_label(relation.get("label")),
            }
            for relation in row["annotations"]
        ]
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            "an annotation needs _id, predicate, and a subject and an object that each have a name and a "
            f"bbox of four numbers ({error!r})."
        ) from None
    for item in items:
        require(item["predicate"] in PREDICATES, f"{item['predicate']!r} is none of {', '.join(PREDICATES)}.")
    return items
