"""What every annotation format is read into: images, each with the items that are said about it."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from purestep.data.containers.records import Embedded
from purestep.data.images.finding import IMAGE_SUFFIXES
from purestep.data.tables.columns import OTHER, Row
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import SPLITS as SPLITS
from purestep.utils.errors import UserError, listed, require

FILE_COLUMNS = (
    "file_name", "filename", "image", "image_name", "image_path", "image_file", "img", "file", "path",
)  # fmt: skip
IMAGE_COLUMNS = {
    "file": (*FILE_COLUMNS, "image_id", "id"), "id": ("image_id",), "split": ("split",),
}  # fmt: skip


@dataclass(slots=True)
class Entry:
    """One image. Its `items` are JSON values: captions, labels or questions.

    `split` is None where the file doesn't say. `regions` names the file of its regions, where that differs.
    `columns` is empty, or has for each item the other columns of its row. `location` is for an image that a
    container holds: it says where its bytes lie, and `file` is then only its name.

    A conversation may have no image or several. Then `pictures` lists them, and `file` names the whole.
    """

    id: int | str
    file: str
    items: list[Any]
    split: str | None = None
    regions: str | None = None
    columns: Sequence[dict[str, Any]] = ()
    location: str | None = None
    pictures: list["Entry"] | None = None

    def image_entries(self) -> list["Entry"]:
        """Returns an entry for each of its images."""
        return [self] if self.pictures is None else self.pictures

    def extend(self, items: list[Any], columns: Sequence[dict[str, Any]]) -> None:
        if columns or self.columns:
            self.columns = [*(self.columns or [{}] * len(self.items)), *(columns or [{}] * len(items))]
        if self.items:
            self.items += items
        else:
            self.items = list(items)  # `+=` would leave room for three more, in each of a million entries.


class Fault(NamedTuple):
    """An example that can't be used. `split` and `file`, its image's name, are None if they aren't known."""

    message: str
    split: str | None = None
    file: str | None = None


@dataclass
class Annotations:
    """`broken` has the rows that couldn't be read. `classes` are those that a file declares."""

    format: str
    entries: list[Entry]
    broken: list[Fault] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    unlisted: list[Entry] = field(default_factory=list)  # those that the lists of the splits leave out
    item_columns: list[str] = field(default_factory=list)  # those that differ between an image's rows
    # For each column of numbers that could be read in two ways, a cell that shows it.
    unclear_columns: dict[str, str] = field(default_factory=dict)
    is_unlabelled: bool = False  # It only lists images, as for a test server.
    plan: Plan = field(default_factory=Plan)

    def all_entries(self) -> list[Entry]:
        """The entries, for a use that can't skip a row."""
        messages = [fault.message for fault in self.broken]
        require(not messages, f"{len(messages)} row(s) can't be read:{listed(messages)}")
        return self.entries


def grouped(
    format: str,
    rows: Iterable[Row],
    items_of: Callable[[dict[str, Any]], list[Any]],
    plan: Plan | None = None,
) -> Annotations:
    """One entry per image. `items_of(row)` raises a `UserError` for a row that is broken."""
    plan = plan or Plan()
    entries: dict[str | None, dict[str, Entry]] = {}  # by split, if an image may be in several
    broken = []
    for where, row in rows:
        try:
            if isinstance(row, UserError):
                raise row
            items = items_of(row)
            entry = _entry(row, plan)
        except UserError as error:
            broken.append(describe_broken_row(where, row, error, plan))
            continue
        by_name = entries.setdefault(entry.split if plan.stated.split_by == "row" else None, {})
        known = by_name.setdefault(entry.location or entry.file, entry)
        if known.split != entry.split:
            raise UserError(
                f"{where}: {entry.file} is in two splits, {known.split} and {entry.split}. If the data is "
                "split by row on purpose, give --split_by=row. If they are different images, in folders that "
                "a column names, give a pattern such as --image_path='{split}/{image}'."
            )
        known.extend(items, [row[OTHER]] * len(items) if OTHER in row else ())
    for by_name in entries.values():  # One image may be named both with and without its extension.
        for name in [name for name in by_name if stem(name) != name and stem(name) in by_name]:
            named, bare = by_name.get(name), by_name.get(stem(name))
            if named and bare and bare.split == named.split:
                named.extend(by_name.pop(stem(name)).items, bare.columns)
    return Annotations(format, [entry for by_name in entries.values() for entry in by_name.values()], broken)


def describe_broken_row(where: str, row: dict[str, Any] | UserError, error: UserError, plan: Plan) -> Fault:
    """Returns the row's fault, with its split and its image as far as they can be read."""
    fields = row if isinstance(row, dict) else getattr(row, "fields", {})
    file = composed(str(fields["file"])) if type(fields.get("file")) in (str, int) else None
    return Fault(f"{where}: {error}", plan.stated.split_for_name(str(fields.get("split"))), file)


def _entry(row: dict[str, Any], plan: Plan) -> Entry:
    """An image in a container may have no name or id yet."""
    file, split = row["file"], None
    if isinstance(file, list):
        require(len(file) == 1, f"it has {len(file)} images, and an example takes one.")
        file = file[0]
    if row.get("split") not in (None, ""):
        split = plan.stated.split_for_name(str(row["split"]))
        require(
            split, f"the split {row['split']!r} is not train, val or test. --split_names can say which it is."
        )
    regions = text_of(row["regions"], "file of regions") if row.get("regions") else None
    identifier: Any = row.get("id") if type(row.get("id")) in (str, int) else ""
    if isinstance(file, Embedded):
        return Entry(identifier, composed(file.name or ""), [], split, location=file.location)
    if type(file) not in (str, int) or not str(file).strip():
        raise UserError(f"the image should be a file name or an id, not {file!r:.80}.")
    name = composed(str(file).strip().replace("\\", "/").removeprefix("./"))
    name = re.sub(r"(\.\w{3,4})#\d+$", r"\1", name) if "#" in name else name  # Flickr8k numbers its captions.
    return Entry(name if identifier == "" else identifier, name, [], split, regions)


def list_images(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Returns an entry for each image of the entries, once for each name and content."""
    if all(entry.pictures is None for entry in entries) and not repeated_names(entries):
        return entries
    return list({(x.file, x.location): x for entry in entries for x in entry.image_entries()}.values())


def repeated_names(entries: Iterable[Entry]) -> list[str]:
    """Returns the names that several of the entries have."""
    names = sorted(entry.file for entry in entries)
    return list(dict.fromkeys(name for name, following in pairwise(names) if name == following))


def composed(name: str) -> str:
    """Joins accents to their letters. macOS stores them apart, and a keyboard doesn't."""
    return unicodedata.normalize("NFC", name)


def stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def text_of(value: Any, what: str, numbers: bool = False, as_written: bool = False) -> str:
    """Returns the text with single spaces, or else `as_written`. One that is only white space is "".

    With `numbers`, a number or a truth value counts as it is written in JSON.
    """
    if numbers and isinstance(value, int | float) and math.isfinite(value):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"the {what} should be text, not {value!r:.80}.")
    return value if as_written and not value.isspace() else " ".join(value.split())


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
