"""Gives a table's columns the types and shapes in which reward functions receive them."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from purestep.data.formats.entries import Annotations

# Only what a number prints as. "007" and "+1" are codes.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
# By the decimal mark: a number whose thousands may be set apart.
_MARKED_NUMBERS = {
    "point": re.compile(r"-?(\d{1,3}([,\s']\d{3})+|\d+)(\.\d+)?"),
    "comma": re.compile(r"-?(\d{1,3}([.\s']\d{3})+|\d+)(,\d+)?"),
}
_TRUTH_VALUES = {"true": True, "false": False}

_Parser = Callable[[str], Any]


def complete_columns(annotations: Annotations) -> None:
    """Gives each item of the `annotations` all columns, with None for no value, and parses a CSV's cells."""
    cells_by_column: dict[str, list[Any]] = defaultdict(list)
    for entry in annotations.entries:
        for row in entry.columns:
            for name, value in row.items():
                cells_by_column[name].append(value)
    parsers: dict[str, _Parser | None] = {}
    for name in sorted(cells_by_column):
        # A question or an answer is text, even if it is a number in every row.
        needs_type = annotations.format in ("csv", "xlsx") and name not in annotations.plan.used_columns
        parsers[name] = _choose_parser(name, cells_by_column[name], annotations) if needs_type else None

    for entry in annotations.entries:
        rows = entry.columns or [{}] * len(entry.items)
        entry.columns = [_parse_row(row, parsers) for row in rows] if parsers else []
    # A column has one shape throughout, so that a reward needn't tell a value from a list of them.
    annotations.item_columns = [name for name in parsers if _differs_within_an_entry(name, annotations)]


def _parse_row(row: dict[str, Any], parsers: dict[str, _Parser | None]) -> dict[str, Any]:
    values = {}
    for name, parse in parsers.items():
        cell = row.get(name)
        if parse is None:
            values[name] = cell
        else:
            values[name] = parse(cell) if cell else None
    return values


def _differs_within_an_entry(column: str, annotations: Annotations) -> bool:
    for entry in annotations.entries:
        for row in entry.columns[1:]:
            if row[column] != entry.columns[0][column]:
                return True
    return False


def _choose_parser(column: str, all_cells: list[Any], annotations: Annotations) -> _Parser | None:
    """Returns a column's parser. As in pandas, it gives numbers or truth values only if all cells do."""
    cells = [cell for cell in all_cells if cell]
    if not all(isinstance(cell, str) for cell in cells):  # It was joined from a file that has types.
        return None
    decimal_mark = annotations.plan.settings.decimal_mark
    if decimal_mark != "comma" and all(map(_NUMBER.fullmatch, cells)):
        return int if all(cell.lstrip("-").isdecimal() for cell in cells) else float
    if decimal_mark in _MARKED_NUMBERS and all(map(_MARKED_NUMBERS[decimal_mark].fullmatch, cells)):
        is_code = any(re.match(r"0\d", cell) for cell in cells)
        if not is_code:
            return _make_number_parser("." if decimal_mark == "point" else ",", cells)
    if decimal_mark is None:
        may_be_numbers = any(all(map(number.fullmatch, cells)) for number in _MARKED_NUMBERS.values())
        unclear_cells = [cell for cell in cells if not re.fullmatch(r"-?\d+(\.\d+)?", cell)]
        if may_be_numbers and unclear_cells:
            annotations.unclear_columns[column] = unclear_cells[0]
    if all(cell.lower() in _TRUTH_VALUES for cell in cells):
        return lambda cell: _TRUTH_VALUES[cell.lower()]
    return str


def _make_number_parser(mark: str, cells: list[str]) -> _Parser:
    number_type = float if any(mark in cell for cell in cells) else int
    return lambda cell: number_type(re.sub(rf"[^\d{mark}-]", "", cell).replace(mark, "."))
