"""The columns of a table, as reward functions receive them."""

import re
from collections import defaultdict
from typing import Any

from purestep.data.formats.entries import Annotations

# Only what a number prints as. "007" and "+1" are codes.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
# By the decimal mark: a number whose thousands may be set apart.
_MARKED_NUMBERS = {
    "point": re.compile(r"-?(\d{1,3}([,\s']\d{3})+|\d+)(\.\d+)?"),
    "comma": re.compile(r"-?(\d{1,3}([.\s']\d{3})+|\d+)(,\d+)?"),
}
_TRUTH = {"true": True, "false": False}


def complete_columns(source: Annotations) -> None:
    """Gives each item all columns, with None for those that it lacks, and a CSV's columns their types."""
    cells: dict[str, list[Any]] = defaultdict(list)
    for row in (row for entry in source.entries for row in entry.columns):
        for name, value in row.items():
            cells[name].append(value)
    # A question or an answer is text, even if it is a number in every row.
    untyped = cells.keys() - source.plan.used_columns if source.format in ("csv", "xlsx") else ()
    parsers = {
        name: _parser(name, cells[name], source) if name in untyped else None for name in sorted(cells)
    }

    def typed(row: dict[str, Any], name: str) -> Any:
        parse = parsers[name]
        return (parse(row[name]) if row.get(name) else None) if parse else row.get(name)

    for entry in source.entries:
        rows = entry.columns or [{}] * len(entry.items)
        entry.columns = [{name: typed(row, name) for name in parsers} for row in rows] if parsers else []
    # A column has one shape throughout, so that a reward needn't tell a value from a list of them.
    source.item_columns = [
        name
        for name in parsers
        if any(row[name] != entry.columns[0][name] for entry in source.entries for row in entry.columns[1:])
    ]


def _parser(name: str, cells: list[Any], source: Annotations) -> Any:
    """A column holds numbers or truth values only if all of its cells do, as in pandas."""
    filled, mark = list(filter(None, cells)), source.plan.stated.decimal_mark
    if not all(isinstance(cell, str) for cell in filled):  # It was joined from a file that has types.
        return None
    if mark != "comma" and all(map(_NUMBER.fullmatch, filled)):
        return int if all(cell.lstrip("-").isdecimal() for cell in filled) else float
    if mark in _MARKED_NUMBERS and all(map(_MARKED_NUMBERS[mark].fullmatch, filled)):
        is_code = any(re.match(r"0\d", cell) for cell in filled)
        if not is_code:
            return _number_parser("." if mark == "point" else ",", filled)
    is_numeric = any(all(map(number.fullmatch, filled)) for number in _MARKED_NUMBERS.values())
    marked = [cell for cell in filled if not re.fullmatch(r"-?\d+(\.\d+)?", cell)]
    if mark is None and is_numeric and marked:
        source.unclear_columns[name] = marked[0]
    return (lambda cell: _TRUTH[cell.lower()]) if all(cell.lower() in _TRUTH for cell in filled) else str


def _number_parser(mark: str, cells: list[str]) -> Any:
    number = float if any(mark in cell for cell in cells) else int
    return lambda cell: number(re.sub(rf"[^\d{mark}-]", "", cell).replace(mark, "."))
