"""Reads the rows of a CSV file, whose cells are separated by commas, tabs, semicolons or pipes."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from purestep.data.tables.columns import (
    LIST_FIELDS,
    OTHER,
    ColumnIndices,
    Columns,
    Row,
    RowError,
    combine_values,
    find_columns,
    find_other_columns,
    list_needed_fields,
    make_missing_column_error,
    record_columns,
)
from purestep.data.tables.plan import Plan
from purestep.utils.errors import UserError, require

LINES_ABOVE_HEADER = 20
# In the text of a sheet, a real line break would make the line numbers in messages differ from the rows'.
LINE_BREAK_IN_SHEET = "\N{LINE SEPARATOR}"
_DELIMITERS = ",\t;|"
_SPREADSHEET_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LITERAL = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|\d++"""
_WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{_LITERAL})[\s,]*+)*\]")
_WRAPPED_LIST = re.compile(r'\{\s*"(?:text|choices)"\s*:\s*(\[.*\])\s*\}', re.DOTALL)


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    line_number: int  # It counts from 1, and is 0 for a file without a header.


def read_csv_rows(
    text: str, path: Path, columns: Columns, required: Sequence[str], plan: Plan
) -> Iterator[Row]:
    """Finds the header, and returns an iterator over the rows below it.

    The header is the first line that has all needed columns with some delimiter. Lines above it are a title.

    Args:
        text: the file's content.
        path: the file, for messages.
        columns: the fields to pick, with the usual names of their columns.
        required: the fields that the header must have.
        plan: has the stated columns, and gets the chosen ones.

    Raises:
        MissingColumnError: if no line is such a header.
    """
    lines = text.split("\n")
    header, indices = _find_header(lines, path, columns, required, plan)
    lower_names = [name.strip().lower() for name in header.names]
    for field_indices in indices.values():
        for index in field_indices:
            require(
                lower_names.count(lower_names[index]) == 1,
                f"{path}, line {header.line_number}: two columns are named {lower_names[index]!r}.",
            )
    while not header.names[-1].strip():  # Or the rest of an unquoted text could hide under no name.
        header.names.pop()
    record_columns(header.names, indices, columns, plan, path)
    if any(line.strip(" ,;\t|") for line in lines[: max(0, header.line_number - 1)]):
        plan.pass_over(f"what stands above line {header.line_number} of {path.name}")

    other_columns = find_other_columns(header.names, indices, plan) if OTHER in columns else {}
    # A completion goes on where its prompt ends, so a space between them is text, unless the
    # header shows that this file has one after each delimiter.
    is_padded = header.line_number and f"{header.delimiter} " in lines[header.line_number - 1]
    exact_columns = []
    if plan.as_written and "completion" in indices and not is_padded:
        exact_columns = [*indices["question"], *indices["completion"]]
    return _read_rows(lines[header.line_number :], header, indices, other_columns, exact_columns, path, plan)


def _find_header(
    lines: list[str], path: Path, columns: Columns, required: Sequence[str], plan: Plan
) -> tuple[_Header, ColumnIndices]:
    headers = []
    for number, line in enumerate(lines[:LINES_ABOVE_HEADER], 1):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            headers.append(_Header(names, delimiter, number))

    needed_fields = set(list_needed_fields(columns, required, plan))
    candidates = headers
    if all(_is_stated_by_number(field, plan) for field in needed_fields):  # Then the file has no header.
        widest = max(headers[: len(_DELIMITERS)], key=lambda header: len(header.names))
        numbers = [str(index + 1) for index in range(len(widest.names))]
        candidates = [_Header(numbers, widest.delimiter, 0)]
    for header in candidates:
        indices = find_columns(header.names, columns, plan)
        if indices.keys() >= needed_fields:
            return header, indices

    likeliest = max(
        headers, key=lambda header: (len(find_columns(header.names, columns, plan)), len(header.names))
    )
    raise make_missing_column_error(likeliest.names, columns, required, plan, path)


def _is_stated_by_number(field: str, plan: Plan) -> bool:
    names = plan.settings.columns_of(field)
    if not names:
        return False
    return all(name.isdecimal() for name in names)


