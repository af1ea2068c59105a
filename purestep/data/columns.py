"""The columns of a table, as reward functions receive them."""

import logging
import re
from collections import defaultdict
from typing import Any

from purestep.data.annotations.entries import Annotations

log = logging.getLogger("purestep")

# Only what a number prints as. "007" and "+1" are codes.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_LOCAL_NUMBER = re.compile(r"-?\d[\d.,\s]*")
_TRUTH = {"true": True, "false": False}


def complete_columns(source: Annotations) -> None:
    """Gives each item all columns, with None for those that it lacks, and a CSV's columns their types."""
    cells: dict[str, list[Any]] = defaultdict(list)
    for row in (row for entry in source.entries for row in entry.columns):
        for name, value in row.items():
            cells[name].append(value)
    # A question or an answer is text, even if it is a number in every row.
    untyped = cells.keys() - source.plan.used_columns if source.format in ("csv", "xlsx") else ()
    parsers = {name: _parser(name, own) if name in untyped else None for name, own in sorted(cells.items())}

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


def _parser(name: str, cells: list[str]) -> Any:
    """A column holds numbers or truth values only if all of its cells do, as in pandas."""
    filled = list(filter(None, cells))
    if all(map(_NUMBER.fullmatch, filled)):
        return int if all(cell.lstrip("-").isdecimal() for cell in filled) else float
    if all(map(_LOCAL_NUMBER.fullmatch, filled)) and (odd := [x for x in filled if re.search(r"[,\s]", x)]):
        log.warning(
            f"Rewards get the column {name!r} as text, since {odd[0]!r} could be more than one number. For "
            "numbers, write them as 1234.5."
        )
    return (lambda cell: _TRUTH[cell.lower()]) if all(cell.lower() in _TRUTH for cell in filled) else str
