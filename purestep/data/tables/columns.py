"""Finds the columns that hold a reader's fields: by the names that are stated, or else by the usual ones."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from purestep.data.tables.plan import Plan, join_flags
from purestep.data.tables.reading_settings import FIELD_NAMES_IN_FLAG
from purestep.utils.errors import UserError, join_some, require

# For each field, the usual names of its column, most telling first.
Columns = Mapping[str, Sequence[str]]
# For each field that a table has, the indices of its columns in the header.
ColumnIndices = dict[str, list[int]]
# Where a row stands, such as "captions.csv, line 7", and its fields or what is wrong with it.
Row = tuple[str, dict[str, Any] | UserError]
# JSON values, each after where it stands.
Objects = Iterable[tuple[str, Any]]

# A field that stands for all columns which no other field takes, as a dictionary by their names.
OTHER = "other columns"
# These may hold several values: as a list, also written out in a cell, or in several columns.
LIST_FIELDS = ("caption", "label", "answers", "tags", "options")
# A wrong column for the image shows as missing files, but one for these would train without a word.
_CONTENT_FIELDS = ("caption", "label", "question", "conversation")


class MissingColumnError(UserError):
    """The error for a table that has no column for a needed field."""


class RowError(UserError):
    """What is wrong with a row.

    Attributes:
        fields: those of the row's fields that could be read. They may tell its split and its image.
    """

    def __init__(self, message: object, fields: Mapping[str, Any]) -> None:
        super().__init__(str(message))
        self.fields = fields


class MultiColumnValues(list[Any]):
    """The values of a field that has several columns, without the blank ones.

    Attributes:
        by_column: all values, also the blank ones, by their columns' names.
    """

    def __init__(self, by_column: dict[str, Any]) -> None:
        super().__init__(value for value in by_column.values() if value not in (None, ""))
        self.by_column = by_column


def combine_values(names: Sequence[str], values: Sequence[Any]) -> Any:
    """Returns a field's value in one row, given the `names` of its columns and their `values`."""
    if len(values) == 1:
        return values[0]
    return MultiColumnValues(dict(zip(names, values, strict=True)))


