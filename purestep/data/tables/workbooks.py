"""Turns the sheets of an Excel workbook into CSV text, so that they are read by the same rules."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from purestep.data.tables.csv_rows import LINE_BREAK_IN_SHEET
from purestep.utils import archives
from purestep.utils.errors import UserError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def read_sheets(path: Path) -> dict[str, str]:
    """Returns each sheet of the workbook at `path` as CSV text, by its name.

    Hidden and empty sheets are left out. A formula gives its last computed value.
    """
    try:
        import openpyxl
    except ImportError:
        raise UserError(
            f"Reading {path} needs openpyxl. Install it with `pip install 'purestep[xlsx]'`, or save the "
            "sheet as CSV."
        ) from None
    content = io.BytesIO(archives.read_bytes(path))
    try:
        unpacked_size = sum(info.file_size for info in zipfile.ZipFile(content).infolist())
        archives.require_within_limit(unpacked_size, path, content.getbuffer().nbytes)
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = {sheet.title: _write_as_csv(sheet) for sheet in visible}
    except UserError:
        raise
    except Exception as error:  # Its type depends on the part that is damaged.
        raise UserError(
            f"Can't read {path} as an Excel workbook ({error}). If it has a password, save it without one."
        ) from None
    return {name: text for name, text in sheets.items() if text.strip(',"\n')}


def _write_as_csv(sheet: Any) -> str:
    sheet.reset_dimensions()  # Some programs record too few rows.
    rows = [list(map(_spell_cell, row)) for row in sheet.iter_rows(values_only=True)]
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue()


def _spell_cell(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else re.sub(r"\r\n?|\n", LINE_BREAK_IN_SHEET, str(value))
