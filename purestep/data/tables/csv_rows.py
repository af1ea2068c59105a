"""The rows of a CSV file, whose cells are separated by commas, tabs, semicolons or pipes."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from purestep.data.tables.columns import (
    LIST_FIELDS,
    OTHER,
    Columns,
    Row,
    RowError,
    enter_columns,
    find_columns,
    lacking,
    needed,
    one_or_several,
    other_columns,
)
from purestep.data.tables.plan import Plan
from purestep.utils.errors import UserError, require

LINES_ABOVE_HEADER = 20
# In the text of a sheet, a real one would make the line numbers in messages differ from the rows.
LINE_BREAK_IN_SHEET = "\N{LINE SEPARATOR}"
_SPREADSHEET_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LITERAL = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|\d++"""
_WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{_LITERAL})[\s,]*+)*\]")
_WRAPPED_LIST = re.compile(r'\{\s*"(?:text|choices)"\s*:\s*(\[.*\])\s*\}', re.DOTALL)


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int  # of the file, up to and with the header


def delimited_rows(
    text: str, path: Path, columns: Columns, required: Sequence[str], plan: Plan
) -> Iterator[Row]:
    """Rows below the header. The header tells the delimiter, and lines above it are taken for a title."""
    lines, wanted = text.split("\n"), set(needed(columns, required, plan))
    headers = [
        _Header(next(csv.reader([line[:10_000]], delimiter=each, skipinitialspace=True), []), each, number)
        for number, line in enumerate(lines[:LINES_ABOVE_HEADER], 1)
        for each in ",\t;|"
    ]
    likeliest = max(headers, key=lambda each: (len(find_columns(each.names, columns, plan)), len(each.names)))
    if all(name.isdecimal() for field in wanted for name in plan.stated.columns_of(field) or [""]):
        widest = max(headers[:4], key=lambda each: len(each.names))  # Columns by number: there is no header.
        headers = [_Header([str(index + 1) for index in range(len(widest.names))], widest.delimiter, 0)]
    for header in headers:
        indices = find_columns(header.names, columns, plan)
        if indices.keys() >= wanted:
            names = [name.strip().lower() for name in header.names]
            for name in (names[index] for own in indices.values() for index in own):
                require(
                    names.count(name) == 1, f"{path}, line {header.lines}: two columns are named {name!r}."
                )
            while not header.names[-1].strip():  # Or the rest of an unquoted text could hide under no name.
                header.names.pop()
            enter_columns(header.names, indices, columns, plan, path)
            if any(line.strip(" ,;\t|") for line in lines[: max(0, header.lines - 1)]):
                plan.passed_over.append(f"what stands above line {header.lines} of {path.name}")
            others = other_columns(header.names, indices, plan) if OTHER in columns else {}
            # A completion goes on where its prompt ends, so a space between them is text, unless the
            # header shows that this file has one after each delimiter.
            is_padded = header.lines and f"{header.delimiter} " in lines[header.lines - 1]
            is_exact = plan.as_written and "completion" in indices and not is_padded
            exact = [*indices["question"], *indices["completion"]] if is_exact else []
            return _rows_below(lines[header.lines :], header, indices, others, exact, path, plan)
    raise lacking(likeliest.names, columns, required, plan, path)


def _rows_below(
    lines: list[str],
    header: _Header,
    indices: dict[str, list[int]],
    others: dict[str, int],
    exact: list[int],
    path: Path,
    plan: Plan,
) -> Iterator[Row]:
    """The cells in the `exact` columns keep the spaces around them."""
    names, delimiter, above = [name.strip() for name in header.names], header.delimiter, header.lines
    # Files with tabs or pipes are mostly written without quoting, so that a quote is part of the text.
    quoted = delimiter in ",;" or _is_validly_quoted(lines, delimiter)
    reader = _reader(lines, delimiter, quoted, keeps_spaces=bool(exact) or plan.format == "xlsx")
    start, swallowed = above + 1, re.compile(rf"\n[^\n{delimiter}]+\.[A-Za-z]{{3,4}}[{delimiter}]")
    try:
        for cells in reader:
            where, start = f"{path}, line {start}", above + reader.line_num + 1
            trimmed = [cell.strip() for cell in cells]
            if not any(trimmed) or (above and trimmed == names):
                continue
            if any(swallowed.search(cell) for cell in cells if "\n" in cell):
                raise UserError(f"{where}: a quoted text runs on into the next rows. Check its quotes.")
            if plan.format == "xlsx":
                cells = [cell.replace(LINE_BREAK_IN_SHEET, "\n") for cell in cells]
            # A cell of several lines may be indented code.
            cells = [x if i in exact or "\n" in x.strip() else x.strip() for i, x in enumerate(cells)]
            if not quoted:
                cells = list(map(unquoted, cells))
            row = _picked(cells, indices, names, delimiter)
            if others and isinstance(row, dict):
                row[OTHER] = {name: cells[index] for name, index in others.items() if index < len(cells)}
            yield where, row
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: {error}. Check the quotes in this row.") from None


def _picked(
    cells: list[str], indices: dict[str, list[int]], names: list[str], delimiter: str
) -> dict[str, Any] | UserError:
    if any(cells[len(names) :]) or max(map(max, indices.values())) >= len(cells):
        advice = f" Put text that contains {delimiter!r} in double quotes." * (len(cells) > len(names))
        # The cells before the faulty one count from the start, and those after it from the end.
        fields = {}
        if indices.get("file") == [0]:
            fields["file"] = cells[0]
        if indices.get("split") in ([0], [len(names) - 1]):
            fields["split"] = cells[-1] if indices["split"][0] else cells[0]
        return RowError(f"it has {len(cells)} fields, but the header has {len(names)}.{advice}", fields)
    return {
        field: one_or_several([names[i] for i in own], [parsed(field, cells[i]) for i in own])
        for field, own in indices.items()
    }


def unquoted(cell: str) -> str:
    """A cell that a spreadsheet has quoted, in a file that is otherwise read as it stands."""
    match = _SPREADSHEET_QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def parsed(field: str, cell: str) -> Any:
    """Undoes what pandas does to a list and to an integer, and what Label Studio does to several values."""
    if field in ("caption", "label") and (wrapped := _WRAPPED_LIST.fullmatch(cell)):
        with suppress(ValueError, RecursionError):
            return json.loads(wrapped[1])
    if field in LIST_FIELDS and _WRITTEN_LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_LITERAL, cell)]
    is_whole = cell.endswith(".0") and cell[:-2].isdecimal() and field not in ("caption", "text")
    return cell[:-2] if is_whole else cell


def _reader(lines: list[str], delimiter: str, quoted: bool, keeps_spaces: bool = False) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    # Spaces after a closing quote would be an error. Within quotes they are text, as in Markdown.
    open_quotes = accumulate(quoted * line.count('"') for line in lines)
    trimmed = (
        line if count % 2 or (keeps_spaces and not line.rstrip(" ").endswith('"')) else line.rstrip(" ")
        for line, count in zip(lines, open_quotes, strict=True)
    )
    text = io.StringIO("\n".join(trimmed))
    return csv.reader(
        text, delimiter=delimiter, quoting=quoting, skipinitialspace=not keeps_spaces, strict=True
    )


def _is_validly_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        # A quoted field that holds both a line break and the delimiter has swallowed other rows.
        cells = (cell for row in _reader(lines, delimiter, True) for cell in row)
        return not any("\n" in cell and delimiter in cell for cell in cells)
    except csv.Error:
        return False
