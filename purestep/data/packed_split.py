"""One split's examples, packed into a few buffers."""

import json
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from purestep.data.formats.entries import Annotations, Entry
from purestep.data.images.loading import Images
from purestep.utils.strings import Strings


class Split:
    """Images in the order of their names, so that the order of an annotation file's rows doesn't matter.

    An `index` counts images. An `item_index` counts the items of all images, one after another.
    With conversations, an `index` counts entries of any number of images, which `image_indices` gives.
    """

    def __init__(self, entries: Iterable[Entry], images: Images, source: Annotations) -> None:
        self.images, self.format, self.declared_classes = images, source.format, source.classes
        self.plan = source.plan.summary() if source.plan.kind else None
        self.used_columns = sorted(source.plan.used_columns)
        self.unclear_columns, self._item_columns = source.unclear_columns, source.item_columns
        self.names, self.image_names = Strings(), Strings()
        self._ids, self._items, self._columns = Strings(), Strings(), Strings()
        starts, image_starts = array("q", [0]), array("q", [0])
        for entry in entries:
            self.names.append(entry.file)
            self._ids.append(json.dumps(entry.id))
            for item in entry.items:
                self._items.append(json.dumps(item))
            for row in entry.columns:
                self._columns.append(json.dumps(row))
            for image in entry.image_entries():
                self.image_names.append(image.file)
            starts.append(len(self._items))
            image_starts.append(len(self.image_names))
        self._starts, self._image_starts = np.array(starts), np.array(image_starts)

    def __len__(self) -> int:
        return len(self.names)

    def id(self, index: int) -> int | str:
        return json.loads(self._ids[index])

    def image_indices(self, index: int) -> range:
        return range(self._image_starts[index], self._image_starts[index + 1])

    def item_indices(self, index: int) -> range:
        return range(self._starts[index], self._starts[index + 1])

    def items(self, index: int) -> list[Any]:
        return [self.item(item_index) for item_index in self.item_indices(index)]

    def item(self, item_index: int) -> Any:
        return json.loads(self._items[item_index])

    def columns(self, item_index: int) -> dict[str, Any]:
        """Returns the columns of an item's row."""
        return json.loads(self._columns[item_index]) if len(self._columns) else {}

    def image_columns(self, index: int) -> dict[str, Any]:
        """A column that differs between the rows of any image is a list, with a value for each item."""
        rows = list(map(self.columns, self.item_indices(index)))
        return {
            name: [row[name] for row in rows] if name in self._item_columns else value
            for name, value in (rows[0] if rows else {}).items()
        }

    def image_of(self, item_index: int) -> int:
        return int(np.searchsorted(self._starts, item_index, "right")) - 1

    def item_count(self) -> int:
        return len(self._items)

    def all_items(self) -> Iterator[Any]:
        return map(json.loads, self._items)

    def most_items(self) -> int:
        return int(np.diff(self._starts).max())
