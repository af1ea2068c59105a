"""Reads statements about images that hold or don't: Hateful Memes and SpatialSense."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.annotation_files import annotation_files, joined, read_by_split
from purestep.data.formats.entries import FILE_COLUMNS, SPLITS, Annotations, grouped, text_of
from purestep.data.formats.image_column import prepare_table
from purestep.data.tables.columns import Row, object_rows
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table, json_items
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
_MEME_FILES = (
    ("train",),
    ("dev_seen", "dev", "dev_unseen", "val", "valid", "validation"),
    ("test_unseen", "test_seen", "test"),
)
_MARGIN_PIXELS = 10
_TRUTH = {"0": 0, "1": 1, "false": 0, "true": 1}


def read_memes(path: Path, plan: Plan) -> Annotations:
    """An item has "text", "tags", a "label" of 0, 1 or None, and perhaps an "id"."""
    candidates = annotation_files(path, plan) if archives.is_dir(path) and not plan.stated.files else []
    named = {file.name.lower().partition(".")[0]: file for file in candidates}
    if "train" not in named:
        return read_by_split(path, _read_meme_table, "meme|metadata", plan)
    files = {
        split: next(filter(None, map(named.get, names)), None)
        for split, names in zip(SPLITS, _MEME_FILES, strict=True)
    }
    found = {
        split: _read_meme_table(prepare_table(Table.read(file, plan)))
        for split, file in files.items()
        if file
    }
    return joined(list(found.values()), list(found), plan)


def _read_meme_table(table: Table) -> Annotations:
    return grouped("hateful memes", table.rows(_MEME_COLUMNS, ("file", "text")), _meme, table.plan)


def _meme(row: dict[str, Any]) -> list[Any]:
    tags = row.get("tags") or []
    item = {
        "text": text_of(row["text"], "text"),
        "tags": [text_of(tag, "tag") for tag in (tags if isinstance(tags, list) else [tags])],
        "label": _truth(row.get("label")),
    }
    return [item | ({"id": row["meme_id"]} if type(row.get("meme_id")) in (str, int) else {})]


def _truth(value: Any) -> int | None:
    if value is None or value == "":
        return None
    require(str(value).lower() in _TRUTH, f"the label should be 0 or 1, not {value!r:.80}.")
    return _TRUTH[str(value).lower()]


def read_relations(path: Path, plan: Plan) -> Annotations:
    """An item has "subject", "predicate", "object", "label", "id", and "boxes" for subject and object.

    A box is x0, y0, x1, y1, in fractions of the image's sides. So is the "margin" around their union.
    """
    return read_by_split(path, _read_relation_table, "annotations", plan)


def _read_relation_table(table: Table) -> Annotations:
    return grouped("spatialsense", _relation_rows(table), _relations, table.plan)


def _relation_rows(table: Table) -> Iterator[Row]:
    columns = {name: (name,) for name in ("url", "width", "height", "annotations", "split")}
    items = json_items(table.document, str(table.path))
    for where, row in object_rows(items, columns, list(columns)[:4], table.plan, table.path):
        if isinstance(row, dict):
            url = str(row["url"])
            row["file"] = f"{'flickr' if url.startswith('http') else 'nyu'}/{url.rpartition('/')[2]}"
        yield where, row


def _relations(row: dict[str, Any]) -> list[Any]:
    def box(thing: dict[str, Any]) -> list[float]:
        y0, y1, x0, x1 = thing["bbox"]
        if not all(map(math.isfinite, (x0, y0, x1, y1, row["width"], row["height"]))):
            raise ValueError("a number isn't finite")
        return [x0 / row["width"], y0 / row["height"], x1 / row["width"], y1 / row["height"]]

    try:
        items = [
            {
                "id": each["_id"],
                **{role: text_of(each[role]["name"], role) for role in ("subject", "object")},
                "predicate": text_of(each["predicate"], "predicate"),
                "boxes": [box(each["subject"]), box(each["object"])],
                "margin": [_MARGIN_PIXELS / row["width"], _MARGIN_PIXELS / row["height"]],
                "label": _truth(each.get("label")),
            }
            for each in row["annotations"]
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
