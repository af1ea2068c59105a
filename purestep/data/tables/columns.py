"""Finds a table's columns: by the names that are stated, or else by their usual ones."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from purestep.data.tables.plan import Plan, either
from purestep.data.tables.reading_settings import FIELDS
from purestep.utils.errors import UserError, require, some

# For each field, the column names that may hold it, most telling first.
Columns = Mapping[str, Sequence[str]]
# Where a row stands, such as "captions.csv, line 7", and its fields or what is wrong with it.
Row = tuple[str, dict[str, Any] | UserError]

# A field that stands for all columns which no other field takes, as a dictionary by their names.
OTHER = "other columns"
# These may hold several values: as a list, also written out in a cell, or in several columns.
LIST_FIELDS = ("caption", "label", "answers", "tags", "options")
# A wrong column for the image shows as missing files, but one for these would train without a word.
_CONTENT_FIELDS = ("caption", "label", "question", "conversation")
_NAMES = {field: name for name, field in FIELDS.items()}


class RowError(UserError):
    """What is wrong with a row, and those of its fields that could be read, which may tell its split."""

    def __init__(self, message: object, fields: Mapping[str, Any]) -> None:
        super().__init__(str(message))
        self.fields = fields


class Several(list[Any]):
    """The values of a field that has several columns, without the blank ones. `by_column` has them all."""

    def __init__(self, by_column: dict[str, Any]) -> None:
        super().__init__(value for value in by_column.values() if value not in (None, ""))
        self.by_column = by_column


def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", column).strip().lower())


def _usual(names: list[str], field: str, known: Sequence[str]) -> list[list[int]]:
    """For each of the `known` names that is there, its column or its numbered ones."""
    among = [re.sub(r"_?\d+$", "", name) for name in names] if field in LIST_FIELDS else names
    found = ([index for index, own in enumerate(among) if own == name] for name in known)
    return [own if field in LIST_FIELDS else own[:1] for own in found if own]


def _named(header: Sequence[str], name: str) -> list[int]:
    names, wanted = list(map(plain_name, header)), plain_name(name)
    return (
        [index for index, own in enumerate(header) if own == name]
        or [index for index, own in enumerate(names) if own == wanted]
        or [index for index, own in enumerate(names) if fnmatchcase(own, wanted)]
    )


def find_columns(header: Sequence[str], columns: Columns, plan: Plan) -> dict[str, list[int]]:
    """For each field that is there, the indices of its columns."""
    found, usual = {}, []
    for field in columns:
        stated = plan.stated.columns_of(field)
        if stated is None:
            usual.append(field)
        elif stated and all(each := [_named(header, name) for name in stated]):
            found[field] = list(dict.fromkeys(index for own in each for index in own))
    taken = {index for field, own in found.items() for index in own if field not in ("file", "id")}
    names = ["" if index in taken else plain_name(name) for index, name in enumerate(header)]
    found |= {field: own[0] for field in usual if (own := _usual(names, field, columns[field]))}
    return {field: found[field] for field in columns if field in found}


def needed(columns: Columns, required: Sequence[str], plan: Plan) -> list[str]:
    """A field whose column is stated must be there too."""
    return [field for field in columns if field in required or plan.stated.columns_of(field)]


def unused(header: Sequence[str], indices: Mapping[str, list[int]]) -> dict[str, int]:
    used = {index for own in indices.values() for index in own}
    return {name.strip(): index for index, name in enumerate(header) if index not in used and name.strip()}


def other_columns(header: Sequence[str], indices: Mapping[str, list[int]], plan: Plan) -> dict[str, int]:
    """Returns the index of each column that a row keeps under the field `OTHER`."""
    return unused(header, {} if plan.keeps_all_columns else indices)


def enter_columns(
    header: Sequence[str], indices: Mapping[str, list[int]], columns: Columns, plan: Plan, path: Path
) -> None:
    """Enters the choice in the plan, with a doubt where another column is as plausible."""
    names, left = list(map(plain_name, header)), unused(header, indices)
    for field, own in indices.items():
        chosen = [header[index].strip() for index in own]
        plan.columns[field] = list(dict.fromkeys([*plan.columns.get(field, []), *chosen]))
        plan.used_columns.update(chosen)
        require(
            len(own) == 1 or field in LIST_FIELDS or (field == "file" and plan.kind == "conversations"),
            f"--columns gives the {_NAMES.get(field)} several columns of {path}: {some(chosen)}. "
            "It takes one.",
        )
        if field in _CONTENT_FIELDS and plan.stated.columns_of(field) is None:
            rivals = [
                each for each in _usual(names, field, columns[field]) if header[each[0]].strip() in left
            ]
            if names[own[0]].startswith(field):  # Only "captions" is as plausible as "caption".
                rivals = [each for each in rivals if names[each[0]].startswith(field)]
            if rivals:
                options = [[header[index].strip() for index in each] for each in (own, *rivals)]
                plan.doubt(
                    f"{path} has several columns that could hold the {field}.",
                    (f"--columns={','.join(f'{field}={name}' for name in each)}" for each in options),
                )
    plan.passed_over += [f"the column {name!r}" for name in left]


def lacking(
    header: Sequence[str], columns: Columns, required: Sequence[str], plan: Plan, path: Path
) -> UserError:
    """The error for a table without a needed column. The plan gets those that it has."""
    indices = find_columns(header, columns, plan)
    plan.columns |= {field: [header[index] for index in own] for field, own in indices.items()}
    fields = [field for field in needed(columns, required, plan) if field not in indices]
    wanted = (
        f"the {_NAMES.get(field, field)} ({', '.join(plan.stated.columns_of(field) or columns[field])})"
        for field in fields
    )
    flag = either([f"--columns={','.join(f'{_NAMES.get(field, field)}=NAME' for field in fields)}"])
    numbers = " If it has no header, give each column's number." if plan.format == "csv" else ""
    present = some([repr(name.strip()[:40]) for name in header if name.strip()], 30)
    return UserError(
        f"{path} has no column for {' or for '.join(wanted)}. Its columns are {present}. Say which is which "
        f"with {flag}, or in gin with Data.columns.{numbers}"
    )


def one_or_several(names: Sequence[str], values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else Several(dict(zip(names, values, strict=True)))


def object_rows(
    objects: Iterable[tuple[str, Any]],
    columns: Columns,
    required: Sequence[str],
    plan: Plan | None = None,
    path: Path = Path(),
) -> Iterator[Row]:
    """Picks the fields out of JSON objects, each given with where it stands.

    With the `plan` and the `path` of their file, they are that file's rows, whose columns can be stated.
    """
    own_plan, is_any_whole = plan or Plan(), False
    wanted = needed(columns, required, own_plan)
    layouts: dict[tuple[str, ...], tuple[dict[str, list[str]], list[str], list[str]]] = {}
    for where, item in objects:
        if not isinstance(item, dict):
            yield where, item if isinstance(item, UserError) else UserError("it is not a JSON object.")
            continue
        layout = tuple(item)
        if layout not in layouts:
            indices = find_columns(layout, columns, own_plan)
            layouts[layout] = (
                {field: [layout[index] for index in own] for field, own in indices.items()},
                [
                    layout[index]
                    for index in other_columns(layout, indices, own_plan).values()
                    if OTHER in columns
                ],
                [_NAMES.get(field, field) for field in wanted if field not in indices],
            )
            if not layouts[layout][2]:
                is_any_whole = True
                enter_columns(layout, indices, columns, own_plan, path)
        keys, others, absent = layouts[layout]
        row = {field: one_or_several(own, [_whole(item[key]) for key in own]) for field, own in keys.items()}
        if absent:
            yield where, RowError(f"it has no {' or '.join(absent)}, but {some(layout) or 'no keys'}.", row)
        else:
            yield where, (row | {OTHER: {key: item[key] for key in others}}) if others else row
    if plan and layouts and not is_any_whole:
        raise lacking(next(iter(layouts)), columns, required, plan, path)


def _whole(value: Any) -> Any:
    """pandas writes an id or a label as 4.0."""
    return int(value) if type(value) is float and value.is_integer() else value
