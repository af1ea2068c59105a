"""Makes sure that each row of a table leads to its own image, before the table is read as annotations."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path, PurePosixPath
from typing import Any

from purestep.base import archives
from purestep.base.errors import UserError, require, some
from purestep.data.annotations.entries import FILE_COLUMNS, as_list, stem
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, Finder, files_below
from purestep.data.reading.columns import RowError, find_columns, plain_name
from purestep.data.reading.joining import cell_of, join_table
from purestep.data.reading.plan import Plan
from purestep.data.reading.stated import fill_pattern, placeholders
from purestep.data.reading.tables import Table

Rows = list[dict[str, Any]]

_FIRST_ROWS = 100
_FOR_IMAGES_ONLY = (*FILE_COLUMNS, "images")
_FOR_ANY_ID = ("image_id", "id", "key")  # These may as well number the rows.
_ABOUT_AN_IMAGE = re.compile(r"ima?g|photo|pic|file|path|url")
_OWN_LAYOUTS = {"images", "annotations", "questions"}  # keys of COCO's, Karpathy's and VQA's files


def holds_annotations(folder: Path) -> bool:
    return folder.name.lower() == "annotations" or folder.name.lower().endswith("_text")


def image_root(plan: Plan) -> Path:
    """Returns the folder that the images' names count from."""
    return Path(plan.stated.image_dir).expanduser() if plan.stated.image_dir else data_folder(plan.path)


def data_folder(path: Path) -> Path:
    """Returns the folder that holds a data set, given its path or that of its annotations."""
    folder = path if archives.is_dir(path) else path.parent
    real = archives.resolved(folder)
    # Flickr8k_text lies beside its images, but a folder such as alt_text may well hold its own.
    may_hold_images = real.name.lower().endswith("_text")
    if may_hold_images and any(files_below(real, IMAGE_SUFFIXES, SEARCH_DEPTH)):
        return folder
    return real.parent if holds_annotations(real) else folder


def prepare_table(table: Table) -> Table:
    """Returns the table joined, and with whole paths where a pattern gives them.

    The plan gets a doubt if another column than the usual one could name the images.
    """
    if isinstance(table.document, dict) and table.document.keys() & _OWN_LAYOUTS:
        return table
    table, plan = join_table(table), table.plan
    if table.renamed:  # It holds the images themselves.
        return table
    stated_columns, pattern = plan.stated.columns_of("file"), plan.stated.image_path or ""
    named = [name for name in placeholders(pattern) if name != "image"]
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
        pattern = _find_pattern(column, rows, finder, plan)
    if set(placeholders(pattern)) <= {"image"}:
        return table
    return _fill_paths(table, pattern, column, names, header)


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
        if name != column and (_ABOUT_AN_IMAGE.search(name.lower()) or _is_file_name(rows[0][name]))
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
            if _is_file_name(rows[0][name]) and not _is_file_name(rows[0][column])
            if any(stem(PurePosixPath(str(row.get(name))).name) != str(row[column]) for row in rows)
        ]
    if rivals:
        question_id = f",question_id={column}" if plan.kind == "questions" and column == "key" else ""
        plan.doubt(
            f"The images of {plan.path} could be named by the column {column!r}, or by "
            f"{some(list(map(repr, rivals)))}.",
            [*(f"--columns=image={name}{question_id}" for name in rivals), f"--columns=image={column}"],
        )


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)


def _find(finder: Finder, value: Any) -> str | None:
    """Returns the file that a cell leads to, or the cell if it leads to several."""
    if type(value) not in (str, int) or not str(value).strip():
        return None
    try:
        return finder.find(str(value).strip().replace("\\", "/"))
    except UserError:
        return str(value)


def _find_pattern(column: str, rows: Rows, finder: Finder, plan: Plan) -> str:
    """Returns the pattern of the images' paths if all have one name, in folders that other columns name."""
    rows = [row for row in rows if _is_file_name(row.get(column))]
    if len(rows) < 2 or len({row[column] for row in rows}) > 1:
        return ""
    root, first = archives.resolved(image_root(plan)), rows[0]
    if archives.is_file(root / first[column]) or len(namesakes := finder.namesakes(f"/{first[column]}")) < 2:
        return ""
    patterns = set()
    for file in namesakes:
        folders = Path(file).relative_to(root).parts[:-1]
        choices = [[f"{{{name}}}" for name in first if str(first[name]) == x] or [x] for x in folders]
        patterns |= {
            "/".join((*parts, "{image}")) for parts in product(*choices) if "{" in "".join(parts[-1:])
        }
    reached = {}
    for pattern in sorted(patterns):
        values = (
            {name: row.get(name) for name in placeholders(pattern)} | {"image": row[column]} for row in rows
        )
        paths = {fill_pattern(pattern, row_values) for row_values in values}
        reached[pattern] = frozenset(path for path in paths if archives.is_file(root / path))
    most = max(map(len, reached.values()), default=0)
    best = list({files: pattern for pattern, files in reached.items() if len(files) == most > 1}.values())
    if len(best) > 1:
        plan.doubt(
            f"Each image of {plan.path} is called {first[column]}. Several columns could name its folder.",
            [f"--image_path={pattern}" for pattern in best],
        )
    return best[0] if best else ""


def _fill_paths(table: Table, pattern: str, column: str | None, names: list[str], header: list[str]) -> Table:
    """Returns the table with each row's image named by its whole path."""
    plan, wanted = table.plan, placeholders(pattern)
    present = {*map(plain_name, header), *(["image"] if column else [])}
    lacking = [name for name in wanted if plain_name(name) not in present]
    require(
        not lacking,
        f"--image_path (Data.image_path): {table.path} has no column {some(lacking)}. Its columns are "
        f"{some(header, 30) or 'not those'}.",
    )
    require(
        "image" in wanted or not plan.stated.columns_of("file"),
        "--columns names the image's column, so --image_path (Data.image_path) must hold {image}.",
    )
    plan.image_path, target = pattern, str(column) if "image" in wanted else "image"

    def with_path(row: Any) -> Any:
        if not isinstance(row, dict) or ("image" in wanted and row.get(target) in (None, "")):
            return row
        values = {name: cell_of(row, target if name == "image" else name) for name in wanted}
        if blank := [name for name, value in values.items() if value in (None, "")]:
            return RowError(
                f"it has no {blank[0]}, which its image's path needs.", {"split": cell_of(row, "split")}
            )
        paths = [fill_pattern(pattern, values | {"image": image}) for image in as_list(values.get("image"))]
        return row | {target: paths[0] if len(paths) == 1 else paths}

    rows = [(where, with_path(row)) for where, row in table.whole_rows(names, plan)]
    return replace(
        table, text="", document=None, objects=lambda: rows, renamed={"file": [plain_name(target)]},
        no_images=(), has_text_cells=table.has_text_cells or table.format in ("csv", "xlsx"),
    )  # fmt: skip
