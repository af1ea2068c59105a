"""What every annotation format is read into: images, each with the items that are said about it."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from purestep.base.errors import UserError, listed, require
from purestep.data.containers.records import Embedded
from purestep.data.images.finding import IMAGE_SUFFIXES
from purestep.data.reading.columns import OTHER, Row
from purestep.data.reading.plan import Plan
from purestep.data.reading.stated import SPLITS as SPLITS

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
        self.items += items


@dataclass
class Annotations:
    """`broken` has a message for each row that couldn't be read. `classes` are those that a file declares."""

    format: str
    entries: list[Entry]
    broken: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    unlisted: list[Entry] = field(default_factory=list)  # those that the lists of the splits leave out
    item_columns: list[str] = field(default_factory=list)  # those that differ between an image's rows
    is_unlabelled: bool = False  # It only lists images, as for a test server.
    plan: Plan = field(default_factory=Plan)

    def all_entries(self) -> list[Entry]:
        """The entries, for a use that can't skip a row."""
        require(not self.broken, f"{len(self.broken)} row(s) can't be read:{listed(self.broken)}")
        return self.entries


def grouped(
    format: str,
    rows: Iterable[Row],
    items_of: Callable[[dict[str, Any]], list[Any]],
    plan: Plan | None = None,
) -> Annotations:
    """One entry per image. `items_of(row)` raises a `UserError` for a row that is broken."""
    plan = plan or Plan()
    entries: dict[tuple[str, str | None], Entry] = {}
    broken = []
    for where, row in rows:
        try:
            if isinstance(row, UserError):
                raise row
            items = items_of(row)
            entry = _entry(row, plan)
        except UserError as error:
            broken.append(f"{where}: {error}")
            continue
        key = (entry.location or entry.file, entry.split if plan.stated.split_by == "row" else None)
        known = entries.setdefault(key, entry)
        require(
            known.split == entry.split,
            f"{where}: {entry.file} is in two splits, {known.split} and {entry.split}. If the data is split "
            "by row on purpose, give --split_by=row.",
        )
        known.extend(items, [row[OTHER]] * len(items) if OTHER in row else ())
    for (name, part), entry in list(entries.items()):  # One image, named both with and without its extension.
        bare = entries.get((stem(name), part))
        if bare and bare is not entry and bare.split == entry.split:
            entry.extend(entries.pop((stem(name), part)).items, bare.columns)
    return Annotations(format, list(entries.values()), broken)


def _entry(row: dict[str, Any], plan: Plan) -> Entry:
    """An image in a container may have no name or id yet."""
    file, split = row["file"], None
    if isinstance(file, list):
        require(len(file) == 1, f"it has {len(file)} images, and an example takes one.")
        file = file[0]
    if row.get("split") not in (None, ""):
        split = plan.stated.split_called(str(row["split"]))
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


def list_images(entries: Iterable[Entry]) -> list[Entry]:
    """Returns an entry for each image of the entries, once for each name and content."""
    return list({(x.file, x.location): x for entry in entries for x in entry.image_entries()}.values())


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
