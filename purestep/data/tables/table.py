"""A file of rows, in any syntax: CSV, an Excel workbook, JSONL or JSON.

`Table.read` decodes a file and tells its syntax. `Table.rows` then gives each row as a dictionary of the
fields that a reader asks for, whatever the file calls its columns. The readers in `data/formats/` turn those
rows into annotations: for captions, go on with `read_caption_table` in `data/formats/caption_formats.py`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from purestep.data.tables.columns import OTHER, Columns, Objects, Row, object_rows
from purestep.data.tables.csv_rows import parse_cell, read_csv_rows
from purestep.data.tables.json_rows import parse_json_lines, put_rows_in_split, read_document_rows
from purestep.data.tables.plan import Plan
from purestep.data.tables.workbooks import WORKBOOK_SUFFIXES, read_sheets
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.files import parse_json, require_short_lines

# How many rows are looked at to tell a table's layout.
FIRST_ROWS = 100
UNREADABLE_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_JSON_START = re.compile(r'\{|\[\s*(?:[\[\]{"]|$)')


@dataclass(frozen=True)
class Table:
    r"""A file of rows. Its content is in one of `text`, `document`, `sheets` and `objects`.

    Attributes:
        path: the file.
        format: "csv", "jsonl", "json", "xlsx", or that of a container.
        plan: has the user's settings, and gets each choice that is made when rows are read.
        text: the content of a CSV or JSONL file.
        document: the parsed content of a JSON file.
        sheets: each sheet of a workbook as CSV text, by its name.
        objects: gives the rows of a container, or of a table that was joined or otherwise changed.
        column_overrides: for some fields, the names that stand in for their columns' usual ones.
        non_image_columns: usual names of the image's column that mean something else in this table.
        has_text_cells: whether the `objects` were made from a CSV file's rows, and so still need parsing.

    Example:
        >>> table = Table(Path("captions.csv"), "csv", Plan(), text="Image,Text\ncat.jpg,A cat.")
        >>> list(table.rows({"file": ["image"], "caption": ["caption", "text"]}, ["file", "caption"]))
        [('captions.csv, line 2', {'file': 'cat.jpg', 'caption': 'A cat.'})]
    """

    path: Path
    format: str
    plan: Plan
    text: str = ""
    document: Any = None
    sheets: Mapping[str, str] = field(default_factory=dict)
    objects: Callable[[], Objects] | None = None
    column_overrides: Columns = field(default_factory=dict)
    non_image_columns: Sequence[str] = ()
    has_text_cells: bool = False

    @staticmethod
    def read(path: Path, plan: Plan | None = None) -> "Table":
        """Reads the file at `path`, and records it and its syntax in the `plan`."""
        plan = plan or Plan()
        require(
            path.suffix.lower() not in UNREADABLE_SPREADSHEETS,
            f"purestep can't read {path.suffix} files such as {path}. Save it as .xlsx or as CSV.",
        )
        if plan.settings.has_format("xlsx") or path.suffix.lower() in WORKBOOK_SUFFIXES:
            plan.files[path] = ""
            plan.format = "xlsx"
            return Table(path, "xlsx", plan, sheets=read_sheets(path))
        text = plan.read_text(path)
        require(text.strip(), f"{path} is empty.")
        plan.format = _choose_syntax(text, path, plan)
        if plan.format == "json":
            document = parse_json(text, path)
            require(isinstance(document, list | dict), f"{path} should hold a JSON list or object.")
            return Table(path, plan.format, plan, document=document)
        require_short_lines(text, path)
        return Table(path, plan.format, plan, text)

    def rows(self, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
        """Returns an iterator over the rows: where each stands, and its fields or what is wrong with it.

        Args:
            columns: the fields to pick, with the usual names of their columns. The user may state others.
            required: the fields that each row needs. "file" comes first if it is among them, and the content,
                such as "caption", comes last.

        Raises:
            MissingColumnError: if the table has no column for a needed field.
        """
        columns = {name: self.column_overrides.get(name, usual) for name, usual in columns.items()}
        if "file" in columns:
            columns["file"] = [name for name in columns["file"] if name not in self.non_image_columns]
        if self.objects:
            return self._read_object_rows(self.objects, columns, required)
        if self.format == "csv":
            # It finds the separator and the header, and yields such as ("a.csv, line 2", {"file": "cat.jpg",
            # "caption": "A cat."}).
            return read_csv_rows(self.text, self.path, columns, required, self.plan)
        if self.format == "xlsx":
            return self._read_sheet_rows(columns, required)
        if self.format == "jsonl":
            objects = parse_json_lines(self.text, self.path)
            return object_rows(objects, columns, required, self.plan, self.path)
        may_key_name_image = "key" not in self.non_image_columns
        return read_document_rows(self.document, self.path, columns, required, self.plan, may_key_name_image)

    def whole_rows(self, names: Sequence[str], plan: Plan | None = None) -> Objects:
        """Yields each row with all of its columns, under their own names, or what is wrong with the row.

        Args:
            names: plain names of which one must be a column's, since that tells a header from a title.
            plan: gets the choice among sheets and keys. The table's own plan gets nothing.
        """
        if self.objects:
            yield from self.objects()
            return
        is_by_number = all(name.isdecimal() for name in names)
        settings = replace(self.plan.settings, columns={"image": names} if is_by_number else None)
        trial = replace(self.plan.make_trial(), settings=settings, keeps_all_columns=True)
        for where, row in replace(self, plan=trial).rows({"file": names, OTHER: ()}, ["file"]):
            if not isinstance(row, dict):
                yield where, row
                continue
            cells = row.get(OTHER, {})
            if row.get("split"):  # The name of its sheet, or the key above it, has given it.
                cells["split"] = row["split"]
            yield where, cells
        if plan:
            plan.doubts += trial.doubts
            plan.splits_from += trial.splits_from

    def make_trial(self) -> "Table":
        """Returns the same table with a trial plan, so that reading its rows records nothing in this one."""
        return replace(self, plan=self.plan.make_trial())

    def has_fields(self, columns: Columns) -> bool:
        """Returns whether the first row has every field of `columns`."""
        try:
            _, first_row = next(self.make_trial().rows(columns, list(columns)), ("", None))
        except UserError:
            return False
        return isinstance(first_row, dict)

    def _read_object_rows(
        self, objects: Callable[[], Objects], columns: Columns, required: Sequence[str]
    ) -> Iterator[Row]:
        # Without a needed column, the error shouldn't wait for the last of a million rows.
        list(object_rows(islice(objects(), FIRST_ROWS), columns, required, self.plan, self.path))
        rows = object_rows(objects(), columns, required, self.plan, self.path)
        return map(_parse_text_cells, rows) if self.has_text_cells else rows

    def _read_sheet_rows(self, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
        plan = self.plan
        settings = plan.settings
        require(self.sheets, f"{self.path} is empty.")
        require(
            settings.sheet in (None, *self.sheets),
            f"{self.path} has no sheet {settings.sheet!r}. Its sheets: {join_some(list(self.sheets), 20)}.",
        )
        tables = {
            name: Table(Path(f"{self.path}, sheet {name}"), "csv", plan, text)
            for name, text in self.sheets.items()
        }
        if settings.sheet:
            chosen = [settings.sheet]
        else:
            required_columns = {name: columns[name] for name in required}
            chosen = [name for name, table in tables.items() if table.has_fields(required_columns)]
        if not chosen:
            chosen = list(tables)[:1]  # Its error then names the missing column.

        are_splits = len(chosen) > 1 and all(map(settings.split_of_folder, chosen))
        if are_splits:
            plan.splits_from.append("the names of the sheets")
        elif len(chosen) > 1:
            flags = [f"--sheet={name}" for name in chosen]
            plan.add_doubt(f"Several sheets of {self.path} could be meant.", flags)
            chosen = chosen[:1]
        for name in tables:
            if name not in chosen:
                plan.pass_over(f"the sheet {name!r}")
        for name in chosen:
            split = settings.split_of_folder(name) if are_splits else None
            yield from put_rows_in_split(tables[name].rows(columns, required), split)


def _choose_syntax(text: str, path: Path, plan: Plan) -> str:
    """Returns "csv", "jsonl" or "json": the stated one, or else what the text and the file's name suggest."""
    for syntax in ("csv", "jsonl", "json"):
        if plan.settings.has_format(syntax):
            return syntax
    text = text.lstrip()
    suffixes = {suffix.lower() for suffix in path.suffixes}
    first_line, _, rest = text[: 1 << 21].partition("\n")
    if first_line.startswith("{"):
        if first_line.rstrip().endswith("}") and rest.lstrip().startswith("{"):
            return "jsonl"
        if ".jsonl" in suffixes and first_line.strip() != "{" and rest.strip():
            return "jsonl"
    if suffixes & {".json", ".jsonl"}:
        return "json"
    if _JSON_START.match(text) and not suffixes & {".csv", ".tsv"}:
        return "json"
    return "csv"


def _parse_text_cells(placed_row: Row) -> Row:
    where, row = placed_row
    if not isinstance(row, dict):
        return placed_row
    return where, {
        name: parse_cell(name, value) if isinstance(value, str) else value for name, value in row.items()
    }
