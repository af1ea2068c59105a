"""Reads the rows of a JSONL file, or of a JSON document in any of the usual layouts."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from purestep.data.tables.columns import Columns, Objects, Row, RowError, find_columns, object_rows
from purestep.data.tables.plan import Plan
from purestep.utils.errors import UserError, require
from purestep.utils.files import JsonError, numbered_lines, parse_json


def parse_json_lines(text: str, path: Path) -> Objects:
    """Yields the value on each line of the `text` of the file at `path`, or what is wrong with the line."""
    for number, line in numbered_lines(text):
        where = f"{path}, line {number}"
        try:
            yield where, parse_json(line, path, number)
        except JsonError as error:
            yield where, UserError(error.cause)


def json_items(items: Any, where: str) -> list[tuple[str, Any]]:
    """Returns the `items` of a JSON list, each after its place, given `where` the list itself stands."""
    require(isinstance(items, list), f"{where} is not a list.")
    return [(f"{where}, entry {number}", item) for number, item in enumerate(items, 1)]


def read_document_rows(
    document: Any,
    path: Path,
    columns: Columns,
    required: Sequence[str],
    plan: Plan,
    may_key_name_image: bool,
) -> Iterator[Row]:
    """Returns an iterator over the rows of a JSON document.

    The document is a list of rows, a single row, or an object whose keys are splits, whose keys are images,
    or of which one key wraps the rows.

    Args:
        document: the parsed JSON.
        path: its file.
        columns: the fields to pick, with the usual names of their keys.
        required: the fields without which a row is broken. The last one is the content, such as the caption.
        plan: has the stated columns, and gets the chosen ones.
        may_key_name_image: whether the key above a row may stand in for the image's name.
    """
    if isinstance(document, list):
        return object_rows(json_items(document, str(path)), columns, required, plan, path)
    if "file" not in columns or _is_one_row(document, columns, required, plan):  # JSONL of a single line
        return object_rows([(f"{path}, line 1", document)], columns, required, plan, path)
    return _read_nested_rows(document, path, columns, required, plan, may_key_name_image)


def put_rows_in_split(rows: Iterator[Row], split: str | None) -> Iterator[Row]:
    """Yields the `rows`, and gives this `split` to those that name none."""
    for where, row in rows:
        if isinstance(row, dict):
            yield where, row | {"split": row.get("split") or split}
        else:
            yield where, RowError(row, {"split": split, **getattr(row, "fields", {})})


def _is_one_row(document: dict[str, Any], columns: Columns, required: Sequence[str], plan: Plan) -> bool:
    fields = find_columns(list(document), columns, plan).keys()
    is_flat = not any(map(_holds_objects, document.values()))
    return fields >= set(required) or (is_flat and required[-1] in fields)


def _is_list_of_rows(value: Any, columns: Columns, required: Sequence[str], plan: Plan) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return find_columns(list(value[0]), columns, plan).keys() >= set(required)


def _read_nested_rows(
    document: dict[str, Any],
    path: Path,
    columns: Columns,
    required: Sequence[str],
    plan: Plan,
    may_key_name_image: bool,
) -> Iterator[Row]:
    def read_keyed_rows(pairs: Objects) -> Iterator[Row]:
        keyed_columns = _columns_for_keyed_json(columns, required[-1], may_key_name_image)
        return object_rows(_flatten_keys(pairs, path), keyed_columns, required, plan, path)

    splits_by_key = {}
    for key, value in document.items():
        split = plan.settings.split_for_name(key)
        if split and isinstance(value, list | dict):
            splits_by_key[key] = split
    if splits_by_key:
        plan.splits_from.append("the keys of the JSON object")
        keys = list(splits_by_key)
    else:
        keys = [key for key, value in document.items() if _is_list_of_rows(value, columns, required, plan)]
        if len(keys) != 1:  # No single key wraps the rows, so each key is an image.
            yield from read_keyed_rows(_list_outermost_pairs(plan.make_trial().read_text(path)))
            return

    for key in document:
        if key not in keys:
            plan.pass_over(f"the key {key!r}")
    for key in keys:
        if isinstance(document[key], list):
            objects = json_items(document[key], f"{path}, key {key!r}")
            rows = object_rows(objects, columns, required, plan, path)
        else:
            rows = read_keyed_rows(document[key].items())
        yield from put_rows_in_split(rows, splits_by_key.get(key))


def _flatten_keys(pairs: Objects, path: Path) -> Objects:
    """Yields the objects below each key, with the key as their column "key".

    What isn't an object, such as a caption or a list of captions, becomes the column "value".
    """
    for key, value in pairs:
        if not _holds_objects(value):
            items = [{"value": value}]
        elif isinstance(value, list):
            items = value
        else:
            items = [value]
        for item in items:
            yield f"{path}, key {key!r}", ({"key": key} | item) if isinstance(item, dict) else item


def _columns_for_keyed_json(columns: Columns, content_field: str, may_key_name_image: bool) -> Columns:
    """Returns each field's usual columns for JSON that has a key for each image or split.

    They gain "key" and "value", which `_flatten_keys` gives. An "id" below a key no longer names the image.
    """
    content_names = list(columns[content_field])
    if content_field in ("caption", "label"):
        content_names.append("value")
    file_names = [name for name in columns["file"] if name != "id"]
    if may_key_name_image:
        file_names.append("key")
    return {**columns, content_field: content_names, "file": file_names}


def _holds_objects(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict)


def _list_outermost_pairs(text: str) -> list[tuple[str, Any]]:
    """Returns the keys and values of a JSON object. A dictionary would lose a repeated key."""
    latest_pairs: list[tuple[str, Any]] = []

    def remember(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        latest_pairs[:] = pairs  # The outermost object is the last one to be completed.
        return dict(pairs)

    json.loads(text, object_pairs_hook=remember)
    return latest_pairs
