"""Adds the columns of a second table to each row of a first, by a key that both have."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from purestep.data.tables.columns import RowError, plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, require, some

# As pandas writes one if a cell of its column is blank, or as a spreadsheet may show it.
_WHOLE_NUMBER = re.compile(r"\d{1,15}\.0|\d(\.\d+)?E\+0\d")


def joined_file(plan: Plan) -> Path | None:
    """Returns the file that `--join` names, which counts from the data's folder."""
    if plan.stated.join is None:
        return None
    folder = plan.path if archives.is_dir(plan.path) else plan.path.parent
    return folder / Path(plan.stated.join.rpartition(":")[0]).expanduser()


def cell_of(row: Mapping[str, Any], name: str) -> Any:
    """Returns a row's value in the column of that name, whatever its case, or None."""
    if name not in row:
        name = next((column for column in row if plain_name(column) == plain_name(name)), name)
    value = row.get(name)
    if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value) and float(value).is_integer():
        return int(float(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def join_table(table: Table, open_table: Callable[[Path, Plan], Table]) -> Table:
    """Returns the table with the columns of the one that `--join` names, and a row for each match.

    A row without a match is broken. Of a column that both have, the second's is called FILE.COLUMN.
    """
    plan, file = table.plan, joined_file(table.plan)
    if file is None:
        return table
    key, _, other_key = str(plan.stated.join).rpartition(":")[2].partition("=")
    other_key = other_key or key
    other = open_table(file, replace(plan.trial(), stated=replace(plan.stated, format=None, sheet=None)))
    plan.files |= other.plan.files
    plan.note(f"Each row gets the columns of the row in {file.name} whose {other_key} is its {key}.")

    matches = defaultdict(list)
    for where, row in _rows_with_key(other, other_key):
        require(isinstance(row, dict), f"{where}: {row}")
        matches[_spell(cell_of(row, other_key))].append(row)
    matches.pop("", None)
    split_column = (plan.stated.columns_of("split") or ["split"])[0]
    if plan.unjoined is None:
        plan.unjoined = {value: str(cell_of(rows[0], split_column)) for value, rows in matches.items()}

    rows: list[tuple[str, Any]] = []
    for where, row in _rows_with_key(table, key):
        if not isinstance(row, dict):
            rows.append((where, row))
        elif (value := _spell(cell_of(row, key))) not in matches:
            problem = f"{file.name} has no row whose {other_key} is {value!r}."
            rows.append((where, RowError(problem, {"split": cell_of(row, split_column)})))
        else:
            plan.unjoined.pop(value, None)
            for match in matches[value]:
                added = {f"{file.stem}.{x}" if x in row else x: cell for x, cell in match.items()}
                added.pop(f"{file.stem}.{other_key}", None)
                rows.append((where, row | added))
    has_text_cells = bool({table.format, other.format} & {"csv", "xlsx"})
    return replace(table, text="", document=None, objects=lambda: rows, has_text_cells=has_text_cells)


def _rows_with_key(table: Table, key: str) -> list[tuple[str, Any]]:
    try:
        rows = list(table.whole_rows([plain_name(key)], table.plan))
    except UserError as error:
        if "has no column" not in str(error):
            raise
        rows = []
    first = next((row for _, row in rows if isinstance(row, dict)), {})
    require(
        any(isinstance(row, dict) and cell_of(row, key) is not None for _, row in rows),
        f"--join (Data.join): {table.path} has no column {key!r}"
        + (f", but {some(list(first), 30)}." if first else "."),
    )
    return rows


def _spell(key: Any) -> str:
    """A number in JSON matches the same one in a CSV file."""
    return "" if key is None else str(key).strip()
