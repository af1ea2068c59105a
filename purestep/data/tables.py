"""CSV, TSV and JSON rows, with columns found by their usual names."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from purestep.core.errors import UserError, require, some
from purestep.data.files import numbered_lines, parse_json

# For each field, the column names that may hold it, most telling first.
Columns = Mapping[str, Sequence[str]]
# Where a row stands, such as "captions.csv, line 7", and its fields.
Row = tuple[str, dict[str, Any]]

_LINES_ABOVE_HEADER = 20


def _find_columns(header: Sequence[str], columns: Columns) -> dict[str, int]:
    names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
    found = {field: [names.index(n) for n in known if n in names] for field, known in columns.items()}
    return {field: places[0] for field, places in found.items() if places}


def _expected(columns: Columns, required: Sequence[str]) -> str:
    return " and ".join(f"one of ({', '.join(columns[field])})" for field in required)


def delimited_rows(text: str, path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
    """Rows below the header. The header tells the delimiter, and lines above it are taken for a title."""
    lines = text.split("\n")
    for above, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        for delimiter in ",\t;|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            places = _find_columns(header, columns)
            if places.keys() >= set(required):
                names = [name.strip().lower() for name in header]
                for name in (names[place] for place in places.values()):
                    require(
                        names.count(name) == 1, f"{path}, line {above + 1}: two columns are named {name!r}."
                    )
                return _rows_below(lines[above + 1 :], above + 1, delimiter, header, places, path)
    raise UserError(f"{path} has no header that names {_expected(columns, required)}.")


def _rows_below(
    lines: list[str], above: int, delimiter: str, header: list[str], places: dict[str, int], path: Path
) -> Iterator[Row]:
    # Files with tabs or pipes are mostly written without quoting, so that a quote is part of the text.
    quoted = delimiter in ",;" or _is_validly_quoted(lines, delimiter)
    reader = _reader(lines, delimiter, quoted)
    start = above + 1
    try:
        for cells in reader:
            where, start = f"{path}, line {start}", above + reader.line_num + 1
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells == [name.strip() for name in header]:
                continue
            require(
                max(places.values()) < len(cells) and not any(cells[len(header) :]),
                f"{where} has {len(cells)} fields, but the header has {len(header)}. "
                f"Put text that contains {delimiter!r} in double quotes.",
            )
            yield where, {field: cells[place] for field, place in places.items()}
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: {error}. Check the quotes in this row.") from None


def _reader(lines: list[str], delimiter: str, quoted: bool) -> Any:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    text = io.StringIO("\n".join(line.rstrip(" ") for line in lines))
    return csv.reader(text, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)  # type: ignore[arg-type]


def _is_validly_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        # A quoted field that holds both a line break and the delimiter has swallowed other rows.
        cells = (cell for row in _reader(lines, delimiter, True) for cell in row)
        return not any("\n" in cell and delimiter in cell for cell in cells)
    except csv.Error:
        return False


def object_rows(
    objects: Sequence[tuple[str, Any]], columns: Columns, required: Sequence[str]
) -> Iterator[Row]:
    """Picks the fields out of JSON objects, each given with where it stands."""
    keys_by_layout: dict[tuple[str, ...], dict[str, str]] = {}
    for where, item in objects:
        if not isinstance(item, dict):
            raise UserError(f"{where} is not a JSON object.")
        layout = tuple(item)
        if layout not in keys_by_layout:
            places = _find_columns(layout, columns)
            require(
                places.keys() >= set(required),
                f"{where} needs {_expected(columns, required)}, but has {some(layout) or 'no keys'}.",
            )
            keys_by_layout[layout] = {field: layout[place] for field, place in places.items()}
        yield where, {field: item[key] for field, key in keys_by_layout[layout].items()}


def json_lines(text: str, path: Path) -> list[tuple[str, Any]]:
    return [
        (f"{path}, line {number}", parse_json(line, path, number)) for number, line in numbered_lines(text)
    ]


def json_items(items: Any, where: str) -> list[tuple[str, Any]]:
    require(isinstance(items, list), f"{where} is not a list.")
    return [(f"{where}, entry {number}", item) for number, item in enumerate(items, 1)]
