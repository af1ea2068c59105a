"""Says where a table's images lie: in which folder, and by which pattern of its columns."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import as_list
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, Finder, files_below
from purestep.data.tables.columns import RowError, plain_name
from purestep.data.tables.joins import cell_of
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import fill_pattern, list_placeholders
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import require, some

Rows = list[dict[str, Any]]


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


def is_file_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)


def find_pattern(column: str, rows: Rows, finder: Finder, plan: Plan) -> str:
    """Returns the pattern of the images' paths if all have one name, in folders that other columns name."""
    rows = [row for row in rows if is_file_name(row.get(column))]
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
            {name: row.get(name) for name in list_placeholders(pattern)} | {"image": row[column]}
            for row in rows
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


def fill_paths(table: Table, pattern: str, column: str | None, names: list[str], header: list[str]) -> Table:
    """Returns the table with each row's image named by its whole path."""
    plan, wanted = table.plan, list_placeholders(pattern)
    # A file's name may stand in for the column of its split, as in train.csv beside the folder train.
    splits = list(filter(plan.stated.split_for_name, re.findall(r"[^\W_]+", table.path.name)))
    implied = {"split": splits[0]} if splits else {}
    present = {*map(plain_name, header), *implied, *(["image"] if column else [])}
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
        values = {name: cell_of(implied | row, target if name == "image" else name) for name in wanted}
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
