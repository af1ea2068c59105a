"""Makes sure that each row of a table leads to its own image, before the table is read as annotations."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from purestep.data.formats.annotation_files import open_table
from purestep.data.formats.entries import FILE_COLUMNS, is_image_name, strip_image_suffix
from purestep.data.formats.image_paths import WholeRows, fill_paths, find_pattern, image_root
from purestep.data.images.file_search import IMAGE_SUFFIXES, FileFinder
from purestep.data.tables.columns import find_columns, plain_name
from purestep.data.tables.joins import join_table
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import list_placeholders
from purestep.data.tables.table import FIRST_ROWS, Table
from purestep.utils import archives
from purestep.utils.errors import UserError, join_some

_FOR_IMAGES_ONLY = (*FILE_COLUMNS, "images")
_FOR_ANY_ID = ("image_id", "id", "key")  # These may as well number the rows.
_ABOUT_AN_IMAGE = re.compile(r"ima?g|photo|pic|file|path|url")
_A_MEASURE = re.compile(r"(width|height|size|count|_w|_h)$")
_KEYS_OF_KNOWN_LAYOUTS = {"images", "annotations", "questions"}  # of COCO's, Karpathy's and VQA's files


def resolve_image_column(table: Table) -> Table:
    """Returns the `table` after any `--join`, and with its images' whole paths where a pattern gives them.

    The table's plan gets a doubt if another column than the usual one could name the images.
    """
    if isinstance(table.document, dict) and table.document.keys() & _KEYS_OF_KNOWN_LAYOUTS:
        return table
    plan = table.plan
    table = join_table(table, open_table)
    if table.column_overrides:  # It holds the images themselves.
        return table

    stated_columns = plan.settings.columns_of("file")
    pattern = plan.settings.image_path or ""
    pattern_columns = [name for name in list_placeholders(pattern) if name != "image"]
    possible_columns = stated_columns or [*_FOR_IMAGES_ONLY, *_FOR_ANY_ID, *pattern_columns]
    header_clues = [plain_name(name) for name in possible_columns]
    rows: WholeRows = []
    with suppress(UserError):  # The table's reader says what is wrong.
        rows = [row for _, row in islice(table.whole_rows(header_clues), FIRST_ROWS) if isinstance(row, dict)]
    if not plan.first_rows:
        plan.first_rows = rows
    if rows and stated_columns is None:
        table = replace(table, non_image_columns=_find_non_image_columns(table, header_clues))

    header = list(dict.fromkeys(name for row in rows for name in row))
    usual_names = [name for name in (*_FOR_IMAGES_ONLY, *_FOR_ANY_ID) if name not in table.non_image_columns]
    indices = find_columns(header, {"file": usual_names}, plan)
    column = header[indices["file"][0]] if indices else None
    if column and not pattern and archives.is_dir(image_root(plan)):
        finder = FileFinder(image_root(plan), IMAGE_SUFFIXES)
        if stated_columns is None:
            _doubt_column(column, rows, finder, plan)
        pattern = find_pattern(column, rows, finder, plan)
    if set(list_placeholders(pattern)) <= {"image"}:
        return table
    return fill_paths(table, pattern, column, header_clues, header)


def _find_non_image_columns(table: Table, header_clues: list[str]) -> tuple[str, ...]:
    """Returns the ids that a row without an image mustn't fall back on, since others have a better column."""
    other_ids: tuple[str, ...] = ()
    layouts = set()
    with suppress(UserError):
        for _, row in table.whole_rows(header_clues):
            if isinstance(row, dict) and tuple(row) not in layouts:
                layouts.add(tuple(row))
                present = set(map(plain_name, row))
                if present & set(_FOR_IMAGES_ONLY):
                    return _FOR_ANY_ID
                if "image_id" in present:
                    other_ids = ("id", "key")
                if table.format in ("csv", "xlsx"):  # All rows have the same columns.
                    break
    return other_ids


def _doubt_column(column: str, rows: WholeRows, finder: FileFinder, plan: Plan) -> None:
    """Adds a doubt if the values of another column lead to other images than those of `column`."""
    is_row_id = plain_name(column) in ("id", "key")
    if is_row_id and plan.kind == "conversations":
        return  # There an id is never taken for the image.
    rows = [row for row in rows if type(row.get(column)) in (str, int) and row[column] != ""][:10]
    if not rows:
        return
    candidates = [
        name
        for name, value in rows[0].items()
        if name != column and (_ABOUT_AN_IMAGE.search(name.lower()) or is_image_name(value))
    ]
    if not candidates:
        return
    files = [_find_file(finder, row[column]) for row in rows]
    if any(files) and plain_name(column) not in _FOR_ANY_ID:
        return

    rivals = [name for name in candidates if _leads_to_other_files(name, rows, files, finder)]
    if not rivals and not any(files) and is_row_id:  # There are no images to go by, as for `score`.
        rivals = [name for name in candidates if _names_other_images(name, column, rows)]
    if rivals:
        question_id = f",question_id={column}" if plan.kind == "questions" and column == "key" else ""
        flags = [f"--columns=image={name}{question_id}" for name in rivals]
        plan.add_doubt(
            f"The images of {plan.path} could be named by the column {column!r}, or by "
            f"{join_some(list(map(repr, rivals)))}.",
            [*flags, f"--columns=image={column}"],
        )


def _leads_to_other_files(column: str, rows: WholeRows, files: list[str | None], finder: FileFinder) -> bool:
    """Returns whether most of the column's cells lead to a file, and some to another than in `files`."""
    if _A_MEASURE.search(column.lower()):
        return False
    other_files = [_find_file(finder, row.get(column)) for row in rows]
    count = len(other_files) - other_files.count(None)
    differs = any(other not in (None, file) for file, other in zip(files, other_files, strict=True))
    return 2 * count > len(rows) and differs


def _names_other_images(column: str, id_column: str, rows: WholeRows) -> bool:
    """Returns whether the column holds file names, and the ids aren't just those without their suffixes."""
    if not is_image_name(rows[0][column]) or is_image_name(rows[0][id_column]):
        return False
    return any(
        strip_image_suffix(PurePosixPath(str(row.get(column))).name) != str(row[id_column]) for row in rows
    )


def _find_file(finder: FileFinder, value: Any) -> str | None:
    """Returns the file that a cell leads to, or the cell if it leads to several."""
    if type(value) not in (str, int) or not str(value).strip():
        return None
    try:
        return finder.find(str(value).strip().replace("\\", "/"))
    except UserError:
        return str(value)
