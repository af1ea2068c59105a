"""One split's examples, packed into a few buffers that worker processes can share."""

import json
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from purestep.data.formats.entries import Annotations, Entry
from purestep.data.images.image_files import Images
from purestep.utils.packed_strings import PackedStrings


class Split:
    """The entries of one split, with their images and items.

    An `index` counts the entries. Mostly each is one image, but a conversation may have any number, which
    `image_indices` gives. An `item_index` counts the items of all entries, one after another. Entries from
    files are in the order of their names, so that the order of an annotation file's rows doesn't matter.

    Args:
        entries: the entries, in their order.
        images: their images, in the same order.
        annotations: the annotations that they are from.

    Attributes:
        names: each entry's name.
        images: the images of all entries.
        image_names: the name of each of those.
        format: the format of the annotation files.
        declared_classes: the classes that those files declare, if any.
        plan: the summary of how they were read, or None if there are no files.
        used_columns: the columns that hold the image, the items or the split.
        unclear_columns: for each column of numbers that could be read in two ways, a cell that shows it.
    """

    def __init__(self, entries: Iterable[Entry], images: Images, annotations: Annotations) -> None:
        self.images = images
        self.format = annotations.format
        self.declared_classes = annotations.classes
        self.plan = annotations.plan.summarize() if annotations.plan.kind else None
        self.used_columns = sorted(annotations.plan.used_columns)
        self.unclear_columns = annotations.unclear_columns
        self._item_columns = annotations.item_columns
        self.names = PackedStrings()
        self.image_names = PackedStrings()
        self._ids = PackedStrings()
        self._items = PackedStrings()
        self._columns = PackedStrings()
        item_starts = array("q", [0])
        image_starts = array("q", [0])
        for entry in entries:
            self.names.append(entry.file)
            self._ids.append(json.dumps(entry.id))
            for item in entry.items:
                self._items.append(json.dumps(item))
            for row in entry.columns:
                self._columns.append(json.dumps(row))
            for image in entry.image_entries():
                self.image_names.append(image.file)
            item_starts.append(len(self._items))
            image_starts.append(len(self.image_names))
        self._item_starts = np.array(item_starts)
        self._image_starts = np.array(image_starts)

    def __len__(self) -> int:
        return len(self.names)

    def id(self, index: int) -> int | str:
        """Returns the id by which predictions know the entry at `index`."""
        return json.loads(self._ids[index])

    def image_indices(self, index: int) -> range:
        """Returns the indices among `images` of the images of the entry at `index`."""
        return range(self._image_starts[index], self._image_starts[index + 1])

    def item_indices(self, index: int) -> range:
        """Returns the indices of the items of the entry at `index`."""
        return range(self._item_starts[index], self._item_starts[index + 1])

    def items(self, index: int) -> list[Any]:
        """Returns the items, such as the captions, of the entry at `index`."""
        return [self.item(item_index) for item_index in self.item_indices(index)]

    def item(self, item_index: int) -> Any:
        """Returns a new copy of the item at `item_index`."""
        return json.loads(self._items[item_index])

    def columns(self, item_index: int) -> dict[str, Any]:
        """Returns the columns of the row of the item at `item_index`, if the kind of annotation keeps any."""
        return json.loads(self._columns[item_index]) if len(self._columns) else {}

    def image_columns(self, index: int) -> dict[str, Any]:
        """Returns the columns of the entry at `index`.

        A column that differs between the rows of any entry is a list, with a value for each item.
        """
        rows = [self.columns(item_index) for item_index in self.item_indices(index)]
        if not rows:
            return {}
        columns = dict(rows[0])
        for name in columns:
            if name in self._item_columns:
                columns[name] = [row[name] for row in rows]
        return columns

    def image_of(self, item_index: int) -> int:
        """Returns the index of the entry that has the item at `item_index`."""
        return int(np.searchsorted(self._item_starts, item_index, "right")) - 1

    def item_count(self) -> int:
        """Returns how many items all entries have together."""
        return len(self._items)

    def all_items(self) -> Iterator[Any]:
        """Returns an iterator over the items of all entries."""
        return map(json.loads, self._items)

    def most_items(self) -> int:
        """Returns the largest number of items that an entry has."""
        return int(np.diff(self._item_starts).max())
