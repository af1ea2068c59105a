"""The one form that every format is read into: an entry for each image, with the items said about it."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from typing import Any, NamedTuple

from purestep.data.containers.records import EmbeddedImage
from purestep.data.images.file_search import IMAGE_SUFFIXES
from purestep.data.tables.columns import OTHER, Row
from purestep.data.tables.plan import Plan
from purestep.utils.errors import UserError, list_some, require

FILE_COLUMNS = (
    "file_name", "filename", "image", "image_name", "image_path", "image_file", "img", "file", "path",
)  # fmt: skip
# The fields that say which image a row is about, with the usual names of their columns.
IMAGE_COLUMNS = {
    "file": (*FILE_COLUMNS, "image_id", "id"), "id": ("image_id",), "split": ("split",),
}  # fmt: skip


@dataclass(slots=True)
class Entry:
    """One image with its annotations, or the conversations about one list of images.

    Attributes:
        id: what predictions call the image. It is the name, unless the data gives an id.
        file: the image's name as the annotations give it. With `pictures`, it names the whole entry.
        items: the captions, labels or questions, as JSON values.
        split: "train", "val" or "test", or None while nothing has said which.
        regions: the name of the file of its regions, where that differs from the image's.
        columns: for each item the other columns of its row, or nothing.
        location: where the image's bytes lie, if a container holds them.
        pictures: the images of a conversation that has several or none. For any other entry it is None.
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
        """Appends `items`, with the other `columns` of each one's row if there are any."""
        if columns or self.columns:
            earlier_columns = self.columns or [{}] * len(self.items)
            new_columns = columns or [{}] * len(items)
            self.columns = [*earlier_columns, *new_columns]
        if self.items:
            self.items += items
        else:
            self.items = list(items)  # `+=` would leave room for three more, in each of a million entries.

    def keep_items(self, are_kept: Sequence[object]) -> None:
        """Drops each item for which `are_kept` has a false value, along with its columns."""
        self.columns = list(compress(self.columns, are_kept))
        self.items = list(compress(self.items, are_kept))


class Fault(NamedTuple):
    """An example that can't be used.

    Attributes:
        message: which example it is, and what is wrong with it.
        split: its split, if that is known.
        file: its image's name, if that is known.
    """

    message: str
    split: str | None = None
    file: str | None = None


@dataclass
class Annotations:
    """All that a data set's files say about its images.

    Attributes:
        format: the format's name, such as "csv" or "coco".
        entries: the images with their items.
        broken: the rows that couldn't be read.
        classes: the classes that a file declares.
        unlisted: the entries that the lists of the splits leave out.
        item_columns: the columns whose values differ between the rows of an image.
        unclear_columns: for each column of numbers that could be read in two ways, a cell that shows it.
        is_unlabelled: whether the files only list images, as for a test server.
        plan: how the files were read.
    """

    format: str
    entries: list[Entry]
    broken: list[Fault] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    unlisted: list[Entry] = field(default_factory=list)
    item_columns: list[str] = field(default_factory=list)
    unclear_columns: dict[str, str] = field(default_factory=dict)
    is_unlabelled: bool = False
    plan: Plan = field(default_factory=Plan)

    def all_entries(self) -> list[Entry]:
        """Returns the entries for a use that can't skip a row. Raises a `UserError` if any row is broken."""
        messages = [fault.message for fault in self.broken]
        require(not messages, f"{len(messages)} row(s) can't be read:{list_some(messages)}")
        return self.entries


def group_rows(
    format: str,
    rows: Iterable[Row],
    items_of: Callable[[dict[str, Any]], list[Any]],
    plan: Plan | None = None,
) -> Annotations:
    """Returns annotations with one entry for each image that the rows name.

    Args:
        format: the format's name.
        rows: each has the field "file", and perhaps "id" and "split". A broken one is a `UserError`.
        items_of: returns a row's items, or raises a `UserError` if the row is broken.
        plan: has the user's names for the splits, and says whether an image may be in several.

    Example:
        >>> rows = [("line 1", {"file": "a.jpg", "text": "A cat."}), ("line 2", UserError("it is cut off."))]
        >>> annotations = group_rows("notes", rows, lambda row: [row["text"]])
        >>> annotations.entries[0].items, annotations.broken[0].message
        (['A cat.'], 'line 2: it is cut off.')
    """
    plan = plan or Plan()
    # An image that may be in several splits gets an entry in each. Otherwise the only key is None.
    entries_by_split: dict[str | None, dict[str, Entry]] = {}
    broken = []
    for where, row in rows:
        try:
            if isinstance(row, UserError):
                raise row
            items = items_of(row)
            new_entry = _make_entry(row, plan)
        except UserError as error:
            broken.append(describe_broken_row(where, row, error, plan))
            continue
        by_name = entries_by_split.setdefault(
            new_entry.split if plan.settings.split_by == "row" else None, {}
        )
        entry = by_name.setdefault(new_entry.location or new_entry.file, new_entry)
        if entry.split != new_entry.split:
            raise UserError(
                f"{where}: {new_entry.file} is in two splits, {entry.split} and {new_entry.split}. If the "
                "data is split by row on purpose, give --split_by=row. If they are different images, in "
                "folders that a column names, give a pattern such as --image_path='{split}/{image}'."
            )
        entry.extend(items, [row[OTHER]] * len(items) if OTHER in row else ())

    entries: list[Entry] = []
    for by_name in entries_by_split.values():
        _merge_names_without_suffix(by_name)
        entries += by_name.values()
    return Annotations(format, entries, broken)