def _read_rows(
    lines: list[str],
    header: _Header,
    indices: ColumnIndices,
    other_columns: dict[str, int],
    exact_columns: list[int],
    path: Path,
    plan: Plan,
) -> Iterator[Row]:
    """Yields the rows in the lines below the header. Cells in the `exact_columns` keep their outer spaces."""
    names = [name.strip() for name in header.names]
    delimiter = header.delimiter
    # Files with tabs or pipes are mostly written without quoting, so that a quote is part of the text.
    is_quoted = delimiter in ",;" or _is_validly_quoted(lines, delimiter)
    keeps_spaces = bool(exact_columns) or plan.format == "xlsx"
    reader = _make_csv_reader(lines, delimiter, is_quoted, keeps_spaces)
    swallowed_row = re.compile(rf"\n[^\n{delimiter}]+\.[A-Za-z]{{3,4}}[{delimiter}]")
    line_number = header.line_number + 1
    try:
        for cells in reader:
            where = f"{path}, line {line_number}"
            line_number = header.line_number + reader.line_num + 1
            trimmed = [cell.strip() for cell in cells]
            is_repeated_header = header.line_number and trimmed == names
            if is_repeated_header or not any(trimmed):
                continue
            if any(swallowed_row.search(cell) for cell in cells if "\n" in cell):
                raise UserError(f"{where}: a quoted text runs on into the next rows. Check its quotes.")
            if plan.format == "xlsx":
                cells = [cell.replace(LINE_BREAK_IN_SHEET, "\n") for cell in cells]
            # A cell of several lines may be indented code.
            cells = [
                cell if index in exact_columns or "\n" in cell.strip() else cell.strip()
                for index, cell in enumerate(cells)
            ]
            if not is_quoted:
                cells = [unquote_cell(cell) for cell in cells]
            row = _pick_fields(cells, indices, names, delimiter)
            if other_columns and isinstance(row, dict):
                row[OTHER] = {
                    name: cells[index] for name, index in other_columns.items() if index < len(cells)
                }
            yield where, row
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: {error}. Check the quotes in this row.") from None


def _pick_fields(
    cells: list[str], indices: ColumnIndices, names: list[str], delimiter: str
) -> dict[str, Any] | UserError:
    if any(cells[len(names) :]) or max(map(max, indices.values())) >= len(cells):
        problem = f"it has {len(cells)} fields, but the header has {len(names)}."
        if len(cells) > len(names):
            problem += f" Put text that contains {delimiter!r} in double quotes."
        # The cells before the faulty one count from the start, and those after it from the end.
        readable_fields = {}
        if indices.get("file") == [0]:
            readable_fields["file"] = cells[0]
        if indices.get("split") == [0]:
            readable_fields["split"] = cells[0]
        elif indices.get("split") == [len(names) - 1]:
            readable_fields["split"] = cells[-1]
        return RowError(problem, readable_fields)
    row = {}
    for field, field_indices in indices.items():
        values = [parse_cell(field, cells[index]) for index in field_indices]
        row[field] = combine_values([names[index] for index in field_indices], values)
    return row


def unquote_cell(cell: str) -> str:
    """Returns a `cell` without a spreadsheet's quotes, for a file that is otherwise read as it stands."""
    match = _SPREADSHEET_QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def parse_cell(field: str, cell: str) -> Any:
    """Returns the value of a `field` that a `cell`'s text stands for.

    It undoes what pandas does to a list and to an integer, and what Label Studio does to several values.

    Example:
        >>> parse_cell("label", "['cat', 'pet']"), parse_cell("label", "4.0"), parse_cell("caption", "4.0")
        (['cat', 'pet'], '4', '4.0')
    """
    if field in ("caption", "label") and (wrapped := _WRAPPED_LIST.fullmatch(cell)):
        with suppress(ValueError, RecursionError):
            return json.loads(wrapped[1])
    if field in LIST_FIELDS and _WRITTEN_LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_LITERAL, cell)]
    is_integer = cell.endswith(".0") and cell[:-2].isdecimal() and field not in ("caption", "text")
    return cell[:-2] if is_integer else cell


def _make_csv_reader(lines: list[str], delimiter: str, is_quoted: bool, keeps_spaces: bool = False) -> Any:
    text = io.StringIO("\n".join(_trim_line_ends(lines, is_quoted, keeps_spaces)))
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return csv.reader(
        text, delimiter=delimiter, quoting=quoting, skipinitialspace=not keeps_spaces, strict=True
    )


def _trim_line_ends(lines: list[str], is_quoted: bool, keeps_spaces: bool) -> Iterator[str]:
    """Yields the lines without spaces at their ends, which would be an error after a closing quote."""
    quotes = 0
    for line in lines:
        if is_quoted:
            quotes += line.count('"')
        trimmed = line.rstrip(" ")
        is_within_quotes = quotes % 2 == 1  # There the spaces are text, as in Markdown.
        if is_within_quotes or (keeps_spaces and not trimmed.endswith('"')):
            yield line
        else:
            yield trimmed


def _is_validly_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        # A quoted cell that holds both a line break and the delimiter has swallowed other rows.
        cells = (cell for row in _make_csv_reader(lines, delimiter, is_quoted=True) for cell in row)
        return not any("\n" in cell and delimiter in cell for cell in cells)
    except csv.Error:
        return False
