"""Writes a program's rows and images as files, so that they are read by the same rules as any other."""

import datetime
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from purestep.data.formats.entries import FILE_COLUMNS
from purestep.utils.errors import UserError, require
from purestep.utils.hashing import hash_bytes

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_IMAGE_KEYS = (*FILE_COLUMNS, "images", "url")


def write_image(image: Image.Image, folder: Path, name: str | None = None) -> Path:
    """Writes an image upright and without loss, and returns its file.

    Args:
        image: the image.
        folder: the folder to write into.
        name: the file's name without a suffix. By default it is a digest of the content.
    """
    upright = ImageOps.exif_transpose(image)
    suffix = "png" if upright.mode in _PNG_MODES else "tiff"
    content = io.BytesIO()
    upright.save(content, suffix, compress_level=1)
    return _write_bytes(content.getvalue(), folder, suffix, name)


def _write_bytes(content: bytes, folder: Path, suffix: str, name: str | None = None) -> Path:
    file = folder / f"{name or hash_bytes(content, digits=16)}.{suffix}"
    file.write_bytes(content)
    return file


def write_rows(rows: Iterable[Mapping[str, Any]], file: Path) -> None:
    """Writes the `rows` to a JSONL `file`, and each image that a row holds to a file beside it."""
    with file.open("w", encoding="utf-8") as lines:
        for number, row in enumerate(rows):
            require(isinstance(row, Mapping), f"Row {number} should be a dictionary, not {row!r:.80}.")
            try:
                lines.write(json.dumps(_convert_to_json(row, "", file.parent)) + "\n")
            except (TypeError, OSError, SyntaxError) as error:
                raise UserError(f"Row {number} can't be stored: {error}") from error


def _convert_to_json(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, Image.Image):
        return write_image(value, folder).name
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # `datasets` hasn't decoded it.
        if value["bytes"] is None:
            return _convert_to_json(value["path"], "image", folder)
        image_format = Image.open(io.BytesIO(value["bytes"])).format or ""
        return _write_bytes(value["bytes"], folder, image_format.lower()).name
    if isinstance(value, Mapping):
        return {name: _convert_to_json(item, name, folder) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item, key, folder) for item in value]
    names_an_image = key in _IMAGE_KEYS and isinstance(value, str) and Path(value).is_file()
    if names_an_image or isinstance(value, os.PathLike):
        return str(Path(value).absolute())  # It counts from the current folder, and not from the file's.
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else value