def _merge_names_without_suffix(by_name: dict[str, Entry]) -> None:
    """Merges the entries of an image that is named both as "cat.jpg" and as "cat"."""
    doubles = [name for name in by_name if (bare := strip_image_suffix(name)) != name and bare in by_name]
    for name in doubles:
        bare_name = strip_image_suffix(name)
        entry = by_name.get(name)
        bare_entry = by_name.get(bare_name)
        if entry and bare_entry and bare_entry.split == entry.split:
            entry.extend(bare_entry.items, bare_entry.columns)
            del by_name[bare_name]


def merge_annotations(parts: Sequence[Annotations], splits: Sequence[str | None], plan: Plan) -> Annotations:
    """Returns the annotations of several files as one.

    Args:
        parts: each file's annotations.
        splits: the split that each file's name gives. It counts for the rows that name none.
        plan: gets a record that splits came from the names.
    """
    entries: dict[tuple[str, str | None], Entry] = {}
    broken = []
    has_split_from_name = False
    for part, split in zip(parts, splits, strict=True):
        for entry in part.entries:
            if split and not entry.split:
                entry.split = split
                has_split_from_name = True
            earlier = entries.setdefault((entry.file, entry.split), entry)
            if earlier is not entry:
                earlier.extend(entry.items, entry.columns)
        broken += [fault._replace(split=fault.split or split) for fault in part.broken]
    if has_split_from_name:
        plan.splits_from.append("the names of the files")
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    is_unlabelled = all(part.is_unlabelled for part in parts)
    return Annotations(parts[0].format, list(entries.values()), broken, classes, is_unlabelled=is_unlabelled)


def describe_broken_row(where: str, row: dict[str, Any] | UserError, error: UserError, plan: Plan) -> Fault:
    """Returns a broken row's fault, with its split and its image as far as they can be read.

    Args:
        where: where the row stands.
        row: its fields, or the error that stands in for them.
        error: what is wrong with it.
        plan: has the user's names for the splits.
    """
    fields = row if isinstance(row, dict) else getattr(row, "fields", {})
    file = compose_accents(str(fields["file"])) if type(fields.get("file")) in (str, int) else None
    return Fault(f"{where}: {error}", plan.settings.split_for_name(str(fields.get("split"))), file)


def _make_entry(row: dict[str, Any], plan: Plan) -> Entry:
    """Returns the entry of a row's image, without items. One in a container may have no name or id yet."""
    file = row["file"]
    if isinstance(file, list):
        require(len(file) == 1, f"it has {len(file)} images, and an example takes one.")
        file = file[0]
    split = None
    if row.get("split") not in (None, ""):
        split = plan.settings.split_for_name(str(row["split"]))
        require(
            split, f"the split {row['split']!r} is not train, val or test. --split_names can say which it is."
        )
    regions = text_of(row["regions"], "file of regions") if row.get("regions") else None
    identifier: Any = row.get("id") if type(row.get("id")) in (str, int) else ""
    if isinstance(file, EmbeddedImage):
        return Entry(identifier, compose_accents(file.name or ""), [], split, location=file.location)
    if type(file) not in (str, int) or not str(file).strip():
        raise UserError(f"the image should be a file name or an id, not {file!r:.80}.")
    name = normalize_file_name(str(file))
    if "#" in name:
        name = re.sub(r"(\.\w{3,4})#\d+$", r"\1", name)  # Flickr8k numbers its captions.
    return Entry(name if identifier == "" else identifier, name, [], split, regions)


def list_images(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Returns an entry for each image of the `entries`, once for each name and location."""
    if all(entry.pictures is None for entry in entries) and not repeated_names(entries):
        return entries
    images = {}
    for entry in entries:
        for image in entry.image_entries():
            images[image.file, image.location] = image
    return list(images.values())


def repeated_names(entries: Iterable[Entry]) -> list[str]:
    """Returns the names that several of the `entries` have."""
    names = sorted(entry.file for entry in entries)
    return list(dict.fromkeys(name for name, following in pairwise(names) if name == following))


def normalize_file_name(name: str) -> str:
    """Returns an image's `name` with forward slashes and composed accents, and without a leading "./"."""
    return compose_accents(name.strip().replace("\\", "/").removeprefix("./"))


def compose_accents(name: str) -> str:
    """Returns the `name` with its accents joined to their letters, as on a keyboard. macOS parts them."""
    return unicodedata.normalize("NFC", name)


def strip_image_suffix(name: str) -> str:
    """Returns the `name` without a suffix such as ".jpg". Any other ending stays."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def bare_image_name(name: str) -> str:
    """Returns an image's `name` without its folders and its suffix."""
    return strip_image_suffix(name.rpartition("/")[2])


def is_image_name(value: Any) -> bool:
    """Returns whether a cell's `value` is text that ends like the name of an image file."""
    return isinstance(value, str) and value.lower().endswith(IMAGE_SUFFIXES)


def text_of(value: Any, what: str, numbers: bool = False, as_written: bool = False) -> str:
    """Returns a cell's value as text with single spaces. A text of only white space becomes "".

    Args:
        value: the cell's value.
        what: what it should be, such as "caption", for the error.
        numbers: whether a number or a truth value counts too, as it is written in JSON.
        as_written: whether the text keeps its white space.

    Raises:
        UserError: if the value is no text.
    """
    if numbers and isinstance(value, int | float) and math.isfinite(value):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"the {what} should be text, not {value!r:.80}.")
    return value if as_written and not value.isspace() else " ".join(value.split())


def as_list(value: Any) -> list[Any]:
    """Returns the `value` if it is a list, and otherwise a list of it alone."""
    return value if isinstance(value, list) else [value]
