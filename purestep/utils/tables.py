"""Writes CSV that a spreadsheet shows as text, and never runs."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

# With the apostrophes that it may have already, so that `unguarded` gives back any text.
_FORMULA = re.compile(r"'* *[=+\-@\t\r]")


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """With a header. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    csv.writer(text).writerows(map(cell, cells) for cells in [names, *(map(row.get, names) for row in rows)])
    return text.getvalue()


def unguarded(cell: str) -> str:
    """The text that `csv_text` was given for a cell."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
