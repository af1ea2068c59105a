"""What `Model.predict` takes and returns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from PIL import Image, ImageOps

from purestep.base.errors import require
from purestep.tasks.interface import Record

Input: TypeAlias = str | os.PathLike[str] | Image.Image

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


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
    for each in inputs:
        if isinstance(each, str | os.PathLike | Image.Image):
            yield each
            continue
        require(
            isinstance(each, list | tuple | Iterator),
            f"predict takes paths, PIL images and lists of them, not {type(each).__name__}. "
            "PIL.Image.fromarray makes an image of an array.",
        )
        yield from flattened(each)  # type: ignore[arg-type]


def saved(image: Image.Image, folder: Path, position: int) -> Path:
    """As a file without loss, so that it is then read by the same rules as any other."""
    upright = ImageOps.exif_transpose(image)
    file = folder / f"{position}.{'png' if upright.mode in _PNG_MODES else 'tiff'}"
    upright.save(file, compress_level=0)
    return file
