"""Makes sure that each row of a table leads to its own image, before the table is read as annotations."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from purestep.data.formats.entries import FILE_COLUMNS, stem
from purestep.data.formats.image_paths import Rows, fill_paths, find_pattern, image_root, is_file_name
from purestep.data.formats.table_files import open_table
from purestep.data.images.finding import IMAGE_SUFFIXES, Finder
from purestep.data.tables.columns import find_columns, plain_name
from purestep.data.tables.joins import join_table
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import list_placeholders
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, some

_FIRST_ROWS = 100
_FOR_IMAGES_ONLY = (*FILE_COLUMNS, "images")
_FOR_ANY_ID = ("image_id", "id", "key")  # These may as well number the rows.
_ABOUT_AN_IMAGE = re.compile(r"ima?g|photo|pic|file|path|url")
_OWN_LAYOUTS = {"images", "annotations", "questions"}  # keys of COCO's, Karpathy's and VQA's files


def prepare_table(table: Table) -> Table:
    """Returns the table joined, and with whole paths where a pattern gives them.

    The plan gets a doubt if another column than the usual one could name the images.
    """
    if isinstance(table.document, dict) and table.document.keys() & _OWN_LAYOUTS:
        return table
    table, plan = join_table(table, open_table), table.plan
    if table.renamed:  # It holds the images themselves.
        return table
    stated_columns, pattern = plan.stated.columns_of("file"), plan.stated.image_path or ""
    named = [name for name in list_placeholders(pattern) if name != "image"]
    names = list(map(plain_name, stated_columns or [*_FOR_IMAGES_ONLY, *_FOR_ANY_ID, *named]))
    rows: Rows = []
    with suppress(UserError):  # The table's reader says what is wrong.
        rows = [row for _, row in islice(table.whole_rows(names), _FIRST_ROWS) if isinstance(row, dict)]
    plan.first_rows = plan.first_rows or rows
    if rows and stated_columns is None:
        table = replace(table, no_images=_names_of_other_ids(table, names))
    header = list(dict.fromkeys(name for row in rows for name in row))
    usual = [name for name in (*_FOR_IMAGES_ONLY, *_FOR_ANY_ID) if name not in table.no_images]
    column = next((header[i] for i in find_columns(header, {"file": usual}, plan).get("file", [])), None)

    if column and not pattern and archives.is_dir(image_root(plan)):
        finder = Finder(image_root(plan), IMAGE_SUFFIXES)
        if stated_columns is None:
            _doubt_column(column, rows, finder, plan)
        pattern = find_pattern(column, rows, finder, plan)
    if set(list_placeholders(pattern)) <= {"image"}:
        return table
    return fill_paths(table, pattern, column, names, header)


def _names_of_other_ids(table: Table, names: list[str]) -> tuple[str, ...]:
    """Returns the ids that a row without an image mustn't fall back on, since others have a better column."""
    other_ids: tuple[str, ...] = ()
    layouts = set()
    with suppress(UserError):
        for _, row in table.whole_rows(names):
            if isinstance(row, dict) and tuple(row) not in layouts:
                layouts.add(tuple(row))
                present = set(map(plain_name, row))
                if present & set(_FOR_IMAGES_ONLY):
                    return _FOR_ANY_ID
                if "image_id" in present:
                    other_ids = _FOR_ANY_ID[1:]
                if table.format in ("csv", "xlsx"):  # All rows have the same columns.
                    break
    return other_ids


def _doubt_column(column: str, rows: Rows, finder: Finder, plan: Plan) -> None:
    """Enters a doubt if the values of another column lead to other images than those of `column`."""
    if plain_name(column) in ("id", "key") and plan.kind == "conversations":
        return  # There an id is never taken for the image.
    rows = [row for row in rows if type(row.get(column)) in (str, int) and row[column] != ""][:10]
    candidates = [
        name
        for name in (rows[0] if rows else ())
        if name != column and (_ABOUT_AN_IMAGE.search(name.lower()) or is_file_name(rows[0][name]))
    ]

    def files_of(name: str) -> list[str | None]:
        return [_find(finder, row.get(name)) for row in rows]

    if not candidates:
        return
    files, is_an_id = files_of(column), plain_name(column) in _FOR_ANY_ID
    if any(files) and not is_an_id:
        return
    rivals = []
    for name in candidates:
        theirs = files_of(name)
        is_a_measure = re.search(r"(width|height|size|count|_w|_h)$", name.lower())
        are_others = any(other not in (None, file) for file, other in zip(files, theirs, strict=True))
        if 2 * sum(map(bool, theirs)) > len(rows) and are_others and not is_a_measure:
            rivals.append(name)
    if not rivals and not any(files) and plain_name(column) in ("id", "key"):
        # There are no images to go by, as for `score`.
        rivals = [
            name
            for name in candidates
            if is_file_name(rows[0][name]) and not is_file_name(rows[0][column])
            if any(stem(PurePosixPath(str(row.get(name))).name) != str(row[column]) for row in rows)
        ]
    if rivals:
        question_id = f",question_id={column}" if plan.kind == "questions" and column == "key" else ""
        plan.doubt(
            f"The images of {plan.path} could be named by the column {column!r}, or by "
            f"{some(list(map(repr, rivals)))}.",
            [*(f"--columns=image={name}{question_id}" for name in rivals), f"--columns=image={column}"],
        )


def _find(finder: Finder, value: Any) -> str | None:
    """Returns the file that a cell leads to, or the cell if it leads to several."""
    if type(value) not in (str, int) or not str(value).strip():
        return None
    try:
        return finder.find(str(value).strip().replace("\\", "/"))
    except UserError:
        return str(value)
