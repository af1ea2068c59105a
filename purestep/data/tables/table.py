"""A file of rows, in any syntax: CSV, an Excel workbook, JSONL or JSON."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from purestep.data.tables.columns import OTHER, Columns, Row, RowError, find_columns, object_rows
from purestep.data.tables.csv_rows import delimited_rows, parsed
from purestep.data.tables.plan import Plan
from purestep.data.tables.workbooks import WORKBOOK_SUFFIXES, read_sheets
from purestep.utils.errors import UserError, require, some
from purestep.utils.files import numbered_lines, parse_json, require_short_lines

Objects = Iterable[tuple[str, Any]]  # JSON values, each with where it stands

_JSON_START = re.compile(r'\{|\[\s*(?:[\[\]{"]|$)')
_FIRST_ROWS = 100
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


@dataclass(frozen=True)
class Table:
    """Its content is the `text` of "csv" and "jsonl", the `document` of "json", the `sheets` of "xlsx", or
    the `objects` of a container."""

    path: Path
    format: str
    plan: Plan
    text: str = ""
    document: Any = None
    sheets: Mapping[str, str] = field(default_factory=dict)
    objects: Callable[[], Objects] | None = None
    renamed: Columns = field(default_factory=dict)  # These stand in for the fields' usual names.
    no_images: Sequence[str] = ()  # usual names of the image's column that mean something else here
    has_text_cells: bool = False  # The `objects` were made from a CSV file's rows.

    @staticmethod
    def read(path: Path, plan: Plan | None = None) -> "Table":
        plan = plan or Plan()
        require(
            path.suffix.lower() not in OTHER_SPREADSHEETS,
            f"purestep can't read {path.suffix} files such as {path}. Save it as .xlsx or as CSV.",
        )
        if plan.stated.has_format("xlsx") or path.suffix.lower() in WORKBOOK_SUFFIXES:
            plan.files[path], plan.format = "", "xlsx"
            return Table(path, "xlsx", plan, sheets=read_sheets(path))
        text = plan.text(path)
        require(text.strip(), f"{path} is empty.")
        stated = next(filter(plan.stated.has_format, ("csv", "jsonl", "json")), None)
        plan.format = format = stated or _syntax(text.lstrip(), path)
        if format == "json":
            document = parse_json(text, path)
            require(isinstance(document, list | dict), f"{path} should hold a JSON list or object.")
            return Table(path, format, plan, document=document)
        require_short_lines(text, path)
        return Table(path, format, plan, text)

    def trial(self) -> "Table":
        return replace(self, plan=self.plan.trial())

    def has(self, columns: Columns) -> bool:
        """Whether the first row has all of these."""
        try:
            return isinstance(next(self.trial().rows(columns, list(columns)), ("", None))[1], dict)
        except UserError:
            return False

    def rows(self, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
        """Of the `required` fields, "file" comes first if it is among them, and the content last."""
        columns = {name: self.renamed.get(name, known) for name, known in columns.items()}
        if "file" in columns:
            columns["file"] = [name for name in columns["file"] if name not in self.no_images]
        if self.objects:
            # Without a needed column, the error shouldn't wait for the last of a million rows.
            deque(
                object_rows(islice(self.objects(), _FIRST_ROWS), columns, required, self.plan, self.path), 0
            )
            rows = object_rows(self.objects(), columns, required, self.plan, self.path)
            return map(_parse_cells, rows) if self.has_text_cells else rows
        if self.format == "csv":
            return delimited_rows(self.text, self.path, columns, required, self.plan)
        if self.format == "xlsx":
            return self._sheet_rows(columns, required)
        if self.format == "jsonl":
            objects = _json_lines(self.text, self.path)
        elif isinstance(self.document, list):
            objects = json_items(self.document, str(self.path))
        elif "file" not in columns or self._is_one_row(columns, required):
            objects = [(f"{self.path}, line 1", self.document)]  # JSONL of a single line.
        else:
            return self._nested_rows(columns, required)
        return object_rows(objects, columns, required, self.plan, self.path)

    def whole_rows(self, names: Sequence[str], plan: Plan | None = None) -> Objects:
        """Yields each row with all of its columns, under their own names, or what is wrong with the row.

        One of the `names` must be a column's, since that tells a header from a title. A `plan` gets the
        choice among sheets and keys.
        """
        if self.objects:
            yield from self.objects()
            return
        is_by_number = all(name.isdecimal() for name in names)
        stated = replace(self.plan.stated, columns={"image": names} if is_by_number else None)
        trial = replace(self.plan.trial(), stated=stated, keeps_all_columns=True)
        for where, row in replace(self, plan=trial).rows({"file": names, OTHER: ()}, ["file"]):
            if isinstance(row, dict):
                row = row.get(OTHER, {}) | ({"split": row["split"]} if row.get("split") else {})
            yield where, row
        if plan:
            plan.doubts += trial.doubts
            plan.splits_from += trial.splits_from

    def _is_one_row(self, columns: Columns, required: Sequence[str]) -> bool:
        found = find_columns(list(self.document), columns, self.plan)
        is_flat = not any(map(_holds_objects, self.document.values()))
        return found.keys() >= set(required) or (is_flat and required[-1] in found)

    def _is_whole(self, item: Any, columns: Columns, required: Sequence[str]) -> bool:
        return isinstance(item, dict) and find_columns(list(item), columns, self.plan).keys() >= set(required)

    def _sheet_rows(self, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
        plan, stated = self.plan, self.plan.stated
        require(self.sheets, f"{self.path} is empty.")
        require(
            stated.sheet in (None, *self.sheets),
            f"{self.path} has no sheet {stated.sheet!r}. Its sheets: {some(list(self.sheets), 20)}.",
        )
        tables = {
            name: Table(Path(f"{self.path}, sheet {name}"), "csv", plan, text)
            for name, text in self.sheets.items()
        }
        fitting = [name for name, table in tables.items() if table.has({x: columns[x] for x in required})]
        names = [stated.sheet] if stated.sheet else fitting or list(tables)[:1]
        are_splits = len(names) > 1 and all(map(stated.split_of_folder, names))
        if len(names) > 1 and not are_splits:
            plan.doubt(
                f"Several sheets of {self.path} could be meant.", (f"--sheet={name}" for name in names)
            )
            names = names[:1]
        plan.passed_over += [f"the sheet {name!r}" for name in tables if name not in names]
        plan.splits_from += ["the names of the sheets"] * are_splits
        for name in names:
            rows = tables[name].rows(columns, required)
            yield from _in_split(rows, stated.split_of_folder(name) if are_splits else None)

    def _nested_rows(self, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
        """Of a JSON object whose keys are splits, or images, or of which one key wraps the rows."""
        plan, document = self.plan, self.document
        parts = {key: split for key in document if (split := plan.stated.split_for_name(key))}
        parts = {key: split for key, split in parts.items() if isinstance(document[key], list | dict)}
        plan.splits_from += ["the keys of the JSON object"] * bool(parts)
        wrapped = [
            key
            for key, own in document.items()
            if isinstance(own, list) and own and self._is_whole(own[0], columns, required)
        ]
        if parts or len(wrapped) == 1:
            plan.passed_over += [f"the key {key!r}" for key in document if key not in (parts or wrapped)]
            for key in parts or wrapped:
                own, where = document[key], f"{self.path}, key {key!r}"
                rows = (
                    object_rows(json_items(own, where), columns, required, plan, self.path)
                    if isinstance(own, list)
                    else self._keyed_rows(own.items(), columns, required)
                )
                yield from _in_split(rows, parts.get(key))
        else:
            yield from self._keyed_rows(_outermost_pairs(plan.trial().text(self.path)), columns, required)

    def _keyed_rows(self, pairs: Objects, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
        """The keys make a column named "key", and what isn't an object one named "value"."""

        def objects() -> Objects:
            for key, value in pairs:
                items = value if isinstance(value, list) else [value]
                for item in items if _holds_objects(value) else [{"value": value}]:
                    yield f"{self.path}, key {key!r}", {"key": key} | item if isinstance(item, dict) else item

        files, content = [name for name in columns["file"] if name != "id"], required[-1]
        bare = ["value"] * (content in ("caption", "label"))
        keys = [] if "key" in self.no_images else ["key"]
        columns = {**columns, content: (*columns[content], *bare), "file": (*files, *keys)}
        return object_rows(objects(), columns, required, self.plan, self.path)


