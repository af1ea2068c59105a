"""Adds the columns of a second table to each row of a first, by a key that both have. This is `--join`."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from purestep.data.tables.columns import MissingColumnError, RowError, plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils.errors import join_some, require

# An integer as pandas writes it if a cell of its column is blank, or as a spreadsheet may show it.
_INTEGER_AS_FLOAT = re.compile(r"\d{1,15}\.0|\d(\.\d+)?E\+0\d")


def find_joined_file(plan: Plan) -> Path | None:
    """Returns the file that `--join` names in the `plan`'s settings. It counts from the data's folder."""
    if plan.settings.join is None:
        return None
    return plan.base_folder() / Path(plan.settings.join.rpartition(":")[0]).expanduser()


def cell_of(row: Mapping[str, Any], name: str) -> Any:
    """Returns a `row`'s value in the column with this `name` in any spelling, or None. "4.0" becomes 4."""
    if name not in row:
        name = next((column for column in row if plain_name(column) == plain_name(name)), name)
    value = row.get(name)
    if isinstance(value, str) and _INTEGER_AS_FLOAT.fullmatch(value) and float(value).is_integer():
        return int(float(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def join_table(table: Table, open_table: Callable[[Path, Plan], Table]) -> Table:
    """Returns the table with the columns of the one that `--join` names, and a row for each match.

    A row without a match is broken. Of a column that both tables have, the second's is called FILE.COLUMN.

    Args:
        table: the first table. It is returned as it is if there is no `--join`.
        open_table: opens the second table's file.
    """
    plan = table.plan
    file = find_joined_file(plan)
    if file is None:
        return table
    key, _, second_key = str(plan.settings.join).rpartition(":")[2].partition("=")
    second_key = second_key or key
    second_settings = replace(plan.settings, format=None, sheet=None)
    second = open_table(file, replace(plan.make_trial(), settings=second_settings))
    plan.files |= second.plan.files
    plan.add_note(f"Each row gets the columns of the row in {file.name} whose {second_key} is its {key}.")

    matches = defaultdict(list)
    for where, row in _read_rows_with_key(second, second_key):
        require(isinstance(row, dict), f"{where}: {row}")
        matches[_spell_key(row, second_key)].append(row)
    matches.pop("", None)
    stated_columns = plan.settings.columns_of("split")
    split_column = stated_columns[0] if stated_columns else "split"
    if plan.unjoined is None:
        plan.unjoined = {value: str(cell_of(rows[0], split_column)) for value, rows in matches.items()}

    joined_rows: list[tuple[str, Any]] = []
    for where, row in _read_rows_with_key(table, key):
        if not isinstance(row, dict):
            joined_rows.append((where, row))
            continue
        value = _spell_key(row, key)
        if value not in matches:
            problem = f"{file.name} has no row whose {second_key} is {value!r}."
            joined_rows.append((where, RowError(problem, {"split": cell_of(row, split_column)})))
            continue
        plan.unjoined.pop(value, None)
        for match in matches[value]:
            added = {f"{file.stem}.{name}" if name in row else name: cell for name, cell in match.items()}
            added.pop(f"{file.stem}.{second_key}", None)
            joined_rows.append((where, row | added))
    has_text_cells = bool({table.format, second.format} & {"csv", "xlsx"})
    return replace(table, text="", document=None, objects=lambda: joined_rows, has_text_cells=has_text_cells)


def _read_rows_with_key(table: Table, key: str) -> list[tuple[str, Any]]:
    try:
        rows = list(table.whole_rows([plain_name(key)], table.plan))
    except MissingColumnError:
        rows = []
    first_row = next((row for _, row in rows if isinstance(row, dict)), {})
    present = f", but {join_some(list(first_row), 30)}" if first_row else ""
    require(
        any(isinstance(row, dict) and cell_of(row, key) is not None for _, row in rows),
        f"--join (Data.join): {table.path} has no column {key!r}{present}.",
    )
    return rows


def _spell_key(row: Mapping[str, Any], key: str) -> str:
    """Returns the row's key as text, so that a number in JSON matches the same one in a CSV file."""
    value = cell_of(row, key)
    return "" if value is None else str(value).strip()
