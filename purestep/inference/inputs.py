"""What `Model.predict` takes and returns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from PIL import Image

from purestep.data.formats.turns import holds_turns
from purestep.tasks.interface import Record
from purestep.utils.errors import require

Input: TypeAlias = str | os.PathLike[str] | Image.Image | Mapping[str, Any]


class Predictions(list[Record]):
    """The records. `skipped` gives the cause for each input that couldn't be read.

    `idle_bindings` names those that had no effect.
    """

    def __init__(
        self, records: Iterable[Record] = (), skipped: Mapping[str, str] = {}, idle: Iterable[str] = ()
    ) -> None:
        super().__init__(records)
        self.skipped, self.idle_bindings = dict(skipped), list(idle)


def flattened(inputs: Iterable[object]) -> Iterator[Input]:
    """Yields each path, image and row. A list of turns becomes a row with "messages"."""
    for item in inputs:
        if isinstance(item, list) and holds_turns(item):
            yield {"messages": item}
        elif isinstance(item, str | os.PathLike | Image.Image | Mapping):
            yield item
        else:
            require(
                isinstance(item, list | tuple | Iterator) or hasattr(item, "column_names"),
                "predict takes paths, PIL images, conversations and lists of them, not "
                f"{type(item).__name__}. PIL.Image.fromarray makes an image of an array.",
            )
            yield from flattened(item)  # type: ignore[arg-type]