def _syntax(start: str, path: Path) -> str:
    named = {suffix.lower() for suffix in path.suffixes}
    first, _, rest = start[: 1 << 21].partition("\n")
    is_lines = first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")
    if is_lines or (".jsonl" in named and first.startswith("{") and first.strip() != "{" and rest.strip()):
        return "jsonl"
    is_json = named & {".json", ".jsonl"} or (_JSON_START.match(start) and not named & {".csv", ".tsv"})
    return "json" if is_json else "csv"


def _holds_objects(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def _outermost_pairs(text: str) -> list[tuple[str, Any]]:
    """A dictionary would lose a repeated key."""
    latest: list[tuple[str, Any]] = []

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        latest[:] = pairs
        return dict(pairs)

    json.loads(text, object_pairs_hook=keep)
    return latest


def _in_split(rows: Iterator[Row], split: str | None) -> Iterator[Row]:
    for where, row in rows:
        if isinstance(row, dict):
            yield where, row | {"split": row.get("split") or split}
        else:
            yield where, RowError(row, {"split": split, **getattr(row, "fields", {})})


def _parse_cells(pair: Row) -> Row:
    where, row = pair
    if not isinstance(row, dict):
        return pair
    return where, {field: parsed(field, x) if isinstance(x, str) else x for field, x in row.items()}


def _json_lines(text: str, path: Path) -> Objects:
    for number, line in numbered_lines(text):
        where = f"{path}, line {number}"
        try:
            yield where, parse_json(line, path, number)
        except UserError as error:
            yield where, UserError(str(error).removeprefix(f"{where}: "))


def json_items(items: Any, where: str) -> list[tuple[str, Any]]:
    require(isinstance(items, list), f"{where} is not a list.")
    return [(f"{where}, entry {number}", item) for number, item in enumerate(items, 1)]