def plain_name(column: str) -> str:
    """Returns a `column`'s name as names are compared: "Image Name" becomes "image_name"."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", column).strip().lower())


def find_columns(header: Sequence[str], columns: Columns, plan: Plan) -> ColumnIndices:
    """Returns the indices of the columns of each field that a table has.

    Args:
        header: the names of the table's columns.
        columns: the fields to look for, with the usual names of their columns.
        plan: has the columns that the user has stated. Nothing is recorded in it.

    Example:
        >>> header = ["Image", "caption_1", "caption_2"]
        >>> find_columns(header, {"file": ["image"], "caption": ["caption"]}, Plan())
        {'file': [0], 'caption': [1, 2]}
    """
    indices: ColumnIndices = {}
    unstated_fields = []
    for field in columns:
        stated_names = plan.settings.columns_of(field)
        if stated_names is None:
            unstated_fields.append(field)
            continue
        matches = [_match_stated_name(header, name) for name in stated_names]
        if matches and all(matches):
            indices[field] = list(dict.fromkeys(index for match in matches for index in match))

    taken = set()
    for field, field_indices in indices.items():
        if field not in ("file", "id"):  # One column may give both.
            taken.update(field_indices)
    free_names = ["" if index in taken else plain_name(name) for index, name in enumerate(header)]
    for field in unstated_fields:
        if matches := _match_usual_names(free_names, field, columns[field]):
            indices[field] = matches[0]
    return {field: indices[field] for field in columns if field in indices}


def _match_stated_name(header: Sequence[str], stated_name: str) -> list[int]:
    """Returns the columns with exactly that name, or else in another spelling, or else as a pattern."""
    if exact := [index for index, name in enumerate(header) if name == stated_name]:
        return exact
    plain_names = [plain_name(name) for name in header]
    wanted = plain_name(stated_name)
    if respelled := [index for index, name in enumerate(plain_names) if name == wanted]:
        return respelled
    return [index for index, name in enumerate(plain_names) if fnmatchcase(name, wanted)]


def _match_usual_names(plain_names: list[str], field: str, usual_names: Sequence[str]) -> list[list[int]]:
    """Returns, for each usual name that is there, its column, or its numbered columns for a list field."""
    if field in LIST_FIELDS:
        plain_names = [re.sub(r"_?\d+$", "", name) for name in plain_names]
    matches = []
    for usual_name in usual_names:
        if indices := [index for index, name in enumerate(plain_names) if name == usual_name]:
            matches.append(indices if field in LIST_FIELDS else indices[:1])
    return matches


def list_needed_fields(columns: Columns, required: Sequence[str], plan: Plan) -> list[str]:
    """Returns the fields of `columns` that are `required`, or for which the `plan` has a stated column."""
    return [field for field in columns if field in required or plan.settings.columns_of(field)]


def find_other_columns(header: Sequence[str], indices: ColumnIndices, plan: Plan) -> dict[str, int]:
    """Returns the index of each column that a row keeps under the field `OTHER`, by its name.

    Args:
        header: the names of the table's columns.
        indices: the columns that hold fields.
        plan: says whether those are kept there too.
    """
    return _find_unused_columns(header, {} if plan.keeps_all_columns else indices)


def _find_unused_columns(header: Sequence[str], indices: ColumnIndices) -> dict[str, int]:
    used = {index for field_indices in indices.values() for index in field_indices}
    return {name.strip(): index for index, name in enumerate(header) if index not in used and name.strip()}


def record_columns(
    header: Sequence[str], indices: ColumnIndices, columns: Columns, plan: Plan, path: Path
) -> None:
    """Records the chosen columns in the plan, with a doubt where another column is as plausible.

    Args:
        header: the names of the table's columns.
        indices: what `find_columns` has chosen.
        columns: the fields, with the usual names of their columns.
        plan: the plan to record them in.
        path: the table's file, for messages.
    """
    unused = _find_unused_columns(header, indices)
    for field, field_indices in indices.items():
        chosen = [header[index].strip() for index in field_indices]
        plan.columns[field] = list(dict.fromkeys([*plan.columns.get(field, []), *chosen]))
        plan.used_columns.update(chosen)
        takes_several = field in LIST_FIELDS or (field == "file" and plan.kind == "conversations")
        require(
            len(chosen) == 1 or takes_several,
            f"--columns gives the {FIELD_NAMES_IN_FLAG.get(field)} several columns of {path}: "
            f"{join_some(chosen)}. It takes one.",
        )
        if field not in _CONTENT_FIELDS or plan.settings.columns_of(field) is not None:
            continue

        plain_names = [plain_name(name) for name in header]
        matches = _match_usual_names(plain_names, field, columns[field])
        rivals = [match for match in matches if header[match[0]].strip() in unused]
        if plain_names[field_indices[0]].startswith(field):  # Only "captions" is as plausible as "caption".
            rivals = [match for match in rivals if plain_names[match[0]].startswith(field)]
        if rivals:
            flags = []
            for match in (field_indices, *rivals):
                flags.append("--columns=" + ",".join(f"{field}={header[index].strip()}" for index in match))
            plan.add_doubt(f"{path} has several columns that could hold the {field}.", flags)
    plan.pass_over_columns(unused)


def make_missing_column_error(
    header: Sequence[str], columns: Columns, required: Sequence[str], plan: Plan, path: Path
) -> MissingColumnError:
    """Returns the error for a table that lacks a needed column.

    Args:
        header: the names of the table's columns.
        columns: the fields, with the usual names of their columns.
        required: the fields that the table must have.
        plan: gets the columns that are there, since they hint at what else the table could hold.
        path: the table's file.
    """
    indices = find_columns(header, columns, plan)
    for field, field_indices in indices.items():
        plan.columns[field] = [header[index] for index in field_indices]
    descriptions = []
    pairs = []
    for field in list_needed_fields(columns, required, plan):
        if field not in indices:
            name_in_flag = FIELD_NAMES_IN_FLAG.get(field, field)
            sought = plan.settings.columns_of(field) or columns[field]
            descriptions.append(f"the {name_in_flag} ({', '.join(sought)})")
            pairs.append(f"{name_in_flag}=NAME")
    flag = join_flags([f"--columns={','.join(pairs)}"])
    advice = " If it has no header, give each column's number." if plan.format == "csv" else ""
    present = join_some([repr(name.strip()[:40]) for name in header if name.strip()], 30)
    return MissingColumnError(
        f"{path} has no column for {' or for '.join(descriptions)}. Its columns are {present}. Say which is "
        f"which with {flag}, or in gin with Data.columns.{advice}"
    )


class _Layout(NamedTuple):
    """How the fields are picked out of the JSON objects that have one sequence of keys."""

    keys_by_field: dict[str, list[str]]
    other_keys: list[str]
    absent_fields: list[str]


def object_rows(
    objects: Objects,
    columns: Columns,
    required: Sequence[str],
    plan: Plan | None = None,
    path: Path = Path(),
) -> Iterator[Row]:
    """Yields a row for each JSON object. The objects' keys are the columns, and may differ among them.

    Args:
        objects: the objects, each after where it stands.
        columns: the fields to pick, with the usual names of their keys.
        required: the fields without which a row is broken.
        plan: is given if these are a file's main rows, whose columns the user can state. It gets the choice.
        path: that file, for messages.

    Raises:
        MissingColumnError: if there is a `plan`, and no object has all needed fields.
    """
    active_plan = plan or Plan()
    layouts: dict[tuple[str, ...], _Layout] = {}
    for where, item in objects:
        if not isinstance(item, dict):
            yield where, item if isinstance(item, UserError) else UserError("it is not a JSON object.")
            continue
        keys = tuple(item)
        if keys not in layouts:
            layouts[keys] = _find_layout(keys, columns, required, active_plan, path)
        keys_by_field, other_keys, absent_fields = layouts[keys]
        row = {}
        for field, field_keys in keys_by_field.items():
            row[field] = combine_values(field_keys, [_restore_integer(item[key]) for key in field_keys])
        if absent_fields:
            problem = f"it has no {' or '.join(absent_fields)}, but {join_some(keys) or 'no keys'}."
            yield where, RowError(problem, row)
            continue
        if other_keys:
            row[OTHER] = {key: item[key] for key in other_keys}
        yield where, row
    if plan and layouts and all(layout.absent_fields for layout in layouts.values()):
        raise make_missing_column_error(next(iter(layouts)), columns, required, plan, path)


def _find_layout(
    keys: tuple[str, ...], columns: Columns, required: Sequence[str], plan: Plan, path: Path
) -> _Layout:
    indices = find_columns(keys, columns, plan)
    keys_by_field = {field: [keys[index] for index in indices[field]] for field in indices}
    other_keys = []
    if OTHER in columns:
        other_keys = [keys[index] for index in find_other_columns(keys, indices, plan).values()]
    needed_fields = list_needed_fields(columns, required, plan)
    absent_fields = [FIELD_NAMES_IN_FLAG.get(field, field) for field in needed_fields if field not in indices]
    if not absent_fields:
        record_columns(keys, indices, columns, plan, path)
    return _Layout(keys_by_field, other_keys, absent_fields)


def _restore_integer(value: Any) -> Any:
    """Returns 4 for 4.0, which is how pandas writes an id or a label. Any other value stays as it is."""
    return int(value) if type(value) is float and value.is_integer() else value
