"""Says where a table's images lie: in which folder, and by which pattern of its columns."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import Annotations, as_list, is_image_name
from purestep.data.images.file_search import IMAGE_SUFFIXES, SEARCH_DEPTH, FileFinder, files_below
from purestep.data.tables.columns import RowError, plain_name
from purestep.data.tables.joins import cell_of
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import fill_pattern, list_placeholders
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import join_some, require

# Rows with all their columns, under the names that the table gives those.
WholeRows = list[dict[str, Any]]


def holds_annotations(folder: Path) -> bool:
    """Returns whether a `folder` is named like one for annotations alone, such as Flickr8k_text."""
    return folder.name.lower() == "annotations" or folder.name.lower().endswith("_text")


def image_root(plan: Plan) -> Path:
    """Returns the folder that the images' names count from, by the `plan`'s settings or its path."""
    return Path(plan.settings.image_dir).expanduser() if plan.settings.image_dir else data_folder(plan.path)


def data_folder(path: Path) -> Path:
    """Returns the folder that holds a data set, given its `path` or that of its annotations."""
    folder = path if archives.is_dir(path) else path.parent
    real_folder = archives.resolve(folder)
    # Flickr8k_text lies beside its images, but a folder such as alt_text may well hold its own.
    may_hold_images = real_folder.name.lower().endswith("_text")
    if may_hold_images and any(files_below(real_folder, IMAGE_SUFFIXES, SEARCH_DEPTH)):
        return folder
    return real_folder.parent if holds_annotations(real_folder) else folder


def prefix_split_folder(annotations: Annotations, file: Path, plan: Plan) -> None:
    """Makes the names of the images in one split's file count from the data's folder.

    They may count from the file's own folder, as in Hugging Face's layout, or from a folder that is named
    like the file, as with train.csv beside train/.

    Args:
        annotations: what the file holds. Each entry whose image lies in that folder is renamed.
        file: the split's annotation file.
        plan: has the data's folder.
    """
    folder = file.parent
    if folder == plan.path:
        folder = folder / file.name.partition(".")[0]
    if plan.settings.image_path or not archives.is_dir(folder):
        return
    prefix = plan.relative_name(folder)
    for entry in annotations.entries:
        if archives.exists(folder / entry.file):
            entry.file = f"{prefix}/{entry.file}"


def find_pattern(column: str, rows: WholeRows, finder: FileFinder, plan: Plan) -> str:
    """Returns the pattern of the images' paths if all have one name, in folders that other columns name.

    Args:
        column: the column of the images' names.
        rows: the table's first rows.
        finder: finds the files below the images' folder.
        plan: gets a doubt if several patterns fit.

    Returns:
        A pattern such as "{id}/{image}", or "" if none is needed or none fits.
    """
    rows = [row for row in rows if is_image_name(row.get(column))]
    if len(rows) < 2 or len({row[column] for row in rows}) > 1:
        return ""
    root = archives.resolve(image_root(plan))
    image_name = rows[0][column]
    if archives.is_file(root / image_name):
        return ""
    namesakes = finder.namesakes(f"/{image_name}")
    if len(namesakes) < 2:
        return ""

    patterns = set()
    for file in namesakes:
        patterns.update(_list_patterns(Path(file).relative_to(root).parts[:-1], rows[0]))
    patterns_by_files = {}  # Of the patterns that reach the same files, one is enough.
    for pattern in sorted(patterns):
        paths = set()
        for row in rows:
            values = {name: row.get(name) for name in list_placeholders(pattern)}
            paths.add(fill_pattern(pattern, values | {"image": image_name}))
        patterns_by_files[frozenset(path for path in paths if archives.is_file(root / path))] = pattern
    most_files = max(map(len, patterns_by_files), default=0)
    if most_files < 2:
        return ""
    best = [pattern for files, pattern in patterns_by_files.items() if len(files) == most_files]
    if len(best) > 1:
        plan.add_doubt(
            f"Each image of {plan.path} is called {image_name}. Several columns could name its folder.",
            [f"--image_path={pattern}" for pattern in best],
        )
    return best[0]


def _list_patterns(folders: tuple[str, ...], row: dict[str, Any]) -> list[str]:
    """Returns the patterns by which a row's cells give these folders. A cell must give the innermost one."""
    spellings = []
    for folder in folders:
        placeholders = [f"{{{name}}}" for name, value in row.items() if str(value) == folder]
        spellings.append(placeholders if placeholders else [folder])
    return ["/".join((*parts, "{image}")) for parts in product(*spellings) if parts and "{" in parts[-1]]


def fill_paths(
    table: Table, pattern: str, column: str | None, header_clues: list[str], header: list[str]
) -> Table:
    """Returns the table with each row's image named by its whole path.

    Args:
        table: the table.
        pattern: such as "{split}/{id}/{image}".
        column: the column that "{image}" stands for, if there is one.
        header_clues: the `names` for `Table.whole_rows`.
        header: the names of all the table's columns.
    """
    plan = table.plan
    placeholders = list_placeholders(pattern)
    # A file's name may stand in for the column of its split, as in train.csv beside the folder train.
    split_words = [
        word for word in re.findall(r"[^\W_]+", table.path.name) if plan.settings.split_for_name(word)
    ]
    implied_cells = {"split": split_words[0]} if split_words else {}
    present = {*map(plain_name, header), *implied_cells}
    if column:
        present.add("image")
    lacking = [name for name in placeholders if plain_name(name) not in present]
    require(
        not lacking,
        f"--image_path (Data.image_path): {table.path} has no column {join_some(lacking)}. Its columns are "
        f"{join_some(header, 30) or 'not those'}.",
    )
    require(
        "image" in placeholders or not plan.settings.columns_of("file"),
        "--columns names the image's column, so --image_path (Data.image_path) must hold {image}.",
    )
    plan.image_path = pattern
    path_column = str(column) if "image" in placeholders else "image"

    def add_path(row: Any) -> Any:
        if not isinstance(row, dict) or ("image" in placeholders and row.get(path_column) in (None, "")):
            return row
        cells = implied_cells | row
        values = {name: cell_of(cells, path_column if name == "image" else name) for name in placeholders}
        if blank := [name for name, value in values.items() if value in (None, "")]:
            problem = f"it has no {blank[0]}, which its image's path needs."
            return RowError(problem, {"split": cell_of(row, "split")})
        paths = [fill_pattern(pattern, values | {"image": image}) for image in as_list(values.get("image"))]
        return row | {path_column: paths[0] if len(paths) == 1 else paths}

    rows = [(where, add_path(row)) for where, row in table.whole_rows(header_clues, plan)]
    return replace(
        table,
        text="",
        document=None,
        objects=lambda: rows,
        column_overrides={"file": [plain_name(path_column)]},
        non_image_columns=(),
        has_text_cells=table.has_text_cells or table.format in ("csv", "xlsx"),
    )
